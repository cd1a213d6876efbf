//! The shared memory in which threads hand tiles to one another.

use std::ops::Range;

use smalti_simt::Operand;

use super::Lower;
use crate::code::{Place, Touch};

/// Below this, space is never used twice, which spares the barriers between successive small reductions.
const GENEROUS_BYTES: u32 = 2048;

#[derive(Default)]
pub struct Scratch {
    taken: Vec<Range<u32>>,
    pub high_water: u32,
}

impl Scratch {
    pub fn allocate(&mut self, bytes: u32, alignment: u32) -> Range<u32> {
        let starts = self.taken.iter().map(|range| range.end.next_multiple_of(alignment)).chain([0]);
        let is_free = |&start: &u32| self.taken.iter().all(|range| range.end <= start || start + bytes <= range.start);
        let start = starts.filter(is_free).min().expect("there is room after the last");
        self.taken.push(start..start + bytes);
        self.high_water = self.high_water.max(start + bytes);
        start..start + bytes
    }

    pub fn free(&mut self, range: &Range<u32>) {
        self.taken.retain(|taken| taken != range || range.end <= GENEROUS_BYTES && range.len() <= 256);
    }
}

impl Lower<'_> {
    pub(super) fn scratch_address(&mut self, range: &Range<u32>) -> Operand {
        self.shared(self.memory.scratch() + range.start)
    }

    pub(super) fn touch_scratch(&mut self, range: &Range<u32>, writes: bool) {
        self.code.touch(Touch { place: Place::Scratch(range.clone()), writes, stripe: None });
    }

    /// Operands of a dot that take more than this together go a part of K at a time.
    pub(super) fn operand_bytes(&self) -> u32 {
        if self.plan.architecture.is_amd() { 48 * 1024 } else { 96 * 1024 }
    }

    /// The most that one exchange takes. Rings want the rest.
    pub(super) fn exchange_bytes(&self) -> u32 {
        if self.plan.is_specialised() { 16 * 1024 } else { 32 * 1024 }
    }
}
