//! What the simulator reports.

use std::fmt::{self, Display};

use super::machine::Machine;
use super::order::{Agent, Event};
use super::program::Step;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// A kernel, launch or operand that the driver or the chip refuses, or whose effect is undefined.
    Invalid,
    OutOfBounds,
    Misaligned,
    /// A read of shared memory that nothing wrote.
    Unwritten,
    Race,
    MissingProxyFence,
    MissingWgmmaFence,
    /// A use of a register that a WGMMA in flight still owns.
    RegisterInFlight,
    /// Lanes of a warp, or warps of a warpgroup, that differ where they must agree.
    Divergence,
    /// Misuse of a named barrier or of an mbarrier.
    Barrier,
    RegisterBudget,
    /// A block that exits while its shared memory may still be in use.
    EarlyExit,
    Deadlock,
    /// The kernel's own.
    Assertion,
    /// A cluster that ran past [`Config::step_limit`](super::Config::step_limit).
    StepLimit,
}

/// Something that would go wrong on the chip. It prints with the source lines and instructions involved.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    kind: FaultKind,
    message: String,
}

impl Fault {
    pub fn kind(&self) -> FaultKind {
        self.kind
    }

    pub(super) fn of_launch(problem: Problem) -> Self {
        Self { kind: problem.kind, message: problem.message }
    }
}

/// A fault that has not been given its place yet.
pub(super) struct Problem {
    kind: FaultKind,
    message: String,
    /// The earlier event that the current instruction clashes with.
    other: Option<Event>,
}

pub(super) type Outcome<T = ()> = Result<T, Problem>;

impl Problem {
    #[cold]
    pub fn new(kind: FaultKind, message: String) -> Self {
        Self { kind, message, other: None }
    }

    #[cold]
    pub fn against(other: Event, kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), other: Some(other) }
    }
}

impl Machine<'_> {
    /// Places a problem at `event`.
    pub(super) fn fault(&self, event: Event, problem: Problem) -> Fault {
        let place = self.source_line(event.step).unwrap_or_else(|| self.launch.kernel.name.clone());
        let mut message = format!("{place}: {}\n  in {}", problem.message, self.describe(event));
        if let Some(other) = problem.other {
            message += &format!("\n  and {}", self.describe(other));
        }
        Fault { kind: problem.kind, message }
    }

    fn source_line(&self, step: u32) -> Option<String> {
        // A branch has no line of its own; the instruction before it has usually computed its condition.
        let inst = self.launch.steps.iter().take(step as usize + 1).rev().find_map(Step::inst)?;
        self.launch.kernel.locate(inst.source)
    }

    pub(super) fn describe(&self, event: Event) -> impl Display {
        fmt::from_fn(move |f| {
            let per_block = self.warps_per_block();
            let warp =
                |warp: usize| format!("warp {} of block {:?}", warp % per_block, self.blocks[warp / per_block].id);
            match self.agents.get(event.agent) {
                Agent::Warp(index) => f.write_str(&warp(index))?,
                Agent::Wgmmas(index) => write!(f, "a WGMMA of {}", warp(index))?,
                Agent::Copies(index, _) => write!(f, "an asynchronous copy of {}", warp(index))?,
                Agent::StoreReads(index, _) | Agent::StoreWrites(index, _) => {
                    write!(f, "a tensor store of {}", warp(index))?;
                }
                Agent::Loads(rank, _) => write!(f, "a bulk copy into block {:?}", self.blocks[rank].id)?,
            }
            if let Some(place) = self.source_line(event.step) {
                write!(f, " at {place}")?;
            }
            match self.launch.steps.get(event.step as usize) {
                Some(Step::Inst(inst)) => write!(f, ": {}", self.launch.kernel.show_inst(inst)),
                Some(_) => f.write_str(": a branch"),
                None => f.write_str(": the end of the kernel"),
            }
        })
    }
}
