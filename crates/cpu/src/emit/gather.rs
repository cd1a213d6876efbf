//! Gathers and histograms, whose indices lead into a tile in the arena.

use smalti_ir::{InstData, Op, Scalar, Value};

use super::Emitter;
use super::nest::Nest;
use crate::arena::Buffer;
use crate::c::Type;
use crate::index::{Coord, Index};

impl Emitter<'_> {
    pub(super) fn gather(&mut self, data: &InstData, axis: usize, index: &Index) -> String {
        let (source, indices) = (self.buffers[&data.args[0]].clone(), data.args[1]);
        let last = self.func.ty(data.args[0]).shape[axis] - 1;
        let Some(along) = index.vector_axis() else { return self.read_picked(&source, indices, axis, last, index) };
        let (ty, word) = (source.elem.with_lanes(self.nest.lanes), Type::holding(Scalar::I32, self.nest.lanes));
        let row = index.with(axis, Coord::Zero);
        if self.simplify(indices, index).vector_axis().is_none() && along != axis {
            return self.read_picked(&source, indices, axis, last, index);
        }
        if along == axis
            && source.is_contiguous(axis)
            && let Some(steps) = self.fixed_steps(indices, axis, last)
        {
            let first = self.element(indices, &index.at(Coord::Counter(self.nest.axis)));
            let address = format!("{} + (i64){first} * {}", source.address(&row), source.strides[axis]);
            return self.shuffle(ty, &address, &steps);
        }
        let bytes = |positions: &str, last: u32, stride: u64| {
            format!("min_{word}({positions}, {}) * {stride}u", word.splat(&last.to_string()))
        };
        let mut offsets = bytes(&self.element(indices, index), last, source.strides[axis]);
        if along != axis {
            let positions = format!("iota_{word}() + (u32){}", index.0[along]);
            offsets += &format!(" + {}", bytes(&positions, self.nest.row_length() - 1, source.strides[along]));
        }
        self.code.define(ty, &format!("gather_{ty}({}, {offsets})", source.address(&row.at(Coord::Zero))))
    }

    /// Reads at a position on the axis that all lanes share.
    fn read_picked(&mut self, source: &Buffer, indices: Value, axis: usize, last: u32, index: &Index) -> String {
        let position = self.element(indices, &index.at(Coord::Zero));
        let shift = format!(" + (i64)min_u32({position}, {last}) * {}", source.strides[axis]);
        self.read_shifted(source, &index.with(axis, Coord::Zero), &shift)
    }

    /// The vector whose lanes lie `steps` elements from `address`. They span at most two vectors.
    pub(super) fn shuffle(&mut self, ty: Type, address: &str, steps: &[i64]) -> String {
        let lowest = steps.iter().copied().min().unwrap_or(0);
        let mut load = |from: i64| {
            self.code.define(ty, &format!("load_{ty}({address} + {})", (lowest + from) * ty.elem_bytes() as i64))
        };
        let low = load(0);
        let high =
            if steps.iter().any(|step| step - lowest >= ty.lanes.into()) { load(ty.lanes.into()) } else { low.clone() };
        let order = (0..ty.lanes as usize).map(|lane| steps.get(lane).map_or(0, |step| step - lowest).to_string());
        let order = order.collect::<Vec<_>>().join(", ");
        self.code.define(ty, &format!("SHUFFLE({}, {low}, {high}, {order})", ty.unsigned()))
    }

    /// How far each lane's index lies from the first lane's, if that is small and the same in every vector.
    fn fixed_steps(&self, indices: Value, axis: usize, last: u32) -> Option<Vec<i64>> {
        if self.plan.varying(self.func, indices) != 1 << axis {
            return None;
        }
        let table = self.tabulate(indices).filter(|table| table.iter().all(|&index| index <= last.into()))?;
        let lanes = self.nest.lanes as usize;
        let steps_of = |vector: &[u64]| Vec::from_iter(vector.iter().map(|&index| index as i64 - vector[0] as i64));
        let steps = steps_of(table.chunks(lanes).next()?);
        let is_near = steps.iter().max()? - steps.iter().min()? < 2 * lanes as i64;
        let repeats = table.chunks(lanes).all(|vector| steps.starts_with(&steps_of(vector)));
        (table.len() == self.nest.row_length() as usize && is_near && repeats).then_some(steps)
    }

    /// The elements of an integer tile that varies along at most one axis, if they are known when compiling.
    fn tabulate(&self, value: Value) -> Option<Vec<u64>> {
        let (data, ty) = (self.func.producer(value)?, self.func.ty(value));
        match data.op {
            Op::Const(bits) => Some(vec![bits]),
            _ if !self.plan.is_cheap(value) => None,
            Op::Iota => Some((0..ty.elements() as u64).collect()),
            Op::Broadcast | Op::Reshape | Op::Permute(_) => self.tabulate(data.args[0]),
            Op::Binary(op) => {
                let (a, b) = (self.tabulate(data.args[0])?, self.tabulate(data.args[1])?);
                let pairs = a.iter().cycle().zip(b.iter().cycle()).take(a.len().max(b.len()));
                Some(pairs.map(|(&a, &b)| op.apply(ty.elem, a, b)).collect())
            }
            _ => None,
        }
    }

    pub(super) fn histogram(&mut self, data: &InstData) {
        let (result, shape) = (data.results[0], self.func.ty(data.args[0]).shape.clone());
        let (counts, bins) = (self.allocate(result, 0), self.func.ty(result).shape[0]);
        self.code.line(format_args!("__builtin_memset(arena + {}, 0, {});", counts.offset, counts.size));
        self.each_element(Nest { shape, lanes: 1, ..Nest::default() }, &[], |this, index| {
            let [value, mask] = [0, 1].map(|position| this.element(data.args[position], index));
            let count = format!("((u32 *)(arena + {}))[{value}]", counts.offset);
            this.code.line(format_args!("if ({mask} && {value} < {bins}) {count}++;"));
        });
        self.keep(result, counts);
    }
}
