//! Memory that a target's kernels can reach.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr;

use crate::{Error, Gpu, Result, Target};

/// As the CUDA driver aligns its allocations.
pub const ALIGNMENT: usize = 256;

/// Bytes on a GPU, or in host memory for the other targets. The address is a multiple of 256.
#[derive(Debug)]
pub struct Buffer {
    gpu: Option<&'static Gpu>,
    address: u64,
    len: usize,
}

impl Buffer {
    pub fn from_bytes(target: Target, bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::allocate(target, bytes.len())?;
        buffer.write(0, bytes)?;
        Ok(buffer)
    }

    /// On a GPU its contents are whatever was there.
    pub fn allocate(target: Target, len: usize) -> Result<Self> {
        if let Target::Cuda(ordinal) = target {
            let gpu = Gpu::get(ordinal)?;
            return Ok(Self { gpu: Some(gpu), address: gpu.allocate(len.max(1))?, len });
        }
        // SAFETY: the layout is not empty.
        let start = host_layout(len).map_or(ptr::null_mut(), |layout| unsafe { alloc::alloc_zeroed(layout) });
        if start.is_null() {
            return Err(Error::Device(format!("cannot allocate {len} bytes of host memory")));
        }
        Ok(Self { gpu: None, address: start as u64, len })
    }

    /// Someone else's memory, at any address.
    ///
    /// # Safety
    /// It is the target's for as long as the result is used, and the result is never dropped.
    pub unsafe fn borrowed(target: Target, address: u64, len: usize) -> Result<std::mem::ManuallyDrop<Self>> {
        let gpu = if let Target::Cuda(ordinal) = target { Some(Gpu::get(ordinal)?) } else { None };
        Ok(std::mem::ManuallyDrop::new(Self { gpu, address, len }))
    }

    /// Whether the kernels of `target` can reach it.
    pub fn is_on(&self, target: Target) -> bool {
        match target {
            Target::Cuda(ordinal) => self.gpu.zip(Gpu::get(ordinal).ok()).is_some_and(|(own, gpu)| ptr::eq(own, gpu)),
            _ => self.gpu.is_none(),
        }
    }

    /// Where it lies, as its target's kernels see it.
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.len as u64
    }

    /// Waits for the kernels launched so far, and then replaces the bytes from `offset` on.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let address = self.locate(offset, bytes.len())?;
        // SAFETY: the bytes at `address` are within this buffer.
        unsafe {
            match self.gpu {
                Some(gpu) if !bytes.is_empty() => gpu.upload(address, bytes)?,
                Some(_) => {}
                None => ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()),
            }
        }
        Ok(())
    }

    /// Waits for the kernels launched so far, and then fills `bytes` with those from `offset` on.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let address = self.locate(offset, bytes.len())?;
        // SAFETY: the bytes at `address` are within this buffer.
        unsafe {
            match self.gpu {
                Some(gpu) if !bytes.is_empty() => gpu.download(address, bytes)?,
                Some(_) => {}
                None => ptr::copy(address as *const u8, bytes.as_mut_ptr(), bytes.len()),
            }
        }
        Ok(())
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        self.read(0, &mut bytes)?;
        Ok(bytes)
    }

    fn locate(&self, offset: usize, len: usize) -> Result<u64> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Error::Launch(format!("{len} bytes at offset {offset} do not fit a buffer of {}", self.len)));
        }
        Ok(self.address + offset as u64)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `allocate` made this memory in the same way, and nothing else frees it.
        unsafe {
            match (self.gpu, host_layout(self.len)) {
                // This fails only when the context is lost, and the memory with it.
                (Some(gpu), _) => drop(gpu.free(self.address)),
                (None, Some(layout)) => alloc::dealloc(self.address as *mut u8, layout),
                (None, None) => {}
            }
        }
    }
}

fn host_layout(len: usize) -> Option<Layout> {
    Layout::from_size_align(len.max(1), ALIGNMENT).ok()
}
