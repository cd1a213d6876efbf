//! The thread IR: what one GPU thread executes, as low as the hardware. It knows nothing of tiles.

pub mod amd;
mod architecture;
mod ir;
pub mod ptx;
pub mod sim;
mod tensor_map;
mod text;
mod verify;

pub use architecture::Architecture;
pub use ir::*;
pub use tensor_map::{Argument, Swizzle, TensorMap};
pub use verify::{VerifyError, verify};
