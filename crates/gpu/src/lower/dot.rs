//! The dots that tensor cores cannot do: both operands go to shared memory, and a loop over K multiplies and adds.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smalti_ir::{BinaryOp, CastOp, Inst, Scalar, Type, Value};
use smalti_simt::{self as simt, Operand, Reg, RegClass, Space};

use super::Lower;
use crate::code::{Code, TRUE, Words, imm, plain};
use crate::layout::row_major;

impl Lower<'_> {
    pub(super) fn plain_dot(&mut self, inst: Inst) {
        let (func, data) = (self.func, &self.func[inst]);
        let (layout, class) = (self.home(data.results[0]), RegClass::of(func.ty(data.results[0]).elem));
        let initial = self.registers(data.args[2], &layout);
        let sums: Vec<Reg> = initial.iter().map(|&value| self.code.copy(class, value)).collect();

        let k_axes = [layout.shape.len() - 1, layout.shape.len() - 2];
        let mut parts = [0, 1].map(|side| func.ty(data.args[side]).clone());
        let depth = parts[0].shape[k_axes[0]];
        let bytes = |ty: &Type| ty.elements() * ty.elem.bytes() as usize;
        // A part keeps whole runs of 16 elements.
        while parts.iter().map(bytes).sum::<usize>() > self.operand_bytes() as usize
            && parts[0].shape[k_axes[0]].is_multiple_of(32)
        {
            (0..2).for_each(|side| parts[side].shape[k_axes[side]] /= 2);
        }
        for start in (0..depth).step_by(parts[0].shape[k_axes[0]] as usize) {
            let ranges = [0, 1].map(|side| self.spill(data.args[side], &parts[side], k_axes[side], start));
            ranges.iter().for_each(|range| self.touch_scratch(range, false));
            self.multiply_add(data.results[0], &sums, &parts, &ranges);
            ranges.iter().for_each(|range| self.scratch.free(range));
        }
        self.bound[data.results[0]] = Some(sums.into_iter().map(Operand::Reg).collect());
    }

    /// Writes to scratch space, row by row, the `part` of an operand that begins at `start` along `k_axis`.
    fn spill(&mut self, value: Value, part: &Type, k_axis: usize, start: u32) -> Range<u32> {
        let (home, strides, bytes) = (self.home(value), row_major(&part.shape), part.elem.bytes());
        let regs = self.registers(value, &home);
        let range = self.scratch.allocate(part.elements() as u32 * bytes, 16);
        let base = self.scratch_address(&range);
        let base = self.code.int(BinaryOp::Sub, Scalar::I32, base, imm(start * strides[k_axis] * bytes));
        let locate = |code: &mut Code, at: &[Operand]| {
            let address = at.iter().zip(&strides).fold(base, |sum, (&i, &by)| code.scale_add(i, by * bytes, sum));
            let (is_early, is_reached) =
                (code.is_below(at[k_axis], start), code.is_below(at[k_axis], start + part.shape[k_axis]));
            let is_due = code.not(is_early);
            (address, code.both(is_due, is_reached))
        };
        self.touch_scratch(&range, true);
        self.write_shared(part.elem, &regs, &home, part.rank() - 1, &locate);
        range
    }

    fn multiply_add(&mut self, result: Value, sums: &[Reg], [a, b]: &[Type; 2], ranges: &[Range<u32>; 2]) {
        let (layout, sum) = (self.home(result), self.func.ty(result).elem);
        let (row_axis, column_axis) = (layout.shape.len() - 2, layout.shape.len() - 1);
        // A trip takes a run along K of each row of a, and that many runs along N of b.
        let depth = a.shape[column_axis];
        let steps = (1 << depth.trailing_zeros()).min(4).min(16 / a.elem.bytes());
        let run = layout.run(column_axis).min(16 / b.elem.bytes()) as usize;
        let counter = self.code.copy(RegClass::B32, imm(0));
        self.code.open();
        let k = Operand::Reg(counter);
        let mut loaded: FxHashMap<Operand, Words> = FxHashMap::default();
        let mut next: Vec<Operand> = sums.iter().copied().map(Operand::Reg).collect();
        for (at, totals) in self.coordinates(&layout).iter().step_by(run).zip(next.chunks_mut(run)) {
            // Padding reads the first row or column, and its sums go nowhere.
            let mut at = at.clone();
            for axis in (0..at.len()).filter(|&axis| layout.covered(axis) > layout.shape[axis]) {
                let inside = self.code.is_below(at[axis], layout.shape[axis]);
                at[axis] = self.code.select(RegClass::B32, inside, at[axis], imm(0));
            }
            let mut fetch = |this: &mut Self, side: usize, k_axis: usize, k: Operand, count: usize| {
                let (ty, mut at) = ([a, b][side], at.clone());
                at[k_axis] = k;
                let (flat, base) = (this.flatten(&at, &row_major(&ty.shape)), this.scratch_address(&ranges[side]));
                let address = this.code.scale_add(flat, ty.elem.bytes(), base);
                let widening = if sum == Scalar::I32 { CastOp::SignExtend } else { CastOp::Float };
                let fresh = || {
                    let elements = this.code.load(plain(Space::Shared), TRUE, ty.elem, address, &vec![imm(0); count]);
                    elements.into_iter().map(|element| this.code.cast(widening, ty.elem, sum, element)).collect()
                };
                loaded.entry(address).or_insert_with(fresh).clone()
            };
            for (step, left) in fetch(self, 0, column_axis, k, steps as usize).into_iter().enumerate() {
                let k = self.code.add(k, imm(step as u32));
                for (total, right) in totals.iter_mut().zip(fetch(self, 1, row_axis, k, run)) {
                    *total = if sum == Scalar::I32 {
                        let product = self.code.int(BinaryOp::Mul, sum, left, right);
                        self.code.add(product, *total)
                    } else {
                        self.code.pure(simt::Op::Fma(sum), &[left, right, *total], RegClass::of(sum))
                    };
                }
            }
        }
        let after = self.code.add(k, imm(steps));
        let repeats = self.code.is_below(after, depth);
        self.code.assign_all(sums, &next);
        self.code.assign(counter, after);
        self.code.close_loop(repeats);
    }
}
