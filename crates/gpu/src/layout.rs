//! Layouts: which thread holds which element of a tile, and in which register.
//!
//! The register number and the thread number are each written as digits, least significant first. A digit adds its
//! value times a stride to one coordinate, or to none, in which case the threads that differ in it hold copies.
//! Digits are binary but for odd factors, so a tile 112 wide has a register digit of size 7, and 192 rows on three
//! warpgroups a thread digit of size 3. The digits of an axis may cover more than its size: the rest is padding.
//!
//! Every rearrangement of a tile is a renaming of digits, and costs no instruction.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use smalti_ir::{Op, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digit {
    pub size: u32,
    pub axis: Option<usize>,
    pub stride: u32,
}

impl Digit {
    const fn copies(size: u32) -> Self {
        Self { size, axis: None, stride: 0 }
    }

    pub fn is_on(self, axis: usize) -> bool {
        self.axis == Some(axis)
    }
}

/// The digits that count to `size` along `axis`, in steps of `stride`: the twos, then the odd factor.
pub fn digits(size: u32, axis: Option<usize>, stride: u32) -> Vec<Digit> {
    let twos = size.trailing_zeros();
    let sizes = std::iter::repeat_n(2, twos as usize).chain(Some(size >> twos).filter(|&odd| odd > 1));
    let digit = |(place, size)| match axis {
        Some(_) => Digit { size, axis, stride: stride << place },
        None => Digit::copies(size),
    };
    sizes.enumerate().map(digit).collect()
}

/// The threads that share the work on a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Team {
    /// In a warp; a power of two.
    pub lanes: u32,
    pub warps: u32,
}

impl Team {
    pub fn threads(self) -> u32 {
        self.lanes * self.warps
    }

    /// How many of the thread digits number the lanes.
    pub fn lane_digits(self) -> usize {
        self.lanes.ilog2() as usize
    }
}

pub type Position = SmallVec<[u32; 4]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub shape: Shape,
    /// Each is on an axis.
    pub registers: Vec<Digit>,
    pub threads: Vec<Digit>,
}

impl Layout {
    /// Each thread holds runs of `run` elements along `inner`, and neighbouring lanes hold neighbouring runs.
    ///
    /// Warps go to the outer axes first, so that reductions along `inner` stay inside a warp when they can.
    pub fn blocked(shape: &[u32], inner: usize, run: u32, team: Team) -> Self {
        Self::with_runs(shape, inner, &[(inner, run)], team)
    }

    /// Like [`Layout::blocked`], but each thread holds a patch, which has these lengths along these axes.
    pub fn with_runs(shape: &[u32], inner: usize, runs: &[(usize, u32)], team: Team) -> Self {
        let order: Vec<usize> = (0..shape.len()).rev().filter(|&axis| axis != inner).collect();
        let inward: Vec<usize> = (!shape.is_empty()).then_some(inner).into_iter().chain(order).collect();
        let mut covered: Position = smallvec![1; shape.len()];
        let mut registers = Vec::new();
        for &(along, run) in runs.iter().filter(|(_, run)| *run > 1) {
            registers.extend(digits(run, Some(along), 1));
            covered[along] = run;
        }
        let mut threads = Vec::new();
        for (place, digit) in digits(team.threads(), None, 0).into_iter().enumerate() {
            let mut open = inward.iter().copied().filter(|&axis| covered[axis] < shape[axis]);
            let axis = if place < team.lane_digits() { open.next() } else { open.next_back() };
            threads.push(axis.map_or(digit, |axis| Digit {
                size: digit.size,
                axis: Some(axis),
                stride: covered[axis],
            }));
            axis.into_iter().for_each(|axis| covered[axis] *= digit.size);
        }
        for axis in inward {
            registers.extend(digits(shape[axis].div_ceil(covered[axis]), Some(axis), covered[axis]));
        }
        Self { shape: shape.into(), registers, threads }
    }

    /// The layout of a tile that nothing has an opinion about.
    pub fn plain(shape: &[u32], team: Team) -> Self {
        Self::blocked(shape, shape.len().saturating_sub(1), 1, team)
    }

    pub fn len(&self) -> usize {
        self.registers.iter().map(|digit| digit.size as usize).product()
    }

    /// What each register adds to its thread's coordinates.
    pub fn register_offsets(&self) -> Vec<Position> {
        let mut offsets: Vec<Position> = vec![smallvec![0; self.shape.len()]];
        for digit in &self.registers {
            let (axis, below) = (digit.axis.expect("registers hold no copies"), offsets.len());
            for index in 0..below * (digit.size as usize - 1) {
                let mut offset = offsets[index].clone();
                offset[axis] += digit.stride;
                offsets.push(offset);
            }
        }
        offsets
    }

    /// The size of an axis with its padding.
    pub fn covered(&self, axis: usize) -> u32 {
        self.registers.iter().chain(&self.threads).filter(|digit| digit.is_on(axis)).map(|digit| digit.size).product()
    }

