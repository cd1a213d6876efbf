//! Brings weights from their files to a device, which converts them.

use std::thread;

use smalti_kernels::ops::{Queue, Workspace};
use smalti_runtime::{Stream, Target};

use crate::Result;
use crate::checkpoint::Stored;
use crate::exchange::Exchange;
use crate::kernels::{self, BLOCK, Scaled};
use crate::weights::Transfer;

/// A larger matrix goes in pieces of about so many bytes.
const PIECE_BYTES: u64 = 64 << 20;
/// One thread reads a cached file several times slower than a GPU takes it.
const BYTES_PER_THREAD: usize = 4 << 20;

/// `progress` is told the bytes of each piece.
///
/// # Safety
/// The places are in the target's memory, and nothing else uses them meanwhile.
pub unsafe fn load(target: Target, transfers: &[Transfer], progress: &mut dyn FnMut(u64)) -> Result<()> {
    let (mut values, mut scales, stream) = (Exchange::new(target, 0)?, Exchange::new(target, 0)?, Stream::default());
    // It is dropped before them, which waits for the device.
    let workspace = Workspace::new(target);
    // SAFETY: the caller's promise.
    let queue = unsafe { Queue::new(target, stream, &workspace) };
    for Transfer { source, place } in transfers {
        let (rows, room) = (source.values.shape[0], place.values.shape()[0]);
        let step = (PIECE_BYTES / (source.values.bytes() / rows)).max(1).next_multiple_of(BLOCK);
        for start in (0..rows).step_by(step as usize) {
            let piece = source.rows(start, step.min(rows - start));
            let staged = |stored: &Stored, exchange: &mut Exchange| -> Result<_> {
                let words = stored.bytes().div_ceil(4) as usize;
                exchange.reserve(words)?;
                read(stored, &mut exchange.bytes()[..stored.bytes() as usize])?;
                // SAFETY: the device is waited for below.
                unsafe { exchange.send(words, stream)? };
                Ok(exchange.tensor(0, stored.element, &stored.shape))
            };
            let staged = Scaled {
                values: staged(&piece.values, &mut values)?,
                scales: piece.scales.as_ref().map(|stored| staged(stored, &mut scales)).transpose()?,
            };
            kernels::convert(&queue, &staged, &place.weight_rows(start, step.min(room - start)))?;
            target.synchronize()?;
            progress(piece.values.bytes());
        }
    }
    Ok(())
}

fn read(stored: &Stored, bytes: &mut [u8]) -> Result<()> {
    let threads =
        (bytes.len() / BYTES_PER_THREAD).clamp(1, thread::available_parallelism().map_or(1, usize::from).min(8));
    if threads == 1 {
        return stored.read(0, bytes);
    }
    let share = bytes.len().div_ceil(threads);
    thread::scope(|scope| {
        let parts = bytes.chunks_mut(share).zip((0..).step_by(share));
        let readers = Vec::from_iter(parts.map(|(part, start)| scope.spawn(move || stored.read(start, part))));
        readers.into_iter().try_for_each(|reader| reader.join().expect("reading does not panic"))
    })
}
