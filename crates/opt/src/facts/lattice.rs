//! The facts about one value.

use smallvec::SmallVec;
use smalti_ir::Type;

use crate::interval::Interval;

/// The divisibility of zero.
pub const MAX_DIVISOR: u64 = 1 << 62;

/// The largest power of two that divides `value`.
pub fn power_in(value: u64) -> u64 {
    1 << value.trailing_zeros().min(62)
}

pub fn times(a: u64, b: u64) -> u64 {
    a.saturating_mul(b).min(MAX_DIVISOR)
}

/// The shorter of a run and a power of two.
pub fn at_most(run: u32, limit: u64) -> u32 {
    u64::from(run).min(limit) as u32
}

/// The longest run that each axis of a type can have.
pub fn longest_runs(ty: &Type) -> impl Iterator<Item = u32> {
    (0..ty.rank().max(1)).map(|axis| ty.shape.get(axis).map_or(1, |size| 1 << size.trailing_zeros()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub contiguity: u32,
    pub divisibility: u64,
    pub constancy: u32,
}

impl Axis {
    pub const UNKNOWN: Self = Self::flat(1, 1);

    /// An axis with no contiguous runs, so that `divisibility` divides every element.
    pub const fn flat(constancy: u32, divisibility: u64) -> Self {
        Self { contiguity: 1, divisibility, constancy }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    /// Empty for a value that has not been analysed.
    pub axes: SmallVec<[Axis; 3]>,
    /// What a step of a contiguous run adds, or 0 for a pointer with no stride.
    pub stride: u32,
    pub interval: Interval,
    /// The user may well see longer contiguous runs than could be proved, and a `MultipleOf` speaks of theirs.
    pub hides_runs: bool,
}

impl Facts {
    pub fn unknown(ty: &Type) -> Self {
        let axes = longest_runs(ty).map(|_| Axis::UNKNOWN).collect();
        Self { axes, stride: ty.elem.is_int().into(), interval: Interval::full(ty.elem), hides_runs: false }
    }

    /// A value whose elements are all the same.
    pub fn uniform(ty: &Type, divisor: u64, interval: Interval) -> Self {
        let axes = longest_runs(ty).map(|run| Axis::flat(run, divisor)).collect();
        Self { axes, interval, ..Self::unknown(ty) }.tightened()
    }

    pub fn axis(&self, axis: usize) -> Axis {
        self.axes.get(axis).copied().unwrap_or(Axis::UNKNOWN)
    }

    /// What divides the first value of every run of length `run`.
    pub fn divisor_of_runs(&self, axis: usize, run: u32) -> u64 {
        let Axis { contiguity, divisibility, .. } = self.axes[axis];
        if run >= contiguity { divisibility } else { divisibility.min(u64::from(run) * power_in(self.stride.into())) }
    }

    pub fn divisor_of_all(&self) -> u64 {
        (0..self.axes.len()).map(|axis| self.divisor_of_runs(axis, 1)).max().unwrap_or(1)
    }

    /// The length of the contiguous runs that start at a multiple of their own span. Within one, only low bits vary.
    pub fn aligned_run(&self, axis: usize) -> u32 {
        let Axis { contiguity, divisibility, .. } = self.axis(axis);
        at_most(contiguity, (divisibility / power_in(self.stride.into())).max(1))
    }

    /// The facts of an axis, for contiguous runs no longer than `limit`.
    pub fn shortened(&self, axis: usize, limit: u32) -> Axis {
        let contiguity = self.axes[axis].contiguity.min(limit);
        Axis { contiguity, divisibility: self.divisor_of_runs(axis, contiguity), ..self.axes[axis] }
    }

    /// What holds for both values.
    pub fn meet(&self, other: &Self) -> Self {
        let counts_alike = self.stride == other.stride;
        let axes = self.axes.iter().zip(&other.axes).enumerate().map(|(axis, (a, b))| {
            let contiguity = if counts_alike { a.contiguity.min(b.contiguity) } else { 1 };
            let divisibility = self.divisor_of_runs(axis, contiguity).min(other.divisor_of_runs(axis, contiguity));
            Axis { contiguity, divisibility, constancy: a.constancy.min(b.constancy) }
        });
        Self {
            axes: axes.collect(),
            stride: if counts_alike { self.stride } else { 0 },
            interval: self.interval.union(other.interval),
            hides_runs: self.hides_runs || other.hides_runs,
        }
    }

    /// Lets what divides every element inform each axis and the bounds.
    pub fn tightened(mut self) -> Self {
        let divisor = self.divisor_of_all();
        for axis in &mut self.axes {
            axis.divisibility = axis.divisibility.max(divisor);
        }
        self.interval.high = (self.interval.high & -(divisor as i64)).max(self.interval.low);
        self
    }
}
