//! A random source whose sequence never changes, so that a seed always names the same program.

use std::cell::Cell;
use std::ops::RangeInclusive;

/// SplitMix64. It draws through `&self`, so that draws can nest in one expression.
pub struct Random(Cell<u64>);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Cell::new(seed))
    }

    pub fn bits(&self) -> u64 {
        self.0.set(self.0.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        let x = self.0.get();
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    }

    pub fn below(&self, end: usize) -> usize {
        (self.bits() % end as u64) as usize
    }

    pub fn within(&self, range: RangeInclusive<u32>) -> u32 {
        range.start() + self.below((range.end() - range.start()) as usize + 1) as u32
    }

    pub fn percent(&self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Clone>(&self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    /// One of the items, favouring the last few.
    pub fn recent<T: Clone>(&self, items: &[T]) -> Option<T> {
        let first = if self.percent(60) { items.len().saturating_sub(2) } else { 0 };
        (!items.is_empty()).then(|| self.pick(&items[first..]))
    }

    pub fn weighted<T: Copy>(&self, items: &[(usize, T)]) -> T {
        let mut left = self.below(items.iter().map(|(weight, _)| weight).sum());
        let chosen = items.iter().find(|(weight, _)| left.checked_sub(*weight).map(|rest| left = rest).is_none());
        chosen.expect("the draw is below the total weight").1
    }

    pub fn permutation(&self, length: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..length).collect();
        (1..length).for_each(|at| order.swap(at, self.below(at + 1)));
        order
    }
}
