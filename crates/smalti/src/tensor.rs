//! Views of memory that are known to lie within it.

use std::marker::PhantomData;
use std::ops::Range;

use smallvec::SmallVec;

use crate::argument::Array;
use crate::{DType, Element, Error, Result};

const MOST_AXES: usize = 32;

type Axes = SmallVec<[usize; 6]>;

/// An array with a shape and strides, in memory that it borrows. All its elements lie within that memory.
///
/// [`Buffer::view`](crate::Buffer::view) and [`Buffer::strided`](crate::Buffer::strided) make one. It has at most 32
/// axes.
#[derive(Clone, Debug)]
pub struct Tensor<'a> {
    pub(crate) array: Array,
    shape: Axes,
    strides: Axes,
    memory: PhantomData<&'a [u8]>,
}

/// A [`Tensor`] that has its memory to itself, so that an operator may write it.
#[derive(Debug)]
pub struct TensorMut<'a>(pub(crate) Tensor<'a>);

impl<'a> Tensor<'a> {
    /// A slice as a row-major array of this shape, for the CPU.
    pub fn from_slice<T: Element>(values: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::dense(Array::of_slice(values), shape)
    }

    pub(crate) fn dense(array: Array, shape: &[usize]) -> Result<Self> {
        let mut strides = Axes::from_slice(shape);
        let count =
            strides.iter_mut().rfold(1, |count: usize, axis| count.saturating_mul(std::mem::replace(axis, count)));
        if count != array.len() {
            return Err(Error::argument(format!("{} elements cannot have the shape {shape:?}", array.len())));
        }
        Self::strided(array, 0, shape, &strides)
    }

    pub(crate) fn strided(mut array: Array, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        if shape.len() > MOST_AXES {
            return Err(Error::argument(format!("a tensor has at most {MOST_AXES} axes, not {}", shape.len())));
        } else if shape.len() != strides.len() {
            return Err(Error::argument(format!("the shape {shape:?} and the strides {strides:?} differ in length")));
        }
        let reaches = shape.iter().zip(strides).map(|(size, &stride)| size.saturating_sub(1).saturating_mul(stride));
        let span = if shape.contains(&0) { 0 } else { reaches.fold(1, usize::saturating_add) };
        if offset.saturating_add(span) > array.len() {
            return Err(Error::argument(format!(
                "the shape {shape:?} with the strides {strides:?} at offset {offset} does not fit {} elements",
                array.len()
            )));
        }
        // Repeats and empty axes would hide sizes that overflow the operators' arithmetic.
        let count = shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size.max(1)));
        if count.is_none_or(|count| count as u64 >= 1 << 56) || strides.iter().any(|&stride| stride as u64 >= 1 << 56) {
            return Err(Error::argument(format!("the shape {shape:?} with the strides {strides:?} is past 2**56")));
        }
        array.address += (offset * array.dtype.size()) as u64;
        Ok(Self { array, shape: shape.into(), strides: strides.into(), memory: PhantomData })
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.array.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// Some indices of one axis.
    pub fn narrow(mut self, axis: usize, indices: Range<usize>) -> Result<Self> {
        if self.shape.get(axis).is_none_or(|&size| indices.start > indices.end || indices.end > size) {
            return Err(Error::argument(format!("the shape {:?} has no {indices:?} on axis {axis}", self.shape)));
        }
        self.shape[axis] = indices.len();
        if !self.shape.contains(&0) {
            self.array.address += (indices.start * self.strides[axis] * self.dtype().size()) as u64;
        }
        Ok(self)
    }

    /// One index of an axis, without that axis.
    pub fn select(self, axis: usize, index: usize) -> Result<Self> {
        let mut view = self.narrow(axis, index..index.wrapping_add(1))?;
        view.shape.remove(axis);
        view.strides.remove(axis);
        Ok(view)
    }

    /// With two axes swapped.
    pub fn transpose(mut self, first: usize, second: usize) -> Result<Self> {
        if first.max(second) >= self.shape.len() {
            return Err(Error::argument(format!("the shape {:?} has no axis {}", self.shape, first.max(second))));
        }
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        Ok(self)
    }

    pub(crate) fn unchecked(&self) -> smalti_kernels::Tensor {
        let axes = self.shape.iter().zip(&self.strides).map(|(&size, &stride)| (size as u64, stride as u64));
        smalti_kernels::Tensor::new(self.array.address, self.dtype().inner(), axes)
    }
}

impl<'a> TensorMut<'a> {
    /// A slice as a row-major array of this shape, for the CPU.
    pub fn from_slice<T: Element>(values: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Tensor::dense(Array::of_mutable_slice(values), shape).map(Self)
    }

    /// The same array, to be read.
    pub fn as_tensor(&self) -> Tensor<'_> {
        self.0.clone()
    }

    /// The same array for a shorter time, so that this one can be used again afterwards.
    pub fn reborrow(&mut self) -> TensorMut<'_> {
        TensorMut(self.0.clone())
    }

    /// As [`Tensor::narrow`].
    pub fn narrow(self, axis: usize, indices: Range<usize>) -> Result<Self> {
        self.0.narrow(axis, indices).map(Self)
    }

    /// As [`Tensor::select`].
    pub fn select(self, axis: usize, index: usize) -> Result<Self> {
        self.0.select(axis, index).map(Self)
    }

    /// As [`Tensor::transpose`].
    pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
        self.0.transpose(first, second).map(Self)
    }
}
