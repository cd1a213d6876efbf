//! Runs a kernel as a GPU would, a warp at a time, and reports what would go wrong on one.
//!
//! `docs/simulator.md` says what is modelled and what is reported.

/// Returns a [`fault::Problem`] of this kind unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $kind:ident, $($message:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::sim::fault::Problem::new($crate::sim::FaultKind::$kind, format!($($message)*)));
        }
    };
}

mod access;
mod arithmetic;
mod barrier;
mod copy;
mod execute;
mod fault;
mod machine;
mod mbarrier;
mod memory;
mod mfma;
mod mma;
mod order;
mod print;
mod probe;
mod program;
mod registers;
mod shadow;
mod warpgroup;

use std::ops::Range;

pub use fault::{Fault, FaultKind};
pub use probe::{Request, probe};

use crate::{Argument, Kernel, ParamKind};
use fault::Outcome;
use machine::{Launch, Machine};

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// Picks the order in which warps take turns.
    pub seed: u64,
    /// How many instructions the warps of one cluster may execute before it counts as stuck.
    pub step_limit: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self { seed: 0, step_limit: 200_000_000 }
    }
}

/// Runs every block of the grid, in ascending order, and stops at the first fault.
///
/// Global addresses are host addresses. An access that does not lie within one of `buffers` is a fault.
///
/// # Safety
///
/// Each of `buffers` must be memory that may be read, and written if the kernel writes it, and that nothing else
/// touches during the call.
pub unsafe fn run(
    kernel: &Kernel,
    grid: [u32; 3],
    arguments: &[Argument],
    buffers: &[Range<u64>],
    config: &Config,
) -> Result<(), Fault> {
    check_launch(kernel, grid, arguments).map_err(Fault::of_launch)?;
    let steps = program::flatten(&kernel.body);
    // SAFETY: the caller vouches for the buffers.
    let global = unsafe { memory::Global::new(buffers) };
    let mut machine = Machine::new(Launch { kernel, steps: &steps, grid, arguments }, global, config);
    for z in 0..grid[2] {
        for y in 0..grid[1] {
            for x in (0..grid[0]).step_by(kernel.cluster as usize) {
                machine.run_cluster([x, y, z])?;
            }
        }
    }
    Ok(())
}

fn check_launch(kernel: &Kernel, grid: [u32; 3], arguments: &[Argument]) -> Outcome {
    crate::verify(kernel).map_err(|error| fault::Problem::new(FaultKind::Invalid, error.to_string()))?;
    ensure!(grid[0] < 1 << 31 && grid[1] < 1 << 16 && grid[2] < 1 << 16, Invalid, "the grid {grid:?} is too large");
    ensure!(grid[0].is_multiple_of(kernel.cluster), Invalid, "the grid {grid:?} is not made of whole clusters");
    let (expected, found) = (kernel.params.len(), arguments.len());
    ensure!(expected == found, Invalid, "the kernel takes {expected} arguments, not {found}");
    for (index, (param, argument)) in kernel.params.iter().zip(arguments).enumerate() {
        let is_map = matches!(argument, Argument::TensorMap(_));
        ensure!(is_map == (*param == ParamKind::TensorMap), Invalid, "argument {index} must be a {param:?}");
        if let Argument::TensorMap(map) = argument {
            let rule = map.broken_rule();
            ensure!(rule.is_none(), Invalid, "argument {index} is {map:?}, but {}", rule.unwrap_or_default());
        }
    }
    Ok(())
}
