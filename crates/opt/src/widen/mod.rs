//! 64-bit addressing for huge tensors.
//!
//! Kernels compute their offsets in I32, which wraps once a tensor has 2^31 elements. [`widen`] redoes the arithmetic
//! that feeds addresses in I64, and [`Hazard`] says which launches need that. Both take a function before it is
//! optimised, since folding wraps too.

mod hazard;
mod indices;

pub use hazard::Hazard;
pub use indices::Indices;
use smalti_ir::{Block, Builder, CastOp, Func, Inst, Op, Scalar, Value, Values};

use crate::edit::ValueMap;

/// Gives each index an I64 twin. Addresses and loop bounds use it, as does whatever would read the index's high bits.
/// All other users keep the low 32.
pub fn widen(func: &mut Func) {
    let mut pass = Widening { indices: Indices::of(func), twins: ValueMap::default() };
    pass.block(func, func.body);
}

struct Widening {
    indices: Indices,
    twins: ValueMap,
}

impl Widening {
    fn block(&mut self, func: &mut Func, block: Block) {
        for inst in std::mem::take(&mut func[block].insts) {
            let mut builder = Builder::new(func, block, func[inst].loc);
            match builder.func[inst].op {
                Op::For | Op::While | Op::If => self.control(&mut builder, inst),
                _ => self.plain(&mut builder, inst),
            }
            func[block].insts.push(inst);
        }
    }

    /// The value in I64.
    fn wide(&self, builder: &mut Builder, value: Value) -> Value {
        match self.twins.get(&value) {
            Some(&twin) => twin,
            None => extended(builder, value),
        }
    }

    fn plain(&mut self, builder: &mut Builder, inst: Inst) {
        let data = builder.func[inst].clone();
        let &[result] = data.results.as_slice() else { return };
        let has_twin = |value: &Value| self.twins.contains_key(value);
        match &data.op {
            Op::Offset { .. } if has_twin(&data.args[1]) => builder.func[inst].args[1] = self.twins[&data.args[1]],
            op if indices::reads_high_bits(op) && data.args.iter().any(has_twin) => {
                let args: Values = data.args.iter().map(|&arg| self.wide(builder, arg)).collect();
                let twin = match op {
                    Op::Cast(CastOp::SignExtend) => args[0],
                    Op::Binary(op) => builder.binary(*op, args[0], args[1]),
                    _ => return builder.func[inst].args = args,
                };
                self.twins.insert(result, twin);
                let is_narrow = builder.func.ty(result).elem == Scalar::I32;
                builder.func[inst].op = if is_narrow { Op::Cast(CastOp::Truncate) } else { Op::Reshape };
                builder.func[inst].args = Values::from_elem(twin, 1);
            }
            op if self.indices.contains(result) && !indices::reads_high_bits(op) => {
                let conditions = usize::from(*op == Op::Select);
                let mut args = Values::from_slice(&data.args[..conditions]);
                args.extend(data.args[conditions..].iter().map(|&arg| self.wide(builder, arg)));
                let ty = builder.func.ty(result).with_elem(Scalar::I64);
                self.twins.insert(result, builder.value(op.clone(), &args, ty));
            }
            _ => {}
        }
    }

    /// Carries a twin beside each index that a loop or a branch carries.
    fn control(&mut self, builder: &mut Builder, inst: Inst) {
        let data = builder.func[inst].clone();
        let (first_init, first_param) = if data.op == Op::For { (3, 1) } else { (0, 0) };
        let slots: Vec<_> = (0..data.results.len()).filter(|&slot| self.indices.contains(data.results[slot])).collect();
        for &slot in &slots {
            let ty = builder.func.ty(data.results[slot]).with_elem(Scalar::I64);
            self.twins.insert(data.results[slot], builder.func.add_result(inst, ty.clone()));
            if data.op != Op::If {
                let init = self.wide(builder, data.args[first_init + slot]);
                builder.func[inst].args.push(init);
                for &region in &data.regions {
                    let param = builder.func[region].params[first_param + slot];
                    self.twins.insert(param, builder.func.add_block_param(region, ty.clone()));
                }
            }
        }
        if data.op == Op::For && data.args[..3].iter().any(|bound| self.twins.contains_key(bound)) {
            self.widen_bounds(builder, inst);
        }
        for (position, &region) in data.regions.iter().enumerate() {
            self.block(builder.func, region);
            if (&data.op, position) != (&Op::While, 0) {
                let mut inner = Builder::new(builder.func, region, data.loc);
                for &slot in &slots {
                    let next = inner.func[region].yields[slot];
                    let next = self.wide(&mut inner, next);
                    inner.func[region].yields.push(next);
                }
            }
        }
    }

    fn widen_bounds(&mut self, builder: &mut Builder, inst: Inst) {
        for position in 0..3 {
            let bound = builder.func[inst].args[position];
            builder.func[inst].args[position] = self.wide(builder, bound);
        }
        let func = &mut *builder.func;
        let body = func[inst].regions[0];
        let mut params = func[body].params.clone();
        let index = params[0];
        if func.ty(index).elem == Scalar::I32 {
            params[0] = func.add_block_param(body, func.ty(index).with_elem(Scalar::I64));
            let narrow = func.add_inst(Op::Cast(CastOp::Truncate), &params[..1], &[], builder.loc);
            self.twins.insert(index, params[0]);
            self.indices.remove(index);
            func.set_params(body, params);
            func.set_results(narrow, Values::from_elem(index, 1));
            func[body].insts.insert(0, narrow);
        }
    }
}

fn extended(builder: &mut Builder, value: Value) -> Value {
    if builder.func.ty(value).elem == Scalar::I64 {
        value
    } else {
        builder.cast(CastOp::SignExtend, value, Scalar::I64)
    }
}
