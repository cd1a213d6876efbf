//! Places the slots of a run in one allocation. Those that are never needed together share their bytes.

use std::ops::Range;

use smalti_runtime::{Buffer, Gpu, Target};

use crate::{Error, Result};

const ALIGNMENT: u64 = 256;

/// Some bytes, which are needed from the first of these steps to the last.
#[derive(Clone, Debug)]
pub struct Need {
    pub bytes: u64,
    pub steps: Range<usize>,
}

/// The offset of each need, and the size of the whole. Needs come in the order in which they start.
pub fn place(needs: &[Need]) -> (Vec<u64>, u64) {
    let (mut taken, mut total): (Vec<(Range<u64>, usize)>, u64) = (Vec::new(), 0);
    let mut fit = |need: &Need| {
        taken.retain(|(_, end)| *end > need.steps.start);
        let bytes = need.bytes.next_multiple_of(ALIGNMENT);
        let gaps = std::iter::once(0)
            .chain(taken.iter().map(|(range, _)| range.end))
            .zip(taken.iter().map(|(range, _)| range.start));
        // The tightest gap keeps the large ones for large arrays.
        let tightest = gaps.filter(|(start, end)| end - start >= bytes).min_by_key(|(start, end)| end - start);
        let start = tightest.map_or_else(|| taken.last().map_or(0, |(range, _)| range.end), |(start, _)| start);
        taken.insert(taken.partition_point(|(range, _)| range.end <= start), (start..start + bytes, need.steps.end));
        total = total.max(start + bytes);
        start
    };
    (needs.iter().map(&mut fit).collect(), total)
}

/// A host gives out memory that it does not have, and ends the process that uses it. So this asks first.
pub fn allocate(target: Target, bytes: u64) -> Result<Buffer> {
    let room = match target {
        Target::Cuda(ordinal) => Some(Gpu::get(ordinal)?.memory_bytes as u64),
        _ => (bytes > 1 << 26).then(host_memory).flatten(),
    };
    if let Some(room) = room.filter(|&room| bytes > room) {
        return Err(Error::Input(format!(
            "these shapes need {} MB at once, and {target} has {} MB",
            bytes >> 20,
            room >> 20
        )));
    }
    Ok(Buffer::allocate(target, bytes as usize)?)
}

fn host_memory() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_needs_two_arrays() {
        let needs: Vec<Need> = (0..9).map(|step| Need { bytes: 1000, steps: step..step + 2 }).collect();
        assert_eq!(place(&needs).1, 2048);
    }

    #[test]
    fn what_is_needed_together_never_overlaps() {
        let mut state = 1u64;
        let mut below = |bound: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) % bound
        };
        for _ in 0..200 {
            let needs: Vec<Need> = (0..30)
                .map(|n| Need { bytes: below(4) * below(900), steps: n / 2..n / 2 + 1 + below(8) as usize })
                .collect();
            let (offsets, total) = place(&needs);
            for (a, b) in (0..30).flat_map(|a| (0..a).map(move |b| (a, b))) {
                let end = |at: usize| offsets[at] + needs[at].bytes;
                assert!(
                    end(a) <= total
                        && (needs[b].steps.end <= needs[a].steps.start
                            || end(a).min(end(b)) <= offsets[a].max(offsets[b]))
                );
            }
        }
    }
}