    pub fn has_copies(&self) -> bool {
        self.threads.iter().any(|digit| digit.axis.is_none())
    }

    /// How many consecutive registers hold consecutive elements of `axis`: a power of two that divides its size.
    pub fn run(&self, axis: usize) -> u32 {
        let consecutive =
            |&(place, digit): &(usize, &Digit)| *digit == Digit { size: 2, axis: Some(axis), stride: 1 << place };
        let twos = self.registers.iter().enumerate().take_while(consecutive).count() as u32;
        1 << twos.min(self.shape[axis].trailing_zeros())
    }

    /// The same elements in the same threads, with neighbours along `axis` in consecutive registers.
    pub fn along(&self, axis: usize) -> Self {
        let mut renumbered = self.clone();
        renumbered.registers.sort_by_key(|digit| if digit.is_on(axis) { digit.stride } else { u32::MAX });
        renumbered
    }

    /// How many consecutive elements of `axis` a warp touches when each lane touches its run.
    pub fn warp_run(&self, axis: usize, team: Team) -> u32 {
        let lanes = &self.threads[..team.lane_digits()];
        let mut run = self.run(axis);
        while lanes.iter().any(|digit| digit.is_on(axis) && digit.stride == run) {
            run *= 2;
        }
        run
    }

    /// For each of our registers, the register of `source` that holds its element, if no element changes thread.
    pub fn registers_from(&self, source: &Layout) -> Option<Vec<usize>> {
        (self.threads == source.threads).then_some(())?;
        let numbers: FxHashMap<Position, usize> = source.register_offsets().into_iter().zip(0..).collect();
        let is_padding = |offset: &Position| offset.iter().zip(&self.shape).any(|(offset, size)| offset >= size);
        let find = |offset: Position| numbers.get(&offset).copied().or(is_padding(&offset).then_some(0));
        self.register_offsets().into_iter().map(find).collect()
    }

    /// Renames every digit. Register digits that end up on no axis vanish.
    fn rename(&self, shape: &[u32], rename: impl Fn(usize, Digit) -> Option<Digit>) -> Option<Self> {
        let all = |digits: &[Digit]| -> Option<Vec<Digit>> {
            digits.iter().map(|&digit| digit.axis.map_or(Some(digit), |axis| rename(axis, digit))).collect()
        };
        let mut registers = all(&self.registers)?;
        registers.retain(|digit| digit.axis.is_some());
        Some(Self { shape: shape.into(), registers, threads: all(&self.threads)? })
    }

    /// The layout of a reduction's result: the threads that shared the axis now hold copies.
    pub fn without_axis(&self, gone: usize) -> Self {
        let mut shape = self.shape.clone();
        shape.remove(gone);
        let rename = |axis: usize, digit: Digit| {
            let kept = Digit { axis: Some(axis - usize::from(axis > gone)), ..digit };
            Some(if axis == gone { Digit::copies(digit.size) } else { kept })
        };
        self.rename(&shape, rename).expect("every digit has a new name")
    }

    /// The same registers seen as a tile of another shape, if each digit then falls on one axis.
    fn reshaped(&self, to: &[u32]) -> Option<Self> {
        let (from_strides, to_strides) = (row_major(&self.shape), row_major(to));
        self.rename(to, |axis, digit| {
            let (size, unit) = (self.shape[axis], from_strides[axis]);
            // An axis that survives whole keeps its digits, padding included.
            if let Some(same) = (0..to.len()).find(|&a| size > 1 && to[a] == size && to_strides[a] == unit) {
                return Some(Digit { axis: Some(same), ..digit });
            }
            (self.covered(axis) == size).then_some(())?;
            let step = digit.stride * unit;
            let fits =
                |&a: &usize| step % to_strides[a] == 0 && (to[a] * to_strides[a]).is_multiple_of(step * digit.size);
            let onto = (0..to.len()).find(fits)?;
            Some(Digit { size: digit.size, axis: Some(onto), stride: step / to_strides[onto] })
        })
    }

    /// The layout that the operand of a rearrangement must have for its result to have this one.
    pub fn before(&self, op: &Op, operand: &[u32]) -> Option<Self> {
        match op {
            Op::Permute(order) => {
                self.rename(operand, |axis, digit| Some(Digit { axis: Some(order[axis].into()), ..digit }))
            }
            Op::Broadcast => self.collapsed(operand),
            _ => self.collapsed(&self.shape)?.reshaped(operand),
        }
    }

    /// Turns the digits of the axes that have size 1 in `shape` into copies.
    fn collapsed(&self, shape: &[u32]) -> Option<Self> {
        let kept = |axis: usize| shape.get(axis).is_some_and(|&size| size > 1);
        self.rename(shape, |axis, digit| Some(if kept(axis) { digit } else { Digit::copies(digit.size) }))
    }

