//! Operators, each a few tile programs with the checks and choices that go with them.
//!
//! Every operator is a method of [`Queue`], takes [`Tensor`] views with any strides, and writes into outputs that the
//! caller provides. Leading axes are batch axes, and those of inputs broadcast. An output must not overlap an
//! input, unless its operator says so.
//!
//! ```
//! use smalti_kernels::ops::{Distance, Queue, Workspace};
//! use smalti_kernels::{DType, Stream, Tensor};
//! use smalti_runtime::{Buffer, Target};
//!
//! let target = Target::best()?;
//! let points = Buffer::from_bytes(target, [0f32, 0.0, 3.0, 4.0].map(f32::to_le_bytes).as_flattened())?;
//! let result = Buffer::from_bytes(target, &[0; 16])?;
//! let [x, out] = [&points, &result].map(|buffer| Tensor::contiguous(buffer.addresses().start, DType::FP32, &[2, 2]));
//!
//! let workspace = Workspace::new(target);
//! // SAFETY: both views lie within their buffers, which are the target's.
//! let queue = unsafe { Queue::new(target, Stream::default(), &workspace) };
//! queue.cdist(&Distance::new(&x, &x, 2.0), &out)?;
//! assert_eq!(result.to_bytes()?, [0f32, 5.0, 5.0, 0.0].map(f32::to_le_bytes).as_flattened());
//! # Ok::<(), smalti_kernels::Error>(())
//! ```

mod attention;
mod batches;
mod cdist;
mod conv;
mod copy;
mod matmul;
mod norm;
mod planned;
mod queue;
mod rows;
mod scales;
mod softmax;
mod tiles;
mod winograd;

pub use attention::{Attention, AttentionGradients, LARGEST_HEAD};
pub use cdist::Distance;
pub use conv::{Convolution, Window};
pub use matmul::{Activation, Product};
pub use norm::{Norm, NormGradients};
#[doc(hidden)]
pub use planned::{Planned, Recorded, Sequence};
#[doc(hidden)]
pub use queue::Machine;
pub use queue::{Allocator, Queue, Workspace};
pub use scales::Scales;
#[doc(hidden)]
pub use tiles::{Chooser, Tiles};
#[doc(hidden)]
pub use winograd::WINOGRAD_SHARES;

use crate::{DType, Tensor};

const FLOATS: [DType; 4] = [DType::FP16, DType::BF16, DType::FP32, DType::FP64];

/// The type in which sums of a tensor's elements are kept.
fn working_type(tensor: &Tensor) -> DType {
    if tensor.element == DType::FP64 { DType::FP64 } else { DType::FP32 }
}

/// The type in which products of a tensor's elements are summed.
fn sum_type(tensor: &Tensor) -> DType {
    if tensor.element == DType::INT8 { DType::INT32 } else { working_type(tensor) }
}

/// What a dot of this type is told. Only float32 has a choice.
fn precision(element: DType, allow_tf32: bool) -> Option<&'static str> {
    match element {
        DType::FP32 if allow_tf32 => Some("tf32"),
        DType::FP32 | DType::FP64 => Some("ieee"),
        _ => None,
    }
}

/// The side of a tile that covers `size`: a power of two within these bounds.
fn side(size: u64, least: u64, most: u64) -> u64 {
    size.next_power_of_two().clamp(least, most)
}
