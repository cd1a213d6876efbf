//! Block-scaled FP8 and bf16 GEMMs, dense and grouped, and the quantisation that feeds them.
//!
//! The kernels are the tile programs beside this file. The Rust checks the arguments, chooses the tiles and launches.

mod config;
mod gemm;
mod program;
mod quantize;
mod tensor;

pub use config::Config;
pub use gemm::{Gemm, Grouping, Settings};
pub use program::compilations;
pub use quantize::Quantize;
pub use smalti_front::DType;
pub use smalti_runtime::Stream;
pub use tensor::Tensor;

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
