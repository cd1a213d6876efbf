//! Other views of a tensor's memory. An axis or an index that it does not have is a panic, as with a slice.

use smallvec::SmallVec;

use crate::Tensor;

impl Tensor {
    /// One index of an axis, without that axis.
    pub fn at(&self, axis: usize, index: u64) -> Self {
        let mut view = self.narrowed(axis, index, 1);
        view.shape.remove(axis);
        view.strides.remove(axis);
        view
    }

    pub fn narrowed(&self, axis: usize, start: u64, length: u64) -> Self {
        assert!(start + length <= self.shape[axis], "{start}+{length} is past axis {axis} of {:?}", self.shape);
        let mut view = self.clone();
        view.address += start * self.strides[axis] * self.element_bytes();
        view.shape[axis] = length;
        view
    }

    pub fn with_unit_axis(&self, axis: usize) -> Self {
        let mut view = self.clone();
        view.shape.insert(axis, 1);
        view.strides.insert(axis, 0);
        view
    }

    /// The axis and the next as one, if their strides allow.
    pub fn merged(&self, axis: usize) -> Option<Self> {
        let (outer, inner) = (self.shape[axis], self.shape[axis + 1]);
        let is_even = outer <= 1 || inner <= 1 || self.strides[axis + 1].checked_mul(inner) == Some(self.strides[axis]);
        let mut view = self.clone();
        view.shape.remove(axis);
        view.shape[axis] = outer.checked_mul(inner)?;
        view.strides.remove(if inner == 1 && outer != 1 { axis + 1 } else { axis });
        is_even.then_some(view)
    }

    /// The axis as two, of which the first has `outer` indices. That divides its size.
    pub fn unmerged(&self, axis: usize, outer: u64) -> Self {
        let (mut view, inner) = (self.with_unit_axis(axis), self.shape[axis].checked_div(outer).unwrap_or(0));
        (view.shape[axis], view.shape[axis + 1]) = (outer, inner);
        view.strides[axis] = if outer > 1 { inner * self.strides[axis] } else { 0 };
        view
    }

    /// Axis `i` of the view is axis `order[i]` of the tensor.
    pub fn permuted(&self, order: &[usize]) -> Self {
        Self::new(self.address, self.element, order.iter().map(|&axis| (self.shape[axis], self.strides[axis])))
    }

    pub fn swapped(&self, first: usize, second: usize) -> Self {
        let mut view = self.clone();
        view.shape.swap(first, second);
        view.strides.swap(first, second);
        view
    }

    /// With its last two axes swapped.
    pub fn transposed(&self) -> Self {
        self.swapped(self.rank() - 2, self.rank() - 1)
    }

    pub fn with_axis_moved(&self, from: usize, to: usize) -> Self {
        let mut order: SmallVec<[usize; 6]> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.permuted(&order)
    }

    /// Repeated to this shape, if NumPy's rules allow.
    pub fn broadcast(&self, shape: &[u64]) -> Option<Self> {
        let added = shape.len().checked_sub(self.rank())?;
        let stride = |axis: usize| match axis.checked_sub(added) {
            Some(own) if self.shape[own] == shape[axis] => Some(self.strides[own]),
            Some(own) => (self.shape[own] == 1).then_some(0),
            None => Some(0),
        };
        let strides = (0..shape.len()).map(stride).collect::<Option<_>>()?;
        Some(Self { shape: shape.into(), strides, ..*self })
    }

    /// The opposite of [`Tensor::broadcast`]: each axis that only repeats has one index.
    pub fn without_repeats(&self) -> Self {
        let axes = self.shape.iter().zip(&self.strides);
        Self {
            shape: axes.map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size }).collect(),
            ..self.clone()
        }
    }
}
