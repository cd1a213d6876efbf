//! The limits past which a kernel is refused. `docs/triton.md` states them.

pub const TILE_ELEMENTS: u64 = 1 << 20;
pub const TILE_RANK: usize = 32;
pub const SOURCE_BYTES: usize = 2 << 20;
/// Statements and expressions inside one another, in one function.
pub const SOURCE_NESTING: usize = 500;
/// Run-time branches and loops inside one another, through all calls.
pub const REGION_NESTING: usize = 200;
pub const CALL_DEPTH: usize = 64;
/// Expressions evaluated and instructions made, with every call inlined and every static loop unrolled.
pub const STEPS: usize = 1_000_000;
/// Items of a tuple and of the tuples in it, and bytes of a string.
pub const CONSTANT_SIZE: usize = 1 << 16;
pub const TUPLE_NESTING: usize = 32;
