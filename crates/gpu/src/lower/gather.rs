//! Gathers and histograms.
//!
//! A gather stays inside a warp when the elements that a thread may want are all there. Indices that follow from the
//! coordinates fold as they are built, so `split`, `flip` and most steps of `sort` only rename or shuffle registers.

use rustc_hash::FxHashMap;
use smalti_ir::{AtomicOp, BinaryOp, Inst, MemoryOrder, MemoryScope, Scalar};
use smalti_simt::{self as simt, Operand, RegClass, ShuffleMode, Space};

use super::{Coords, Lower};
use crate::code::{FALSE, TRUE, imm, plain};
use crate::layout::{Digit, Layout, Position};

/// To choose among more registers than this costs more than a trip through shared memory.
const MOST_CANDIDATES: usize = 4;

/// A tile in registers, seen along the axis of a gather.
struct Source<'s> {
    elem: Scalar,
    layout: &'s Layout,
    axis: usize,
    /// For each register's offset on the other axes, the registers that have it, with their offsets along the axis.
    lines: FxHashMap<Position, Vec<(u32, Operand)>>,
}

impl Source<'_> {
    /// The thread digits along the axis, with their places.
    fn thread_digits(&self) -> impl Iterator<Item = (usize, Digit)> {
        self.layout.threads.iter().copied().enumerate().filter(|(_, digit)| digit.is_on(self.axis))
    }
}