    /// The same threads for a tile of this shape, if that needs no more than a few new registers on axes of size 1.
    pub fn resized(&self, shape: &[u32], most_growth: u32) -> Option<Self> {
        let mut kept = self.shape.clone();
        let mut registers = Vec::new();
        for axis in (0..shape.len()).rev().filter(|&axis| self.shape[axis] != shape[axis]) {
            (self.shape[axis] == 1 || shape[axis] == 1).then_some(())?;
            kept[axis] = 1;
            registers.extend(digits(shape[axis], Some(axis), 1));
        }
        let growth: u32 = registers.iter().map(|digit| digit.size).product();
        let rest = self.collapsed(&kept).filter(|_| growth <= most_growth)?;
        Some(Self { shape: shape.into(), registers: [registers, rest.registers].concat(), threads: rest.threads })
    }

    /// The layout that the result of a rearrangement gets from an operand that has this one, if that decides it.
    pub fn after(&self, op: &Op, result: &[u32]) -> Option<Self> {
        match op {
            Op::Permute(order) => self.rename(result, |axis, digit| {
                Some(Digit { axis: order.iter().position(|&source| usize::from(source) == axis), ..digit })
            }),
            // `join` is a broadcast to a pair.
            Op::Broadcast => self.resized(result, 2),
            _ => self.reshaped(result),
        }
    }

    /// For each register of a rearrangement's result, the register that holds its element in the operand, whose
    /// layout is [`Layout::before`].
    pub fn registers_before(&self, op: &Op, operand: &[u32]) -> Vec<usize> {
        let sizes = if *op == Op::Broadcast { operand } else { &self.shape };
        let mut numbers = vec![0];
        let mut weight = 1;
        for digit in &self.registers {
            let kept = digit.axis.and_then(|axis| sizes.get(axis)).is_some_and(|&size| size > 1);
            let kept = kept || matches!(op, Op::Permute(_));
            for index in 0..numbers.len() * (digit.size as usize - 1) {
                numbers.push(numbers[index] + if kept { weight } else { 0 });
            }
            weight *= if kept { digit.size as usize } else { 1 };
        }
        numbers
    }
}

/// The distance between neighbours along each axis of a dense tile.
pub fn row_major(shape: &[u32]) -> Position {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The coordinates that each register of each thread holds.
    fn held(layout: &Layout) -> Vec<Vec<Position>> {
        let threads: u32 = layout.threads.iter().map(|digit| digit.size).product();
        let of_thread = |mut thread: u32| {
            let mut origin: Position = smallvec![0; layout.shape.len()];
            for digit in &layout.threads {
                digit.axis.into_iter().for_each(|axis| origin[axis] += thread % digit.size * digit.stride);
                thread /= digit.size;
            }
            layout.register_offsets().iter().map(|at| at.iter().zip(&origin).map(|(a, b)| a + b).collect()).collect()
        };
        (0..threads).map(of_thread).collect()
    }

    fn flat(position: &Position, shape: &[u32]) -> Option<u32> {
        let inside = position.iter().zip(shape).all(|(index, size)| index < size);
        inside.then(|| position.iter().zip(row_major(shape)).map(|(index, stride)| index * stride).sum())
    }

    fn layouts() -> impl Strategy<Value = Layout> {
        let sizes = prop::collection::vec(prop::sample::select(vec![1u32, 2, 3, 4, 6, 8, 16, 20]), 1..4);
        (sizes, 0..3usize, 0..3u32, prop::sample::select(vec![1, 4, 12])).prop_map(|(shape, inner, run, warps)| {
            let inner = inner % shape.len();
            Layout::blocked(&shape, inner, 1 << run.min(shape[inner].trailing_zeros()), Team { lanes: 32, warps })
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_blocked_layout_holds_every_element_equally_often(layout in layouts()) {
            let mut counts = vec![0; layout.shape.iter().product::<u32>() as usize];
            for index in held(&layout).iter().flatten().filter_map(|position| flat(position, &layout.shape)) {
                counts[index as usize] += 1;
            }
            let copies: u32 = layout.threads.iter().filter(|d| d.axis.is_none()).map(|d| d.size).product();
            prop_assert!(counts.iter().all(|&count| count == copies));
        }

        #[test]
        fn a_reshape_that_is_free_keeps_each_element_in_its_register(layout in layouts(), first in 1..9u32) {
            let elements: u32 = layout.shape.iter().product();
            let first = if elements.is_multiple_of(first) { first } else { 1 };
            let operand = [first, 1, elements / first];
            if let Some(source) = layout.before(&Op::Reshape, &operand) {
                let numbers = layout.registers_before(&Op::Reshape, &operand);
                for (ours, theirs) in held(&layout).iter().zip(held(&source)) {
                    for (position, &number) in ours.iter().zip(&numbers) {
                        let index = flat(position, &layout.shape);
                        prop_assert!(index.is_none() || index == flat(&theirs[number], &operand));
                    }
                }
            }
        }
    }
}
