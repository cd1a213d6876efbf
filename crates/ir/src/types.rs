//! The types of values.

use smallvec::SmallVec;
use smalti_num::Scalar;

/// The size of each axis, all at least 1 and not necessarily powers of two. A scalar has no axes.
pub type Shape = SmallVec<[u32; 4]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub elem: Scalar,
    pub shape: Shape,
}

impl Type {
    pub fn scalar(elem: Scalar) -> Self {
        Self { elem, shape: Shape::new() }
    }

    pub fn tile(elem: Scalar, shape: &[u32]) -> Self {
        Self { elem, shape: shape.into() }
    }

    pub fn with_elem(&self, elem: Scalar) -> Self {
        Self { elem, shape: self.shape.clone() }
    }

    pub fn is_scalar(&self) -> bool {
        self.shape.is_empty()
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().map(|&size| size as usize).product()
    }
}
