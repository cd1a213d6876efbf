//! Loop nests: a loop for each axis of a tile, of which the innermost steps by whole vectors.

use rustc_hash::FxHashSet;
use smalti_ir::{Op, Shape, Value};

use super::Emitter;
use crate::arena::Buffer;
use crate::index::{self, Coord, Index};

/// A row's loop is unrolled if that makes no more lines than this.
const UNROLLED_LINES: u64 = 48;

#[derive(Clone, Default)]
pub struct Nest {
    pub shape: Shape,
    /// The axis of the innermost loop. One run of that loop is a *row*.
    pub axis: usize,
    pub lanes: u32,
    /// An axis whose loop counts down.
    pub reversed: Option<usize>,
    /// While a row's loop is open, the depth of the scope around it.
    pub row_depth: Option<usize>,
}

impl Nest {
    pub fn index(&self) -> Index {
        let coord = |axis: usize| match self.shape[axis] {
            1 => Coord::Zero,
            _ if axis == self.axis && self.lanes > 1 => Coord::Vector(axis),
            _ => Coord::Counter(axis),
        };
        Index((0..self.shape.len()).map(coord).collect())
    }

    pub fn row_length(&self) -> u32 {
        self.shape.get(self.axis).copied().unwrap_or(1)
    }

    /// Whether a row's last vector has lanes that lie outside the tile.
    pub fn is_ragged(&self) -> bool {
        !self.row_length().is_multiple_of(self.lanes)
    }

    fn header(&self, axis: usize, step: u32) -> String {
        let size = self.shape[axis];
        if self.reversed == Some(axis) {
            format!("for (i64 i{axis} = {}; i{axis} >= 0; i{axis} -= {step})", size - step)
        } else {
            format!("for (i64 i{axis} = 0; i{axis} < {size}; i{axis} += {step})")
        }
    }
}

