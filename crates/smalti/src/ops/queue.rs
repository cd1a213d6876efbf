//! Where operators run, and where their temporary arrays come from.

use std::cell::{Cell, RefCell};

use smalti_kernels::ops::{self as inner, Allocator};
use smalti_runtime::{Buffer, Target, catch_panics};

use crate::{Device, Error, Result, Tensor, TensorMut};

/// Runs operators on a device. On a GPU each returns once its kernels are in the stream.
///
/// It keeps the memory of temporary arrays for the next operator, so keep a queue rather than make one for each call.
/// Dropping it waits for the GPU, and ends the life of any graph that was captured from it.
#[derive(Debug)]
pub struct Queue {
    pub(super) device: Device,
    scratch: Scratch,
}

impl Queue {
    /// A queue on the device's stream. It allocates nothing yet.
    pub fn new(device: Device) -> Self {
        Self { device, scratch: Scratch { target: device.target, blocks: RefCell::default(), used: Cell::new(0) } }
    }

    /// Where it runs.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Copies `source`, which broadcasts, and converts its elements.
    pub fn copy(&self, source: &Tensor, out: &mut TensorMut) -> Result<()> {
        let (source, out) = (self.input("source", source)?, self.output("out", out)?);
        self.run(|queue| queue.copy(&source, &out))
    }

    pub(super) fn input(&self, name: &str, tensor: &Tensor) -> Result<smalti_kernels::Tensor> {
        let (found, wanted) = (tensor.array.memory, self.device.memory());
        if found != wanted {
            return Err(Error::argument(format!("{name} must be on {wanted}, not on {found}")));
        }
        Ok(tensor.unchecked())
    }

    pub(super) fn optional(&self, name: &str, tensor: Option<&Tensor>) -> Result<Option<smalti_kernels::Tensor>> {
        tensor.map(|tensor| self.input(name, tensor)).transpose()
    }

    pub(super) fn output(&self, name: &str, tensor: &mut TensorMut) -> Result<smalti_kernels::Tensor> {
        self.input(name, &tensor.0)
    }

    pub(super) fn optional_output(
        &self,
        name: &str,
        tensor: Option<&mut TensorMut>,
    ) -> Result<Option<smalti_kernels::Tensor>> {
        tensor.map(|tensor| self.output(name, tensor)).transpose()
    }

    /// `work` uses only tensors that came from [`Queue::input`], and writes only those from [`Queue::output`].
    pub(super) fn run(&self, work: impl FnOnce(&inner::Queue) -> smalti_kernels::Result<()>) -> Result<()> {
        // The stream runs this operator after the last, whose temporaries are dead by then.
        self.scratch.used.set(0);
        // SAFETY: the views lie within the device's memory, and outputs are borrowed exclusively. Once the borrows
        // end, a GPU's memory is reached only through the stream or after waiting for it.
        let queue = unsafe { inner::Queue::new(self.device.target, self.device.stream, &self.scratch) };
        Ok(catch_panics(|| work(&queue))??)
    }
}

/// Hands out the last block. Earlier ones stay, since kernels and graphs may still use them; each is at most half the
/// next.
#[derive(Debug)]
struct Scratch {
    target: Target,
    blocks: RefCell<Vec<Buffer>>,
    used: Cell<u64>,
}

impl Allocator for Scratch {
    fn allocate(&self, bytes: u64) -> smalti_kernels::Result<u64> {
        let mut blocks = self.blocks.borrow_mut();
        let (last, start) = (blocks.last().map_or(0..0, Buffer::addresses), self.used.get().next_multiple_of(256));
        if start.saturating_add(bytes) <= last.end - last.start {
            self.used.set(start + bytes);
            return Ok(last.start + start);
        }
        let block = Buffer::allocate(self.target, bytes.max(2 * (last.end - last.start)) as usize)?;
        self.used.set(bytes);
        Ok(blocks.push_mut(block).addresses().start)
    }
}
