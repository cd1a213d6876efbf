//! Constant folding and identities of elementwise operations. None changes a float result, a NaN's payload aside.

use smallvec::SmallVec;
use smalti_ir::{BinaryOp, CastOp, CompareOp, Op, Scalar, Type, Value};

use super::Simplifier;

impl Simplifier<'_> {
    pub(super) fn fold(&mut self, op: &Op, args: &[Value], ty: &Type) -> Option<Value> {
        let constants: SmallVec<[Option<u64>; 3]> = args.iter().map(|&arg| self.func.constant(arg)).collect();
        let operand = self.func.ty(args[0]).elem;
        let bits = match (op, &constants[..]) {
            (Op::Unary(op), &[Some(x)]) => op.apply(operand, x),
            (Op::Binary(op), &[Some(a), Some(b)]) => op.apply(operand, a, b),
            (Op::Compare(op), &[Some(a), Some(b)]) => op.apply(operand, a, b).into(),
            (Op::Cast(op), &[Some(x)]) => op.apply(operand, ty.elem, x),
            (Op::Fma, &[Some(a), Some(b), Some(c)]) => smalti_num::fma(operand, a, b, c),

            (Op::Binary(op), [Some(_), None]) if op.is_commutative() => {
                return Some(self.binary(*op, args[1], args[0]));
            }
            (Op::Binary(op), &[_, Some(bits)]) => return self.with_constant(*op, args[0], args[1], bits, ty),
            (Op::Binary(op), _) => return self.with_itself(*op, args[0], args[1], ty),
            (Op::Compare(op), _) => return self.compare(*op, args[0], args[1], ty),
            (Op::Cast(op), _) => return self.cast(*op, args[0], ty),
            (Op::Select, [Some(0), ..]) => return Some(args[2]),
            (Op::Select, [Some(_), ..]) => return Some(args[1]),
            (Op::Select, _) if args[1] == args[2] => return Some(args[1]),
            (Op::Select, [_, Some(1), Some(0)]) if ty.elem == Scalar::I1 => return Some(args[0]),
            (Op::Offset { .. }, [_, Some(0)]) | (Op::MultipleOf(_) | Op::Contiguous(_), [Some(_)]) => {
                return Some(args[0]);
            }
            _ => return None,
        };
        Some(self.constant(ty, bits))
    }

    fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        self.emit(Op::Binary(op), &[a, b], self.func.ty(a).clone())
    }

    fn binary_constant(&mut self, op: BinaryOp, x: Value, bits: u64) -> Value {
        let constant = self.constant(&self.func.ty(x).clone(), bits);
        self.binary(op, x, constant)
    }

    /// `x op constant`, where the constant has the pattern `bits`.
    fn with_constant(&mut self, op: BinaryOp, x: Value, constant: Value, bits: u64, ty: &Type) -> Option<Value> {
        use BinaryOp::*;
        let (elem, ones) = (ty.elem, ty.elem.truncate(u64::MAX));
        Some(match op {
            Add | Or | Xor | Shl | LShr | AShr | FSub if bits == 0 => x,
            Mul | SDiv | UDiv if bits == 1 => x,
            And if bits == ones => x,
            Mul | And if bits == 0 => constant,
            Or if bits == ones => constant,
            SRem | URem if bits == 1 => self.constant(ty, 0),
            Sub => self.binary_constant(Add, x, bits.wrapping_neg()),
            FAdd if bits == elem.from_f64(-0.0) => x,
            FMul | FDiv | FDivExact if bits == elem.from_f64(1.0) => x,
            Add | Mul | And | Or | Xor => {
                let (_, inner) = self.made_by(x).filter(|(inner, _)| *inner == Op::Binary(op))?;
                self.binary_constant(op, inner[0], op.apply(elem, self.func.constant(inner[1])?, bits))
            }
            _ => return None,
        })
    }

    /// `a op b`, where `b` is `a` or a term of it.
    fn with_itself(&mut self, op: BinaryOp, a: Value, b: Value, ty: &Type) -> Option<Value> {
        use BinaryOp::*;
        match (op, self.made_by(a)) {
            (Sub | Xor, _) if a == b => Some(self.constant(ty, 0)),
            (And | Or | SMin | SMax | UMin | UMax, _) if a == b => Some(a),
            (Sub, Some((Op::Binary(Add), terms))) => terms.iter().position(|&term| term == b).map(|at| terms[1 - at]),
            _ => None,
        }
    }

    fn compare(&mut self, op: CompareOp, a: Value, b: Value, ty: &Type) -> Option<Value> {
        use CompareOp::*;
        match op {
            Eq | SLe | ULe if a == b => Some(self.constant(ty, 1)),
            Ne | SLt | ULt if a == b => Some(self.constant(ty, 0)),
            Ne if self.func.constant(b) == Some(0) => {
                let tested = match self.made_by(a) {
                    Some((Op::Cast(CastOp::ZeroExtend | CastOp::SignExtend), inner)) => inner[0],
                    _ => a,
                };
                (self.func.ty(tested) == ty).then_some(tested)
            }
            _ => None,
        }
    }

    fn cast(&mut self, op: CastOp, x: Value, ty: &Type) -> Option<Value> {
        use CastOp::*;
        let middle = self.func.ty(x).elem;
        if middle == ty.elem {
            return Some(x);
        }
        let (Op::Cast(first), inner) = self.made_by(x)? else { return None };
        let source = self.func.ty(inner[0]).elem;
        let direct = match (first, op) {
            (SignExtend | ZeroExtend, Truncate) if source == ty.elem => return Some(inner[0]),
            // Not for FP8, whose infinity would saturate on the way back.
            (Float, Float) if source == ty.elem && source.bits() < middle.bits() && !source.is_fp8() => {
                return Some(inner[0]);
            }
            (SignExtend | ZeroExtend, Truncate) if source.bits() > ty.elem.bits() => Truncate,
            (SignExtend | ZeroExtend, Truncate | SignExtend) => first,
            // A round trip through an integer is how a kernel leaves its argument's array.
            (Bitcast, Bitcast) if ty.elem == Scalar::Ptr => return None,
            (Bitcast | Truncate | ZeroExtend, _) if first == op => first,
            _ => return None,
        };
        Some(self.emit(Op::Cast(direct), &inner, ty.clone()))
    }
}
