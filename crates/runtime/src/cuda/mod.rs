//! GPUs: NVIDIA's through the driver alone, which is loaded on first use, and AMD's by handing over to `hip`.
//!
//! Only calls that CUDA 12.0 has are needed, and all are made in the device's primary context, which PyTorch uses too.

mod function;
mod graph;
mod module;
mod stopwatch;
mod streams;

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use smalti_gpu::Chip;
use smalti_simt::Architecture;

pub(crate) use function::Function;
pub use function::{DriverOptions, Resources};
pub use graph::Graph;
pub use stopwatch::Stopwatch;
pub use streams::{Event, OwnStream, Pinned};

use crate::{Error, Result, Target, hip};

/// Calls the driver, and names the call in its error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use call;

#[inline]
fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(call, status)) }
}

#[cold]
fn failure(call: &'static str, status: CUresult) -> Error {
    let (mut name, mut text) = (ptr::null(), ptr::null());
    // SAFETY: the driver is loaded, since it gave the status. It returns static strings, or null.
    let [name, text] = unsafe {
        sys::cuGetErrorName(status, &mut name);
        sys::cuGetErrorString(status, &mut text);
        [name, text].map(|words: *const c_char| if words.is_null() { c"unknown" } else { CStr::from_ptr(words) })
    };
    Error::Driver { call, reason: format!("{} ({})", text.to_string_lossy(), name.to_string_lossy()) }
}

/// A CUDA stream, by its handle. The default is the device's legacy default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub usize);

#[derive(Debug)]
#[non_exhaustive]
pub struct Gpu {
    pub name: String,
    /// 90 for sm_90.
    pub capability: u32,
    pub multiprocessors: u32,
    pub memory_bytes: usize,
    /// The most that one block may use, as is `registers`.
    pub shared_bytes: u32,
    pub registers: u32,
    pub clock_khz: u32,
    pub memory_clock_khz: u32,
    pub memory_bus_bits: u32,
    /// 13000 for CUDA 13.0.
    pub driver_version: u32,
    device: sys::CUdevice,
    /// The primary context's handle. Retaining it takes time and memory, so listing devices does not.
    context: OnceLock<usize>,
    /// If it is AMD's. It then has no CUDA device and no context.
    pub(crate) hip: Option<hip::Device>,
}

static ALL: OnceLock<Result<Vec<Gpu>, String>> = OnceLock::new();

impl Gpu {
    pub fn count() -> Result<u32> {
        Ok(Self::all()?.len() as u32)
    }

