//! Computes one element of a tile, or one vector of elements, inside a nest.

use smalti_ir::{BinaryOp, CastOp, InstData, Op, Scalar, Value};

use super::Emitter;
use crate::arena::Buffer;
use crate::c::{self, Type};
use crate::index::Index;

impl<'a> Emitter<'a> {
    /// A C name or call for `value` at `index`: a vector if the index names one, and otherwise a scalar.
    pub(super) fn element(&mut self, value: Value, index: &Index) -> String {
        let simple = self.simplify(value, index);
        let name = self.scalars.get(&value).cloned().unwrap_or_else(|| self.named_element(value, &simple));
        if simple.vector_axis().is_some() { name } else { self.held(value, self.lanes(index)).splat(&name) }
    }

    /// Drops the coordinates that make no difference, so that equal elements are computed once.
    pub(super) fn simplify(&self, value: Value, index: &Index) -> Index {
        index.only(self.plan.varying(self.func, value))
    }

    pub(super) fn lanes(&self, index: &Index) -> u32 {
        if index.vector_axis().is_some() { self.nest.lanes } else { 1 }
    }

    /// The instruction that gives `value`, unless the value is already in a variable or a buffer.
    pub(super) fn fused_producer(&self, value: Value) -> Option<&'a InstData> {
        let is_there = self.buffers.contains_key(&value) || self.scalars.contains_key(&value);
        self.func.producer(value).filter(|_| !is_there)
    }

    fn named_element(&mut self, value: Value, index: &Index) -> String {
        let key = (value, index.clone());
        if let Some(name) = self.code.recall(&key) {
            return name.clone();
        }
        let data = self.fused_producer(value);
        if self.nest.row_depth.is_some() && !index.depends_on(self.nest.axis) {
            return self.before_row(|this| this.named_element(value, index));
        }
        let name = match data {
            Some(data) => self.compute(data, index),
            None => self.read(&self.buffers[&value].clone(), index),
        };
        self.code.remember(key, name.clone());
        name
    }

    pub(super) fn compute(&mut self, data: &InstData, index: &Index) -> String {
        let (func, lanes) = (self.func, self.lanes(index));
        let ty = self.held(data.results[0], lanes);
        let value = match data.op {
            Op::Const(bits) => return ty.splat(&c::literal(func.ty(data.results[0]).elem, bits)),
            Op::Load(hints) => return self.load(data, index, hints.volatile),
            Op::Gather { axis } => return self.gather(data, axis.into(), index),
            Op::Broadcast | Op::Reshape | Op::Permute(_) | Op::MultipleOf(_) | Op::Contiguous(_) => {
                return self.element(data.args[0], &index.of_operands(func, data));
            }
            Op::Iota if lanes > 1 => format!("iota_{ty}() + (u32){}", index.0[0]),
            Op::Iota => index.0[0].to_string(),
            _ => self.multiply_add(data, index).or_else(|| self.cast_of_load(data, index)).unwrap_or_else(|| {
                let args: Vec<_> = data.args.iter().map(|&arg| self.element(arg, index)).collect();
                c::elementwise(func, data, &args, lanes)
            }),
        };
        self.code.define(ty, &value)
    }

    fn cast_of_load(&mut self, cast: &InstData, index: &Index) -> Option<String> {
        let Op::Cast(op) = cast.op else { return None };
        let (result, lanes) = (cast.results[0], self.lanes(index));
        match (op, self.func.ty(result).elem) {
            (CastOp::Float, Scalar::F32) | (CastOp::SignExtend, Scalar::I32) => self.load_widened(cast.args[0], index),
            (CastOp::SignedToFloat, Scalar::F32) => {
                let (ty, wide) = (self.held(result, lanes), self.load_widened(cast.args[0], index)?);
                Some(format!("convert_{ty}(({}){wide})", ty.signed()))
            }
            _ => None,
        }
    }

    /// The multiplication that gives `value`, if it may be fused into its only user.
    pub(super) fn fusible_product(&self, value: Value) -> Option<&'a InstData> {
        let may_fuse = self.options.fuse_multiply_add && matches!(self.func.ty(value).elem, Scalar::F32 | Scalar::F64);
        let product = self.fused_producer(value).filter(|data| data.op == Op::Binary(BinaryOp::FMul));
        product.filter(|_| may_fuse && self.plan.is_used_once(value))
    }

    /// A sum with a product that is computed for it alone, as one operation.
    fn multiply_add(&mut self, sum: &InstData, index: &Index) -> Option<String> {
        let Op::Binary(op @ (BinaryOp::FAdd | BinaryOp::FSub)) = sum.op else { return None };
        let (side, product) = (0..2).find_map(|side| Some((side, self.fusible_product(sum.args[side])?)))?;
        let [a, b, c] = [product.args[0], product.args[1], sum.args[1 - side]].map(|arg| self.element(arg, index));
        let [product_sign, addend_sign] =
            [1, 0].map(|negated| if op == BinaryOp::FSub && side == negated { "-" } else { "" });
        Some(format!("mad_{}({product_sign}{a}, {b}, {addend_sign}{c})", self.held(sum.results[0], self.lanes(index))))
    }

    pub(super) fn read(&mut self, buffer: &Buffer, index: &Index) -> String {
        self.read_shifted(buffer, index, "")
    }

    /// `shift` is C that adds bytes to the address.
    pub(super) fn read_shifted(&mut self, buffer: &Buffer, index: &Index, shift: &str) -> String {
        let (ty, address) = (buffer.elem.with_lanes(self.lanes(index)), buffer.address(index) + shift);
        match index.vector_axis().map(|axis| buffer.strides[axis] / ty.elem_bytes()) {
            None | Some(1) => self.code.define(ty, &format!("load_{ty}({address})")),
            Some(2) => self.shuffle(ty, &address, &Vec::from_iter((0..ty.lanes).map(|lane| 2 * i64::from(lane)))),
            _ => self.build_vector(ty, index, |this, lane| this.read_shifted(buffer, lane, shift)),
        }
    }

    pub(super) fn write(&mut self, buffer: &Buffer, index: &Index, element: &str) {
        let ty = buffer.elem.with_lanes(self.lanes(index));
        if index.vector_axis().is_none_or(|axis| buffer.is_contiguous(axis)) {
            return self.code.line(format_args!("store_{ty}({}, {element});", buffer.address(index)));
        }
        let vector = self.code.define(ty, element);
        self.each_lane(index, |this, lane| this.write(buffer, lane, &format!("{vector}[l]")));
    }

    /// Makes a vector a lane at a time.
    pub(super) fn build_vector(
        &mut self,
        ty: Type,
        index: &Index,
        lane: impl FnOnce(&mut Self, &Index) -> String,
    ) -> String {
        let array = self.code.fresh_name();
        let zeroed = if self.nest.is_ragged() { " = {0}" } else { "" };
        self.code.line(format_args!("{} {array}[{}]{zeroed};", ty.with_lanes(1), ty.lanes));
        self.each_lane(index, |this, index| {
            let element = lane(this, index);
            this.code.line(format_args!("{array}[l] = {element};"));
        });
        self.code.define(ty, &format!("load_{ty}({array})"))
    }
}
