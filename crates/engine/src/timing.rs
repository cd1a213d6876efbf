//! Times launches: for a profile, and to choose tiles.

use std::time::{Duration, Instant};

use smalti_kernels::ops::{Planned, Sequence, Workspace};
use smalti_runtime::{OwnStream, Stopwatch, Target};

use crate::Result;

/// A GPU runs at least this many layers between two readings of its clock, which take as long as a small one.
const LEAST_LAYERS: usize = 8;

pub struct Timer {
    target: Target,
    own: OwnStream,
    stopwatch: Option<Stopwatch>,
}

/// The launches of some layers that are alike, ready to be timed.
pub struct Trial {
    sequence: Sequence,
    layers: u32,
    _temporaries: Workspace,
}

impl Timer {
    pub fn new(target: Target) -> Result<Self> {
        let stopwatch = if let Target::Cuda(ordinal) = target { Some(Stopwatch::new(ordinal)?) } else { None };
        Ok(Self { target, own: OwnStream::new(target)?, stopwatch })
    }

    pub fn trial(&self, layers: &[Vec<Planned>], temporaries: Workspace) -> Result<Trial> {
        let count = layers.len().max(if self.stopwatch.is_some() { LEAST_LAYERS } else { 1 });
        let launches = layers.iter().cycle().take(count).flatten().map(|launch| Ok(launch.compile(self.target)?));
        let sequence = Sequence::new(self.target, launches.collect::<Result<_>>()?)?;
        Ok(Trial { sequence, layers: count as u32, _temporaries: temporaries })
    }

    /// The time of one of its layers.
    ///
    /// # Safety
    /// The memory that they were planned on is alive, and nothing else uses what they write.
    pub unsafe fn time(&self, trial: &mut Trial) -> Result<Duration> {
        let (stream, began) = (self.own.stream(), Instant::now());
        // SAFETY: the caller's promise, and the stream is the target's.
        let time = unsafe {
            match &self.stopwatch {
                Some(stopwatch) => stopwatch.time(stream, || trial.sequence.launch(stream, false))?,
                None => trial.sequence.launch(stream, false).map(|()| began.elapsed())?,
            }
        };
        Ok(time / trial.layers)
    }
}
