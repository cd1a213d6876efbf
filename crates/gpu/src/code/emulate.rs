//! What Hopper does in one instruction, and other cards in several.

use smalti_num::{AtomicOp, BinaryOp, CompareOp, MemoryOrder, MemoryScope, Scalar, UnaryOp};
use smalti_simt::{Op, Operand, RegClass, ShuffleMode, Space};

use super::arithmetic::real;
use super::{Code, imm};
use BinaryOp::*;
use Scalar::*;

/// The bits of the fraction, the exponent's bias and the largest finite value.
fn format_of(fp8: Scalar) -> (u32, u32, f64) {
    match fp8 {
        F8E4M3 => (3, 7, 448.0),
        F8E4M3Fnuz => (3, 8, 240.0),
        F8E5M2Fnuz => (2, 16, 57344.0),
        _ => (2, 15, 57344.0),
    }
}

impl Code {
    /// A sum, difference or product, as a multiply-add that rounds just as they do.
    pub(super) fn through_fma(&mut self, op: BinaryOp, ty: Scalar, a: Operand, b: Operand) -> Operand {
        let inputs = match op {
            FMul => [a, b, real(ty, -0.0)],
            _ => [b, real(ty, if op == FAdd { 1.0 } else { -1.0 }), a],
        };
        self.pure(Op::Fma(ty), &inputs, RegClass::of(ty))
    }

    /// An FP8 as an F16.
    pub(super) fn widen_fp8_by_bits(&mut self, ty: Scalar, byte: Operand) -> Operand {
        let top = self.bits16(Shl, byte, imm(8));
        if ty == F8E5M2 {
            return top;
        }
        let [sign, magnitude] = [0x8000, 0x7f00].map(|mask| self.bits16(And, top, imm(mask)));
        let is_nan = self.test(CompareOp::Eq, I16, magnitude, imm(0x7f00));
        let shifted = self.bits16(LShr, magnitude, imm(1));
        let signed = self.bits16(Or, sign, shifted);
        let rebiased = self.binary(FMul, F16, signed, real(F16, 256.0));
        self.select(RegClass::B16, is_nan, imm(0x7fff), rebiased)
    }

    /// One of AMD's FP8 as an F32.
    pub(super) fn widen_fnuz(&mut self, ty: Scalar, byte: Operand) -> Operand {
        let ((fraction, bias, _), byte) = (format_of(ty), self.extend(false, I8, byte));
        let [sign, magnitude] = [(0x80, 24), (0x7f, 23 - fraction)].map(|(mask, by)| {
            let field = self.int(And, I32, byte, imm(mask));
            self.int(Shl, I32, field, imm(by))
        });
        let (signed, is_nan) = (self.int(Or, I32, sign, magnitude), self.equals(byte, 0x80));
        let rebiased = self.binary(FMul, F32, signed, imm((254 - bias) << 23));
        self.select(RegClass::B32, is_nan, real(F32, f64::NAN), rebiased)
    }

    /// An F32 as an FP8, to nearest even and saturated.
    pub(super) fn narrow_to_fp8_by_bits(&mut self, ty: Scalar, x: Operand) -> Operand {
        let (fraction, bias, largest) = format_of(ty);
        let magnitude = self.unary(UnaryOp::FAbs, F32, x);
        let magnitude = self.binary(FMin, F32, magnitude, real(F32, largest));
        // Adding a power of two whose last place is the result's does the rounding, for subnormals too.
        let exponent = self.int(And, I32, magnitude, imm(0xff << 23));
        let exponent = self.int(UMax, I32, exponent, imm((128 - bias) << 23));
        let large = self.add(exponent, imm((23 - fraction) << 23));
        let sum = self.binary(FAdd, F32, magnitude, large);
        let rounded = self.binary(FSub, F32, sum, large);
        let rebiased = self.binary(FMul, F32, rounded, imm(bias << 23));
        let bits = self.int(LShr, I32, rebiased, imm(23 - fraction));
        let top = self.int(LShr, I32, x, imm(24));
        let mut sign = self.int(And, I32, top, imm(0x80));
        if ty.is_fnuz() {
            let is_zero = self.equals(bits, 0);
            sign = self.select(RegClass::B32, is_zero, imm(0), sign);
        }
        let (signed, is_nan) = (self.int(Or, I32, bits, sign), self.test(CompareOp::FNe, F32, x, x));
        let byte = self.select(RegClass::B32, is_nan, real(ty, f64::NAN), signed);
        self.truncate(I8, byte)
    }

    /// Adds a 16-bit float atomically where `guard` holds, and gives the old value. All lanes of the warp must come.
    pub fn add_by_exchange(
        &mut self,
        ty: Scalar,
        (order, scope): (MemoryOrder, MemoryScope),
        guard: Operand,
        [address, addend]: [Operand; 2],
    ) -> Operand {
        let (seen, is_pending) = (self.copy(RegClass::B16, imm(0)), self.copy(RegClass::Pred, guard));
        self.open();
        let [expected, tries] = [(RegClass::B16, seen), (RegClass::Pred, is_pending)]
            .map(|(class, variable)| Operand::Reg(self.copy(class, Operand::Reg(variable))));
        let (sum, exchange) = (
            self.binary(FAdd, ty, expected, addend),
            Op::Atomic { space: Space::Global, op: AtomicOp::CompareExchange, ty: I16, order, scope },
        );
        self.emit(tries, exchange, &[seen], &[address, expected, sum]);
        let failed = self.test(CompareOp::Ne, I16, Operand::Reg(seen), expected);
        self.assign(is_pending, failed);
        let any_failed = (0..self.architecture.lanes().ilog2()).fold(failed, |any, digit| {
            let other = self.shuffle(ShuffleMode::Butterfly, I1, any, imm(1 << digit));
            self.logic(Or, any, other)
        });
        self.close_loop(any_failed);
        Operand::Reg(seen)
    }
}
