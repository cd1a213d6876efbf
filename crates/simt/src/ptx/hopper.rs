//! Barriers, tensor copies and WGMMA.

use std::fmt::{self, Display};

use smalti_num::Scalar;

use super::Printer;
use super::operand::Type;
use crate::{Inst, Op, Operand, RegClass, Wgmma};

impl Printer<'_> {
    pub(super) fn barrier(&mut self, name: &str, inst: &Inst) {
        let inputs = self.values(&inst.inputs, Type::Unsigned(32));
        emit!(self, "bar.{name} {inputs}");
    }

    /// An instruction that takes an mbarrier's address, and perhaps a count.
    pub(super) fn on_mbarrier(&mut self, head: &str, inst: &Inst) {
        let address = self.shared_address(inst.inputs[0], 0);
        match inst.inputs.get(1).map(|&count| self.word(count)) {
            Some(count) => emit!(self, "{head} {address}, {count}"),
            None => emit!(self, "{head} {address}"),
        }
    }

    pub(super) fn arrive_remote(&mut self, inst: &Inst) {
        let (local, rank) = (self.register(inst.inputs[0], RegClass::B32), self.word(inst.inputs[1]));
        let remote = self.names.fresh(RegClass::B32);
        emit!(self, "mapa.shared::cluster.u32 {remote}, {local}, {rank}");
        emit!(self, "mbarrier.arrive.shared::cluster.b64 _, [{remote}]");
    }

    pub(super) fn mbarrier_wait(&mut self, inst: &Inst) {
        let (address, parity) = (self.shared_address(inst.inputs[0], 0), self.word(inst.inputs[1]));
        let skip = self.guard.take().map(|guard| {
            let skip = self.new_label();
            emit!(self, "@!{guard} bra {skip}");
            skip
        });
        let (retry, done) = (self.new_label(), self.names.fresh(RegClass::Pred));
        self.place(retry);
        emit!(self, "mbarrier.try_wait.parity.shared.b64 {done}, {address}, {parity}");
        emit!(self, "@!{done} bra {retry}");
        if let Some(skip) = skip {
            self.place(skip);
        }
    }

    /// The rank, and the operand, of a map followed by its coordinates.
    fn tensor(&mut self, inputs: &[Operand]) -> (usize, impl Display + use<>) {
        let (map, coordinates) = (self.register(inputs[0], RegClass::B64), self.values(&inputs[1..], Type::Signed(32)));
        (inputs.len() - 1, fmt::from_fn(move |f| write!(f, "[{map}, {{{coordinates}}}]")))
    }

    pub(super) fn tensor_load(&mut self, inst: &Inst) {
        const KIND: &str = "shared::cluster.global.mbarrier::complete_tx::bytes";
        let (tile, mbarrier) = (self.shared_address(inst.inputs[0], 0), self.shared_address(inst.inputs[1], 0));
        if inst.op == Op::TensorLoadMulticast {
            let (mask, (rank, tensor)) = (self.register(inst.inputs[2], RegClass::B16), self.tensor(&inst.inputs[3..]));
            emit!(self, "cp.async.bulk.tensor.{rank}d.{KIND}.multicast::cluster {tile}, {tensor}, {mbarrier}, {mask}");
        } else {
            let (rank, tensor) = self.tensor(&inst.inputs[2..]);
            emit!(self, "cp.async.bulk.tensor.{rank}d.{KIND} {tile}, {tensor}, {mbarrier}");
        }
    }

    pub(super) fn tensor_store(&mut self, inst: &Inst) {
        let (tile, (rank, tensor)) = (self.shared_address(inst.inputs[0], 0), self.tensor(&inst.inputs[1..]));
        emit!(self, "cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group {tensor}, {tile}");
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
        let types = fmt::from_fn(|f| match mma.a {
            Scalar::I8 => f.write_str("s32.s8.s8"),
            Scalar::F32 => f.write_str("f32.tf32.tf32"),
            _ => write!(f, "f32.{}.{}", Type::Float(mma.a), Type::Float(mma.b)),
        });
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
