//! Copies of host arrays on a GPU, for the length of one launch.

use std::ops::Range;
use std::slice;

use smalti_ir::launch::{Launch, PlainLaunch};

use crate::buffer::ALIGNMENT;
use crate::{Buffer, Error, Kernel, Result};

/// Arrays that overlap on the host share one copy, so that they overlap in the same way on the device.
struct Copy {
    host: Range<u64>,
    buffer: Buffer,
}

impl Copy {
    /// Where a host address lies in the buffer. The copy keeps the alignment that the kernel was specialised on.
    fn offset(&self, address: u64) -> u64 {
        address.wrapping_sub(self.host.start - self.host.start % ALIGNMENT as u64)
    }

    fn translate(&self, address: u64) -> u64 {
        self.buffer.addresses().start.wrapping_add(self.offset(address))
    }
}

pub struct Staged {
    /// The launch, on the copies.
    pub launch: PlainLaunch,
    copies: Vec<Copy>,
    written: Vec<Range<u64>>,
}

impl Staged {
    /// # Safety
    /// The launch's allocations are readable host memory.
    pub unsafe fn new(kernel: &Kernel, host: &dyn Launch) -> Result<Self> {
        let arrays = kernel.pointer_arguments().map(|index| {
            let unknown = || Error::Launch(format!("`{}` has no known extent to copy", kernel.argument_name(index)));
            host.allocation(index).map(|range| (index, range)).ok_or_else(unknown)
        });
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        let mut copies = Vec::new();
        for range in merge(arrays.iter().map(|(_, range)| range.clone())) {
            let buffer = Buffer::allocate(kernel.target(), (range.end - range.start) as usize + ALIGNMENT)?;
            let mut copy = Copy { host: range.clone(), buffer };
            if !range.is_empty() {
                // SAFETY: the caller's promise.
                let bytes =
                    unsafe { slice::from_raw_parts(range.start as *const u8, (range.end - range.start) as usize) };
                copy.buffer.write(copy.offset(range.start) as usize, bytes)?;
            }
            copies.push(copy);
        }
        let count = kernel.argument_count();
        let arguments = (0..count).map(|index| host.argument(index)).collect();
        let mut launch = PlainLaunch { grid: host.grid(), arguments, allocations: vec![None; count] };
        for (index, range) in &arrays {
            let copy = copy_of(&copies, range);
            launch.arguments[*index] = copy.translate(host.argument(*index));
            launch.allocations[*index] = Some(copy.translate(range.start)..copy.translate(range.end));
        }
        let written = arrays.into_iter().filter(|(index, range)| kernel.writes(*index) && !range.is_empty());
        Ok(Self { launch, copies, written: merge(written.map(|(_, range)| range)) })
    }

    /// Waits for the kernel, and copies back the arrays that it may have written.
    ///
    /// # Safety
    /// Their allocations are writable host memory.
    pub unsafe fn finish(self) -> Result<()> {
        self.written.iter().try_for_each(|range| {
            let copy = copy_of(&self.copies, range);
            // SAFETY: the caller's promise.
            let bytes =
                unsafe { slice::from_raw_parts_mut(range.start as *mut u8, (range.end - range.start) as usize) };
            copy.buffer.read(copy.offset(range.start) as usize, bytes)
        })
    }
}

fn copy_of<'a>(copies: &'a [Copy], range: &Range<u64>) -> &'a Copy {
    let holds = |copy: &&Copy| copy.host.start <= range.start && range.end <= copy.host.end;
    copies.iter().find(holds).expect("the copies were merged from every allocation")
}

/// Sorts ranges, and joins those that overlap.
pub fn merge(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, merged| {
        let overlaps = next.start < merged.end;
        if overlaps {
            merged.end = merged.end.max(next.end);
        }
        overlaps
    });
    ranges
}
