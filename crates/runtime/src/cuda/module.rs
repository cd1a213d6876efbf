//! From PTX to a loaded module.
//!
//! The driver keeps the machine code in a disk cache of its own. Ours cannot hold it: only the driver's linker hands
//! out a cubin, and that compiles relocatable code, in which `setmaxnreg` is ignored and large tiles spill.

use std::ffi::CString;
use std::ptr;

use cudarc::driver::sys::{self, CUjit_option as JitOption};

use super::{call, text_until_nul};
use crate::{Error, Result};

const LOG_BYTES: usize = 16 << 10;

/// Loads into the current context. The module is never unloaded, since a captured graph may outlive its kernel.
pub fn load(ptx: &str) -> Result<sys::CUmodule> {
    let text = CString::new(ptx).map_err(|_| Error::Internal("the PTX holds a NUL".into()))?;
    let (mut module, mut log) = (ptr::null_mut(), vec![0u8; LOG_BYTES]);
    let mut options = [
        JitOption::CU_JIT_ERROR_LOG_BUFFER,
        JitOption::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        JitOption::CU_JIT_GENERATE_LINE_INFO,
    ];
    let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(LOG_BYTES), ptr::without_provenance_mut(1)];
    let (image, count) = (text.as_ptr().cast(), options.len() as u32);
    // SAFETY: the text ends in a NUL, each option has its value, and the log has the size that is given.
    let loaded =
        unsafe { call!(cuModuleLoadDataEx(&mut module, image, count, options.as_mut_ptr(), values.as_mut_ptr())) };
    loaded.map(|()| module).map_err(|error| {
        Error::Toolchain(format!("the driver did not load the kernel's PTX: {error}\n{}", text_until_nul(&log)))
    })
}
