//! Checked access to the host's memory.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use super::Tile;
use crate::{AtomicOp, Op, Scalar};

/// No system maps the first page, so even an untracked pointer into it is known to be wrong.
const FIRST_VALID_ADDRESS: u64 = 4096;

pub struct Memory {
    allocations: Vec<Range<u64>>,
}

impl Memory {
    /// # Safety
    ///
    /// The allocations, and all addresses in untracked tiles, must be valid for the accesses made to them.
    pub unsafe fn new(allocations: Vec<Range<u64>>) -> Self {
        Self { allocations }
    }

    /// Performs a load, a store or an atomic, and gives its result. If any element is out of bounds, none is touched.
    pub fn access(&self, op: &Op, elem: Scalar, args: &[Tile]) -> Result<Vec<u64>, String> {
        let (pointers, mask, data) = (&args[0].bits, &args[1].bits, &args[args.len() - 1].bits);
        let live = || pointers.iter().copied().enumerate().filter(|&(at, _)| mask[at] != 0);
        let bytes = u64::from(elem.bytes());
        for (at, address) in live() {
            let verb = if matches!(op, Op::Load(_)) { "reads" } else { "writes" };
            if !self.covers(address, bytes) && (!args[0].untracked || address < FIRST_VALID_ADDRESS) {
                return Err(format!("{verb} out of bounds: element {at} of the tile is {}", self.locate(address)));
            }
            if matches!(op, Op::Atomic { .. }) && address % bytes != 0 {
                return Err(format!("{verb} atomically at {address:#x}, which is not a multiple of {bytes}"));
            }
        }
        let mut result = match op {
            Op::Load(_) => data.to_vec(),
            Op::Store(_) => Vec::new(),
            _ => vec![0; data.len()],
        };
        for (at, address) in live() {
            // SAFETY: the address lies in an allocation or is untracked, and `new`'s caller vouches for both.
            // An atomic's alignment was checked above.
            unsafe {
                match *op {
                    Op::Load(_) => result[at] = read(address, bytes),
                    Op::Atomic { op, .. } => {
                        let applies = |old| op != AtomicOp::CompareExchange || old == args[2].bits[at];
                        result[at] = update(address, bytes, |old| applies(old).then(|| op.apply(elem, old, data[at])));
                    }
                    _ => write(address, bytes, data[at]),
                }
            }
        }
        Ok(result)
    }

    fn covers(&self, address: u64, bytes: u64) -> bool {
        self.allocations.iter().any(|range| range.start <= address && address.saturating_add(bytes) <= range.end)
    }

    /// Says where an address lies, from the nearest allocation.
    fn locate(&self, address: u64) -> String {
        match self.allocations.iter().min_by_key(|range| range.start.abs_diff(address).min(range.end.abs_diff(address)))
        {
            Some(range) => {
                let offset = address.wrapping_sub(range.start) as i64;
                format!("at byte {offset} of an array of {} bytes", range.end - range.start)
            }
            None => format!("at address {address:#x}"),
        }
    }
}

/// # Safety
///
/// The bytes at `address` must be readable.
unsafe fn read(address: u64, bytes: u64) -> u64 {
    // SAFETY: promised by the caller.
    unsafe {
        match bytes {
            1 => (address as *const u8).read().into(),
            2 => (address as *const u16).read_unaligned().into(),
            4 => (address as *const u32).read_unaligned().into(),
            _ => (address as *const u64).read_unaligned(),
        }
    }
}

/// # Safety
///
/// The bytes at `address` must be writable.
unsafe fn write(address: u64, bytes: u64, bits: u64) {
    // SAFETY: promised by the caller.
    unsafe {
        match bytes {
            1 => (address as *mut u8).write(bits as u8),
            2 => (address as *mut u16).write_unaligned(bits as u16),
            4 => (address as *mut u32).write_unaligned(bits as u32),
            _ => (address as *mut u64).write_unaligned(bits),
        }
    }
}

/// Atomically replaces the value at `address` with `next` of it, if that is `Some`, and gives the old value.
///
/// # Safety
///
/// The bytes at `address` must be writable and aligned to their number.
unsafe fn update(address: u64, bytes: u64, next: impl Fn(u64) -> Option<u64>) -> u64 {
    macro_rules! update {
        ($atomic:ty) => {{
            // SAFETY: promised by the caller.
            let cell = unsafe { <$atomic>::from_ptr(address as *mut _) };
            let (Ok(old) | Err(old)) = cell.fetch_update(SeqCst, SeqCst, |old| next(old.into()).map(|new| new as _));
            old.into()
        }};
    }
    match bytes {
        2 => update!(AtomicU16),
        4 => update!(AtomicU32),
        _ => update!(AtomicU64),
    }
}
