//! Copies of memory that trial runs of a kernel will overwrite.

use std::ops::Range;
use std::ptr;

use crate::staging::merge;
use crate::{Buffer, Gpu, Result, Stream, Target};

pub struct Backup {
    target: Target,
    /// Each copy, with the address that it came from.
    copies: Vec<(u64, Buffer)>,
}

impl Backup {
    /// Copies the ranges, which may overlap, once all work launched so far has finished.
    ///
    /// # Safety
    /// They are memory that the target's kernels can read and write, and stay so while the backup lives.
    pub unsafe fn new(target: Target, ranges: impl Iterator<Item = Range<u64>>) -> Result<Self> {
        target.synchronize()?;
        let mut copies = Vec::new();
        for range in merge(ranges.filter(|range| !range.is_empty())) {
            let buffer = Buffer::allocate(target, (range.end - range.start) as usize)?;
            // SAFETY: the caller's promise, and the buffer is new and as long as the range.
            unsafe { copy(target, range.clone(), buffer.addresses().start, Stream::default())? };
            copies.push((range.start, buffer));
        }
        target.synchronize()?;
        Ok(Self { target, copies })
    }

    /// Puts the bytes back. On a GPU it returns once that work is in `stream`.
    ///
    /// # Safety
    /// The stream is one of the target's.
    pub unsafe fn restore(&self, stream: Stream) -> Result<()> {
        // SAFETY: the promises made here and to `new`.
        self.copies
            .iter()
            .try_for_each(|(home, buffer)| unsafe { copy(self.target, buffer.addresses(), *home, stream) })
    }
}

impl Drop for Backup {
    fn drop(&mut self) {
        // A restoration may still be reading the copies. This fails only when the context is lost.
        let _ = self.target.synchronize();
    }
}

/// # Safety
/// The source and the destination are apart, and they and the stream are the target's.
unsafe fn copy(target: Target, from: Range<u64>, to: u64, stream: Stream) -> Result<()> {
    let bytes = (from.end - from.start) as usize;
    // SAFETY: the caller's promise.
    unsafe {
        match target {
            Target::Cuda(ordinal) => Gpu::get(ordinal)?.copy(from.start, to, bytes, stream)?,
            _ => ptr::copy_nonoverlapping(from.start as *const u8, to as *mut u8, bytes),
        }
    }
    Ok(())
}
