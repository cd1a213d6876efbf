//! Loop nests: a loop for each axis of a tile, of which the innermost steps by whole vectors.

use rustc_hash::FxHashSet;
use smalti_ir::{Op, Shape, Value};

use super::Emitter;
use super::window::{Access, Window};
use crate::arena::Buffer;
use crate::index::{self, Coord, Index};

/// A row's loop is unrolled if that makes no more lines than this.
const UNROLLED_LINES: u64 = 48;
/// A nest that computes more vectors than this hides the tests of its accesses, so it gets no copy without them.
const MAX_COPIED_VECTORS: usize = 32;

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
    /// The tiles that it computes, and its store if it has one.
    pub roots: Vec<Value>,
    pub store: Option<Access>,
    /// Other tiles that it computes on the way and keeps.
    pub guests: Vec<(Value, Buffer)>,
    /// The accesses that need no tests in the copy of the nest that is being written.
    pub windows: Vec<Window>,
    /// Addresses, in C, to prefetch at each vector.
    pub prefetched: Vec<String>,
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

    pub fn outer_axes(&self) -> impl Iterator<Item = usize> {
        (0..self.shape.len()).filter(|&axis| axis != self.axis && self.shape[axis] > 1)
    }

    fn header(&self, axis: usize, step: u32) -> String {
        let size = self.shape[axis];
        if self.reversed == Some(axis) {
            format!("for (i64 i{axis} = {}; i{axis} >= 0; i{axis} -= {step})", size - step)
        } else {
            format!("for (i64 i{axis} = 0; i{axis} < {size}; i{axis} += {step})")
        }
    }

    /// gcc unrolls a loop in part only after most of its passes, but one that it unrolls whole it also tidies up.
    fn unrolled_header(&self, factor: u32) -> String {
        let (Self { axis, lanes, .. }, length) = (self, self.row_length());
        let groups = format!("for (i64 j = 0; j < {length}; j += {})", factor * lanes);
        format!("{groups} UNROLLED for (i64 u = 0, i{axis} = j; u < {factor}; u++, i{axis} += {lanes})")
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
        let mut nest =
            Nest { shape, axis, lanes: self.options.vectors.lanes(), roots: roots.to_vec(), ..Nest::default() };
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

    /// The accesses of the loads among `vectors`, in a fixed order.
    pub(super) fn loads_among(&self, vectors: FxHashSet<(Value, Index)>) -> Vec<Access> {
        let mut vectors = Vec::from_iter(vectors);
        vectors.sort_by_key(|(value, _)| *value);
        let load = |(value, index): (Value, Index)| {
            self.fused_producer(value)
                .filter(|data| matches!(data.op, Op::Load(_)))
                .map(|load| self.access(load, &index))
        };
        vectors.into_iter().filter_map(load).collect()
    }

    /// Writes a whole nest, which also computes and keeps `guests`.
    pub(super) fn each_element(&mut self, nest: Nest, guests: &[Value], body: impl Fn(&mut Self, &Index)) {
        self.each_row(nest, guests, |this| this.along_row(&body));
    }

    /// Writes the outer loops of a nest around `row`: once for tiles whose accesses are windows, and once for all others.
    pub(super) fn each_row(&mut self, nest: Nest, guests: &[Value], row: impl Fn(&mut Self)) {
        let guests = guests.iter().map(|&guest| (guest, self.allocate(guest, nest.axis))).collect();
        self.nest = Nest { guests, ..nest };
        let vectors = self.vectors_computed(&self.nest.roots, &self.nest);
        let may_copy = self.nest.lanes > 1 && vectors.len() <= MAX_COPIED_VECTORS;
        let accesses = Vec::from_iter(self.loads_among(vectors).into_iter().chain(self.nest.store.clone()));
        if accesses.is_empty() {
            self.nest.prefetched = self.rows_ahead();
        }
        let windows = Vec::from_iter(accesses.iter().filter(|_| may_copy).filter_map(|access| self.window(access)));
        let lines = if windows.is_empty() {
            self.outer_loops(&row).div_ceil(4)
        } else {
            let tests = Vec::from_iter(windows.iter().map(|window| window.holds.as_str()));
            self.code.open(format_args!("if ({})", tests.join(" && ")));
            self.nest.windows = windows;
            let lines = self.outer_loops(&row);
            self.nest.windows.clear();
            self.code.close();
            self.code.open("else");
            self.outer_loops(&row);
            self.code.close();
            lines
        };
        self.code.forget();
        let rows = self.nest.outer_axes().map(|axis| u64::from(self.nest.shape[axis])).product::<u64>();
        self.add_work(rows * u64::from(self.nest.row_length().div_ceil(self.nest.lanes)) * lines);
        std::mem::take(&mut self.nest.guests).into_iter().for_each(|(guest, buffer)| self.keep(guest, buffer));
    }

    /// Gives the number of lines written. Where accesses have tests, most are for a whole row or for rare paths.
    fn outer_loops(&mut self, row: impl Fn(&mut Self)) -> u64 {
        let (outer, lines) = (Vec::from_iter(self.nest.outer_axes()), self.code.lines);
        outer.iter().for_each(|&axis| self.code.open(self.nest.header(axis, 1)));
        row(self);
        outer.iter().for_each(|_| self.code.close());
        self.code.lines - lines
    }

    /// Writes the innermost loop of the current nest.
    pub(super) fn along_row(&mut self, body: impl FnOnce(&mut Self, &Index)) {
        let (index, lines) = (self.nest.index(), self.code.lines);
        let loops = self.nest.row_length() > 1;
        if loops {
            self.nest.row_depth = Some(self.code.depth());
            self.code.open(self.nest.header(self.nest.axis, self.nest.lanes));
        }
        for (guest, buffer) in self.nest.guests.clone() {
            let element = self.element(guest, &index);
            self.write(&buffer, &index, &element);
        }
        for row in self.nest.prefetched.clone() {
            self.code.line(format_args!("__builtin_prefetch({row}, 0, 2);"));
        }
        body(self, &index);
        if loops {
            let vectors = self.nest.row_length().div_ceil(self.nest.lanes);
            let fits = |&factor: &u32| {
                vectors.is_multiple_of(factor) && u64::from(factor) * (self.code.lines - lines) <= UNROLLED_LINES
            };
            if let Some(factor) = [8, 4, 2, 7, 5, 3].into_iter().find(fits).filter(|_| self.nest.reversed.is_none()) {
                self.code.reopen(self.nest.unrolled_header(factor));
            }
            self.code.close();
            self.nest.row_depth = None;
        }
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
