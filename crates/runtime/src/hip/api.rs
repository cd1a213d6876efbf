//! HIP's library, which is loaded on first use. The types here are those of `hip_runtime_api.h` in ROCm 6 and 7.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::{env, fs};

use libloading::Library;

use crate::{Error, Result};

pub type Handle = *mut c_void;

/// `hipMemcpyDefault`: the addresses tell the direction.
pub const COPY_DEFAULT: c_int = 4;
pub const CAPTURE_MODE_RELAXED: c_int = 2;
pub const FUNCTION_LOCAL_BYTES: c_int = 3;
pub const FUNCTION_REGISTERS: c_int = 4;

/// `hipDeviceProp_tR0600`, whose layout HIP has frozen.
#[repr(C)]
pub struct Properties {
    pub name: [u8; 256],
    _identity: [u32; 8],
    pub memory_bytes: usize,
    pub shared_bytes: usize,
    pub registers: u32,
    _limits: [u32; 10],
    pub clock_khz: u32,
    _constant_bytes: usize,
    pub major: u32,
    pub minor: u32,
    _textures: [u32; 5],
    pub multiprocessors: u32,
    _surfaces: [u32; 54],
    pub memory_clock_khz: u32,
    pub memory_bus_bits: u32,
    _features: [u32; 136],
    /// Such as `gfx942:sramecc+:xnack-`.
    pub architecture: [u8; 256],
    _own: [u64; 7],
}

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        #[derive(Debug)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> functions!(@result $($result)?),)*
            _library: Library,
        }

        impl Api {
            fn of(library: Library) -> Result<Self> {
                let missing = |name| Error::Device(format!("HIP has no {name}: ROCm 6.0 or later is needed"));
                // SAFETY: each type is the header's, and the library stays loaded beside the pointers.
                unsafe {
                    $(let $name = *library.get(stringify!($name).as_bytes()).map_err(|_| missing(stringify!($name)))?;)*
                    Ok(Self { $($name,)* _library: library })
                }
            }
        }
    };
    (@result) => { c_int };
    (@result $result:ty) => { $result };
}

#[allow(non_snake_case)]
mod table {
    use super::*;

    functions! {
        hipGetErrorString(c_int) -> *const c_char;
        hipRuntimeGetVersion(*mut c_int);
        hipGetDeviceCount(*mut c_int);
        hipGetDevicePropertiesR0600(*mut Properties, c_int);
        hipGetDevice(*mut c_int);
        hipSetDevice(c_int);
        hipDeviceSynchronize();
        hipMalloc(*mut Handle, usize);
        hipFree(Handle);
        hipMemcpyAsync(Handle, *const c_void, usize, c_int, Handle);
        hipThreadExchangeStreamCaptureMode(*mut c_int);
        hipStreamIsCapturing(Handle, *mut c_int);
        hipModuleLoadData(*mut Handle, *const c_void);
        hipModuleGetFunction(*mut Handle, Handle, *const c_char);
        hipFuncGetAttribute(*mut c_int, c_int, Handle);
        hipModuleLaunchKernel(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut Handle, *mut Handle);
        hipModuleLaunchCooperativeKernel(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut Handle);
    }

    impl Api {
        /// `None` if there is no HIP.
        pub fn load() -> Option<Result<Self>> {
            let rocm = PathBuf::from(env::var_os("ROCM_PATH").unwrap_or_else(|| "/opt/rocm".into()));
            let names = ["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"].map(PathBuf::from);
            let mut candidates = in_use().into_iter().chain(names).chain([rocm.join("lib/libamdhip64.so")]);
            // SAFETY: HIP's initialisers have no precondition.
            candidates.find_map(|path| unsafe { Library::new(path.as_os_str()) }.ok()).map(Self::of)
        }
    }
}
pub use table::Api;

/// The copy of HIP that this process has loaded. PyTorch brings its own, and only that knows PyTorch's streams.
pub fn in_use() -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    paths
        .map(PathBuf::from)
        .find(|path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libamdhip64")))
}

impl Api {
    pub fn check(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the function takes any status, and returns a static string or null.
        let text = unsafe { (self.hipGetErrorString)(status).as_ref().map_or(c"unknown", |text| CStr::from_ptr(text)) };
        Err(Error::Driver { call, reason: format!("{} ({status})", text.to_string_lossy()) })
    }
}
