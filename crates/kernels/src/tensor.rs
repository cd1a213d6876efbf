//! A view of memory, and the checks that an argument must pass.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{DType, Error, Result};

/// Leaves room for a few tiles past the end in a 32-bit index.
pub const LONGEST_AXIS: u64 = (1 << 30) - 1;

/// An array that lies in a target's memory. It does not own that memory.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(crate) address: u64,
    pub(crate) element: DType,
    pub(crate) shape: SmallVec<[u64; 6]>,
    pub(crate) strides: SmallVec<[u64; 6]>,
}

impl Tensor {
    /// Each axis is a size and a stride in elements.
    pub fn new(address: u64, element: DType, axes: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let (shape, strides) = axes.into_iter().unzip();
        Self { address, element, shape, strides }
    }

    /// A row-major array with no gaps.
    pub fn contiguous(address: u64, element: DType, shape: &[u64]) -> Self {
        let stride = |axis: usize| shape[axis + 1..].iter().fold(1, |all: u64, &size| all.saturating_mul(size));
        Self::new(address, element, shape.iter().enumerate().map(|(axis, &size)| (size, stride(axis))))
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn element(&self) -> DType {
        self.element
    }

    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// In elements.
    pub fn strides(&self) -> &[u64] {
        &self.strides
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn element_bytes(&self) -> u64 {
        self.element.bits().div_ceil(8).into()
    }

    /// The elements in 16 bytes, which is the widest access.
    pub(crate) fn grain(&self) -> u64 {
        16 / self.element_bytes()
    }

    /// What it pays a kernel to know that the size of this axis is a multiple of.
    pub(crate) fn grain_along(&self, axis: usize) -> u64 {
        if self.strides[axis] == 1 { self.grain() } else { 1 }
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (own, other) = (self.span(), other.span());
        own.start.max(other.start) < own.end.min(other.end)
    }

    /// The bytes from its first element to its last.
    pub(crate) fn span(&self) -> Range<u64> {
        if self.is_empty() {
            return self.address..self.address;
        }
        let reaches = self.shape.iter().zip(&self.strides).map(|(size, &stride)| (size - 1).saturating_mul(stride));
        let bytes = reaches.fold(1, u64::saturating_add).saturating_mul(self.element_bytes());
        self.address..self.address.saturating_add(bytes)
    }

    /// The sizes as groups, rows and columns. A matrix is one group.
    pub(crate) fn sizes(&self) -> [u64; 3] {
        last_three(&self.shape, 1)
    }

    /// The strides between groups, rows and columns. A matrix is the same for every group.
    pub(crate) fn steps(&self) -> [u64; 3] {
        last_three(&self.strides, 0)
    }

    /// Whether its rows are contiguous and start on multiples of 16 bytes.
    pub(crate) fn has_aligned_rows(&self) -> bool {
        let Some((1, others)) = self.strides.split_last() else { return false };
        self.address.is_multiple_of(16) && others.iter().all(|stride| stride.is_multiple_of(self.grain()))
    }

    pub(crate) fn expect_element(&self, name: &str, allowed: &[DType]) -> Result<()> {
        if !allowed.contains(&self.element) {
            let allowed: Vec<String> = allowed.iter().map(|&element| spell(element)).collect();
            return Err(Error::Type(format!("{name} must be {}, not {}", allowed.join(" or "), spell(self.element))));
        }
        if !self.address.is_multiple_of(self.element_bytes()) {
            return Err(Error::Value(format!("{name} must be aligned to its elements, not at {:#x}", self.address)));
        }
        Ok(())
    }

    /// `axes` names each axis that it must have. A first of `...` stands for any number, of any size.
    pub(crate) fn expect_axes(&self, name: &str, axes: &[&str]) -> Result<()> {
        let (shape, named) = (&self.shape, axes.strip_prefix(&["..."]).unwrap_or(axes).len());
        if shape.len() < named || shape.len() > named && named == axes.len() {
            Err(Error::Value(format!("{name} must have the shape [{}], not {shape:?}", axes.join(", "))))
        } else if shape[shape.len() - named..].iter().any(|&size| size > LONGEST_AXIS) {
            Err(Error::Value(format!("{name} must have sizes below 2**30, not {shape:?}")))
        } else {
            Ok(())
        }
    }

    /// It must have the last `rank` of these sizes.
    pub(crate) fn expect_shape(&self, name: &str, rank: usize, sizes: [u64; 3]) -> Result<()> {
        self.expect_sizes(name, &sizes[3 - rank..])
    }

    /// An input of this type and shape.
    pub(crate) fn expect(&self, name: &str, element: DType, shape: &[u64]) -> Result<()> {
        self.expect_element(name, &[element])?;
        self.expect_sizes(name, shape)
    }

    pub(crate) fn expect_output(&self, name: &str, element: DType, shape: &[u64]) -> Result<()> {
        self.expect(name, element, shape)?;
        self.expect_writable(name)
    }

    /// Repeats it to the shape `batch + last`.
    pub(crate) fn expect_broadcast(&self, name: &str, batch: &[u64], last: &[u64]) -> Result<Self> {
        let wanted: SmallVec<[u64; 6]> = batch.iter().chain(last).copied().collect();
        let refusal =
            || Error::Value(format!("{name} must broadcast to the shape {wanted:?}, not be {:?}", self.shape));
        self.broadcast(&wanted).ok_or_else(refusal)
    }

    pub(crate) fn expect_sizes(&self, name: &str, wanted: &[u64]) -> Result<()> {
        let shape = &self.shape[..];
        if shape != wanted {
            return Err(Error::Value(format!("{name} must have the shape {wanted:?}, not {shape:?}")));
        }
        Ok(())
    }

    /// Its rows must be contiguous, or with `or_columns` its columns.
    pub(crate) fn expect_contiguous_rows(&self, name: &str, or_columns: bool) -> Result<()> {
        let is_unit = |axis: usize| self.steps()[axis] == 1 || self.sizes()[axis] == 1;
        if is_unit(2) || or_columns && is_unit(1) || self.is_empty() {
            return Ok(());
        }
        let axis = if or_columns { "one of its last two axes" } else { "its last axis" };
        Err(Error::Value(format!("{name} must have a stride of 1 along {axis}, not the strides {:?}", self.strides)))
    }

    /// No two of its elements may share an address.
    pub(crate) fn expect_writable(&self, name: &str) -> Result<()> {
        let mut axes: SmallVec<[_; 6]> = self.strides.iter().copied().zip(self.shape.iter().copied()).collect();
        axes.sort_unstable();
        let mut reach = 0u64;
        for (stride, size) in axes.into_iter().filter(|&(_, size)| size > 1 && !self.is_empty()) {
            if stride <= reach {
                let Self { shape, strides, .. } = self;
                return Err(Error::Value(format!(
                    "{name} must not overlap itself, as the shape {shape:?} does with the strides {strides:?}"
                )));
            }
            reach = reach.saturating_add(stride.saturating_mul(size - 1));
        }
        Ok(())
    }

    /// An int32 vector with no gaps.
    pub(crate) fn expect_indices(&self, name: &str, length: u64) -> Result<()> {
        self.expect_element(name, &[DType::INT32])?;
        self.expect_shape(name, 1, [length; 3])?;
        self.expect_contiguous_rows(name, false)
    }
}

fn last_three(values: &[u64], missing: u64) -> [u64; 3] {
    [3, 2, 1].map(|back| values.len().checked_sub(back).map_or(missing, |axis| values[axis]))
}

/// As PyTorch does.
fn spell(element: DType) -> String {
    let names = [
        (DType::FP8E4NV, "float8_e4m3fn"),
        (DType::FP8E5, "float8_e5m2"),
        (DType::FP8E4B8, "float8_e4m3fnuz"),
        (DType::FP8E5B16, "float8_e5m2fnuz"),
        (DType::BF16, "bfloat16"),
        (DType::FP16, "float16"),
        (DType::FP32, "float32"),
        (DType::FP64, "float64"),
        (DType::INT1, "bool"),
    ];
    names.iter().find(|(known, _)| *known == element).map_or_else(|| element.to_string(), |(_, name)| (*name).into())
}
