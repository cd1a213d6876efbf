//! The thread IR: what one GPU thread executes, as low as the hardware. It knows nothing of tiles.

mod ir;
mod tensor_map;

pub use ir::*;
pub use tensor_map::{Argument, Swizzle, TensorMap};
