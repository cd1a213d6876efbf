//! Instructions that compute one register from others.

use std::array::from_fn;

use smallvec::SmallVec;
use smalti_num::{BinaryOp, CastOp, CompareOp, Scalar, fma};

use super::registers::{LANES, Lanes, Registers};
use crate::{Inst, Op, RegClass, ShuffleMode};

fn zip(a: &Lanes, b: &Lanes, apply: impl Fn(u64, u64) -> u64) -> Lanes {
    from_fn(|lane| apply(a[lane], b[lane]))
}

/// Applies an operation to each lane. The listed ones get a loop of their own, from which the dispatch folds away.
macro_rules! lanewise {
    ($kind:ident, $op:expr, $ty:expr, $a:expr, $b:expr; $($common_ty:ident: $($common:ident)*),*) => {
        match ($op, $ty) {
            $($(($kind::$common, Scalar::$common_ty) => {
                zip($a, $b, |a, b| $kind::$common.apply(Scalar::$common_ty, a, b).into())
            })*)*
            (op, ty) => zip($a, $b, |a, b| op.apply(ty, a, b).into()),
        }
    };
}

/// The result of an instruction that depends on nothing but its inputs.
pub fn evaluate(inst: &Inst, registers: &Registers, part: usize) -> Lanes {
    let input = |index: usize| registers.read_part(inst.inputs[index], part);
    let a = &input(0);
    match inst.op {
        Op::Move => *a,
        Op::Unary(op, ty) => a.map(|x| op.apply(ty, x)),
        Op::Binary(op @ (BinaryOp::Shl | BinaryOp::LShr | BinaryOp::AShr), Scalar::I16) => {
            zip(a, &input(1), |value, count| op.apply(Scalar::I16, value, count.min(16)))
        }
        Op::Binary(op, ty) => lanewise!(BinaryOp, op, ty, a, &input(1);
            I1: And Or, I32: Add Sub Mul And Or Xor Shl LShr, I64: Add, F32: FAdd FSub FMul),
        Op::Compare(op, ty) => lanewise!(CompareOp, op, ty, a, &input(1); I32: Eq Ne SLt ULt),
        Op::Select => {
            let (if_true, if_false) = (input(1), input(2));
            from_fn(|lane| if a[lane] != 0 { if_true[lane] } else { if_false[lane] })
        }
        Op::Fma(ty) => {
            let (b, c) = (input(1), input(2));
            from_fn(|lane| fma(ty, a[lane], b[lane], c[lane]))
        }
        Op::MulWide { signed: true } => {
            zip(a, &input(1), |a, b| (Scalar::I32.signed(a) * Scalar::I32.signed(b)) as u64)
        }
        Op::MulWide { signed: false } => zip(a, &input(1), |a, b| a * b),
        Op::Cast(op, from, to) => a.map(|x| op.apply(from, to, x)),
        Op::NarrowPair(ty) => {
            let narrow = |x| CastOp::Float.apply(Scalar::F32, ty, x);
            zip(a, &input(1), |low, high| narrow(low) | narrow(high) << ty.bits())
        }
        Op::WidenPair(ty) => {
            let widen = |x| CastOp::Float.apply(ty, Scalar::F16, x);
            a.map(|pair| widen(pair & 0xff) | widen(pair >> 8) << 16)
        }
        Op::Pack => {
            let half = if registers.class(inst.outputs[0]) == RegClass::B64 { 32 } else { 16 };
            zip(a, &input(1), |low, high| low | high << half)
        }
        op => unreachable!("`{op}` depends on more than its inputs"),
    }
}

pub fn shuffle(mode: ShuffleMode, inst: &Inst, registers: &mut Registers) {
    let lanes = registers.parts * LANES;
    let read = |lane: usize| {
        let chosen = registers.lane(inst.inputs[1], lane) as usize % lanes;
        registers.lane(inst.inputs[0], if mode == ShuffleMode::Index { chosen } else { lane ^ chosen })
    };
    let values: SmallVec<[u64; 64]> = (0..lanes).map(read).collect();
    registers.get_mut(inst.outputs[0]).copy_from_slice(&values);
}
