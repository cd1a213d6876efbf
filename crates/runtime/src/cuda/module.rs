//! From PTX to a loaded module.

use std::ffi::{CString, c_void};
use std::ptr;

use cudarc::driver::sys::{self, CUjit_option as JitOption};

use super::{Gpu, call, text_until_nul};
use crate::cache::{self, Key, Loaded};
use crate::{Cache, Error, Result};

const LOG_BYTES: usize = 16 << 10;

/// Needs the GPU's context to be current. The module is never unloaded, since a captured graph may outlive its kernel.
pub fn load(gpu: &Gpu, ptx: &str) -> Result<Loaded<sys::CUmodule>> {
    let text = CString::new(ptx).map_err(|_| Error::Internal("the PTX holds a NUL".into()))?;
    let Some(cache) = Cache::from_environment() else {
        return Ok(Loaded { code: load_ptx(&text)?, cached: false });
    };
    // The API's version stays the same over many builds of the driver, each with its own assembler.
    let build = std::fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
    let key = Key::of(&["cubin", &gpu.capability.to_string(), &gpu.driver_version.to_string(), &build, ptx]);
    cache::load_or_build(Some(&cache), &key, || link(&text), load_cubin)
}

fn load_ptx(ptx: &CString) -> Result<sys::CUmodule> {
    let mut module = ptr::null_mut();
    // SAFETY: the text ends in a NUL, and the options are as `with_log` promises.
    with_log(|count, options, values| unsafe {
        call!(cuModuleLoadDataEx(&mut module, ptx.as_ptr().cast(), count, options, values))
    })?;
    Ok(module)
}

fn load_cubin(cubin: &[u8]) -> Result<sys::CUmodule> {
    let mut module = ptr::null_mut();
    // SAFETY: the image is whole: it is the linker's, or passed its checksum. The driver copies it.
    unsafe { call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))? };
    Ok(module)
}

/// The linker is the only part of the driver that hands out the machine code that it makes.
fn link(ptx: &CString) -> Result<Vec<u8>> {
    let text = ptx.as_bytes_with_nul();
    // SAFETY: the options outlive the linker's state, as the driver asks. It only reads the text, and the cubin is
    // copied before the state that owns it is destroyed.
    with_log(|count, options, values| unsafe {
        let (mut state, mut cubin, mut size) = (ptr::null_mut(), ptr::null_mut(), 0);
        call!(cuLinkCreate_v2(count, options, values, &mut state))?;
        let linked = call!(cuLinkAddData_v2(
            state,
            sys::CUjitInputType::CU_JIT_INPUT_PTX,
            text.as_ptr().cast_mut().cast(),
            text.len(),
            c"kernel.ptx".as_ptr(),
            0,
            ptr::null_mut(),
            ptr::null_mut(),
        ))
        .and_then(|()| call!(cuLinkComplete(state, &mut cubin, &mut size)))
        .map(|()| std::slice::from_raw_parts(cubin.cast::<u8>(), size).to_vec());
        sys::cuLinkDestroy(state);
        linked
    })
}

/// Gives `work` JIT options, valid until it returns, that collect the assembler's errors, and adds those to its own.
fn with_log<T>(work: impl FnOnce(u32, *mut JitOption, *mut *mut c_void) -> Result<T>) -> Result<T> {
    let mut log = vec![0u8; LOG_BYTES];
    let mut options = [JitOption::CU_JIT_ERROR_LOG_BUFFER, JitOption::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(LOG_BYTES)];
    work(options.len() as u32, options.as_mut_ptr(), values.as_mut_ptr()).map_err(|error| {
        Error::Toolchain(format!("the driver did not compile the kernel's PTX: {error}\n{}", text_until_nul(&log)))
    })
}
