//! What one run at a time needs, and the copies into and out of it.

use std::ptr;

use smalti_kernels::ops::{Recorded, Sequence, Workspace};
use smalti_runtime::{Buffer, Event, OwnStream, Pinned, Stream, Target};

use crate::{Place, Result};

/// Of each array in the staging area.
const ALIGNMENT: usize = 256;

/// An input or an output.
pub struct Transfer {
    /// Its address in the arena, or among the constants.
    pub inside: u64,
    pub outside: Place,
    pub bytes: usize,
}

/// How a run goes about it.
#[derive(Clone, Copy)]
pub struct Manner {
    /// The caller's, if any input or output is on a GPU.
    pub stream: Option<Stream>,
    /// Whether that stream's work goes into a graph of the caller's.
    pub is_captured: bool,
    /// How many of the flags for faults, which start the arena, are read afterwards.
    pub flags: usize,
}

pub struct Context {
    /// It is dropped first, which waits for the device.
    _temporaries: Workspace,
    target: Target,
    arena: Buffer,
    sequence: Sequence,
    own: OwnStream,
    /// The end of the last run, and its stream unless that has been waited for.
    finished: Event,
    busy_on: Option<Stream>,
    /// With its length.
    staging: Option<(Pinned, usize)>,
    are_flags_clear: bool,
}

impl Context {
    pub fn new(target: Target, arena: Buffer, temporaries: Workspace, launches: Vec<Recorded>) -> Result<Self> {
        Ok(Self {
            _temporaries: temporaries,
            target,
            arena,
            sequence: Sequence::new(target, launches)?,
            own: OwnStream::new(target)?,
            finished: Event::new(target)?,
            busy_on: None,
            staging: None,
            are_flags_clear: false,
        })
    }

    pub fn start(&self) -> u64 {
        self.arena.addresses().start
    }

    /// Whether a run on `stream` would have to wait for another stream.
    pub fn would_delay(&self, stream: Option<Stream>) -> bool {
        self.busy_on.is_some() && self.busy_on != stream && !self.finished.is_reached().unwrap_or(true)
    }

    /// Gives the first flag that is set. It waits for the device only if something must reach the host.
    ///
    /// # Safety
    /// The ends outside are as [`crate::Run::finish`] asks, and those inside are this context's or constants. Under
    /// capture the context is new, no end is on the host and no flag is read.
    pub unsafe fn run(&mut self, inputs: &[Transfer], outputs: &[Transfer], manner: Manner) -> Result<Option<usize>> {
        let (target, stream) = (self.target, manner.stream.unwrap_or(self.own.stream()));
        let mut flags = vec![0u32; manner.flags];
        let (inside, outside) = (self.start(), Place::Host(flags.as_mut_ptr() as u64));
        let flagging = Transfer { inside, outside, bytes: size_of_val(&flags[..]) };
        let clearing = Some(&flagging).filter(|_| !self.are_flags_clear);
        let (entering, leaving) = (inputs.iter().chain(clearing), outputs.iter().chain([&flagging]));

        let is_staged =
            |it: &Transfer| it.bytes > 0 && matches!((target, it.outside), (Target::Cuda(_), Place::Host(_)));
        let room = |it: &Transfer| if is_staged(it) { it.bytes.next_multiple_of(ALIGNMENT) } else { 0 };
        let mut next = self.staging(entering.clone().chain(leaving.clone()).map(room).sum())?;
        let mut reachable = |it: &Transfer| {
            next += room(it) as u64;
            if is_staged(it) { next - room(it) as u64 } else { it.outside.address() }
        };
        let mut arrivals = Vec::new();
        // SAFETY: the caller's promise. The staging area is idle, and the arena is once `finished` is reached.
        unsafe {
            // Also on the same handle, which may name another stream by now, or one for each thread.
            if self.busy_on.is_some() {
                self.finished.precede(stream)?;
            }
            for input in entering {
                let from = reachable(input);
                if is_staged(input) {
                    ptr::copy_nonoverlapping(input.outside.address() as *const u8, from as *mut u8, input.bytes);
                }
                target.copy(from, input.inside, input.bytes, stream)?;
            }
            self.are_flags_clear = false;
            self.sequence.launch(stream, manner.is_captured)?;
            for output in leaving {
                let to = reachable(output);
                target.copy(output.inside, to, output.bytes, stream)?;
                arrivals.extend(is_staged(output).then_some((to, output)));
            }
            if !manner.is_captured {
                self.finished.record(stream)?;
                self.busy_on = Some(stream).filter(|_| matches!(target, Target::Cuda(_)));
            }
            if !arrivals.is_empty() || manner.stream.is_none() {
                self.wait()?;
            }
            for (from, output) in arrivals {
                ptr::copy_nonoverlapping(from as *const u8, output.outside.address() as *mut u8, output.bytes);
            }
        }
        let fault = flags.iter().position(|&flag| flag != 0);
        self.are_flags_clear = !flags.is_empty() && fault.is_none();
        Ok(fault)
    }

    fn wait(&mut self) -> Result<()> {
        Ok(self.busy_on.take().map_or(Ok(()), |_| self.finished.wait())?)
    }

    /// The address of that much pinned memory, which no copy uses any more.
    fn staging(&mut self, bytes: usize) -> Result<u64> {
        if bytes == 0 {
            return Ok(0);
        }
        self.wait()?;
        let staging = match self.staging.take().filter(|&(_, length)| length >= bytes) {
            Some(enough) => enough,
            None => (Pinned::allocate(self.target, bytes)?, bytes),
        };
        Ok(self.staging.insert(staging).0.address())
    }
}
