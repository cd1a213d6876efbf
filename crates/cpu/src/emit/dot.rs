//! Matrix products. The operands are widened into the arena, laid out as [`Product`] needs them.

use smalti_ir::{Inst, Scalar, Value};

use super::Emitter;
use super::control::Read;
use super::prefetch::Stream;
use super::product::Product;
use crate::arena::Buffer;
use crate::c::{Lanes, Type};

/// What preparing the operands leaves behind.
#[derive(Default)]
struct Scratch {
    buffers: Vec<Buffer>,
    streams: Vec<Stream>,
}

impl Emitter<'_> {
    pub(super) fn dot(&mut self, inst: Inst) {
        let (func, data) = (self.func, &self.func[inst]);
        let (acc, result) = (data.args[2], data.results[0]);
        let shape = &func.ty(result).shape;
        let (rows, columns) = (shape.len() - 2, shape.len() - 1);
        let elem = self.held(result, 1);
        let vector = elem.with_lanes(self.options.vectors.lanes() * 32 / elem.bits);

        let mut scratch = Scratch::default();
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
            streams: &scratch.streams,
        };
        let batches = if rows == 1 { shape[0] } else { 1 };
        self.add_work(u64::from(batches) * product.rows * product.vectors * product.depth);
        let name = self.function("dot", product.definition(self.options.vectors));
        let matrices = [&out, initial.as_ref().unwrap_or(&out), &a, &b].map(matrix);
        let streams: String =
            scratch.streams.iter().map(|stream| format!(", {}, {}", stream.start, stream.stride)).collect();
        self.code.line(format_args!("{}{name}({}{streams});", each_batch(shape), matrices.join(", ")));

        scratch.buffers.iter().for_each(|buffer| self.arena.release(buffer));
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
    fn operand(&mut self, value: Value, elem: Type, scratch: &mut Scratch) -> Buffer {
        match self.buffers.get(&value) {
            Some(buffer) if self.func.ty(value).elem.bits() == elem.bits => buffer.clone(),
            _ => self.widen(value, elem, &self.func.ty(value).shape, self.choose_nest(&[value], None).axis, scratch),
        }
    }

    /// The right operand, whose rows must be contiguous.
    fn right_operand(&mut self, value: Value, vector: Type, scratch: &mut Scratch) -> Buffer {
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
        scratch.buffers.push(to.clone());
        to
    }

    fn widen(&mut self, value: Value, elem: Type, room: &[u32], minor: usize, scratch: &mut Scratch) -> Buffer {
        let buffer = self.arena.allocate(elem, room, minor);
        let nest = self.nest_along(&[value], minor);
        scratch.streams.extend(self.streams(value, &nest));
        self.each_element(nest, &[], |this, index| {
            let narrow = Lanes { elem: this.func.ty(value).elem, lanes: this.lanes(index) };
            let element = this.element(value, index);
            let wide = match narrow.elem {
                Scalar::I8 => format!("({}){}", elem.with_lanes(narrow.lanes), narrow.signed(&element)),
                _ => narrow.decode(&element),
            };
            this.write(&buffer, index, &wide);
        });
        scratch.buffers.push(buffer.clone());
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
