//! The CPU back end: tile IR to fused vector loops in C, and the thread pool that runs them.
//!
//! It calls no C compiler and loads no library: the runtime does both.

mod alias;
mod arena;
mod bundle;
mod c;
mod emit;
mod index;
mod openmp;
mod options;
mod plan;
mod pool;
mod unroll;

use smalti_ir::Func;
use smalti_ir::launch::{Assumptions, Launch, Oracle};

pub use bundle::bundle;
pub use options::{Options, Vectors};
pub use pool::{WORTH_A_CLAIM, WORTH_SHARING, run, threads};

/// The name under which the compiled source exports its [`Entry`].
pub const ENTRY_SYMBOL: &str = "smalti_programs";

/// Runs the programs `first..end` of a grid of three sizes in ascending order, axis 0 counting fastest.
/// `arguments` holds their bit patterns, and `arena` is scratch memory aligned to 64 bytes.
/// `failure` is four words that the whole launch shares, at first zero. The first program to fail an assertion leaves
/// there its number in [`Compiled::assertions`], counting from 1, and its own ids. The others then end early.
pub type Entry = unsafe extern "C" fn(
    arguments: *const u64,
    grid: *const u32,
    first: u64,
    end: u64,
    arena: *mut u8,
    failure: *mut u32,
);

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
    /// Whether a program could wait for another, so that they must start in order.
    pub may_wait: bool,
    /// The message and the place of each assertion.
    pub assertions: Vec<smalti_ir::Error>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("a program's tiles take {0} bytes, and the limit on the CPU is {MAX_ARENA_BYTES}; use smaller tiles")]
    TilesTooLarge(u64),
    #[error("a tile has {0} axes, and the limit on the CPU is {MAX_RANK}")]
    TooManyAxes(usize),
    #[error("{0} is not supported on the CPU")]
    Unsupported(&'static str),
}

const MAX_ARENA_BYTES: u64 = 1 << 30;
const MAX_RANK: usize = 32;

/// Compiles optimised, verified IR for every launch that resembles `sample`.
pub fn compile(func: &Func, options: &Options, sample: &dyn Launch) -> Result<Compiled, Error> {
    let insts = func.insts_within(func.body);
    let ranks = insts.iter().flat_map(|&inst| &func[inst].results).map(|&result| func.ty(result).rank());
    if let Some(rank) = ranks.max().filter(|&rank| rank > MAX_RANK) {
        return Err(Error::TooManyAxes(rank));
    }
    if insts.iter().any(|&inst| matches!(func[inst].op, smalti_ir::Op::Assembly { .. })) {
        return Err(Error::Unsupported("inline assembly"));
    }
    let may_wait = insts.iter().any(|&inst| match func[inst].op {
        smalti_ir::Op::Load(hints) => hints.volatile,
        ref op => matches!(op, smalti_ir::Op::Atomic { .. } | smalti_ir::Op::While),
    });
    let mut func = func.clone();
    let body = func.body;
    unroll::unroll_accumulations(&mut func, body);
    let mut oracle = Oracle::new(sample);
    let plan = plan::Plan::new(&func, &mut oracle);
    let kernel = emit::kernel(&func, &plan, options);
    if kernel.arena_bytes > MAX_ARENA_BYTES {
        return Err(Error::TilesTooLarge(kernel.arena_bytes));
    }
    Ok(Compiled {
        source: c::link(&kernel.code, options.vectors),
        assumptions: oracle.finish(),
        arguments: func.params.len(),
        arena_bytes: kernel.arena_bytes as usize,
        work: kernel.work,
        may_wait,
        assertions: kernel.assertions,
    })
}
