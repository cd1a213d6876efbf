//! Fetches what comes next while a program computes: the next trip's operands during a product, and the next rows of
//! a row-wise kernel during a nest that touches no array.
//!
//! The hardware's prefetcher cannot follow short rows that are far apart, and idles while nothing is read. The guess here
//! is that rows are evenly spaced and that a tile moves as far as it last did, or at first by its own depth. A prefetch
//! cannot fault, so a wrong guess is harmless.

use smalti_ir::{Inst, Op, Scalar, Value};

use super::Emitter;
use super::nest::Nest;
use super::window::Access;
use crate::c::Type;
use crate::index::{self, Coord, Index};

/// A shorter row is fetched too soon before its use to gain anything, and a longer one would crowd the cache.
const FOLLOWED_LENGTHS: std::ops::RangeInclusive<u32> = 256..=16384;
const MAX_FOLLOWED: usize = 4;

/// A load or store of one row, outside all loops, which is followed from program to program.
pub struct Trail {
    inst: Inst,
    length: u32,
    elem: Scalar,
    /// The place in the arena of its last address, and after that of the one expected next.
    offset: i64,
    /// Whether some nest prefetches it.
    is_served: bool,
}

/// Rows that will probably be loaded soon.
pub struct Stream {
    /// C expressions for the address of the first, and the distance to the next.
    pub start: String,
    pub stride: String,
    pub rows: u64,
    pub row_bytes: u64,
}

impl Emitter<'_> {
    /// Runs before anything else is in the arena, so that the trails' places are theirs alone.
    pub(super) fn find_trails(&mut self) {
        let func = self.func;
        for &inst in &func[func.body].insts {
            let data = &func[inst];
            let is_used = || matches!(data.op, Op::Store(_)) || self.plan.last_use(data.results[0]) > 0;
            if !matches!(data.op, Op::Load(_) | Op::Store(_)) || !is_used() || self.trails.len() == MAX_FOLLOWED {
                continue;
            }
            let ty = func.ty(data.args[2]);
            let length = ty.shape.get(index::last_long_axis(&ty.shape)).copied().unwrap_or(1);
            if ty.elements() == length as usize && FOLLOWED_LENGTHS.contains(&length) {
                let offset = self.arena.allocate(Type::holding(Scalar::Ptr, 1), &[2], 0).offset;
                self.trails.push(Trail { inst, length, elem: ty.elem, offset, is_served: false });
            }
        }
    }

    /// Writes the code that notes where an access is, if it has a trail.
    pub(super) fn follow(&mut self, inst: Inst) {
        let Some(&Trail { offset, .. }) = self.trails.iter().find(|trail| trail.inst == inst) else { return };
        let pointer = self.func[inst].args[0];
        let first = self.element(pointer, &Index(self.func.ty(pointer).shape.iter().map(|_| Coord::Zero).collect()));
        self.code.line(format_args!("follow_u64(arena + {offset}, {first});"));
        self.code.forget();
    }

    /// The addresses that the current nest should prefetch at each vector, if it is the first to be idle along such a row.
    pub(super) fn rows_ahead(&mut self) -> Vec<String> {
        let nest = &self.nest;
        if self.trips > 1 || nest.lanes == 1 || nest.outer_axes().next().is_some() {
            return Vec::new();
        }
        let serve = |trail: &mut Trail| {
            trail.is_served = true;
            let row = self.code.define("char *", &format!("(char *)load_u64(arena + {})", trail.offset + 8));
            format!("{row} + i{} * {}", nest.axis, trail.elem.bytes())
        };
        self.trails
            .iter_mut()
            .filter(|trail| !trail.is_served && trail.length == nest.row_length())
            .map(serve)
            .collect()
    }

    /// The streams of the matrices that `nest` loads in order to compute `root`.
    pub(super) fn streams(&mut self, root: Value, nest: &Nest, depth: usize) -> Vec<Stream> {
        if self.trips == 1 || nest.shape.len() != 2 {
            return Vec::new();
        }
        let across = 1 - nest.axis;
        let loads = self.loads_among(self.vectors_computed(&[root], nest));
        let stream = |Access { pointer, elem, index, .. }| {
            if !self.is_surely_contiguous(pointer, &index, elem) || !index.depends_on(across) {
                return None;
            }
            let (rows, previous) = (self.code.fresh_name(), self.code.define_for_program("u64", "0"));
            self.code.line(format_args!("u64 {rows}[2];"));
            self.code.open(format_args!("for (i64 i{across} = 0; i{across} < 2; i{across}++)"));
            let address = self.element(pointer, &index.at(Coord::Zero));
            self.code.line(format_args!("{rows}[i{across}] = {address};"));
            self.code.close();
            let (stride, count) = (format!("{rows}[1] - {rows}[0]"), u64::from(nest.shape[across]));
            let row_bytes = u64::from(nest.row_length() * elem.bytes());
            let first_move = if nest.axis == depth { row_bytes.to_string() } else { format!("{count} * ({stride})") };
            let start =
                self.code.define("u64", &format!("{rows}[0] + ({previous} ? {rows}[0] - {previous} : {first_move})"));
            self.code.line(format_args!("{previous} = {rows}[0];"));
            Some(Stream { start, stride, rows: count, row_bytes })
        };
        loads.into_iter().filter_map(stream).collect()
    }
}
