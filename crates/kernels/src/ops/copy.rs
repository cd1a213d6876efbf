//! Checks and launches `copy.py`.

use std::cmp::Reverse;

use super::batches::{LONGEST_GRID_AXIS, given, in_batches, merge_axes};
use super::{Queue, side};
use crate::tensor::LONGEST_AXIS;
use crate::{Call, Program, Result, Tensor, program};

static COPY: Program = program!("copy.py", "copy");

impl Queue<'_> {
    /// Copies `source`, which broadcasts, and converts its elements.
    pub fn copy(&self, source: &Tensor, out: &Tensor) -> Result<()> {
        source.expect_element("source", &[source.element])?;
        out.expect_output("out", out.element, &out.shape)?;
        let source = source.expect_broadcast("source", &out.shape, &[])?;
        if out.is_empty() {
            return Ok(());
        }
        let mut order: Vec<usize> = (0..out.rank()).collect();
        order.sort_by_key(|&axis| Reverse(out.strides[axis]));
        let mut views = [&source, out].map(|tensor| Some(tensor.permuted(&order)));
        let rank = merge_axes(&mut views, order.len(), LONGEST_AXIS);
        // A tile is wide along the axis that is written contiguously, and high along the one that is read so.
        let read = given(&views[0]).strides.iter().position(|&stride| stride == 1).filter(|axis| axis + 1 < rank);
        let views =
            views.map(|view| Some(read.map_or(view.clone()?, |axis| given(&view).with_axis_moved(axis, rank - 2))));
        let longest = [LONGEST_GRID_AXIS, LONGEST_GRID_AXIS, LONGEST_AXIS, LONGEST_AXIS];
        in_batches(views.each_ref().map(Option::as_ref), rank, &longest, &mut |[source, out]| {
            let (source, out) = (given(source), given(out));
            let [outer, inner, m, n] = [0, 1, 2, 3].map(|axis| out.shape[axis]);
            let columns = side(n, 4, if read.is_some() { 64 * 64 / side(m, 4, 64) } else { 4096 });
            let rows = side(m, 1, 4096 / columns);
            let mut call = Call::over([m.div_ceil(rows) * n.div_ceil(columns), inner, outer])?;
            call.array(source)
                .array(out)
                .size(m, source.grain_along(2))
                .size(n, out.grain().max(source.grain_along(3)));
            call.constants([rows, columns]);
            self.run(&COPY, call, 4)
        })
    }

    /// A copy whose rows are contiguous and aligned. What the tensor only repeats, the copy repeats too.
    pub(super) fn packed(&self, tensor: &Tensor) -> Result<Tensor> {
        let mut distinct = tensor.without_repeats();
        distinct.shape[tensor.rank() - 1] = tensor.shape[tensor.rank() - 1];
        let copy = self.temporary(tensor.element, &distinct.shape)?;
        self.copy(&distinct, &copy)?;
        copy.expect_broadcast("a copy", &tensor.shape, &[])
    }

    /// The tensor, or a copy of it, with contiguous and aligned rows.
    pub(super) fn aligned(&self, tensor: &Tensor) -> Result<Tensor> {
        if tensor.has_aligned_rows() { Ok(tensor.clone()) } else { self.packed(tensor) }
    }
}
