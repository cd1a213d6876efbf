//! Times work in a stream, on the GPU's own clock.

use std::ptr;
use std::time::{Duration, Instant};

use cudarc::driver::sys;

use super::{Gpu, Stream, call};
use crate::{Buffer, Result, Target};

/// More than any card's L2 cache.
const FLUSH_BYTES: usize = 256 << 20;

pub struct Stopwatch {
    gpu: &'static Gpu,
    events: [sys::CUevent; 2],
    /// Clearing it empties the L2 cache, and keeps the GPU busy while the host launches the work.
    flush: Option<Buffer>,
}

impl Stopwatch {
    pub fn new(ordinal: u32) -> Result<Self> {
        let (gpu, flush) = (Gpu::get(ordinal)?, Buffer::allocate(Target::Cuda(ordinal), FLUSH_BYTES).ok());
        let mut stopwatch = Self { gpu, events: [ptr::null_mut(); 2], flush };
        for event in stopwatch.events.iter_mut().filter(|_| !gpu.is_amd()) {
            // SAFETY: the call writes one handle.
            gpu.in_context(|| unsafe { call!(cuEventCreate(event, 0)) })?;
        }
        Ok(stopwatch)
    }

    /// Waits for what `work` puts in `stream`, and tells how long that ran.
    ///
    /// # Safety
    /// The stream is one of this GPU's primary context.
    pub unsafe fn time(&self, stream: Stream, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        if self.gpu.is_amd() {
            // The host's clock adds the same delay to all that is timed.
            self.gpu.synchronize()?;
            let began = Instant::now();
            return work().and_then(|()| self.gpu.synchronize()).map(|()| began.elapsed());
        }
        let ([start, end], stream, mut milliseconds) = (self.events, stream.0 as sys::CUstream, 0.0);
        // SAFETY: the caller's promise; the events and the buffer are this stopwatch's.
        self.gpu.in_context(|| unsafe {
            if let Some(flush) = &self.flush {
                call!(cuMemsetD8Async(flush.addresses().start, 0, FLUSH_BYTES, stream))?;
            }
            call!(cuEventRecord(start, stream))?;
            work()?;
            call!(cuEventRecord(end, stream))?;
            call!(cuEventSynchronize(end))?;
            elapsed(&mut milliseconds, start, end)
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1000.0).unwrap_or_default())
    }
}

/// CUDA 13's bindings have only the second version of this call, which drivers before 12.8 lack.
///
/// # Safety
/// Both events have been recorded, and their context is current.
unsafe fn elapsed(milliseconds: &mut f32, start: sys::CUevent, end: sys::CUevent) -> Result<()> {
    type Call = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
    // SAFETY: the driver is loaded, and both versions have this type.
    unsafe {
        match sys::culib().get::<Call>(b"cuEventElapsedTime") {
            Ok(first) => super::check("cuEventElapsedTime", first(milliseconds, start, end)),
            Err(_) => call!(cuEventElapsedTime_v2(milliseconds, start, end)),
        }
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        for event in self.events.into_iter().filter(|event| !event.is_null()) {
            // SAFETY: the event is this stopwatch's. The call fails only when the context is lost.
            let _ = self.gpu.in_context(|| unsafe { call!(cuEventDestroy_v2(event)) });
        }
    }
}

impl Gpu {
    /// Whether the stream's work goes into a graph, and so cannot be timed.
    ///
    /// # Safety
    /// The stream is one of this GPU's primary context.
    pub unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        if let Some(hip) = &self.hip {
            // SAFETY: the caller's promise.
            return unsafe { hip.is_capturing(stream) };
        }
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the caller's promise, and the call writes one status.
        self.in_context(|| unsafe { call!(cuStreamIsCapturing(stream.0 as sys::CUstream, &mut status)) })?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }
}
