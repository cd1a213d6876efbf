//! The tile IR's elementwise operations in every type, from the few types that the hardware computes in.

use std::cmp::Ordering;

use smalti_num::{BinaryOp, CastOp, CompareOp, Scalar, UnaryOp};
use smalti_simt::{Op, Operand, RegClass};

use super::{Code, imm};
use Operand::Imm;
use Scalar::*;

pub(super) fn real(ty: Scalar, value: f64) -> Operand {
    Imm(ty.from_f64(value))
}

fn integer_of(bits: u32) -> Scalar {
    [I1, I8, I16, I32].into_iter().find(|int| int.bits() == bits).unwrap_or(I64)
}

fn integer_in(class: RegClass) -> Scalar {
    [I1, I16, I32].into_iter().find(|&int| RegClass::of(int) == class).unwrap_or(I64)
}

impl Code {
    /// One element of an elementwise operation with operands of these types.
    pub fn elementwise(&mut self, op: &smalti_ir::Op, types: &[Scalar], result: Scalar, args: &[Operand]) -> Operand {
        use smalti_ir::Op as Tile;
        match *op {
            Tile::Unary(op) => self.unary(op, result, args[0]),
            Tile::Binary(op) => self.binary(op, result, args[0], args[1]),
            Tile::Compare(op) => self.compare(op, types[0], args[0], args[1]),
            Tile::Cast(op) => self.cast(op, types[0], result, args[0]),
            Tile::Select => self.select(RegClass::of(result), args[0], args[1], args[2]),
            Tile::Fma => self.pure(Op::Fma(result), args, RegClass::of(result)),
            Tile::Offset { stride } => self.offset(args[0], types[1], args[1], stride),
            Tile::MultipleOf(_) | Tile::Contiguous(_) => args[0],
            _ => unreachable!("{op:?} is not elementwise"),
        }
    }

    pub(super) fn unary(&mut self, op: UnaryOp, ty: Scalar, x: Operand) -> Operand {
        match (op, ty, x) {
            (_, _, Imm(bits)) => Imm(op.apply(ty, bits)),
            (UnaryOp::Exp, ..) => {
                let scaled = self.binary(BinaryOp::FMul, ty, x, real(ty, std::f64::consts::LOG2_E));
                self.unary(UnaryOp::Exp2, ty, scaled)
            }
            (_, I32 | I64 | F32 | F64, _) => self.pure(Op::Unary(op, ty), &[x], RegClass::of(ty)),
            (UnaryOp::FAbs, ..) => self.bits16(BinaryOp::And, x, imm(0x7fff)),
            (UnaryOp::FNeg, ..) => self.bits16(BinaryOp::Xor, x, imm(0x8000)),
            _ => {
                let wide = self.extend(true, ty, x);
                let wide = self.unary(op, I32, wide);
                self.truncate(ty, wide)
            }
        }
    }

    pub fn binary(&mut self, op: BinaryOp, ty: Scalar, a: Operand, b: Operand) -> Operand {
        use BinaryOp::*;
        match (op, ty) {
            (Shl | LShr | AShr, I64) => {
                let count = self.int(UMin, I64, b, Imm(64));
                let count = self.narrow(count);
                self.int(op, ty, a, count)
            }
            (_, I32 | I64) => self.int(op, ty, a, b),
            (And | Or | Xor, I1) => self.logic(op, a, b),
            (And | Or | Xor, _) => self.bits16(op, a, b),
            (_, I1 | I8 | I16) => {
                let signed = matches!(op, SDiv | SRem | SMin | SMax | AShr);
                let (a, b) = (self.extend(signed, ty, a), self.extend(signed && op != AShr, ty, b));
                let wide = self.int(op, I32, a, b);
                self.truncate(ty, wide)
            }
            (FRem, _) => {
                let [a, b] = [a, b].map(|x| self.float_cast(ty, F64, x));
                let remainder = self.float_remainder(a, b, if ty == F64 { 44 } else { 6 });
                self.float_cast(F64, ty, remainder)
            }
            (FAdd | FSub | FMul, _) if !self.has(Op::Binary(op, ty)) => self.through_fma(op, ty, a, b),
            (FAdd | FSub | FMul, _) | (_, F32 | F64) => self.pure(Op::Binary(op, ty), &[a, b], RegClass::of(ty)),
            _ => {
                let [a, b] = [a, b].map(|x| self.float_cast(ty, F32, x));
                let wide = self.binary(op, F32, a, b);
                self.float_cast(F32, ty, wide)
            }
        }
    }

