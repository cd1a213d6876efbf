//! The C function that multiplies two matrices, a block of registers at a time.

use std::fmt::Write;

use super::prefetch::Stream;
use crate::Vectors;
use crate::c::Type;

/// `out = in + a @ b`. Strides are in bytes, and that of `b` is an argument.
pub struct Product<'a> {
    pub vector: Type,
    /// Whether the operands' lanes are pairs of 16-bit integers.
    pub paired: bool,
    pub rows: u64,
    /// In a row of the result.
    pub vectors: u64,
    /// In lanes.
    pub depth: u64,
    pub left: Left,
    pub c_stride: u64,
    /// If not, `in` counts as zero.
    pub accumulates: bool,
    /// The function takes the start and the stride of each, and prefetches a share of their rows for each block.
    pub streams: &'a [Stream],
}

/// What `a` points to.
#[derive(Clone, Copy)]
pub enum Left {
    /// The matrix, with these strides.
    Strided([u64; 2]),
    /// The address of each row.
    Table,
}

impl Product<'_> {
    /// The parameters and the body.
    pub fn definition(&self, vectors: Vectors) -> String {
        // A block's sums, its shorter side and one vector of the other must fit in the registers: 32 or 16.
        let (width, sums) = if vectors == Vectors::Avx512 { (4, 24) } else { (2, 12) };
        let widest = if self.paired || self.rows > 4 { width } else { (sums / self.rows).min(8) };
        let widths = Vec::from_iter(split(self.vectors, widest));
        // Each row from a table takes a general register.
        let highest = (sums / widths[0].size).min(8);
        let heights = Vec::from_iter(split(self.rows, highest));
        let count = [&widths, &heights].map(|sides| sides.iter().map(Blocks::count).sum::<u64>()).iter().product();

        let streams: String = (0..self.streams.len()).map(|s| format!(", u64 next{s}, u64 stride{s}")).collect();
        let mut text = format!("(char *out, const char *in, const char *a, const char *b, i64 b_stride{streams}) {{\n");
        if !self.streams.is_empty() {
            text += "  i64 block = 0;\n";
        }
        // Some rows of `a`, wherever they lie, stay in the first-level cache while all of `b` passes them.
        for rows in heights {
            text += &format!("  {} {{\n", rows.header("m"));
            for &columns in &widths {
                self.blocks(&mut text, rows.size, columns, count).expect("writing to a string cannot fail");
            }
            text += "  }\n";
        }
        text + "}\n"
    }

    fn blocks(&self, text: &mut String, height: u64, columns: Blocks, count: u64) -> std::fmt::Result {
        let Self { vector, depth, c_stride, .. } = *self;
        let (elem, bytes) = (vector.with_lanes(1), vector.elem_bytes() * u64::from(vector.lanes));
        let mut cells = Vec::from_iter((0..height).flat_map(|m| (0..columns.size).map(move |n| (m, n))));
        if columns.size > height {
            cells.sort_by_key(|&(_, n)| n);
        }
        let place = |m, n| format!("at + {}", m * c_stride + n * bytes);
        writeln!(text, "    {} {{", columns.header("n"))?;
        writeln!(text, "      i64 at = m * {c_stride} + n * {bytes};")?;
        for &(m, n) in &cells {
            let initial =
                if self.accumulates { format!("load_{vector}(in + {})", place(m, n)) } else { "{0}".to_owned() };
            writeln!(text, "      {vector} c{m}n{n} = {initial};")?;
        }
        for (s, Stream { rows, row_bytes, .. }) in self.streams.iter().enumerate() {
            let share = rows.div_ceil(count);
            let range = format!("block * {share}, min_i64((block + 1) * {share}, {rows})");
            writeln!(text, "      prefetch_u8(next{s}, stride{s}, {range}, {row_bytes});")?;
        }
        if !self.streams.is_empty() {
            writeln!(text, "      block++;")?;
        }
        let left = |m: u64| match self.left {
            Left::Strided([row, column]) => format!("a + (m + {m}) * {row} + k * {column}"),
            Left::Table => format!("(char *)load_u64(a + (m + {m}) * 8) + k * {}", elem.elem_bytes()),
        };
        let step = if self.paired { "mad_pairs" } else { "mad" };
        writeln!(text, "      const char *right = b + n * {bytes};")?;
        writeln!(text, "      #pragma GCC unroll 2")?;
        writeln!(text, "      for (i64 k = 0; k < {depth}; k++, right += b_stride) {{")?;
        for &(m, n) in &cells {
            if m == 0 {
                writeln!(text, "        {vector} b{n} = load_{vector}(right + {});", n * bytes)?;
            }
            if n == 0 {
                writeln!(text, "        {vector} a{m} = splat_{vector}(load_{elem}({}));", left(m))?;
            }
            writeln!(text, "        c{m}n{n} = {step}_{vector}(a{m}, b{n}, c{m}n{n});")?;
        }
        writeln!(text, "      }}")?;
        for &(m, n) in &cells {
            writeln!(text, "      store_{vector}(out + {}, c{m}n{n});", place(m, n))?;
        }
        writeln!(text, "    }}")
    }
}

/// Blocks of one size that cover `start..end`.
#[derive(Clone, Copy)]
struct Blocks {
    start: u64,
    end: u64,
    size: u64,
}

impl Blocks {
    fn count(&self) -> u64 {
        (self.end - self.start) / self.size
    }

    fn header(&self, name: &str) -> String {
        format!("for (i64 {name} = {}; {name} < {}; {name} += {})", self.start, self.end, self.size)
    }
}

/// Covers `0..total` with the fewest blocks of at most `largest`, in sizes that differ by at most one: a thin last
/// block would have too few sums to keep the multipliers busy.
fn split(total: u64, largest: u64) -> impl Iterator<Item = Blocks> {
    let count = total.div_ceil(largest);
    let size = total / count;
    let middle = total % count * (size + 1);
    let both = [Blocks { start: 0, end: middle, size: size + 1 }, Blocks { start: middle, end: total, size }];
    both.into_iter().filter(|blocks| blocks.start < blocks.end)
}