    pub fn get(ordinal: u32) -> Result<&'static Self> {
        let all = Self::all()?;
        let missing = || Error::Device(format!("there is no GPU cuda:{ordinal}: the driver shows {}", all.len()));
        all.get(ordinal as usize).ok_or_else(missing)
    }

    /// The target's GPU, if that is NVIDIA's.
    fn nvidia(target: Target) -> Result<Option<&'static Self>> {
        let Target::Cuda(ordinal) = target else { return Ok(None) };
        Ok(Some(Self::get(ordinal)?).filter(|gpu| !gpu.is_amd()))
    }

    fn all() -> Result<&'static [Self]> {
        let all = ALL.get_or_init(|| Self::discover().map_err(|error| error.to_string()));
        all.as_deref().map_err(|reason| Error::Device(format!("no GPU can be used: {reason}")))
    }

    /// A process uses one vendor's GPUs: AMD's if it has loaded HIP, or if NVIDIA's cannot be used.
    fn discover() -> Result<Vec<Self>> {
        if let Some(amd) = hip::in_use().and_then(|_| Self::discover_amd()) {
            return amd;
        }
        Self::discover_nvidia().or_else(|why| Self::discover_amd().and_then(Result::ok).ok_or(why))
    }

    fn discover_amd() -> Option<Result<Vec<Self>>> {
        let describe = |(driver_version, devices): (u32, Vec<_>)| {
            let gpu = |(device, properties): (hip::Device, hip::Properties)| Self {
                name: text_until_nul(&properties.name),
                capability: 10 * properties.major + properties.minor,
                multiprocessors: properties.multiprocessors,
                memory_bytes: properties.memory_bytes,
                shared_bytes: properties.shared_bytes as u32,
                registers: properties.registers,
                clock_khz: properties.clock_khz,
                memory_clock_khz: properties.memory_clock_khz,
                memory_bus_bits: properties.memory_bus_bits,
                driver_version,
                device: 0,
                context: OnceLock::new(),
                hip: Some(device),
            };
            devices.into_iter().map(gpu).collect()
        };
        Some(hip::discover()?.map(describe))
    }

    fn discover_nvidia() -> Result<Vec<Self>> {
        // SAFETY: loading the driver has no precondition. It comes first, as cudarc's calls panic without it.
        if !unsafe { sys::is_culib_present() } {
            let reason = "the driver (libcuda.so.1) was not found. Install NVIDIA's driver; no CUDA toolkit is needed";
            return Err(Error::Device(reason.into()));
        }
        let (mut version, mut count) = (0, 0);
        // SAFETY: each call writes one integer.
        unsafe {
            call!(cuInit(0))?;
            call!(cuDriverGetVersion(&mut version))?;
            call!(cuDeviceGetCount(&mut count))?;
        }
        if version < 12000 {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(Error::Device(format!("the driver is for CUDA {major}.{minor}, and 12.0 or later is needed")));
        }
        (0..count).map(|ordinal| Self::describe(ordinal, version as u32)).collect()
    }

    fn describe(ordinal: i32, driver_version: u32) -> Result<Self> {
        let (mut device, mut memory_bytes, mut name) = (0, 0, [0u8; 256]);
        // SAFETY: each call writes one integer, or at most as much of the name as it is told.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal))?;
            call!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the call writes one integer.
            unsafe { call!(cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as u32)
        };
        Ok(Self {
            name: text_until_nul(&name),
            capability: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            memory_bytes,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            registers: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK)?,
            clock_khz: attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?,
            memory_clock_khz: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?,
            memory_bus_bits: attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?,
            driver_version,
            device,
            context: OnceLock::new(),
            hip: None,
        })
    }

    /// Whether kernels can be compiled for it.
    pub fn is_supported(&self) -> bool {
        self.hip.as_ref().map_or(self.capability >= 80, |hip| hip.architecture().is_some())
    }

    pub fn is_amd(&self) -> bool {
        self.hip.is_some()
    }

    /// Such as `sm_90` or `gfx942`.
    pub fn processor(&self) -> String {
        self.hip.as_ref().map_or_else(|| format!("sm_{}", self.capability), |hip| hip.processor.clone())
    }

    pub(crate) fn chip(&self) -> Result<Chip> {
        if !self.is_supported() {
            return Err(Error::Device(format!(
                "{} is {}, and smalti needs sm_80 (Ampere) or later, gfx90a or gfx942. Arrays on the CPU work anywhere",
                self.name,
                self.processor()
            )));
        }
        if let Some(architecture) = self.hip.as_ref().and_then(hip::Device::architecture) {
            return Ok(Chip::new(architecture, self.multiprocessors));
        }
        let architecture = match self.capability {
            90 => Architecture::Sm90,
            // The FP8 `mma` needs a driver that reads PTX 8.4.
            89.. if self.driver_version >= 12040 => Architecture::Sm89,
            _ => Architecture::Sm80,
        };
        let usual = Chip::new(architecture, self.multiprocessors);
        Ok(Chip { shared_bytes: self.shared_bytes.min(227 << 10), ..usual })
    }

    fn context(&self) -> Result<sys::CUcontext> {
        if let Some(&context) = self.context.get() {
            return Ok(context as sys::CUcontext);
        }
        if self.is_amd() {
            return Err(Error::Device(format!("this needs an NVIDIA GPU, and {} is AMD's", self.name)));
        }
        let mut context = ptr::null_mut();
        // SAFETY: the call writes one handle. It is never released, so retaining it twice in a race is harmless.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, self.device))? };
        Ok(*self.context.get_or_init(|| context as usize) as sys::CUcontext)
    }

    /// Does `work` in the primary context, and leaves the thread's own context, if it has one, as it was.
    fn in_context<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (ours, mut current) = (self.context()?, ptr::null_mut());
        // SAFETY: the call writes one handle.
        unsafe { call!(cuCtxGetCurrent(&mut current))? };
        if current == ours {
            return work();
        }
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxPushCurrent_v2(ours))? };
        let outcome = work();
        // SAFETY: this pops what was just pushed, and writes one handle.
        let popped = unsafe { call!(cuCtxPopCurrent_v2(&mut current)) };
        outcome.and_then(|value| popped.map(|()| value))
    }

    /// For work that belongs to no stream. While a graph is captured, the driver would otherwise refuse some of it and
    /// spoil the capture.
    fn outside_capture<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.in_context(|| {
            let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the call swaps `mode` with the thread's.
            let mut swap = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
            swap()?;
            let outcome = work();
            let restored = swap();
            outcome.and_then(|value| restored.map(|()| value))
        })
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        if let Some(hip) = &self.hip {
            return hip.synchronize();
        }
        // SAFETY: a context is current.
        self.in_context(|| unsafe { call!(cuCtxSynchronize()) })
    }

    /// Waits for every GPU that has been used, and starts no other.
    pub fn synchronize_all() -> Result<()> {
        ALL.get()
            .into_iter()
            .flatten()
            .flatten()
            .filter(|gpu| gpu.context.get().is_some() || gpu.hip.as_ref().is_some_and(hip::Device::is_in_use))
            .try_for_each(Self::synchronize)
    }

    /// Puts a copy in `stream`.
    ///
    /// # Safety
    /// Both ends are this device's memory or pinned host memory, and the stream is one of its primary context.
    pub(crate) unsafe fn copy(&self, from: u64, to: u64, bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.hip {
                Some(hip) => hip.copy(from, to, bytes, stream),
                None => self.in_context(|| call!(cuMemcpyAsync(to, from, bytes, stream.0 as sys::CUstream))),
            }
        }
    }

    /// The bytes that no process has taken. On AMD's GPUs it is all of them.
    pub fn free_bytes(&self) -> Result<usize> {
        let (mut free, mut all) = (self.memory_bytes, 0);
        if !self.is_amd() {
            // SAFETY: the call writes two sizes.
            self.outside_capture(|| unsafe { call!(cuMemGetInfo_v2(&mut free, &mut all)) })?;
        }
        Ok(free)
    }

    /// The address is a multiple of 256.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<u64> {
        if let Some(hip) = &self.hip {
            return hip.allocate(bytes);
        }
        let mut address = 0;
        // SAFETY: the call writes one address.
        self.outside_capture(|| unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) })?;
        Ok(address)
    }

    /// # Safety
    /// `address` came from `allocate`, and is not used again.
    pub(crate) unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller's promise. The driver waits for the kernels that are running.
        unsafe {
            match &self.hip {
                Some(hip) => hip.free(address),
                None => self.outside_capture(|| call!(cuMemFree_v2(address))),
            }
        }
    }

    /// Copies after all earlier work on any stream, and before all later work.
    ///
    /// # Safety
    /// The bytes at `address` are allocated on this device.
    pub(crate) unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the caller's promise.
        unsafe {
            match &self.hip {
                Some(hip) => hip.copy(bytes.as_ptr() as u64, address, bytes.len(), Stream::default())?,
                None => self.in_context(|| call!(cuMemcpyHtoD_v2(address, bytes.as_ptr().cast(), bytes.len())))?,
            }
        }
        // A copy from pageable memory may return before it has arrived.
        self.synchronize()
    }

    /// Copies after all earlier work on any stream.
    ///
    /// # Safety
    /// The bytes at `address` are allocated on this device.
    pub(crate) unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the caller's promise.
        unsafe {
            match &self.hip {
                Some(hip) => {
                    hip.copy(address, bytes.as_mut_ptr() as u64, bytes.len(), Stream::default()).and(hip.synchronize())
                }
                None => self.in_context(|| call!(cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), address, bytes.len()))),
            }
        }
    }
}

pub(crate) fn text_until_nul(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}
