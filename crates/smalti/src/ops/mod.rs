//! The kernel library: distances, attention, matmul, convolution, softmax and norms, and block-scaled FP8 GEMMs.
//!
//! Every operator is a method of [`Queue`]. It takes [`Tensor`](crate::Tensor) views with any strides, checks them, and
//! writes into outputs that the caller provides. Leading axes are batch axes, and those of inputs broadcast. Where an
//! operator has options, a struct holds them with its inputs: make it with `new`, and set the fields that you need.
//!
//! ```
//! use smalti::Device;
//! use smalti::ops::{Distance, Queue};
//!
//! let device = Device::best()?;
//! let (points, mut result) = (device.upload(&[0f32, 0.0, 3.0, 4.0])?, device.zeros::<f32>(4)?);
//! let x = points.view(&[2, 2])?;
//! Queue::new(device).cdist(&Distance::new(&x, &x, 2.0), &mut result.view_mut(&[2, 2])?)?;
//! assert_eq!(result.to_vec()?, [0.0, 5.0, 5.0, 0.0]);
//! # Ok::<(), smalti::Error>(())
//! ```

mod attention;
mod distance;
mod gemm;
mod products;
mod queue;
mod rows;

pub use attention::{Attention, AttentionGradients};
pub use distance::Distance;
pub use gemm::{Gemm, Grouping, Quantize};
pub use products::{Activation, Convolution, Product};
pub use queue::Queue;
pub use rows::{Norm, NormGradients};