impl Emitter<'_> {
    /// The nest for computing tiles of one shape, along the axis that makes the most accesses contiguous.
    pub(super) fn choose_nest(&self, roots: &[Value], destination: Option<&Buffer>) -> Nest {
        self.best_nest(roots, |nest| destination.is_some_and(|buffer| buffer.is_contiguous(nest.axis)))
    }

    pub(super) fn best_nest(&self, roots: &[Value], writes_contiguously: impl Fn(&Nest) -> bool) -> Nest {
        let shape = &self.func.ty(roots[0]).shape;
        let nests = (0..shape.len()).filter(|&axis| shape[axis] > 1).map(|axis| self.nest_along(roots, axis));
        let merit = |nest: &Nest| {
            let contiguous = self.contiguous_reads(roots, nest) + u32::from(writes_contiguously(nest));
            (1 + 4 * contiguous) * nest.row_length().min(self.options.vectors.lanes())
        };
        nests.max_by_key(merit).unwrap_or_else(|| self.nest_along(roots, index::last_long_axis(shape)))
    }

    /// With a register's worth of lanes of the widest type that is computed in vectors.
    pub(super) fn nest_along(&self, roots: &[Value], axis: usize) -> Nest {
        let shape = self.func.ty(roots[0]).shape.clone();
        let mut nest = Nest { shape, axis, lanes: self.options.vectors.lanes(), ..Nest::default() };
        let is_wide = |(value, _): &(Value, Index)| self.func.ty(*value).elem.bits() == 64;
        if nest.row_length() == 1 {
            nest.lanes = 1;
        } else if roots.iter().any(|&root| self.func.ty(root).elem.bits() == 64)
            || self.vectors_computed(roots, &nest).iter().any(is_wide)
        {
            nest.lanes /= 2;
        }
        nest
    }

    fn contiguous_reads(&self, roots: &[Value], nest: &Nest) -> u32 {
        let is_contiguous =
            |(value, index): &&(Value, Index)| match (self.buffers.get(value), self.func.producer(*value)) {
                (Some(buffer), _) => index.vector_axis().is_some_and(|axis| buffer.is_contiguous(axis)),
                (None, Some(load)) => {
                    matches!(load.op, Op::Load(_))
                        && self.is_surely_contiguous(load.args[0], index, self.func.ty(*value).elem)
                }
                (None, None) => false,
            };
        self.vectors_computed(roots, nest).iter().filter(is_contiguous).count() as u32
    }

    /// The vectors that a nest computes or reads on the way to `roots`. Addresses are not among them.
    pub(super) fn vectors_computed(&self, roots: &[Value], nest: &Nest) -> FxHashSet<(Value, Index)> {
        let mut seen = FxHashSet::default();
        let mut pending: Vec<_> = roots.iter().map(|&root| (root, nest.index())).collect();
        while let Some((value, index)) = pending.pop() {
            let index = self.simplify(value, &index);
            if index.vector_axis().is_none() || !seen.insert((value, index.clone())) {
                continue;
            }
            match self.fused_producer(value) {
                Some(load) if matches!(load.op, Op::Load(_)) => {
                    pending.extend(self.split_mask(load.args[1], &index).irregular);
                    pending.push((load.args[2], index));
                }
                Some(data) => pending.extend(data.args.iter().map(|&arg| (arg, index.of_operands(self.func, data)))),
                None => {}
            }
        }
        seen
    }

    /// Writes a whole nest, which also computes and keeps `guests`.
    pub(super) fn each_element(&mut self, nest: Nest, guests: &[Value], body: impl FnOnce(&mut Self, &Index)) {
        self.each_row(nest, |this| this.along_row(guests, body));
    }

    /// Writes the outer loops of a nest around `row`.
    pub(super) fn each_row(&mut self, nest: Nest, row: impl FnOnce(&mut Self)) {
        let outer: Vec<_> = (0..nest.shape.len()).filter(|&axis| axis != nest.axis && nest.shape[axis] > 1).collect();
        let (lines, rows) = (self.code.lines, outer.iter().map(|&axis| u64::from(nest.shape[axis])).product::<u64>());
        outer.iter().for_each(|&axis| self.code.open(nest.header(axis, 1)));
        self.nest = nest;
        row(self);
        outer.iter().for_each(|_| self.code.close());
        self.code.forget();
        let vectors = u64::from(self.nest.row_length().div_ceil(self.nest.lanes));
        // Most lines are for a row as a whole, or for paths seldom taken.
        self.add_work(rows * vectors * (self.code.lines - lines).div_ceil(4));
    }

    /// Writes the innermost loop of the current nest.
    pub(super) fn along_row(&mut self, guests: &[Value], body: impl FnOnce(&mut Self, &Index)) {
        let (index, lines) = (self.nest.index(), self.code.lines);
        let loops = self.nest.row_length() > 1;
        if loops {
            self.nest.row_depth = Some(self.code.depth());
            self.code.open(self.nest.header(self.nest.axis, self.nest.lanes));
        }
        let kept: Vec<_> = guests.iter().map(|&guest| (guest, self.allocate(guest, self.nest.axis))).collect();
        for (guest, buffer) in &kept {
            let element = self.element(*guest, &index);
            self.write(buffer, &index, &element);
        }
        body(self, &index);
        if loops {
            let vectors = self.nest.row_length().div_ceil(self.nest.lanes);
            let factor = (UNROLLED_LINES / (self.code.lines - lines).max(1)).min(vectors.into()).min(8);
            if factor > 1 {
                self.before_row(|this| this.code.line(format_args!("#pragma GCC unroll {}", 1 << factor.ilog2())));
            }
            self.code.close();
            self.nest.row_depth = None;
        }
        kept.into_iter().for_each(|(guest, buffer)| self.keep(guest, buffer));
    }

    /// Writes code that runs once, ahead of the row's loop.
    pub(super) fn before_row<T>(&mut self, write: impl FnOnce(&mut Self) -> T) -> T {
        let Some(depth) = self.nest.row_depth.take() else { return write(self) };
        let inner = self.code.suspend(depth);
        let result = write(self);
        self.code.resume(inner);
        self.nest.row_depth = Some(depth);
        result
    }

    /// Writes a loop over those lanes of the current vector that lie inside the tile.
    pub(super) fn each_lane(&mut self, index: &Index, body: impl FnOnce(&mut Self, &Index)) {
        let Nest { axis, lanes, .. } = self.nest;
        let inside =
            if self.nest.is_ragged() { format!(" && i{axis} + l < {}", self.nest.row_length()) } else { String::new() };
        self.code.open(format_args!("for (i64 l = 0; l < {lanes}{inside}; l++)"));
        body(self, &index.at(Coord::Lane(axis)));
        self.code.close();
    }
}
