//! The CPU back end: tile IR to fused vector loops in C, and the thread pool that runs them.
//!
//! It calls no C compiler and loads no library: the runtime does both.

mod options;
mod pool;

use smalti_ir::Func;
use smalti_ir::launch::{Assumptions, Launch};

pub use options::{Options, Vectors};
pub use pool::{run, threads};

/// The name under which the compiled source exports its [`Entry`].
pub const ENTRY_SYMBOL: &str = "smalti_programs";

/// Runs the programs `first..end` of a grid of three sizes in ascending order, axis 0 counting fastest.
/// `arguments` holds their bit patterns, and `arena` is scratch memory aligned to 64 bytes.
pub type Entry = unsafe extern "C" fn(arguments: *const u64, grid: *const u32, first: u64, end: u64, arena: *mut u8);

#[derive(Clone, Debug, PartialEq)]
pub struct Compiled {
    /// C with no includes, for [`Options::compiler_flags`].
    pub source: String,
    /// The code is right for the launches that these admit.
    pub assumptions: Assumptions,
    /// How many run-time arguments the kernel takes.
    pub arguments: usize,
    /// The scratch memory that each thread needs.
    pub arena_bytes: usize,
    /// Roughly how many vector operations a program does. It decides whether a launch is worth other threads.
    pub work: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{0} is not supported on the CPU")]
    Unsupported(String),
}

/// Compiles optimised, verified IR for every launch that resembles `sample`.
pub fn compile(func: &Func, _options: &Options, _sample: &dyn Launch) -> Result<Compiled, Error> {
    Err(Error::Unsupported(format!("kernel `{}`", func.name)))
}
