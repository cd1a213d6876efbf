//! Matrix products. The operands are widened into the arena, and blocks of the result are summed in registers.

use std::fmt::Write;

use smalti_ir::{Inst, Scalar, Value};

use super::Emitter;
use super::control::Read;
use crate::Vectors;
use crate::arena::Buffer;
use crate::c::{Lanes, Type};

impl Emitter<'_> {
    pub(super) fn dot(&mut self, inst: Inst) {
        let (func, data) = (self.func, &self.func[inst]);
        let (acc, result) = (data.args[2], data.results[0]);
        let shape = &func.ty(result).shape;
        let (rows, columns) = (shape.len() - 2, shape.len() - 1);
        let elem = self.held(result, 1);
        let vector = elem.with_lanes(self.options.vectors.lanes() * 32 / elem.bits);

        let mut scratch = Vec::new();
        let a = self.operand(data.args[0], elem, &mut scratch);
        let b = self.right_operand(data.args[1], vector, &mut scratch);
        let carried = self.carried_buffer(inst, [&a, &b]);
        let out = carried.clone().unwrap_or_else(|| self.allocate(result, columns));
        let initial = match self.buffers.get(&acc) {
            _ if func.constant(acc) == Some(0) => None,
            Some(buffer) if buffer.strides == out.strides => Some(buffer.clone()),
            _ => {
                self.fill(&out, acc);
                Some(out.clone())
            }
        };

        let product = Product {
            vector,
            rows: shape[rows].into(),
            vectors: shape[columns].div_ceil(vector.lanes).into(),
            depth: func.ty(data.args[0]).shape[columns].into(),
            a_strides: [a.strides[rows], a.strides[columns]],
            b_stride: b.strides[rows],
            c_stride: out.strides[rows],
            accumulates: initial.is_some(),
        };
        let batches = if rows == 1 { shape[0] } else { 1 };
        self.add_work(u64::from(batches) * product.rows * product.vectors * product.depth);
        let name = self.function("dot", product.definition(self.options.vectors));
        let matrices = [&out, initial.as_ref().unwrap_or(&out), &a, &b].map(|buffer| matrix(buffer));
        self.code.line(format_args!("{}{name}({});", each_batch(shape), matrices.join(", ")));

        scratch.iter().for_each(|buffer| self.arena.release(buffer));
        match carried {
            Some(buffer) => drop(self.buffers.insert(result, buffer)),
            None => self.keep(result, out),
        }
    }

    /// The name of a C function with these parameters and this body.
    fn function(&mut self, stem: &str, definition: String) -> String {
        let known = self.functions.iter().find(|(_, known)| known.ends_with(&format!("{definition}\n")));
        known.map(|(name, _)| name.clone()).unwrap_or_else(|| {
            let name = format!("{stem}{}", self.functions.len());
            self.functions.insert(name.clone(), format!("static __attribute__((noinline)) void {name}{definition}\n"));
            name
        })
    }

    /// The buffer in which the enclosing loop carries the result, if the product may be written straight into it.
    fn carried_buffer(&self, inst: Inst, operands: [&Buffer; 2]) -> Option<Buffer> {
        let (func, data) = (self.func, &self.func[inst]);
        let body = &func[self.plan.block(inst)];
        let position = body.yields.iter().position(|&next| next == data.results[0])?;
        let param = *body.params.get((body.params.len() + position).checked_sub(body.yields.len())?)?;
        let buffer = self.buffers.get(&param)?;
        let is_free = self.plan.last_use(param) <= self.plan.site(inst)
            && operands.iter().all(|operand| operand.offset != buffer.offset)
            && Read::allow_overwriting(&self.buffers_read(data.args[2]), buffer);
        (is_free && buffer.is_contiguous(buffer.strides.len() - 1)).then(|| buffer.clone())
    }

    /// An operand in the accumulator's type, laid out along whichever axis is quickest to read.
    fn operand(&mut self, value: Value, elem: Type, scratch: &mut Vec<Buffer>) -> Buffer {
        match self.buffers.get(&value) {
            Some(buffer) if self.func.ty(value).elem.bits() == elem.bits => buffer.clone(),
            _ => self.widen(value, elem, &self.func.ty(value).shape, self.choose_nest(&[value], None).axis, scratch),
        }
    }

    /// The right operand, whose rows must be contiguous.
    fn right_operand(&mut self, value: Value, vector: Type, scratch: &mut Vec<Buffer>) -> Buffer {
        let (ty, elem) = (self.func.ty(value), vector.with_lanes(1));
        let (rows, columns) = (ty.rank() - 2, ty.rank() - 1);
        match self.buffers.get(&value) {
            Some(buffer) if ty.elem.bits() == elem.bits && buffer.is_contiguous(columns) => return buffer.clone(),
            _ if self.choose_nest(&[value], None).axis != rows => {
                return self.widen(value, elem, &ty.shape, columns, scratch);
            }
            _ => {}
        }
        let mut padded = ty.shape.clone();
        padded[rows..].iter_mut().for_each(|size| *size = size.next_multiple_of(vector.lanes));
        let from = self.widen(value, elem, &padded, rows, scratch);
        let to = self.arena.allocate(elem, &padded, columns);
        let (lanes, bytes, from_stride, to_stride) =
            (vector.lanes, elem.elem_bytes(), from.strides[columns], to.strides[rows]);
        self.code.open(format_args!("{}for (i64 k = 0; k < {}; k += {lanes})", each_batch(&padded), padded[rows]));
        self.code.open(format_args!("for (i64 n = 0; n < {}; n += {lanes})", padded[columns]));
        self.code.line(format_args!(
            "transpose_{vector}({} + k * {to_stride} + n * {bytes}, {to_stride}, {} + n * {from_stride} + k * {bytes}, {from_stride});",
            matrix(&to),
            matrix(&from)
        ));
        self.code.close();
        self.code.close();
        scratch.push(to.clone());
        to
    }

    fn widen(&mut self, value: Value, elem: Type, room: &[u32], minor: usize, scratch: &mut Vec<Buffer>) -> Buffer {
        let buffer = self.arena.allocate(elem, room, minor);
        self.each_element(self.nest_along(&[value], minor), &[], |this, index| {
            let narrow = Lanes { elem: this.func.ty(value).elem, lanes: this.lanes(index) };
            let element = this.element(value, index);
            let wide = match narrow.elem {
                Scalar::I8 => format!("({}){}", elem.with_lanes(narrow.lanes), narrow.signed(&element)),
                _ => narrow.decode(&element),
            };
            this.write(&buffer, index, &wide);
        });
        scratch.push(buffer.clone());
        buffer
    }
}

