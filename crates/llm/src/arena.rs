//! Lays arrays out in one allocation. A layout is made twice: once to learn its size, and once at the real address.

use smalti_kernels::{DType, Tensor};

const ALIGNMENT: u64 = 256;

#[derive(Default)]
pub struct Arena {
    start: u64,
    pub bytes: u64,
}

impl Arena {
    pub fn at(start: u64) -> Self {
        Self { start, bytes: 0 }
    }

    pub fn take(&mut self, element: DType, shape: &[u64]) -> Tensor {
        let tensor = Tensor::contiguous(self.start + self.bytes, element, shape);
        self.bytes += (shape.iter().product::<u64>() * tensor.element_bytes()).next_multiple_of(ALIGNMENT);
        tensor
    }
}
