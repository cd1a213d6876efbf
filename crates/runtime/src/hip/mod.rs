//! AMD GPUs, through HIP. Their code objects come from clang and lld.

mod api;
mod function;
mod toolchain;

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use smalti_simt::Architecture;

use self::api::{Api, Handle};
pub use self::api::{Properties, in_use};
pub use self::function::Function;
pub use self::toolchain::amd_code_object;
pub(crate) use self::toolchain::code_object;
use crate::cuda::text_until_nul;
use crate::{Result, Stream};

/// Calls HIP, and names the call in its error.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $api.check(stringify!($function), ($api.$function)($($argument),*))
    };
}
use call;

#[derive(Debug)]
pub struct Device {
    api: &'static Api,
    ordinal: i32,
    /// Such as `gfx942`.
    pub processor: String,
    is_in_use: AtomicBool,
}

pub type Devices = Vec<(Device, Properties)>;

/// HIP's version, as `major * 1000 + minor * 10`, and its devices. `None` if there is no HIP.
pub fn discover() -> Option<Result<(u32, Devices)>> {
    let describe = |api: Api| {
        let (api, mut version, mut count): (&Api, _, _) = (Box::leak(Box::new(api)), 0, 0);
        // SAFETY: each call writes one integer.
        unsafe {
            call!(api, hipRuntimeGetVersion(&mut version))?;
            call!(api, hipGetDeviceCount(&mut count))?;
        }
        let device = |ordinal| {
            // SAFETY: the structure holds only integers, and is as large as HIP's.
            let properties = unsafe {
                let mut properties: Properties = std::mem::zeroed();
                call!(api, hipGetDevicePropertiesR0600(&mut properties, ordinal))?;
                properties
            };
            let processor = text_until_nul(&properties.architecture).split(':').next().unwrap_or_default().into();
            Ok((Device { api, ordinal, processor, is_in_use: AtomicBool::new(false) }, properties))
        };
        let version = version / 10_000_000 * 1000 + version / 100_000 % 100 * 10;
        Ok((version as u32, (0..count).map(device).collect::<Result<_>>()?))
    };
    Some(Api::load()?.and_then(describe))
}

impl Device {
    pub fn architecture(&self) -> Option<Architecture> {
        Architecture::named(&self.processor)
    }

    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(Relaxed)
    }

    /// Does `work` on this device, and leaves the thread's own as it was.
    fn as_current<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.is_in_use.store(true, Relaxed);
        let mut current = 0;
        // SAFETY: the call writes one integer.
        unsafe { call!(self.api, hipGetDevice(&mut current))? };
        if current == self.ordinal {
            return work();
        }
        // SAFETY: both numbers came from HIP.
        let switch = |ordinal| unsafe { call!(self.api, hipSetDevice(ordinal)) };
        switch(self.ordinal)?;
        let (outcome, restored) = (work(), switch(current));
        outcome.and_then(|value| restored.map(|()| value))
    }

    /// For work that belongs to no stream, and must not spoil the capture of a graph.
    fn outside_capture<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = api::CAPTURE_MODE_RELAXED;
        // SAFETY: the call swaps `mode` with the thread's.
        let mut swap = || unsafe { call!(self.api, hipThreadExchangeStreamCaptureMode(&mut mode)) };
        swap()?;
        let (outcome, restored) = (self.as_current(work), swap());
        outcome.and_then(|value| restored.map(|()| value))
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it has no precondition.
        self.as_current(|| unsafe { call!(self.api, hipDeviceSynchronize()) })
    }

    /// # Safety
    /// The stream is one of this device's.
    pub unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the caller's promise, and the call writes one integer.
        self.as_current(|| unsafe { call!(self.api, hipStreamIsCapturing(stream.0 as Handle, &mut status)) })?;
        Ok(status != 0)
    }

    /// Puts a copy in `stream`.
    ///
    /// # Safety
    /// Each end is this device's memory or the host's until the copy has run, and the stream is this device's.
    pub unsafe fn copy(&self, from: u64, to: u64, bytes: usize, stream: Stream) -> Result<()> {
        let (from, to, stream) = (from as *const c_void, to as Handle, stream.0 as Handle);
        // SAFETY: the caller's promise.
        self.as_current(|| unsafe { call!(self.api, hipMemcpyAsync(to, from, bytes, api::COPY_DEFAULT, stream)) })
    }

    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = ptr::null_mut();
        // SAFETY: the call writes one address.
        self.outside_capture(|| unsafe { call!(self.api, hipMalloc(&mut address, bytes)) })?;
        Ok(address as u64)
    }

    /// # Safety
    /// `address` came from `allocate`, and is not used again.
    pub unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller's promise. HIP waits for the kernels that are running.
        self.outside_capture(|| unsafe { call!(self.api, hipFree(address as Handle)) })
    }
}
