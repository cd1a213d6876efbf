//! A compiler for Triton kernels, for GPUs and for CPUs. It needs no Python.
//!
//! | To | Use |
//! | --- | --- |
//! | Choose where work runs, and on which stream | [`Device`] |
//! | Allocate memory, or lend your own | [`Buffer`], and [`Tensor`] for views of it |
//! | Compile source text and launch it | [`Kernel`], with [`args!`] and [`Config`] |
//! | Choose a kernel's tiles by timing | [`Autotuner`] |
//! | Run matmuls, attention, FP8 GEMMs and the rest of the library | [`ops`], which needs no `unsafe` |
//! | Run an ONNX model | [`Engine`] |
//! | Continue text or chat with a language model | `LanguageModel`, under the default feature `serve` |
//!
//! ```
//! use smalti::{Device, Kernel, args};
//!
//! let source = "
//! import triton
//! import triton.language as tl
//!
//! @triton.jit
//! def scale(x, out, factor, n, BLOCK: tl.constexpr):
//!     i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
//!     tl.store(out + i, factor * tl.load(x + i, mask=i < n), mask=i < n)
//! ";
//! let (device, kernel) = (Device::best()?, Kernel::from_source(source, "scale")?);
//! let (x, out) = (device.upload(&[1f32, 2.0, 3.0])?, device.zeros::<f32>(3)?);
//! // SAFETY: the kernel touches `n` elements of each buffer, and both have that many.
//! unsafe { kernel.launch(device, x.len().div_ceil(128), args![&x, &out, 0.5, x.len(), 128])? };
//! assert_eq!(out.to_vec()?, [0.5, 1.0, 1.5]);
//! # Ok::<(), smalti::Error>(())
//! ```

#![warn(missing_docs, missing_debug_implementations)]

mod argument;
mod autotune;
mod buffer;
mod calibration;
#[doc(hidden)]
pub mod cli;
mod config;
mod device;
mod element;
mod engine;
mod error;
mod kernel;
#[cfg(feature = "serve")]
mod language;
pub mod ops;
mod tensor;

pub use argument::{Argument, Grid, Padding};
pub use autotune::Autotuner;
pub use buffer::Buffer;
pub use calibration::{Calibration, CalibrationReport, LayerReport};
pub use config::{Config, Constant};
pub use device::Device;
pub use element::{DType, E4M3, E5M2, Element};
pub use engine::{Array, Engine, Indices, Precision};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use kernel::{Compiled, Kernel};
#[cfg(feature = "serve")]
pub use language::{Completion, Generation, LanguageModel, LanguageOptions, Message};
pub use tensor::{Tensor, TensorMut};