impl Lower<'_> {
    pub(super) fn gather_along(&mut self, inst: Inst, axis: usize) {
        let (data, result) = (&self.func[inst], self.func[inst].results[0]);
        let (source, to, ty) = (data.args[0], self.home(result), self.func.ty(data.args[0]));
        let indices = self.registers(data.args[1], &to);
        let mut wanted = self.coordinates(&to);
        wanted.iter_mut().zip(indices.iter()).for_each(|(at, &index)| at[axis] = index);
        let gathered = if self.structure.is_formula(source) {
            wanted.into_iter().map(|at| self.element(source, at)).collect()
        } else {
            let from = if ty.shape == to.shape { to.clone() } else { self.home(source) };
            let regs = self.registers(source, &from);
            let mut lines: FxHashMap<Position, Vec<(u32, Operand)>> = FxHashMap::default();
            for (mut offset, &reg) in from.register_offsets().into_iter().zip(regs.iter()) {
                let along = offset.remove(axis);
                lines.entry(offset).or_default().push((along, reg));
            }
            let source = Source { elem: ty.elem, layout: &from, axis, lines };
            self.gather_in_warp(&source, &to, &indices)
                .unwrap_or_else(|| self.gather_through_scratch(&source, &regs, &to, wanted))
        };
        self.bound[result] = Some(gathered.into());
    }

    fn gather_in_warp(&mut self, source: &Source, to: &Layout, indices: &[Operand]) -> Option<Vec<Operand>> {
        let axis = source.axis;
        let is_free = |digit: &Digit| digit.axis.is_none_or(|on| on == axis);
        let agree = |(ours, theirs): (&Digit, &Digit)| ours == theirs || is_free(ours) && is_free(theirs);
        to.threads.iter().zip(&source.layout.threads).all(agree).then_some(())?;
        let is_binary = to.covered(axis).is_power_of_two() && to == source.layout;
        let places = self.coordinates(to).into_iter().zip(to.register_offsets());
        (places.zip(indices))
            .map(|((at, mut offset), &index)| {
                let along = offset.remove(axis);
                let line = source.lines.get(&offset)?;
                match self.code.flipped_bits(at[axis], index).filter(|_| is_binary) {
                    Some(flips) => self.partner(source, line, along, flips as u32),
                    None => self.pick(source, line, index),
                }
            })
            .collect()
    }

    /// The element whose coordinate differs in the bits `flips` from that of the register at offset `along`.
    fn partner(&mut self, source: &Source, line: &[(u32, Operand)], along: u32, flips: u32) -> Option<Operand> {
        let flipped = source.thread_digits().filter(|(_, digit)| digit.stride & flips != 0);
        let (threads, rest) =
            flipped.fold((0, flips), |(threads, rest), (place, digit)| (threads | 1 << place, rest ^ digit.stride));
        let &(_, reg) = line.iter().find(|(offset, _)| *offset == along ^ rest)?;
        match threads {
            0 => Some(reg),
            _ if threads < self.plan.team.lanes => {
                Some(self.code.shuffle(ShuffleMode::Butterfly, source.elem, reg, imm(threads)))
            }
            _ => None,
        }
    }

    /// The element at any index, if that takes only a few shuffles.
    fn pick(&mut self, source: &Source, line: &[(u32, Operand)], index: Operand) -> Option<Operand> {
        let team = self.plan.team;
        source.thread_digits().all(|(place, _)| place < team.lane_digits()).then_some(())?;
        let mut weigh = |sum: Operand, (digit, weight): (Digit, u32)| {
            let above = self.code.quotient(index, digit.stride);
            let value = self.code.remainder(above, digit.size);
            self.code.scale_add(value, weight, sum)
        };
        let registers = source.layout.registers.iter().filter(|digit| digit.is_on(source.axis));
        let offset = registers.map(|&digit| (digit, digit.stride)).fold(imm(0), &mut weigh);
        let moved = source.thread_digits().map(|(place, digit)| (digit, 1 << place)).fold(imm(0), &mut weigh);
        let moving: u32 = source.thread_digits().map(|(place, _)| 1 << place).sum();
        let staying = self.code.int(BinaryOp::And, Scalar::I32, self.thread, imm(team.lanes - 1 - moving));
        let lane = self.code.add(staying, moved);

        (matches!(offset, Operand::Imm(_)) || line.len() <= MOST_CANDIDATES).then_some(())?;
        let mut picked = None;
        for &(along, reg) in line {
            let is_it = self.code.equals(offset, along);
            if is_it != FALSE {
                let reg = if moving == 0 { reg } else { self.code.shuffle(ShuffleMode::Index, source.elem, reg, lane) };
                picked =
                    Some(picked.map_or(reg, |other| self.code.select(RegClass::of(source.elem), is_it, reg, other)));
            }
        }
        picked
    }

    fn gather_through_scratch(
        &mut self,
        source: &Source,
        regs: &[Operand],
        to: &Layout,
        wanted: Vec<Coords>,
    ) -> Vec<Operand> {
        let (from, axis) = (source.layout, source.axis);
        let inner = (0..from.shape.len()).max_by_key(|&axis| (from.run(axis), from.shape[axis] > 1)).unwrap_or(0);
        let mut gathered = vec![imm(0); to.len()];
        self.through_scratch(source.elem, regs, from, inner, (&from.shape, inner), &mut |lower, locate| {
            for ((own, at), element) in lower.coordinates(to).iter().zip(&wanted).zip(&mut gathered) {
                let mut at = at.clone();
                if lower.code.is_below(at[axis], from.shape[axis]) != TRUE {
                    at[axis] = lower.code.int(BinaryOp::UMin, Scalar::I32, at[axis], imm(from.shape[axis] - 1));
                }
                let ((address, is_there), inside) = (locate(lower.code, &at), lower.is_inside(to, own));
                let guard = lower.code.both(is_there, inside);
                if guard != FALSE {
                    *element = lower.code.load(plain(Space::Shared), guard, source.elem, address, &[*element])[0];
                }
            }
        });
        gathered
    }

    pub(super) fn histogram(&mut self, inst: Inst) {
        let (data, result) = (&self.func[inst], self.func[inst].results[0]);
        let (from, to, bins) = (self.home(data.args[0]), self.home(result), self.func.ty(result).shape[0]);
        let [values, masks] = [0, 1].map(|position| self.registers(data.args[position], &from));
        let range = self.scratch.allocate(4 * bins, 16);
        let base = self.scratch_address(&range);
        let locate = |code: &mut crate::code::Code, at: &[Operand]| (code.scale_add(at[0], 4, base), TRUE);

        let mut counts = vec![imm(0); to.len()];
        self.touch_scratch(&range, true);
        self.write_shared(Scalar::I32, &counts, &to, 0, &locate);
        self.touch_scratch(&range, true);
        let (order, scope, owner) = (MemoryOrder::Relaxed, MemoryScope::Block, self.is_owner(&from));
        let increment = simt::Op::Atomic { space: Space::Shared, op: AtomicOp::Add, ty: Scalar::I32, order, scope };
        for ((at, &value), &mask) in self.coordinates(&from).iter().zip(values.iter()).zip(masks.iter()) {
            let conditions = [owner, self.is_inside(&from, at), self.code.is_below(value, bins)];
            let guard = conditions.into_iter().fold(mask, |all, one| self.code.both(all, one));
            let (address, _) = locate(self.code, &[value]);
            self.code.emit(guard, increment, &[], &[address, imm(1)]);
        }
        self.touch_scratch(&range, false);
        self.read_shared(Scalar::I32, &mut counts, &to, 0, &locate);
        self.scratch.free(&range);
        self.bound[result] = Some(counts.into());
    }
}
