//! Where work runs.

use std::ffi::c_void;
use std::fmt;
use std::str::FromStr;

use smalti_runtime::{Stream, Target};

use crate::{Buffer, Element, Error, Result};

/// The CPU, a GPU and one of its streams, the interpreter, or a simulated GPU.
///
/// It parses from the names that `SMALTI_TARGET` takes, such as `cpu`, `cuda:1`, `interp` and `sim:sm_90`. All but the
/// GPUs work on host memory, so they can share buffers, and they finish a launch before it returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    pub(crate) target: Target,
    pub(crate) stream: Stream,
}

impl Device {
    /// The device that `SMALTI_TARGET` names, else the first GPU that can be used, else the CPU.
    pub fn best() -> Result<Self> {
        Self::open(Target::best()?)
    }

    /// All cores of this processor.
    pub fn cpu() -> Self {
        Self { target: Target::Cpu, stream: Stream::default() }
    }

    /// The GPU with this number, on its default stream. As in PyTorch, AMD's go by this name too.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        Self::open(Target::Cuda(ordinal))
    }

    fn open(target: Target) -> Result<Self> {
        target.chip()?;
        Ok(Self { target, stream: Stream::default() })
    }

    /// The same device, launching on the caller's `CUstream`, `cudaStream_t` or `hipStream_t`. Only a GPU has streams.
    ///
    /// # Safety
    /// The stream belongs to this GPU's primary context, which is the one that the CUDA runtime uses, and it outlives
    /// every use of the result. The caller orders work on it against work on other streams, and replays of graphs
    /// that were captured from it, wherever they share memory.
    #[must_use]
    pub unsafe fn on_stream(self, stream: *mut c_void) -> Self {
        if self.is_gpu() { Self { stream: Stream(stream.expose_provenance()), ..self } } else { self }
    }

    /// Whether it is a real GPU, with memory of its own.
    pub fn is_gpu(self) -> bool {
        !matches!(self.target, Target::Cpu | Target::Interpreter | Target::Simulator { .. })
    }

    /// Its multiprocessors, or the CPU's threads.
    pub fn processors(self) -> Result<usize> {
        Ok(self.target.processors()? as usize)
    }

    /// Waits for all work on the device, on every stream.
    pub fn synchronize(self) -> Result<()> {
        Ok(self.target.synchronize()?)
    }

    /// A new buffer of `len` zeros.
    pub fn zeros<T: Element>(self, len: usize) -> Result<Buffer<T>> {
        Buffer::zeros(self, len)
    }

    /// A new buffer with a copy of `values`.
    pub fn upload<T: Element>(self, values: &[T]) -> Result<Buffer<T>> {
        let mut buffer = Buffer::allocate(self, values.len())?;
        buffer.write(0, values)?;
        Ok(buffer)
    }

    /// The device that stands for all that share its memory.
    pub(crate) fn memory(self) -> Target {
        if self.is_gpu() { self.target } else { Target::Cpu }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::open(name.parse()?)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target.fmt(f)
    }
}
