//! Dots on the cards that have no WGMMA. Each warp does its 16 rows of a slab with `ldmatrix` and `mma.sync`, so
//! operands lie in shared memory, and results in registers, exactly as they do on Hopper.

use std::ops::Range;

use smalti_ir::{Inst, Scalar};
use smalti_simt::{self as simt, Operand, Reg, RegClass, Space};

use super::Lower;
use super::operands::{Input, Resident};
use crate::code::{TRUE, Words, imm};
use crate::plan::mma::{GROUP_WARPS, SLAB_ROWS, STEP_BYTES};

impl Lower<'_> {
    pub(super) fn issue_mmas(
        &mut self,
        dot: Inst,
        [a, b]: &[Input; 2],
        slabs: Range<u32>,
        into: &[Reg],
        overwrites: bool,
    ) {
        let (data, mma) = (&self.func[dot], &self.plan.dots[&dot]);
        let types = [0, 1].map(|side| self.func.ty(data.args[side]).elem);
        let Input::Shared(b) = b else { unreachable!("only the left operand stays in registers") };
        let [top, left] = self.group_origin(mma);
        let warp = self.code.quotient(self.thread, self.plan.team.lanes);
        let warp = self.code.remainder(warp, GROUP_WARPS);
        let top = self.code.scale_add(warp, 16, top);
        let depth = STEP_BYTES / types[0].bytes();
        let steps = mma.shape.k / depth;

        if overwrites {
            into.iter().for_each(|&sum| self.code.assign(sum, imm(0)));
        }
        for step in 0..steps {
            let mut rows_of = |slab: u32| match a {
                Input::Fragments(words) => words[4 * (slab * steps + step) as usize..][..4].to_vec(),
                Input::Shared(a) => {
                    let first = self.code.add(top, imm(slab * SLAB_ROWS));
                    self.load_blocks(a, 0, first, step * depth, 4)
                }
            };
            let rows: Vec<Vec<Operand>> = slabs.clone().map(&mut rows_of).collect();
            for column in (0..mma.columns).step_by(16) {
                let first = self.code.add(left, imm(column));
                let columns = self.load_blocks(b, 1, first, step * depth, (mma.columns - column).min(16) / 4);
                for (rows, sums) in rows.iter().zip(into.chunks(mma.columns as usize / 2)) {
                    for (columns, sums) in columns.chunks(2).zip(sums[column as usize / 2..].chunks(4)) {
                        self.mma(types, [rows, columns], sums);
                    }
                }
            }
        }
    }

    /// Loads `count` blocks of 8 lines by 16 bytes of K, in the order in which `mma.sync` takes operand `side`.
    fn load_blocks(&mut self, from: &Resident, side: usize, line: Operand, k: u32, count: u32) -> Vec<Operand> {
        let lane = self.code.remainder(self.thread, 8 * count);
        let (row, block) = (self.code.remainder(lane, 8), self.code.quotient(lane, 8));
        let digits = [self.code.remainder(block, 2), self.code.quotient(block, 2)];
        let line = self.code.scale_add(digits[side], 8, line);
        let k = self.code.scale_add(digits[1 - side], 16 / from.panels.elem.bytes(), imm(k));
        let (first_row, column) = if from.is_transposed { (k, line) } else { (line, k) };
        let row = self.code.add(first_row, row);
        let address = from.panels.address_of(self.code, from.address, row, column);
        let (address, offset) = self.code.displaced(Space::Shared, address);
        let words: Vec<Reg> = (0..count).map(|_| self.code.variable(RegClass::B32)).collect();
        self.code.emit(TRUE, simt::Op::LoadMatrix { offset, transposes: from.is_transposed }, &words, &[address]);
        words.into_iter().map(Operand::Reg).collect()
    }

    fn mma(&mut self, [a, b]: [Scalar; 2], fragments: [&[Operand]; 2], sums: &[Reg]) {
        if self.code.has(simt::Op::Mma { a, b }) {
            let inputs: Words = fragments.concat().into_iter().chain(sums.iter().copied().map(Operand::Reg)).collect();
            return self.code.emit(TRUE, simt::Op::Mma { a, b }, sums, &inputs);
        }
        // FP8 goes as F16, in two halves. Both operands pick the same places along K for each.
        for half in [0..2, 2..4] {
            let [rows, columns] = [(a, fragments[0]), (b, fragments[1])].map(|(ty, words)| {
                let mut widen = |&word: &Operand| {
                    let bytes = self.code.unpack(ty, 4, &[word]);
                    let pair: Words =
                        bytes[half.clone()].iter().map(|&x| self.code.float_cast(ty, Scalar::F16, x)).collect();
                    self.code.pack(Scalar::F16, &pair)[0]
                };
                words.iter().map(&mut widen).collect::<Words>()
            });
            self.mma([Scalar::F16; 2], [&rows, &columns], sums);
        }
    }
}
