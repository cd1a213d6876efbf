//! A launch on copies of its arrays, which can be studied and timed with no effect on the arrays themselves.

use std::ops::Range;
use std::ptr;
use std::time::{Duration, Instant};

use smalti_ir::launch::{Launch, PlainLaunch};

use crate::buffer::ALIGNMENT;
use crate::kernel::pointer_arguments;
use crate::staging::merge;
use crate::writes::written_arguments;
use crate::{Buffer, Error, Gpu, Result, Stopwatch, Stream, Target, Variant};

/// The most that is copied to the host.
const MOST_HOST_BYTES: u64 = 8 << 30;
/// Writing this much empties the caches of most CPUs.
const FLUSH_BYTES: usize = 128 << 20;
const MOST_RUNS: usize = 21;
/// No run starts after this.
const TIME_ALLOWED: Duration = Duration::from_millis(150);

pub struct Rehearsal {
    /// On the copies, which keep the arrays' alignment and overlaps, so that the same variant serves it.
    pub launch: PlainLaunch,
    /// Where the arrays themselves are.
    home: Target,
    /// Each with its place in its buffer.
    copies: Vec<(Range<u64>, u64, Buffer)>,
}

impl Rehearsal {
    /// Copies the arrays that the variant may write, and all others that `place` cannot reach. `place` is the variant's
    /// target or the CPU. The copies are taken after all work launched so far.
    ///
    /// # Safety
    /// The launch's allocations are memory of the variant's target, and stay so while the rehearsal lives.
    pub unsafe fn new(variant: &Variant, launch: &dyn Launch, place: Target) -> Result<Self> {
        let (func, home) = (variant.func(), variant.target());
        let (written, moves) = (written_arguments(func), matches!(home, Target::Cuda(_)) && home != place);
        let mut launch = PlainLaunch {
            grid: launch.grid(),
            arguments: (0..func.params.len()).map(|index| launch.argument(index)).collect(),
            allocations: (0..func.params.len()).map(|index| launch.allocation(index)).collect(),
        };
        let mut arrays = Vec::new();
        for index in pointer_arguments(func) {
            match launch.allocation(index) {
                Some(range) if !range.is_empty() => arrays.push((index, range)),
                None if written[index] && launch.arguments[index] != 0 => {
                    return Err(Error::Launch(format!("`{}` has no known extent to copy", func.params[index].name)));
                }
                _ => {}
            }
        }
        let mut groups = merge(arrays.iter().map(|(_, range)| range.clone()));
        groups.retain(|group| moves || arrays.iter().any(|(at, range)| written[*at] && group.contains(&range.start)));
        let bytes: u64 = groups.iter().map(|group| group.end - group.start).sum();
        if bytes > MOST_HOST_BYTES && !matches!(place, Target::Cuda(_)) {
            let (asked, most) = (bytes.div_ceil(1 << 30), MOST_HOST_BYTES >> 30);
            return Err(Error::Launch(format!("a copy of its arrays would take {asked} GiB, and the limit is {most}")));
        }
        let mut copies = Vec::new();
        for group in groups {
            let buffer = Buffer::allocate(place, (group.end - group.start) as usize + ALIGNMENT)?;
            let start = buffer.addresses().start + group.start % ALIGNMENT as u64;
            let translate = |address: u64| address.wrapping_sub(group.start).wrapping_add(start);
            for (index, range) in arrays.iter().filter(|(_, range)| group.contains(&range.start)) {
                launch.arguments[*index] = translate(launch.arguments[*index]);
                launch.allocations[*index] = Some(translate(range.start)..translate(range.end));
            }
            copies.push((group, start, buffer));
        }
        let rehearsal = Self { launch, home, copies };
        home.synchronize()?;
        rehearsal.refresh()?;
        home.synchronize()?;
        Ok(rehearsal)
    }

    /// Makes the copies equal to the arrays again. On a GPU it returns once that work is in the default stream.
    pub fn refresh(&self) -> Result<()> {
        for (from, to, _) in &self.copies {
            let bytes = (from.end - from.start) as usize;
            // SAFETY: the promise made to `new` for the source, and the destination lies in a buffer of our own. With
            // unified addressing, which every supported system has, the driver copies to any host memory too.
            unsafe {
                match self.home {
                    Target::Cuda(ordinal) => Gpu::get(ordinal)?.copy(from.start, *to, bytes, Stream::default())?,
                    _ => ptr::copy_nonoverlapping(from.start as *const u8, *to as *mut u8, bytes),
                }
            }
        }
        Ok(())
    }

    /// The seconds of several runs, each from the arrays' present contents and with cold caches.
    ///
    /// # Safety
    /// The variant admits the launch, its target reaches the copies, and it writes only through its arguments.
    pub unsafe fn time(&self, variant: &Variant) -> Result<Vec<f64>> {
        let (stopwatch, flush) = match variant.target() {
            Target::Cuda(ordinal) => (Some(Stopwatch::new(ordinal)?), Buffer::allocate(Target::Cpu, 0)?),
            _ => (None, Buffer::allocate(Target::Cpu, FLUSH_BYTES)?),
        };
        // SAFETY: the caller's promise, and every target has a default stream.
        let run = || unsafe { variant.run(&self.launch, Stream::default()) };
        let timed = || {
            self.refresh()?;
            if let Some(stopwatch) = &stopwatch {
                // SAFETY: the stream is the default one.
                return unsafe { stopwatch.time(Stream::default(), run) }.map(|time| time.as_secs_f64());
            }
            // SAFETY: the buffer is ours, and on the host. A `memset` this long would go round the caches.
            flush.addresses().step_by(64).for_each(|line| unsafe { (line as *mut u8).write_volatile(1) });
            let began = Instant::now();
            run().map(|()| began.elapsed().as_secs_f64())
        };
        // The first run pays for threads, pages and clocks that the others find ready.
        let (first, began, mut times) = (timed()?, Instant::now(), Vec::new());
        if first > 1.0 {
            return Ok(vec![first]);
        }
        while times.len() < 3 || times.len() < MOST_RUNS && began.elapsed() < TIME_ALLOWED {
            times.push(timed()?);
        }
        Ok(times)
    }
}