    /// C's `fmod` of F64, by long division in `digits` + 1 digits of 48 bits. Each step is exact.
    fn float_remainder(&mut self, a: Operand, b: Operand, digits: i32) -> Operand {
        let (magnitude, divisor) = (self.unary(UnaryOp::FAbs, F64, a), self.unary(UnaryOp::FAbs, F64, b));
        let rest = self.copy(RegClass::B64, magnitude);
        // The digit's weight is the cube of this, which may be too large for an F64 where the product is not.
        let root = self.copy(RegClass::B64, real(F64, 2f64.powi(16 * digits)));
        self.open();
        let (before, weight) = (Operand::Reg(rest), Operand::Reg(root));
        let step = (0..3).fold(divisor, |step, _| self.binary(BinaryOp::FMul, F64, step, weight));
        let quotient = self.binary(BinaryOp::FDivExact, F64, before, step);
        let quotient = self.unary(UnaryOp::Floor, F64, quotient);
        let negated = self.unary(UnaryOp::FNeg, F64, quotient);
        let after = self.pure(Op::Fma(F64), &[negated, step, before], RegClass::B64);
        // The quotient may have been rounded up to a whole number.
        let overshot = self.test(CompareOp::FLt, F64, after, Imm(0));
        let restored = self.binary(BinaryOp::FAdd, F64, after, step);
        let after = self.select(RegClass::B64, overshot, restored, after);
        let is_small = self.test(CompareOp::FLt, F64, before, step);
        let after = self.select(RegClass::B64, is_small, before, after);
        let next_root = self.binary(BinaryOp::FMul, F64, weight, real(F64, 2f64.powi(-16)));
        let more = self.test(CompareOp::FLe, F64, real(F64, 1.0), next_root);
        self.assign_all(&[rest, root], &[after, next_root]);
        self.close_loop(more);
        let sign = self.int(BinaryOp::And, I64, a, Imm(1 << 63));
        self.int(BinaryOp::Or, I64, Operand::Reg(rest), sign)
    }

    fn compare(&mut self, op: CompareOp, ty: Scalar, a: Operand, b: Operand) -> Operand {
        let (ty, [a, b]) = match ty {
            I32 | I64 | F32 | F64 => (ty, [a, b]),
            Ptr => (I64, [a, b]),
            I1 | I8 | I16 => (I32, [a, b].map(|x| self.extend(matches!(op, CompareOp::SLt | CompareOp::SLe), ty, x))),
            _ => (F32, [a, b].map(|x| self.float_cast(ty, F32, x))),
        };
        self.test(op, ty, a, b)
    }

    pub fn cast(&mut self, op: CastOp, from: Scalar, to: Scalar, x: Operand) -> Operand {
        if let Imm(bits) = x {
            return Imm(op.apply(from, to, bits));
        }
        match op {
            CastOp::Bitcast => x,
            CastOp::Truncate => {
                let low = if from == I64 { self.narrow(x) } else { self.extend(false, from, x) };
                self.truncate(to, low)
            }
            CastOp::SignExtend | CastOp::ZeroExtend => {
                let word = self.extend(op == CastOp::SignExtend, from, x);
                if to == I64 { self.widen(op == CastOp::SignExtend, word) } else { self.truncate(to, word) }
            }
            CastOp::Float => self.float_cast(from, to, x),
            CastOp::FloatTowardZero => self.convert(op, from, to, x),
            CastOp::FloatToSigned | CastOp::FloatToUnsigned => {
                let (float, int) = (if from == F64 { F64 } else { F32 }, if to == I64 { I64 } else { I32 });
                let x = self.float_cast(from, float, x);
                let whole = self.convert(op, float, int, x);
                self.truncate(to, whole)
            }
            CastOp::SignedToFloat | CastOp::UnsignedToFloat => {
                let int = if from == I64 { I64 } else { I32 };
                let x = self.extend(op == CastOp::SignedToFloat, from, x);
                // Rounding to F32 first would round twice, where the integer has more than 24 bits.
                let is_long = from.bits() > 16 && self.ones(x) >= 1 << 24;
                let float = if to == F64 || to == BF16 && is_long { F64 } else { F32 };
                let real = self.convert(op, int, float, x);
                self.float_cast(float, to, real)
            }
        }
    }

    fn convert(&mut self, op: CastOp, from: Scalar, to: Scalar, x: Operand) -> Operand {
        match x {
            Imm(bits) => Imm(op.apply(from, to, bits)),
            _ => self.pure(Op::Cast(op, from, to), &[x], RegClass::of(to)),
        }
    }

