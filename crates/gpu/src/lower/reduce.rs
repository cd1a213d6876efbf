//! Reductions and scans, digit by digit: in registers, then by shuffles, then through shared memory.

use rustc_hash::FxHashMap;
use smalti_ir::{BinaryOp, Inst, Op, Scalar};
use smalti_simt::{Operand, RegClass, ShuffleMode, Space};

use super::{Coords, Lower, Regs};
use crate::code::{FALSE, TRUE, imm, plain};
use crate::layout::{Layout, Position};

/// What some elements combine to: one operand for each of the instruction's tiles, and last a predicate that is
/// false if they were all padding. So no identity element is needed.
type Partial = Coords;

impl Lower<'_> {
    fn partial_types(&self, inst: Inst) -> Vec<Scalar> {
        self.func[inst].args.iter().map(|&arg| self.func.ty(arg).elem).chain([Scalar::I1]).collect()
    }

    fn partials(&mut self, inst: Inst, layout: &Layout, axis: usize) -> Vec<Partial> {
        let tiles: Vec<Regs> = self.func[inst].args.iter().map(|&arg| self.registers(arg, layout)).collect();
        let is_padded = layout.covered(axis) > layout.shape[axis];
        let coordinates = self.coordinates(layout);
        let partial = |(number, at): (usize, Coords)| {
            let counts = if is_padded { self.code.is_below(at[axis], layout.shape[axis]) } else { TRUE };
            tiles.iter().map(|regs| regs[number]).chain([counts]).collect()
        };
        coordinates.into_iter().enumerate().map(partial).collect()
    }

    fn combine(&mut self, inst: Inst, a: &Partial, b: &Partial) -> Partial {
        let (func, region, count) = (self.func, self.func[inst].regions[0], a.len() - 1);
        for (&param, &operand) in func[region].params.iter().zip(a[..count].iter().chain(&b[..count])) {
            self.bound[param] = Some([operand].into());
        }
        for &step in &func[region].insts {
            let operand = match func[step].op {
                Op::Const(bits) => Operand::Imm(bits),
                _ => self.apply(step, func[step].args.iter().map(|&arg| self.scalar(arg)).collect()),
            };
            self.bound[func[step].results[0]] = Some([operand].into());
        }
        let both: Partial = func[region].yields.iter().map(|&value| self.scalar(value)).chain([TRUE]).collect();
        let with_b = self.choose(inst, a[count], &both, b);
        let mut combined = self.choose(inst, b[count], &with_b, a);
        combined[count] = self.code.logic(BinaryOp::Or, a[count], b[count]);
        combined
    }

    fn choose(&mut self, inst: Inst, condition: Operand, if_true: &Partial, if_false: &Partial) -> Partial {
        match condition {
            TRUE => if_true.clone(),
            _ => (self.partial_types(inst).into_iter().zip(if_true.iter().zip(if_false)))
                .map(|(ty, (&a, &b))| self.code.select(RegClass::of(ty), condition, a, b))
                .collect(),
        }
    }

    fn combine_all(&mut self, inst: Inst, partials: &[Partial]) -> Partial {
        if let [only] = partials {
            return only.clone();
        }
        let (low, high) = partials.split_at(partials.len() / 2);
        let (low, high) = (self.combine_all(inst, low), self.combine_all(inst, high));
        self.combine(inst, &low, &high)
    }

    /// The partial of the lane that differs from this one in digit `place`.
    fn neighbour(&mut self, inst: Inst, partial: &Partial, place: usize) -> Partial {
        let types = self.partial_types(inst).into_iter();
        types
            .zip(partial)
            .map(|(ty, &own)| self.code.shuffle(ShuffleMode::Butterfly, ty, own, imm(1 << place)))
            .collect()
    }

    /// This lane's partial and its neighbour's, that of the lower lane first.
    fn lane_pair(&mut self, inst: Inst, own: &Partial, place: usize) -> Vec<Partial> {
        let other = self.neighbour(inst, own, place);
        let bit = self.code.int(BinaryOp::And, Scalar::I32, self.thread, imm(1 << place));
        let is_low = self.code.equals(bit, 0);
        vec![self.choose(inst, is_low, own, &other), self.choose(inst, is_low, &other, own)]
    }

    /// For each partial, those of all the warps that differ from this one in the digits at `places`, in order.
    /// Threads that differ only in digits that are `settled`, or on no axis, hold the same partials.
    fn exchange(
        &mut self,
        inst: Inst,
        layout: &Layout,
        partials: &[Partial],
        places: &[usize],
        settled: &[usize],
    ) -> Vec<Vec<Partial>> {
        let digits = &layout.threads;
        let is_copy = |place: usize| digits[place].axis.is_none() || settled.contains(&place);
        let others = (0..digits.len()).filter(|&place| !is_copy(place) && !places.contains(&place));
        let (mut weights, mut slots) = (vec![0; digits.len()], 1);
        for place in places.iter().copied().chain(others) {
            weights[place] = slots;
            slots *= digits[place].size;
        }
        let peers: u32 = places.iter().map(|&place| digits[place].size).product();
        let own_slot = self.weigh_digits(digits, |place, _| weights[place]);
        let first_slot = self.weigh_digits(digits, |place, _| if places.contains(&place) { 0 } else { weights[place] });
        let writes = self.is_first_of(digits, |place, _| is_copy(place));

        let types = self.partial_types(inst);
        let array_bytes = |ty: Scalar| (slots * ty.bytes()).next_multiple_of(16);
        let varying = |partial: &Partial| -> Vec<usize> {
            (0..partial.len()).filter(|&n| matches!(partial[n], Operand::Reg(_))).collect()
        };
        let batch = (self.exchange_bytes() / types.iter().map(|&ty| array_bytes(ty)).sum::<u32>()).max(1);
        let mut all = Vec::new();
        for partials in partials.chunks(batch as usize) {
            let arrays: Vec<(usize, usize)> =
                (0..partials.len()).flat_map(|p| varying(&partials[p]).into_iter().map(move |n| (p, n))).collect();
            let range = self.scratch.allocate(arrays.iter().map(|&(_, n)| array_bytes(types[n])).sum(), 16);
            let mut gathered: Vec<Vec<Partial>> =
                partials.iter().map(|own| vec![own.clone(); peers as usize]).collect();
            for is_writing in [true, false] {
                self.touch_scratch(&range, is_writing);
                let mut array = self.scratch_address(&range);
                for &(p, n) in &arrays {
                    let ty = types[n];
                    let address =
                        self.code.scale_add(if is_writing { own_slot } else { first_slot }, ty.bytes(), array);
                    array = self.code.add(array, imm(array_bytes(ty)));
                    if is_writing {
                        self.code.store(plain(Space::Shared), writes, ty, address, &partials[p][n..=n]);
                        continue;
                    }
                    let run = (1 << peers.trailing_zeros()).min(16 / ty.bytes());
                    for (index, some) in gathered[p].chunks_mut(run as usize).enumerate() {
                        let address = self.code.add(address, imm(index as u32 * run * ty.bytes()));
                        let loaded = self.code.load(plain(Space::Shared), TRUE, ty, address, &vec![imm(0); some.len()]);
                        some.iter_mut().zip(loaded).for_each(|(peer, operand)| peer[n] = operand);
                    }
                }
            }
            self.scratch.free(&range);
            all.extend(gathered);
        }
        all
    }

    fn bind_partials(&mut self, inst: Inst, partials: &[Partial], layout: &Layout) {
        for (number, &result) in self.func[inst].results.iter().enumerate() {
            let regs: Vec<Operand> = partials.iter().map(|partial| partial[number]).collect();
            self.bind_in(result, regs, layout, false);
        }
    }

    pub(super) fn reduce(&mut self, inst: Inst, axis: usize) {
        let (func, region) = (self.func, &self.func[self.func[inst].regions[0]]);
        let layout = self.home(func[inst].args[0]);
        let reduced = layout.without_axis(axis);
        let numbers: FxHashMap<Position, usize> = reduced.register_offsets().into_iter().zip(0..).collect();
        let mut lines: Vec<Vec<Partial>> = vec![Vec::new(); reduced.len()];
        for (partial, mut offset) in self.partials(inst, &layout, axis).into_iter().zip(layout.register_offsets()) {
            offset.remove(axis);
            lines[numbers[&offset]].push(partial);
        }
        let mut partials: Vec<Partial> = lines.iter().map(|line| self.combine_all(inst, line)).collect();

        // Both lanes of a pair must get the very same result, which takes an order unless the operation ignores it.
        let is_symmetric = matches!(region.insts.as_slice(), &[only] if matches!(func[only].op, Op::Binary(op) if op.is_commutative()));
        let places = (0..layout.threads.len()).filter(|&place| layout.threads[place].is_on(axis));
        let (lanes, warps): (Vec<usize>, Vec<usize>) = places.partition(|&place| place < self.plan.team.lane_digits());
        for &place in &lanes {
            for own in &mut partials {
                let pair = if is_symmetric {
                    vec![own.clone(), self.neighbour(inst, own, place)]
                } else {
                    self.lane_pair(inst, own, place)
                };
                *own = self.combine_all(inst, &pair);
            }
        }
        if !warps.is_empty() {
            let peers = self.exchange(inst, &layout, &partials, &warps, &lanes);
            partials = peers.iter().map(|peers| self.combine_all(inst, peers)).collect();
        }
        self.bind_partials(inst, &partials, &reduced);
    }

    /// Goes up the axis's digits. After each, every element has its prefix within, and the total of, the run of
    /// elements that differ only in the digits so far.
    pub(super) fn scan(&mut self, inst: Inst, axis: usize, reverse: bool) {
        let layout = self.home(self.func[inst].args[0]);
        let mut prefixes = self.partials(inst, &layout, axis);
        let mut totals = prefixes.clone();
        let digits = layout.registers.iter().chain(&layout.threads).copied().enumerate();
        let mut digits: Vec<_> = digits.filter(|(_, digit)| digit.is_on(axis)).collect();
        digits.sort_by_key(|(_, digit)| digit.stride);
        let mut settled = Vec::new();
        for (place, digit) in digits {
            let size = digit.size as usize;
            // For each register: the totals for all values of the digit, and the digit's value here.
            let peers: Vec<(Vec<Partial>, Operand)> = match place.checked_sub(layout.registers.len()) {
                None => {
                    let unit: usize = layout.registers[..place].iter().map(|digit| digit.size as usize).product();
                    let along = |number: usize| {
                        let own = number / unit % size;
                        (
                            (0..size).map(|value| totals[number - own * unit + value * unit].clone()).collect(),
                            imm(own as u32),
                        )
                    };
                    (0..totals.len()).map(along).collect()
                }
                Some(place) => {
                    let mut distinct: Vec<Partial> = totals.clone();
                    distinct.sort();
                    distinct.dedup();
                    let gathered = if place < self.plan.team.lane_digits() {
                        distinct.iter().map(|own| self.lane_pair(inst, own, place)).collect()
                    } else {
                        self.exchange(inst, &layout, &distinct, &[place], &settled)
                    };
                    settled.push(place);
                    let own = self.weigh_digits(&layout.threads, |other, _| u32::from(other == place));
                    totals
                        .iter()
                        .map(|total| (gathered[distinct.partition_point(|d| d < total)].clone(), own))
                        .collect()
                }
            };
            for (number, (mut peers, own)) in peers.into_iter().enumerate() {
                if reverse {
                    peers.reverse();
                }
                let (mut running, mut before) = (peers[0].clone(), peers[0].clone());
                *before.last_mut().expect("a partial ends with its predicate") = FALSE;
                for (step, peer) in peers.iter().enumerate().skip(1) {
                    let is_here = self.code.equals(own, if reverse { size - 1 - step } else { step } as u32);
                    before = self.choose(inst, is_here, &running, &before);
                    running = self.combine(inst, &running, peer);
                }
                prefixes[number] = self.combine(inst, &before, &prefixes[number]);
                totals[number] = running;
            }
        }
        self.bind_partials(inst, &prefixes, &layout);
    }
}
