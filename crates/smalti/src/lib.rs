//! A compiler for Triton kernels, for Hopper GPUs and for CPUs. It needs no Python.
//!
//! ```
//! use smalti::{Argument, Buffer, Kernel, Options, Target};
//!
//! let source = "
//! import triton
//! import triton.language as tl
//!
//! @triton.jit
//! def count(out, n, BLOCK: tl.constexpr):
//!     i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
//!     tl.store(out + i, i + 1, mask=i < n)
//! ";
//! let target = Target::best()?;
//! let kernel = Kernel::from_source(source, "count", "out=*u8:16, n=i32, BLOCK=4", target, Options::default())?;
//! let out = Buffer::from_bytes(target, &[0; 6])?;
//! // SAFETY: the kernel writes the first five bytes of six.
//! unsafe { kernel.launch([2, 1, 1], &[Argument::Buffer(&out), Argument::Int(5)])? };
//! assert_eq!(out.to_bytes()?, [1, 2, 3, 4, 5, 0]);
//! # Ok::<(), smalti::Error>(())
//! ```

#[doc(hidden)]
pub mod cli;

use smalti_ir::launch::PlainLaunch;
use smalti_ir::{Param, Scalar};
pub use smalti_kernels as deep_gemm;
pub use smalti_kernels::{DType, Tensor, ops};
pub use smalti_runtime::{Buffer, Options, Target};
use smalti_runtime::{Stream, catch_panics};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A mistake in the kernel or its signature.
    #[error(transparent)]
    Source(#[from] smalti_front::Diagnostic),
    #[error(transparent)]
    Runtime(#[from] smalti_runtime::Error),
}

/// The value of a parameter that the signature does not make a constant.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Argument<'a> {
    Buffer(&'a Buffer),
    /// Also for booleans, as 0 or 1.
    Int(i64),
    Float(f64),
}

pub struct Kernel(smalti_runtime::Kernel);

impl Kernel {
    /// Compiles the function `name` of a Python module's text.
    ///
    /// `signature` gives each parameter a type or a constant: `x=*bf16:16, n=i32, eps=fp32, BLOCK=1024`. `:16` promises
    /// that an integer or an address is a multiple of 16.
    pub fn from_source(
        source: &str,
        name: &str,
        signature: &str,
        target: Target,
        options: Options,
    ) -> Result<Self, Error> {
        let func = catch_panics(|| smalti_front::compile_source(source, name, signature))??;
        Ok(Self(smalti_runtime::Kernel::new(func, target, options)?))
    }

    /// Runs a grid of programs. On a GPU it returns early, and reading a buffer waits for it.
    ///
    /// # Safety
    /// The kernel stays within its buffers, and nothing else uses them while it runs.
    pub unsafe fn launch(&self, grid: [u32; 3], arguments: &[Argument]) -> Result<(), Error> {
        let func = self.0.func();
        if arguments.len() != func.params.len() {
            let (name, wanted, given) = (&func.name, func.params.len(), arguments.len());
            return Err(wrong_launch(format!("`{name}` takes {wanted} run-time arguments, and was given {given}")));
        }
        let mut launch = PlainLaunch { grid, ..PlainLaunch::default() };
        for ((param, &value), argument) in func.params.iter().zip(&func[func.body].params).zip(arguments) {
            launch.arguments.push(self.bits(param, func.ty(value).elem, argument)?);
            launch.allocations.push(if let Argument::Buffer(buffer) = argument {
                Some(buffer.addresses())
            } else {
                None
            });
        }
        // SAFETY: the arguments were checked above, and the rest is the caller's promise.
        unsafe { self.0.launch(&launch, Stream::default())? };
        Ok(())
    }

    fn bits(&self, param: &Param, ty: Scalar, argument: &Argument) -> Result<u64, Error> {
        let (Param { name, divisor }, target) = (param, self.0.target());
        let bits = match *argument {
            Argument::Buffer(buffer) if !buffer.is_on(target) => {
                return Err(wrong_launch(format!("the buffer for `{name}` is not on {target}")));
            }
            Argument::Buffer(buffer) if ty == Scalar::Ptr => buffer.addresses().start,
            Argument::Int(value) if ty.is_int() && fits(ty, value) => ty.truncate(value as u64),
            Argument::Float(value) if ty.is_float() => return Ok(ty.from_f64(value)),
            _ => return Err(wrong_launch(format!("`{name}` is of type {ty}, which cannot hold {argument:?}"))),
        };
        if !bits.is_multiple_of((*divisor).into()) {
            return Err(wrong_launch(format!(
                "the signature says that `{name}` is a multiple of {divisor}, and it is not"
            )));
        }
        Ok(bits)
    }
}

/// The IR's integers have no sign, so either reading will do.
fn fits(ty: Scalar, value: i64) -> bool {
    ty.signed(value as u64) == value || ty.truncate(value as u64) == value as u64
}

fn wrong_launch(message: String) -> Error {
    smalti_runtime::Error::Launch(message).into()
}
