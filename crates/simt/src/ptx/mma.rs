//! The tensor cores' instructions.

use std::fmt::{self, Display};

use smalti_num::Scalar;

use super::Printer;
use super::operand::Type;
use crate::{Inst, Operand, RegClass, Wgmma};

/// Of the sums, and of both operands.
fn types(a: Scalar, b: Scalar) -> impl Display {
    fmt::from_fn(move |f| match a {
        Scalar::I8 => f.write_str("s32.s8.s8"),
        Scalar::F32 => f.write_str("f32.tf32.tf32"),
        _ => write!(f, "f32.{}.{}", Type::Float(a), Type::Float(b)),
    })
}

impl Printer<'_> {
    pub(super) fn mma(&mut self, a: Scalar, b: Scalar, inst: &Inst) {
        let [left, right, addends] = [0..4, 4..6, 6..10].map(|part| self.registers(&inst.inputs[part], RegClass::B32));
        let (sums, k, types) = (self.outputs(inst), 32 / a.bytes(), types(a, b));
        let sum = if a == Scalar::I8 { "s32" } else { "f32" };
        emit!(
            self,
            "mma.sync.aligned.m16n8k{k}.row.col.{types}.{sum} {{{sums}}}, {{{left}}}, {{{right}}}, {{{addends}}}"
        );
    }

    pub(super) fn wgmma(&mut self, mma: Wgmma, inst: &Inst) {
        let a_in_registers = inst.inputs.len() > 3;
        let (keep, b) = (self.value(inst.inputs[0], Type::Pred), self.value(inst.inputs[1], Type::Bits(64)));
        let a = self.registers(&inst.inputs[2..], if a_in_registers { RegClass::B32 } else { RegClass::B64 });
        if a_in_registers && inst.inputs[2..].iter().any(|input| matches!(input, Operand::Imm(_))) {
            // The fragment was written just now, after the kernel's own fence.
            emit!(self, "wgmma.fence.sync.aligned");
        }
        let accumulators = self.outputs(inst);
        let types = types(mma.a, mma.b);
        // Floats take a sign for each operand; 16-bit floats also a transposition for each that is in shared memory.
        let (a_transposed, b_transposed) = (u8::from(mma.a_transposed), u8::from(mma.b_transposed));
        let modifiers = fmt::from_fn(|f| match mma.a {
            Scalar::I8 => Ok(()),
            Scalar::F16 | Scalar::BF16 if a_in_registers => write!(f, ", 1, 1, {b_transposed}"),
            Scalar::F16 | Scalar::BF16 => write!(f, ", 1, 1, {a_transposed}, {b_transposed}"),
            _ => f.write_str(", 1, 1"),
        });
        let (n, k, a) = (mma.n, mma.k(), a.vector());
        emit!(self, "wgmma.mma_async.sync.aligned.m64n{n}k{k}.{types} {{{accumulators}}}, {a}, {b}, {keep}{modifiers}");
    }
}
