//! Names the elements of a tile in terms of a nest's loop counters, and follows them through rearrangements.

use std::fmt;

use smallvec::{SmallVec, smallvec};
use smalti_ir::{Func, InstData, Op};

/// A set of axes, a bit for each.
pub type Axes = u64;

/// A position on one axis of a tile. The number is an axis of the nest, whose counter is `i0`, `i1`, ...
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Coord {
    Zero,
    One,
    Counter(usize),
    /// A vector of consecutive positions that starts at the counter.
    Vector(usize),
    /// Lane `l` of that vector, in a loop over lanes.
    Lane(usize),
}

impl Coord {
    /// The axis of the nest with which it moves.
    pub fn nest_axis(self) -> Option<usize> {
        match self {
            Self::Zero | Self::One => None,
            Self::Counter(axis) | Self::Vector(axis) | Self::Lane(axis) => Some(axis),
        }
    }
}

/// The position, or the first of a vector, in C.
impl fmt::Display for Coord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Zero => write!(f, "0"),
            Self::One => write!(f, "1"),
            Self::Counter(axis) | Self::Vector(axis) => write!(f, "i{axis}"),
            Self::Lane(axis) => write!(f, "(i{axis} + l)"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Index(pub SmallVec<[Coord; 4]>);

impl Index {
    /// The axis of the tile along which it names a vector.
    pub fn vector_axis(&self) -> Option<usize> {
        self.0.iter().position(|coord| matches!(coord, Coord::Vector(_)))
    }

    /// Narrows the vector to one position.
    pub fn at(&self, position: Coord) -> Self {
        Self(self.0.iter().map(|&coord| if matches!(coord, Coord::Vector(_)) { position } else { coord }).collect())
    }

    /// The element at which the nest starts, or its neighbour along an axis of the nest.
    pub fn next_to_origin(&self, along: Option<usize>) -> Self {
        let place = |&coord: &Coord| match coord.nest_axis() {
            None => coord,
            axis if axis == along => Coord::One,
            _ => Coord::Zero,
        };
        Self(self.0.iter().map(place).collect())
    }

    /// Zeroes the positions on all other axes.
    pub fn only(&self, axes: Axes) -> Self {
        Self(
            self.0
                .iter()
                .zip(0..)
                .map(|(&coord, axis)| if axes >> axis & 1 == 1 { coord } else { Coord::Zero })
                .collect(),
        )
    }

    pub fn with(&self, axis: usize, coord: Coord) -> Self {
        let mut moved = self.clone();
        moved.0[axis] = coord;
        moved
    }

    pub fn without(&self, axis: usize) -> Self {
        let mut rest = self.clone();
        rest.0.remove(axis);
        rest
    }

    pub fn depends_on(&self, axis: usize) -> bool {
        self.0.iter().any(|coord| coord.nest_axis() == Some(axis))
    }

    /// Where in its operands a fusible instruction finds what it needs for this element of its result.
    pub fn of_operands(&self, func: &Func, data: &InstData) -> Self {
        if !data.op.is_rearrangement() {
            return self.clone();
        }
        let mut index = Self(smallvec![Coord::Zero; func.ty(data.args[0]).rank()]);
        for (from, to) in moved_axes(func, data) {
            index.0[from] = self.0[to];
        }
        index
    }
}

/// The axes of more than one element.
fn long(shape: &[u32]) -> impl Iterator<Item = usize> {
    (0..shape.len()).filter(|&axis| shape[axis] > 1)
}

pub fn long_axes(shape: &[u32]) -> Axes {
    long(shape).fold(0, |axes, axis| axes | 1 << axis)
}

/// The axis that is contiguous in row-major order.
pub fn last_long_axis(shape: &[u32]) -> usize {
    long(shape).last().unwrap_or(0)
}

/// Whether a reshape only adds and drops axes of size 1.
pub fn keeps_long_axes(func: &Func, reshape: &InstData) -> bool {
    let sizes = |value| func.ty(value).shape.iter().filter(|&&size| size > 1);
    sizes(reshape.args[0]).eq(sizes(reshape.results[0]))
}

/// Pairs each long axis of a rearrangement's operand with the axis of the result that it becomes.
fn moved_axes(func: &Func, data: &InstData) -> SmallVec<[(usize, usize); 4]> {
    let (from, to) = (&func.ty(data.args[0]).shape, &func.ty(data.results[0]).shape);
    match &data.op {
        Op::Permute(order) => long(to).map(|axis| (order[axis].into(), axis)).collect(),
        Op::Reshape => long(from).zip(long(to)).collect(),
        _ => long(from).map(|axis| (axis, axis)).collect(),
    }
}

/// The axes along which a fusible instruction's result varies, given those along which any operand does.
pub fn varying(func: &Func, data: &InstData, operands: Axes) -> Axes {
    match data.op {
        Op::Iota => long_axes(&func.ty(data.results[0]).shape),
        _ if data.op.is_rearrangement() => {
            moved_axes(func, data).iter().fold(0, |axes, &(from, to)| axes | (operands >> from & 1) << to)
        }
        _ => operands,
    }
}