    /// An integer narrower than 32 bits as an I32; any other as it is.
    pub fn extend(&mut self, signed: bool, from: Scalar, x: Operand) -> Operand {
        match from {
            I1 => self.select(RegClass::B32, x, imm(if signed { u32::MAX } else { 1 }), imm(0)),
            I16 if signed => self.convert(CastOp::SignExtend, I16, I32, x),
            I8 if signed => {
                let word = self.extend(false, I8, x);
                let top = self.int(BinaryOp::Shl, I32, word, imm(24));
                self.int(BinaryOp::AShr, I32, top, imm(24))
            }
            I8 | I16 => {
                let word = self.convert(CastOp::ZeroExtend, I16, I32, x);
                self.within(word, from.truncate(self.ones(x)))
            }
            _ => x,
        }
    }

    /// The bits of a value, extended or cut to fill a register of class `to`.
    pub fn resize(&mut self, signed: bool, from: Scalar, to: RegClass, x: Operand) -> Operand {
        self.resize_integer(signed, integer_of(from.bits()), integer_in(to), x)
    }

    /// The low bits of a register of class `from`, or all of them extended, as a value.
    pub fn reinterpret(&mut self, from: RegClass, to: Scalar, x: Operand) -> Operand {
        self.resize_integer(false, integer_in(from), integer_of(to.bits()), x)
    }

    fn resize_integer(&mut self, signed: bool, from: Scalar, to: Scalar, x: Operand) -> Operand {
        match from.bits().cmp(&to.bits()) {
            Ordering::Equal => x,
            Ordering::Greater => self.cast(CastOp::Truncate, from, to, x),
            Ordering::Less => self.cast(if signed { CastOp::SignExtend } else { CastOp::ZeroExtend }, from, to, x),
        }
    }

    /// An I32 as a narrower integer; any other as it is.
    pub fn truncate(&mut self, to: Scalar, x: Operand) -> Operand {
        match to {
            I1 => {
                let bit = self.int(BinaryOp::And, I32, x, imm(1));
                self.equals(bit, 1)
            }
            I8 | I16 => {
                let low = if to == I8 { self.int(BinaryOp::And, I32, x, imm(0xff)) } else { x };
                self.convert(CastOp::Truncate, I32, I16, low)
            }
            _ => x,
        }
    }

    pub fn float_cast(&mut self, from: Scalar, to: Scalar, x: Operand) -> Operand {
        if from == to {
            return x;
        }
        match (from, to, x) {
            (_, _, Imm(bits)) => Imm(CastOp::Float.apply(from, to, bits)),
            (F8E4M3 | F8E5M2, ..) => {
                let half = self.widen_fp8(from, x);
                self.float_cast(F16, to, half)
            }
            (F8E4M3Fnuz | F8E5M2Fnuz, ..) => {
                let single = self.widen_fnuz(from, x);
                self.float_cast(F32, to, single)
            }
            (F32, ..) if to.is_fp8() && !self.has(Op::NarrowPair(to)) => self.narrow_to_fp8_by_bits(to, x),
            (F32, F8E4M3 | F8E5M2, _) => self.pure(Op::NarrowPair(to), &[x, Imm(0)], RegClass::B16),
            (F64, ..) if to.is_fp8() || !self.has(Op::Cast(CastOp::Float, from, to)) => {
                // Rounding to odd keeps what the second rounding needs to know.
                let below = self.convert(CastOp::FloatTowardZero, F64, F32, x);
                let back = self.float_cast(F32, F64, below);
                let inexact = self.test(CompareOp::FNe, F64, back, x);
                let sticky = self.extend(false, I1, inexact);
                let odd = self.int(BinaryOp::Or, I32, below, sticky);
                self.float_cast(F32, to, odd)
            }
            (BF16, F32, _) => match self.half_of(x) {
                Some((word, 0)) => self.pure(Op::Binary(BinaryOp::Shl, I32), &[word, imm(16)], RegClass::B32),
                Some((word, _)) => self.pure(Op::Binary(BinaryOp::And, I32), &[word, imm(!0xffff)], RegClass::B32),
                None => self.convert(CastOp::Float, from, to, x),
            },
            (F32 | F64, ..) | (_, F32, _) => self.convert(CastOp::Float, from, to, x),
            _ => {
                let single = self.float_cast(from, F32, x);
                self.float_cast(F32, to, single)
            }
        }
    }
}
