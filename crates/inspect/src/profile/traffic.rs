//! How wide, how coalesced and how free of bank conflicts the accesses of one simulated block are.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use smalti_gpu::Compiled;
use smalti_ir::Func;
use smalti_ir::launch::PlainLaunch;
use smalti_simt::{Space, sim};

use super::{owner, sectors};
use crate::origin::Origins;
use crate::{Place, accesses, writes};

/// A few seconds at most.
const BUDGET: u64 = 6_000_000;
const BANKS: u64 = 32;

pub struct Traffic {
    pub streams: Vec<Stream>,
    /// Why the block did not run to its end, if it did not.
    pub cut_short: Option<String>,
}

/// The requests that are alike in all but their addresses.
pub struct Stream {
    pub place: Place,
    pub is_shared: bool,
    pub writes: bool,
    pub tensor: Option<usize>,
    /// For each thread, or 0 for TMA.
    pub bytes: u32,
    /// Each is one instruction of one warp.
    pub requests: u64,
    /// The sectors of global memory or the passes over shared memory that they took, and the fewest that could do.
    pub cost: [u64; 2],
}

/// Simulates the first block of code for an NVIDIA chip, which was compiled from `func` and admits the launch.
///
/// # Safety
///
/// The launch's allocations are host memory, which may be read, and written where the kernel writes.
pub unsafe fn traffic(func: &Func, compiled: &Compiled, launch: &PlainLaunch) -> Traffic {
    let (origins, mut tensors) = (Origins::of(func), FxHashMap::<_, Vec<usize>>::default());
    for inst in accesses(func) {
        let known = tensors.entry((func[inst].loc.file, func[inst].loc.line, writes(func, inst))).or_default();
        known.extend(origins.pointers(inst).arguments);
        known.dedup();
    }
    let mut totals = BTreeMap::<_, [u64; 3]>::new();
    let mut see = |request: &sim::Request| {
        let sim::Request { inst, space, writes, bytes, addresses } = *request;
        let (file, line, is_shared) = (inst.source.file, inst.source.line, space == Space::Shared);
        let candidates = tensors.get(&(file, line, writes)).filter(|_| !is_shared);
        let tensor = candidates.and_then(|candidates| owner(launch, candidates, addresses[0].1));
        let [taken, least] = match space {
            Space::Shared => passes(addresses, bytes),
            Space::Global if bytes == 0 => [0, 0],
            Space::Global => sectors(addresses.iter().map(|lane| lane.1), bytes.into()),
        };
        let total = totals.entry((file, line, is_shared, writes, tensor, bytes)).or_default();
        *total = [total[0] + 1, total[1] + taken, total[2] + least];
    };
    let (arguments, grid): (Vec<_>, _) = (compiled.arguments(launch).collect(), compiled.grid(launch));
    let buffers: Vec<_> = launch.allocations.iter().flatten().cloned().collect();
    // SAFETY: the caller's promise.
    let outcome = unsafe { sim::probe(&compiled.kernel, [grid, [0; 3]], &arguments, &buffers, BUDGET, &mut see) };
    let streams =
        totals.into_iter().map(|((file, line, is_shared, writes, tensor, bytes), [requests, taken, least])| {
            let place = (compiled.kernel.files.get(file as usize).cloned().unwrap_or_default(), line);
            Stream { place, is_shared, writes, tensor, bytes, requests, cost: [taken, least] }
        });
    let cut_short = match outcome {
        Ok(finished) => (!finished).then(|| "it is too long".to_owned()),
        Err(fault) => fault.to_string().lines().next().map(str::to_owned),
    };
    Traffic { streams: streams.collect(), cut_short }
}

/// The passes over shared memory that a request takes, and those that it would take with no bank conflict.
///
/// A warp is served in groups of lanes that ask for 128 bytes at most. A group takes as many passes as it has different
/// words in one bank.
fn passes(addresses: &[(usize, u64)], bytes: u32) -> [u64; 2] {
    let (words, mut total) = (u64::from(bytes.div_ceil(4)), [0; 2]);
    let lanes = (BANKS / words) as usize;
    for group in addresses.chunk_by(|a, b| a.0 / lanes == b.0 / lanes) {
        let mut all: Vec<_> = group.iter().flat_map(|&(_, address)| address / 4..address / 4 + words).collect();
        all.sort_unstable();
        all.dedup();
        let mut banks = [0; BANKS as usize];
        all.iter().for_each(|word| banks[(word % BANKS) as usize] += 1);
        total = [total[0] + banks.into_iter().max().unwrap_or(0), total[1] + 1];
    }
    total
}

#[cfg(test)]
mod tests {
    #[test]
    fn conflicts_follow_the_stride() {
        let passes = |stride: u64, bytes| {
            super::passes(&(0..32).map(|lane| (lane, lane as u64 * stride)).collect::<Vec<_>>(), bytes)
        };
        assert_eq!([0, 2, 4, 8, 12, 128, 132].map(|stride| passes(stride, 2)[0]), [1, 1, 1, 2, 1, 32, 1]);
        assert_eq!([passes(8, 8), passes(16, 16), passes(128, 16), passes(144, 16)], [[2, 2], [4, 4], [32, 4], [4, 4]]);
    }
}
