//! Memory that the host and a device both have a copy of.

use smalti_kernels::{DType, Tensor};
use smalti_runtime::{Buffer, Pinned, Stream, Target};

use crate::Result;

/// The host's copy may be used, and the whole dropped, only while no copy is under way.
pub struct Exchange {
    target: Target,
    host: Pinned,
    device: Buffer,
    words: usize,
}

impl Exchange {
    pub fn new(target: Target, words: usize) -> Result<Self> {
        let (host, device) = (Pinned::allocate(target, 4 * words)?, Buffer::allocate(target, 4 * words)?);
        // SAFETY: it has that many bytes.
        unsafe { (host.address() as *mut i32).write_bytes(0, words) };
        Ok(Self { target, host, device, words })
    }

    /// Makes room for so many words. That may move it, and lose what it holds.
    pub fn reserve(&mut self, words: usize) -> Result<()> {
        if words > self.words {
            *self = Self::new(self.target, words.next_power_of_two())?;
        }
        Ok(())
    }

    pub fn words(&mut self) -> &mut [i32] {
        // SAFETY: the memory is its own, aligned and initialised.
        unsafe { std::slice::from_raw_parts_mut(self.host.address() as *mut i32, self.words) }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.host.address() as *mut u8, 4 * self.words) }
    }

    /// A view of the device's copy, from the word `start` on.
    pub fn tensor(&self, start: usize, element: DType, shape: &[u64]) -> Tensor {
        let tensor = Tensor::contiguous(self.device.addresses().start + 4 * start as u64, element, shape);
        assert!(
            tensor.address() + shape.iter().product::<u64>() * tensor.element_bytes() <= self.device.addresses().end
        );
        tensor
    }

    /// Starts to copy the first `words` to the device.
    ///
    /// # Safety
    /// The stream is the target's, and is waited for before the host's copy is used again.
    pub unsafe fn send(&self, words: usize, stream: Stream) -> Result<()> {
        let (from, to) = (self.host.address(), self.device.addresses().start);
        // SAFETY: both ends have that many words, and the rest is the caller's promise.
        unsafe { self.target.copy(from, to, 4 * words.min(self.words), stream)? };
        Ok(())
    }

    /// Starts to copy the first `words` to the host.
    ///
    /// # Safety
    /// As for [`Exchange::send`].
    pub unsafe fn fetch(&self, words: usize, stream: Stream) -> Result<()> {
        let (from, to) = (self.device.addresses().start, self.host.address());
        // SAFETY: likewise.
        unsafe { self.target.copy(from, to, 4 * words.min(self.words), stream)? };
        Ok(())
    }
}