/// The header of a loop over the batch axis, if there is one.
fn each_batch(shape: &[u32]) -> String {
    if shape.len() == 3 { format!("for (i64 batch = 0; batch < {}; batch++) ", shape[0]) } else { String::new() }
}

/// The address of a buffer's matrix inside [`each_batch`].
fn matrix(buffer: &Buffer) -> String {
    match *buffer.strides.as_slice() {
        [batch, _, _] => format!("arena + {} + batch * {batch}", buffer.offset),
        _ => format!("arena + {}", buffer.offset),
    }
}

/// `out = in + a @ b` on matrices in the arena. Strides are in bytes.
struct Product {
    vector: Type,
    rows: u64,
    /// In a row of the result.
    vectors: u64,
    depth: u64,
    a_strides: [u64; 2],
    b_stride: u64,
    c_stride: u64,
    accumulates: bool,
}

impl Product {
    fn definition(&self, vectors: Vectors) -> String {
        // A block's sums, one row of `b` and one element of `a` must fit in the registers: 32 or 16.
        let (widest, sums) = if vectors == Vectors::Avx512 { (4, 24) } else { (2, 12) };
        let mut text = "(char *out, const char *in, const char *a, const char *b) {\n".to_owned();
        for columns in split(self.vectors, widest) {
            for rows in split(self.rows, (sums / columns.size).min(12)) {
                self.blocks(&mut text, &rows, &columns).expect("writing to a string cannot fail");
            }
        }
        text + "}\n"
    }

    /// A panel of `b` stays in the first-level cache while all of `a` passes it.
    fn blocks(&self, text: &mut String, rows: &Blocks, columns: &Blocks) -> std::fmt::Result {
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
struct Blocks {
    start: u64,
    end: u64,
    size: u64,
}

impl Blocks {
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
