//! The kernel library: the operators of [`ops`], and block-scaled FP8 and bf16 GEMMs with their quantisation.
//!
//! The kernels are the tile programs beside this file. The Rust checks the arguments, chooses the tiles and launches.
//!
//! ```
//! use smalti_kernels::{DType, Gemm, Stream, Tensor};
//! use smalti_runtime::{Buffer, Target};
//!
//! let target = Target::best()?;
//! // 0x38 is 1 in E4M3.
//! let ones = Buffer::from_bytes(target, &[0x38; 128])?;
//! let half = Buffer::from_bytes(target, &0.5f32.to_le_bytes())?;
//! let result = Buffer::from_bytes(target, &[0; 4])?;
//! let view = |buffer: &Buffer, element, shape| Tensor::contiguous(buffer.addresses().start, element, shape);
//! let (row, scale) = (view(&ones, DType::FP8E4NV, &[1, 128]), view(&half, DType::FP32, &[1, 1]));
//! let d = view(&result, DType::FP32, &[1, 1]);
//!
//! let mut gemm = Gemm::new(&row, &row, &d);
//! gemm.scales = Some([&scale, &scale]);
//! // SAFETY: each view lies within its buffer, which is the target's.
//! unsafe { gemm.launch(target, Stream::default())? };
//! assert_eq!(result.to_bytes()?, 32f32.to_le_bytes());
//! # Ok::<(), smalti_kernels::Error>(())
//! ```

mod call;
mod config;
mod gemm;
pub mod ops;
mod program;
mod quantize;
mod tensor;
mod views;

#[doc(hidden)]
pub use call::{Call, Known};
pub use config::Config;
pub use gemm::{Gemm, Grouping, Settings};
#[doc(hidden)]
pub use program::Program;
pub use program::{compilations, compiled_source};
pub use quantize::Quantize;
pub use smalti_front::DType;
pub use smalti_runtime::Stream;
pub use tensor::{LONGEST_AXIS, Tensor};

/// The columns, and for weights the rows, that share a scale.
const BLOCK: u64 = 128;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument's elements are of the wrong type. Nothing was launched.
    #[error("{0}")]
    Type(String),
    /// An argument has the wrong shape, strides or value. Nothing was launched.
    #[error("{0}")]
    Value(String),
    #[error(transparent)]
    Runtime(#[from] smalti_runtime::Error),
}
