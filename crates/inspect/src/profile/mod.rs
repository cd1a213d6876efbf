//! Measures a launch by running a little of it: its work on the interpreter, and its accesses on the simulator.
//!
//! Both write to the launch's arrays, and leave them meaningless. So they are for copies.

mod registers;
mod traffic;
mod work;

pub use registers::live_registers;
use smalti_ir::launch::{Launch, PlainLaunch};
pub use traffic::{Stream, Traffic, traffic};
pub use work::{Site, Work, work};

/// The unit in which a GPU moves global memory.
const SECTOR: u64 = 32;

/// The sectors that accesses of `bytes` at these addresses touch, and the fewest that would hold as much.
fn sectors(addresses: impl Iterator<Item = u64>, bytes: u64) -> [u64; 2] {
    let mut all: Vec<_> = addresses.collect();
    all.sort_unstable();
    all.dedup();
    let least = (all.len() as u64 * bytes).div_ceil(SECTOR);
    all.dedup_by_key(|address| *address / SECTOR);
    [all.len() as u64, least]
}

/// Which of these pointer arguments an address belongs to. Of slices of one allocation it is the last that starts
/// before, where a start counts as that of its 16 bytes, as it does for TMA.
fn owner(launch: &PlainLaunch, candidates: &[usize], address: u64) -> Option<usize> {
    if let [only] = candidates {
        return Some(*only);
    }
    let holds = |at: &usize| launch.allocation(*at).is_some_and(|all| (all.start & !15..all.end).contains(&address));
    candidates.iter().copied().filter(holds).min_by_key(|&at| address.wrapping_sub(launch.arguments[at] & !15))
}
