//! The tile IR: one program of a kernel's grid, in SSA form over whole tiles, with structured control flow.
//!
//! It knows no target and no Python.

mod builder;
mod error;
mod func;
mod interpret;
pub mod launch;
mod op;
pub mod print;
mod text;
mod types;
mod verify;

pub use builder::Builder;
pub use error::Error;
pub use func::{Block, BlockData, Def, Func, Inst, InstData, Loc, Param, Value, Values};
pub use interpret::{Access, Monitor, interpret, interpret_program, trace};
pub use op::{DotPrecision, MemoryHints, Op};
pub use smalti_num::{
    AtomicOp, BinaryOp, CacheHint, CastOp, CompareOp, Eviction, MemoryOrder, MemoryScope, Scalar, UnaryOp,
};
pub use text::{ParseError, parse};
pub use types::{Shape, Type};
pub use verify::{MAX_ELEMENTS, verify};
