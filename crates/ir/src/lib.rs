//! The tile IR: one program of a kernel's grid, in SSA form over whole tiles, with structured control flow.
//!
//! It knows no target and no Python.

mod builder;
mod func;
pub mod launch;
mod op;
mod types;

pub use builder::Builder;
pub use func::{Block, BlockData, Def, Func, Inst, InstData, Loc, Param, Value, Values};
pub use op::{DotPrecision, MemoryHints, Op};
pub use smalti_num::{
    AtomicOp, BinaryOp, CacheHint, CastOp, CompareOp, Eviction, MemoryOrder, MemoryScope, Scalar, UnaryOp,
};
pub use types::{Shape, Type};
