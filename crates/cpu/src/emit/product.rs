//! The C function that multiplies two matrices, a block of registers at a time.

use std::fmt::Write;

use super::prefetch::Stream;
use crate::Vectors;
use crate::c::Type;

/// `out = in + a @ b` on matrices in the arena. Strides are in bytes.
pub struct Product<'a> {
    pub vector: Type,
    pub rows: u64,
    /// In a row of the result.
    pub vectors: u64,
    pub depth: u64,
    pub a_strides: [u64; 2],
    pub b_stride: u64,
    pub c_stride: u64,
    /// If not, `in` counts as zero.
    pub accumulates: bool,
    /// The function takes the start and the stride of each, and prefetches a share of their rows for each block.
    pub streams: &'a [Stream],
}

impl Product<'_> {
    /// The parameters and the body.
    pub fn definition(&self, vectors: Vectors) -> String {
        // A block's sums, one row of `b` and one element of `a` must fit in the registers: 32 or 16.
        let (widest, sums) = if vectors == Vectors::Avx512 { (4, 24) } else { (2, 12) };
        let with_rows =
            |columns: Blocks| split(self.rows, (sums / columns.size).min(12)).map(move |rows| (rows, columns));
        let parts: Vec<_> = split(self.vectors, widest).flat_map(with_rows).collect();
        let count = parts.iter().map(|(rows, columns)| rows.count() * columns.count()).sum();

        let streams: String = (0..self.streams.len()).map(|s| format!(", u64 next{s}, u64 stride{s}")).collect();
        let mut text = format!("(char *out, const char *in, const char *a, const char *b{streams}) {{\n");
        if !self.streams.is_empty() {
            text += "  i64 block = 0;\n";
        }
        for (rows, columns) in parts {
            self.blocks(&mut text, rows, columns, count).expect("writing to a string cannot fail");
        }
        text + "}\n"
    }

    /// A panel of `b` stays in the first-level cache while all of `a` passes it.
    fn blocks(&self, text: &mut String, rows: Blocks, columns: Blocks, count: u64) -> std::fmt::Result {
        let Self { vector, depth, a_strides: [a_row, a_column], b_stride, c_stride, .. } = *self;
        let (elem, bytes) = (vector.with_lanes(1), vector.elem_bytes() * u64::from(vector.lanes));
        let cells = || (0..rows.size).flat_map(|m| (0..columns.size).map(move |n| (m, n)));
        let place = |m, n| format!("at + {}", m * c_stride + n * bytes);
        writeln!(text, "  {} {} {{", columns.header("n"), rows.header("m"))?;
        writeln!(text, "    i64 at = m * {c_stride} + n * {bytes};")?;
        for (m, n) in cells() {
            let initial =
                if self.accumulates { format!("load_{vector}(in + {})", place(m, n)) } else { "{0}".to_owned() };
            writeln!(text, "    {vector} c{m}n{n} = {initial};")?;
        }
        for (s, Stream { rows, row_bytes, .. }) in self.streams.iter().enumerate() {
            let share = rows.div_ceil(count);
            writeln!(
                text,
                "    prefetch_u8(next{s}, stride{s}, block * {share}, min_i64((block + 1) * {share}, {rows}), {row_bytes});"
            )?;
        }
        if !self.streams.is_empty() {
            writeln!(text, "    block++;")?;
        }
        writeln!(text, "    const char *left = a + m * {a_row}, *right = b + n * {bytes};")?;
        writeln!(text, "    for (i64 k = 0; k < {depth}; k++, left += {a_column}, right += {b_stride}) {{")?;
        for n in 0..columns.size {
            writeln!(text, "      {vector} b{n} = load_{vector}(right + {});", n * bytes)?;
        }
        for (m, n) in cells() {
            if n == 0 {
                writeln!(text, "      {vector} a{m} = splat_{vector}(load_{elem}(left + {}));", m * a_row)?;
            }
            writeln!(text, "      c{m}n{n} = mad_{vector}(a{m}, b{n}, c{m}n{n});")?;
        }
        writeln!(text, "    }}")?;
        for (m, n) in cells() {
            writeln!(text, "    store_{vector}(out + {}, c{m}n{n});", place(m, n))?;
        }
        writeln!(text, "  }}")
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
