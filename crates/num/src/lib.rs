//! Scalar types and the operations on them, shared by both IRs.
//!
//! A scalar travels as a `u64` that holds its bit pattern, zero-extended.

mod eval;
mod float;
mod ops;
mod scalar;

pub use float::fma;
pub use ops::{AtomicOp, BinaryOp, CacheHint, CastOp, CompareOp, Eviction, MemoryOrder, MemoryScope, UnaryOp};
pub use scalar::Scalar;
