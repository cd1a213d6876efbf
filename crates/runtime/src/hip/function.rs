//! A kernel on an AMD GPU, and its launch.

use std::ffi::CString;
use std::ptr;

use smallvec::SmallVec;
use smalti_ir::launch::Launch;
use smalti_simt::{Kernel, amd};

use super::api::{FUNCTION_LOCAL_BYTES, FUNCTION_REGISTERS, Handle};
use super::{Device, call};
use crate::{Error, Resources, Result, Stream};

pub struct Function {
    device: &'static Device,
    pub resources: Resources,
    threads: u32,
    parameters: usize,
    cooperative: bool,
}

impl Function {
    /// The module is never unloaded, since a captured graph may outlive its kernel. HIP may read the code object at any
    /// later time, so that stays too.
    pub fn load(device: &'static Device, kernel: &Kernel, code_object: Vec<u8>, cooperative: bool) -> Result<Self> {
        let symbol = CString::new(amd::symbol(kernel)).map_err(|_| Error::Internal("the symbol holds a NUL".into()))?;
        let (mut module, mut handle, mut registers, mut local_bytes) = (ptr::null_mut(), ptr::null_mut(), 0, 0);
        // SAFETY: the image is a whole code object, the symbol ends in a NUL, and each call writes one value.
        device.outside_capture(|| unsafe {
            call!(device.api, hipModuleLoadData(&mut module, code_object.leak().as_ptr().cast()))?;
            call!(device.api, hipModuleGetFunction(&mut handle, module, symbol.as_ptr()))?;
            call!(device.api, hipFuncGetAttribute(&mut registers, FUNCTION_REGISTERS, handle))?;
            call!(device.api, hipFuncGetAttribute(&mut local_bytes, FUNCTION_LOCAL_BYTES, handle))
        })?;
        let resources =
            Resources { handle: handle as usize, registers: registers as u32, local_bytes: local_bytes as u32 };
        Ok(Self { device, resources, threads: kernel.threads, parameters: kernel.params.len(), cooperative })
    }

    /// # Safety
    /// The kernel admits the launch, and touches only memory that it may. The stream is one of this device's.
    pub unsafe fn launch(&self, launch: &dyn Launch, stream: Stream) -> Result<()> {
        let ([x, y, z], threads, api) = (launch.grid(), self.threads, self.device.api);
        if x.checked_mul(threads).is_none() {
            let most = u32::MAX / threads;
            return Err(Error::Launch(format!("the grid has {x} programs along axis 0, and HIP takes at most {most}")));
        }
        // HIP reads as many bytes as a parameter has, which on a little-endian host are the low ones.
        let mut words: SmallVec<[u64; 64]> = (0..self.parameters).map(|index| launch.argument(index)).collect();
        let mut pointers: SmallVec<[Handle; 64]> = words.iter_mut().map(|word| ptr::from_mut(word).cast()).collect();
        pointers.push(ptr::null_mut());
        let (kernel, stream, parameters) = (self.resources.handle as Handle, stream.0 as Handle, pointers.as_mut_ptr());
        // SAFETY: the caller's promise. HIP copies the parameters before it returns, and shared memory is static.
        self.device.as_current(|| unsafe {
            match self.cooperative {
                true => {
                    call!(api, hipModuleLaunchCooperativeKernel(kernel, x, y, z, threads, 1, 1, 0, stream, parameters))
                }
                false => call!(
                    api,
                    hipModuleLaunchKernel(kernel, x, y, z, threads, 1, 1, 0, stream, parameters, ptr::null_mut())
                ),
            }
        })
    }
}
