//! The coordinates of TMA copies, and the epilogue that stores accumulators with one.

use smalti_ir::{BinaryOp, CompareOp, Inst, MemoryHints, Scalar};
use smalti_opt::poly::Poly;
use smalti_simt::{self as simt, Operand, RegClass, Space};

use super::{Lower, barrier};
use crate::code::{TRUE, imm, plain};
use crate::launch::OFFSET_BITS;
use crate::panels::Panels;
use crate::plan::memory::STAGING_CHUNK_BYTES;
use crate::plan::mma::{GROUP_THREADS, SLAB_ROWS};
use crate::plan::tma::{FAR, Transfer, Window};
use BinaryOp::*;
use Scalar::I64;

/// Where one tile lies in its tensor map.
pub struct Placement {
    map: Operand,
    /// Along the contiguous axis, and then along the rows if the map has any.
    starts: Vec<Operand>,
    offset: [Operand; 2],
    /// Whether the copy is the access that the kernel asked for.
    pub is_valid: Operand,
}

impl Lower<'_> {
    pub(super) fn tensor_map(&mut self, map: usize) -> Operand {
        self.code.pure(simt::Op::Param((self.func.params.len() + map) as u32), &[], RegClass::B64)
    }

    fn none_negative(&mut self, polys: &[Poly]) -> Operand {
        polys.iter().fold(TRUE, |all, poly| {
            let value = self.evaluate(poly);
            let holds = self.code.test(CompareOp::SLe, I64, imm(0), value);
            self.code.both(all, holds)
        })
    }

    fn window_start(&mut self, window: &Window, element_bytes: u32) -> Operand {
        let start = match window {
            Window::Fixed { start, may_be_negative: false } => self.evaluate(start),
            Window::Fixed { start, may_be_negative: true } => {
                let start = self.evaluate(start);
                self.code.int(SMax, I64, start, Operand::Imm(-FAR as u64))
            }
            Window::Sliding { size, excess, below } => {
                let excess = self.evaluate(excess);
                let excess = self.code.int(And, I64, excess, imm(16 / element_bytes - 1));
                let extent = self.code.int(Add, I64, excess, imm(*size));
                below.iter().fold(imm(0), |start, below| {
                    let below = self.evaluate(below);
                    let shortfall = self.code.int(Sub, I64, extent, below);
                    self.code.int(SMax, I64, start, shortfall)
                })
            }
        };
        self.code.int(SMin, I64, start, Operand::Imm(FAR as u64))
    }

    pub(super) fn place(&mut self, transfer: &Transfer) -> Placement {
        let element_bytes = self.plan.maps[transfer.map].element_bytes;
        let base = self.scalar(self.func[self.func.body].params[transfer.base]);
        let base = self.code.int(And, I64, base, Operand::Imm(!15));
        let mut offset = self.terms(&transfer.origin);
        offset.push(self.code.int(Sub, I64, imm(0), base));
        let mut starts = Vec::new();
        for (window, stride) in &transfer.windows {
            let start = self.window_start(window, element_bytes);
            if matches!(window, Window::Sliding { .. }) {
                let backward = self.evaluate(&-stride.clone());
                offset.push(self.code.int(Mul, I64, start, backward));
            }
            starts.push(self.code.narrow(start));
        }
        let offset = self.code.combine(Add, offset);
        let mut is_valid = self.none_negative(&transfer.tests);
        if transfer.may_be_unaligned {
            let (start, low) = (self.code.scale_add(starts[0], element_bytes, imm(0)), self.code.narrow(offset));
            let either = self.code.int(Or, Scalar::I32, start, low);
            let misalignment = self.code.remainder(either, 16);
            let is_aligned = self.code.equals(misalignment, 0);
            is_valid = self.code.both(is_valid, is_aligned);
        }
        let is_open = self.none_negative(&transfer.gates);
        starts[0] = self.code.select(RegClass::B32, is_open, starts[0], imm(FAR as u32));
        let offset = [4, 4 + OFFSET_BITS].map(|shift| {
            let part = self.code.int(LShr, I64, offset, imm(shift));
            let part = self.code.narrow(part);
            self.code.remainder(part, 1 << OFFSET_BITS)
        });
        Placement { map: self.tensor_map(transfer.map), starts, offset, is_valid }
    }

    /// The map and the coordinates of the box that starts at this row and column of the tile.
    pub(super) fn box_operands(&mut self, placement: &Placement, row: Operand, column: Operand) -> Vec<Operand> {
        let starts = placement.starts.iter().zip([column, row]).map(|(&start, by)| self.code.add(start, by));
        std::iter::once(placement.map).chain(starts).chain(placement.offset).collect()
    }

    /// Each warpgroup writes its part to its own staging area, and one of its threads starts the copies. Nothing
    /// waits for them until the area is needed again, so they overlap the next program.
    pub(super) fn tma_store(&mut self, inst: Inst) {
        let store = &self.plan.stores[&inst];
        let (mma, chunk) = (&store.mma, &store.chunk);
        let regs = self.registers(self.func[inst].args[2], &mma.layout);
        let placement = self.place(&store.transfer);
        let group = self.group();
        let warp_in_group = self.code.remainder(self.warp, GROUP_THREADS / self.plan.team.lanes);
        let (is_first_warp, elected) = (self.code.equals(warp_in_group, 0), self.elected());
        let leads = self.code.both(is_first_warp, elected);
        let is_distinct = if mma.layout.has_copies() { self.code.equals(group, 0) } else { TRUE };
        let copies = self.code.both(leads, is_distinct);
        let meeting = [self.code.add(group, imm(barrier::GROUP)), imm(GROUP_THREADS)];
        let area = self.shared(self.memory.staging);
        let area = self.code.scale_add(group, self.memory.staging_chunks * STAGING_CHUNK_BYTES, area);
        let [top, left] = self.group_origin(mma);

        // The next trip of a loop may store to the same place, and copies land in any order.
        if self.structure.loops_around(inst).next().is_some() {
            self.code.emit(leads, simt::Op::BulkWait { pending: 0, reads_only: false }, &[], &[]);
        }
        self.touch_global(inst);
        self.code.open();
        let chunks: Vec<(u32, &[Operand])> = (0..).zip(regs.chunks(chunk.columns as usize / 2)).collect();
        let chunks_in_slab = mma.columns / chunk.columns;
        for round in chunks.chunks(self.memory.staging_chunks as usize) {
            let places: Vec<Operand> =
                (0..round.len() as u32).map(|n| self.code.add(area, imm(n * STAGING_CHUNK_BYTES))).collect();
            self.code.emit(leads, simt::Op::BulkWait { pending: 0, reads_only: true }, &[], &[]);
            self.code.effect(simt::Op::BarrierSync, &meeting);
            round.iter().zip(&places).for_each(|((_, regs), &place)| self.write_chunk(chunk, place, regs));
            self.code.effect(simt::Op::FenceAsyncProxy, &[]);
            self.code.effect(simt::Op::BarrierSync, &meeting);
            for (&(number, _), &place) in round.iter().zip(&places) {
                let row = self.code.add(top, imm(number / chunks_in_slab * SLAB_ROWS));
                let column = self.code.add(left, imm(number % chunks_in_slab * chunk.columns));
                let mut inputs = vec![place];
                inputs.extend(self.box_operands(&placement, row, column));
                self.code.emit(copies, simt::Op::TensorStore, &[], &inputs);
            }
            self.code.emit(leads, simt::Op::BulkCommit, &[], &[]);
        }
        let by_tma = self.code.close();
        let by_threads = (placement.is_valid != TRUE).then(|| {
            self.code.open();
            self.store_in(inst, MemoryHints::default(), &mma.layout, false);
            self.code.close()
        });
        self.code.branch(placement.is_valid, by_tma, by_threads);
    }

    /// Writes the accumulators of one slab and one panel.
    fn write_chunk(&mut self, chunk: &Panels, place: Operand, regs: &[Operand]) {
        let lane = self.code.remainder(self.thread, self.plan.team.lanes);
        let warp = self.code.quotient(self.thread, self.plan.team.lanes);
        let warp = self.code.remainder(warp, GROUP_THREADS / self.plan.team.lanes);
        if chunk.elem.bytes() == 2 {
            // `stmatrix` takes a 16 x 16 block, and from each lane the address of half of a row.
            let (row, half) = (self.code.remainder(lane, 16), self.code.quotient(lane, 16));
            let row = self.code.scale_add(warp, 16, row);
            for (block, elements) in (0..).zip(regs.chunks(8)) {
                let column = self.code.scale_add(half, 8, imm(16 * block));
                let address = chunk.address_of(self.code, place, row, column);
                let (address, offset) = self.code.displaced(Space::Shared, address);
                let mut inputs = self.code.pack(chunk.elem, elements);
                inputs.insert(0, address);
                self.code.effect(simt::Op::StoreMatrix { offset }, &inputs);
            }
        } else {
            let (row, pair) = (self.code.quotient(lane, 4), self.code.remainder(lane, 4));
            let row = self.code.scale_add(warp, 16, row);
            for (number, elements) in (0..).zip(regs.chunks(2)) {
                let row = self.code.add(row, imm(number % 2 * 8));
                let column = self.code.scale_add(pair, 2, imm(number / 2 * 8));
                let address = chunk.address_of(self.code, place, row, column);
                self.code.store(plain(Space::Shared), TRUE, chunk.elem, address, elements);
            }
        }
    }
}
