//! Fetches the next trip's operands while a product is being summed.
//!
//! The rows of a tile are too short and too far apart for the hardware's prefetcher. The guess here is that rows are
//! evenly spaced and that a tile moves as far as it last did. A prefetch cannot fault, so a wrong guess is harmless.

use smalti_ir::{Op, Value};

use super::Emitter;
use super::nest::Nest;
use crate::index::Coord;

/// Rows that will probably be loaded soon.
pub struct Stream {
    /// C expressions for the address of the first, and the distance to the next.
    pub start: String,
    pub stride: String,
    pub rows: u64,
    pub row_bytes: u64,
}

impl Emitter<'_> {
    /// The streams of the matrices that `nest` loads in order to compute `root`.
    pub(super) fn streams(&mut self, root: Value, nest: &Nest) -> Vec<Stream> {
        if self.trips == 1 || nest.shape.len() != 2 {
            return Vec::new();
        }
        let across = 1 - nest.axis;
        let mut loads: Vec<_> = self.vectors_computed(&[root], nest).into_iter().collect();
        loads.sort_by_key(|(value, _)| *value);
        let stream = |(value, index): (Value, _)| {
            let (load, elem) = (self.fused_producer(value)?, self.func.ty(value).elem);
            if !matches!(load.op, Op::Load(_))
                || !self.is_surely_contiguous(load.args[0], &index, elem)
                || !index.depends_on(across)
            {
                return None;
            }
            let (rows, previous) = (self.code.fresh_name(), self.code.define_for_program("u64", "0"));
            self.code.line(format_args!("u64 {rows}[2];"));
            self.code.open(format_args!("for (i64 i{across} = 0; i{across} < 2; i{across}++)"));
            let address = self.element(load.args[0], &index.at(Coord::Zero));
            self.code.line(format_args!("{rows}[i{across}] = {address};"));
            self.code.close();
            let start = self.code.define("u64", &format!("{previous} ? 2 * {rows}[0] - {previous} : {rows}[0]"));
            self.code.line(format_args!("{previous} = {rows}[0];"));
            let row_bytes = u64::from(nest.row_length() * elem.bytes());
            Some(Stream { start, stride: format!("{rows}[1] - {rows}[0]"), rows: nest.shape[across].into(), row_bytes })
        };
        loads.into_iter().filter_map(stream).collect()
    }
}
