//! Appends instructions to a block. It checks nothing: the verifier does.

use crate::{BinaryOp, Block, CastOp, CompareOp, Func, Inst, Loc, Op, Scalar, Type, Value};

pub struct Builder<'a> {
    pub func: &'a mut Func,
    pub block: Block,
    /// Given to each new instruction.
    pub loc: Loc,
}

impl<'a> Builder<'a> {
    pub fn new(func: &'a mut Func, block: Block, loc: Loc) -> Self {
        Self { func, block, loc }
    }

    pub fn inst(&mut self, op: Op, args: &[Value], regions: &[Block], results: &[Type]) -> Inst {
        let inst = self.func.add_inst(op, args, regions, self.loc);
        for ty in results {
            self.func.add_result(inst, ty.clone());
        }
        self.func[self.block].insts.push(inst);
        inst
    }

    /// An instruction with one result and no regions.
    pub fn value(&mut self, op: Op, args: &[Value], ty: Type) -> Value {
        let inst = self.inst(op, args, &[], &[]);
        self.func.add_result(inst, ty)
    }

    pub fn constant(&mut self, ty: Type, bits: u64) -> Value {
        self.value(Op::Const(ty.elem.truncate(bits)), &[], ty)
    }

    pub fn binary(&mut self, op: BinaryOp, lhs: Value, rhs: Value) -> Value {
        self.value(Op::Binary(op), &[lhs, rhs], self.func.ty(lhs).clone())
    }

    pub fn compare(&mut self, op: CompareOp, lhs: Value, rhs: Value) -> Value {
        self.value(Op::Compare(op), &[lhs, rhs], self.func.ty(lhs).with_elem(Scalar::I1))
    }

    pub fn cast(&mut self, op: CastOp, value: Value, to: Scalar) -> Value {
        self.value(Op::Cast(op), &[value], self.func.ty(value).with_elem(to))
    }

    pub fn select(&mut self, condition: Value, if_true: Value, if_false: Value) -> Value {
        self.value(Op::Select, &[condition, if_true, if_false], self.func.ty(if_true).clone())
    }

    pub fn broadcast(&mut self, value: Value, shape: &[u32]) -> Value {
        self.rearrange(Op::Broadcast, value, shape)
    }

    pub fn reshape(&mut self, value: Value, shape: &[u32]) -> Value {
        self.rearrange(Op::Reshape, value, shape)
    }

    fn rearrange(&mut self, op: Op, value: Value, shape: &[u32]) -> Value {
        let ty = self.func.ty(value);
        if ty.shape.as_slice() == shape { value } else { self.value(op, &[value], Type::tile(ty.elem, shape)) }
    }
}
