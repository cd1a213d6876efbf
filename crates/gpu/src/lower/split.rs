//! The exchange of partial sums between the blocks that [split](crate::plan::split) a loop.
//!
//! A thread's registers fall into one share for each block. It sends each share to the same thread of that block, and
//! adds up what it receives in the order of the senders' ranks, so every run gives the same bits.

use smalti_ir::{BinaryOp, Inst, Scalar};
use smalti_simt::{self as simt, Operand, Reg, RegClass, Space, Special};

use super::Lower;
use crate::code::{TRUE, imm, plain};
use crate::layout::Layout;
use crate::plan::split::{PARCEL, Split};

const PARCEL_BYTES: u32 = 4 * PARCEL as u32;

impl<'a> Lower<'a> {
    pub(super) fn cluster_rank(&mut self) -> Operand {
        let rank = self.code.pure(simt::Op::Special(Special::ClusterRank), &[], RegClass::B32);
        self.code.within(rank, u64::from(self.plan.cluster().next_power_of_two()) - 1)
    }

    pub(super) fn split_of(&self, inst: Inst) -> Option<&'a Split> {
        self.plan.split.as_ref().filter(|split| split.sum == inst)
    }

    /// The start and the step of this block's trips.
    pub(super) fn own_trips(&mut self, split: &Split, ty: Scalar, start: Operand, step: Operand) -> [Operand; 2] {
        let rank = self.cluster_rank();
        let rank = if ty == Scalar::I64 { self.code.widen(false, rank) } else { rank };
        let [skipped, stride] = [rank, imm(split.blocks)].map(|trips| self.code.int(BinaryOp::Mul, ty, trips, step));
        [self.code.int(BinaryOp::Add, ty, start, skipped), stride]
    }

    /// Only the first block starts from the sum's initial value.
    pub(super) fn zero_unless_first(&mut self, variables: &[Reg]) {
        let rank = self.cluster_rank();
        let is_first = self.code.equals(rank, 0);
        let is_other = self.code.not(is_first);
        variables.iter().for_each(|&variable| self.code.emit(is_other, simt::Op::Move, &[variable], &[imm(0)]));
    }

    /// Afterwards every share of the sum's registers holds the totals of this block's own.
    pub(super) fn exchange_sums(&mut self, split: &Split) {
        let sum = self.func[split.sum].results[0];
        let (layout, elem, team) = (self.home(sum), self.func.ty(sum).elem, self.plan.team);
        let (mut partial, share) = (self.registers(sum, &layout).to_vec(), split.share(&layout));
        partial.resize(share * split.blocks as usize, imm(0));
        // The inbox has a row for each parcel of each sender, and a column for each thread.
        let row_bytes = team.threads() * PARCEL_BYTES;
        let sender_bytes = (share / PARCEL) as u32 * row_bytes;
        let [inbox, filled, emptied] =
            [self.memory.inbox, self.memory.inbox_barriers, self.memory.inbox_barriers + 8].map(|at| self.shared(at));
        let (column, rank) = (self.code.scale_add(self.thread, PARCEL_BYTES, inbox), self.cluster_rank());

        let parity = Operand::Reg(self.code.copy(RegClass::B32, Operand::Reg(self.staging_parity)));
        let flipped = self.code.int(BinaryOp::Xor, Scalar::I32, parity, imm(1));
        self.code.assign(self.staging_parity, flipped);
        self.code.effect(simt::Op::MbarrierWait, &[emptied, parity]);
        let leads = self.code.equals(self.thread, 0);
        self.code.emit(leads, simt::Op::MbarrierArriveExpect, &[], &[filled, imm(split.blocks * sender_bytes)]);
        let place = self.code.scale_add(rank, sender_bytes, column);
        for (receiver, registers) in (0..).zip(partial.chunks(share)) {
            for (row, parcel) in (0..).zip(registers.chunks(PARCEL)) {
                let store = simt::Op::StoreRemote { offset: row * row_bytes as i32 };
                self.code.effect(store, &[&[place, filled, imm(receiver)], parcel].concat());
            }
        }
        self.code.effect(simt::Op::MbarrierWait, &[filled, flipped]);

        let mut totals: Vec<Operand> = Vec::new();
        let addition = if elem.is_float() { BinaryOp::FAdd } else { BinaryOp::Add };
        for row in 0..split.blocks * sender_bytes / row_bytes {
            let address = self.code.add(column, imm(row * row_bytes));
            let parcel = self.code.load(plain(Space::Shared), TRUE, elem, address, &[imm(0); PARCEL]);
            for (number, term) in (row as usize * PARCEL..).zip(parcel) {
                if number < share {
                    totals.push(term);
                } else {
                    totals[number % share] = self.code.binary(addition, elem, totals[number % share], term);
                }
            }
        }
        // As when a ring's slot is released, the next copies must not overtake the reads.
        self.code.effect(simt::Op::FenceAsyncProxy, &[]);
        self.arrive_everywhere(emptied, TRUE);
        self.bound[sum] = Some(totals.into_iter().cycle().take(layout.len()).collect());
    }

    /// Whether this block has the total for register `number` of the sum's layout.
    pub(super) fn has_total(&mut self, layout: &Layout, number: usize) -> Operand {
        let Some(split) = &self.plan.split else { return TRUE };
        let rank = self.cluster_rank();
        self.code.equals(rank, (number / split.share(layout)) as u32)
    }
}
