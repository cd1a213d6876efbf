//! What is known about the values along each axis of a tile.
//!
//! A *run* of length `n` is `n` neighbours along one axis, starting at a position that is a multiple of `n`. Every
//! length here is a power of two that divides the size of the axis, and every fact holds for all runs of the tile.
//! A scalar has one axis of size 1.

mod lattice;
mod transfer;

use cranelift_entity::SecondaryMap;
use smalti_ir::{Block, Func, InstData, Op, Value};

use self::lattice::Facts;
use crate::interval::{ANY_GRID, Interval};

/// The facts about every value of one function, which hold if the function keeps its own promises and divides by no
/// zero. A value made after the analysis has no facts: every answer is 1.
#[derive(Clone, Debug)]
pub struct AxisFacts {
    values: SecondaryMap<Value, Facts>,
    grid: [u32; 3],
}

impl AxisFacts {
    pub fn of(func: &Func) -> Self {
        Self::within_grid(func, ANY_GRID)
    }

    /// The facts for launches of at most `grid` programs along each axis. With that bound `pid * BLOCK + i` cannot
    /// overflow, so it is not negative, and only then is its remainder contiguous.
    pub fn within_grid(func: &Func, grid: [u32; 3]) -> Self {
        let mut facts = Self { values: SecondaryMap::new(), grid };
        for (param, &value) in func.params.iter().zip(&func[func.body].params) {
            let ty = func.ty(value);
            facts.values[value] = Facts::uniform(ty, param.divisor.into(), Interval::full(ty.elem));
        }
        facts.block(func, func.body);
        facts
    }

    /// The length of the runs that count up by one, or for pointers by [`stride`](Self::stride).
    ///
    /// The counting may wrap as an I32 index does, from the largest I32 to the smallest, even after that index was
    /// extended or added to a pointer. A run whose length divides its first index never wraps, so
    /// [`access_width`](Self::access_width) holds without this proviso.
    pub fn contiguity(&self, value: Value, axis: usize) -> u32 {
        self.values[value].axis(axis).contiguity
    }

    /// A power of two that divides the first value of each contiguous run; in bytes for pointers.
    pub fn divisibility(&self, value: Value, axis: usize) -> u64 {
        self.values[value].axis(axis).divisibility
    }

    /// The length of the runs whose values are equal.
    pub fn constancy(&self, value: Value, axis: usize) -> u32 {
        self.values[value].axis(axis).constancy
    }

    /// What each step of a contiguous run adds: bytes for pointers, and 1 for integers.
    pub fn stride(&self, value: Value) -> Option<u32> {
        Some(self.values[value].stride).filter(|&stride| stride != 0)
    }

    /// Whether no element of an integer value is negative.
    pub fn is_non_negative(&self, value: Value) -> bool {
        self.values[value].interval.is_non_negative()
    }

    /// How many neighbours along `axis` can go as one access, aligned to its own size and under one mask bit.
    /// It is not capped at any machine's widest access.
    pub fn access_width(&self, pointer: Value, mask: Value, elem_bytes: u32, axis: usize) -> u32 {
        if self.stride(pointer) != Some(elem_bytes) {
            return 1;
        }
        let unwrapped = self.values[pointer].aligned_run(axis);
        unwrapped.min(self.constancy(mask, axis))
    }

    fn block(&mut self, func: &Func, block: Block) {
        for &inst in &func[block].insts {
            let data = &func[inst];
            match data.op {
                Op::For => {
                    let [start, end, step] = [0, 1, 2].map(|at| &self.values[data.args[at]]);
                    let interval = Interval::of_index(start.interval, end.interval, step.interval);
                    let index = func[data.regions[0]].params[0];
                    let divisor = start.divisor_of_all().min(step.divisor_of_all());
                    self.values[index] = Facts::uniform(func.ty(index), divisor, interval);
                    self.settle_loop(func, data, 3);
                }
                Op::While => self.settle_loop(func, data, 0),
                Op::If => {
                    data.regions.iter().for_each(|&region| self.block(func, region));
                    for (slot, &result) in data.results.iter().enumerate() {
                        let [a, b] = [0, 1].map(|side| &self.values[func[data.regions[side]].yields[slot]]);
                        self.values[result] = a.meet(b);
                    }
                }
                Op::Reduce { .. } | Op::Scan { .. } | Op::Assembly { .. } => {
                    for &result in &data.results {
                        self.values[result] = Facts::unknown(func.ty(result));
                    }
                }
                _ => {
                    if let [result] = data.results[..] {
                        self.values[result] = transfer::result_facts(func, data, &self.values, self.grid);
                    }
                }
            }
        }
    }

    /// Weakens the facts about a loop's carried values until a trip preserves them.
    ///
    /// They are kept with the results, where they last from one visit of an inner loop to the next. So they only ever
    /// weaken, and nesting does not multiply the rounds.
    fn settle_loop(&mut self, func: &Func, data: &InstData, bounds: usize) {
        let body = data.regions[data.regions.len() - 1];
        self.weaken(func, &data.results, &data.args[bounds..]);
        loop {
            for &region in &data.regions {
                for (&param, &result) in func[region].params.iter().rev().zip(data.results.iter().rev()) {
                    self.values[param] = self.values[result].clone();
                }
                self.block(func, region);
            }
            if !self.weaken(func, &data.results, &func[body].yields) {
                return;
            }
        }
    }

    /// Makes the facts of each of `values` hold for its source too, and says whether any changed.
    fn weaken(&mut self, func: &Func, values: &[Value], sources: &[Value]) -> bool {
        let mut changed = false;
        for (&value, &source) in values.iter().zip(sources) {
            let (old, source) = (&self.values[value], &self.values[source]);
            let mut new = if old.axes.is_empty() { source.clone() } else { old.meet(source) };
            new.interval = Interval::full(func.ty(value).elem);
            changed |= new != *old;
            self.values[value] = new;
        }
        changed
    }
}
