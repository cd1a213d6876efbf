//! From generated C to a code object.

use std::env;

use smalti_simt::{Architecture, amd};

use crate::cache::{self, Key, Loaded};
use crate::cc::Compiler;
use crate::{Cache, Error, Result};

const REMEDY: &str = "Install ROCm 6.2 or later, or Debian's clang-22 and lld-22, or name a clang in SMALTI_AMD_CLANG.";

/// Compiles and links the C of a kernel for an AMD GPU.
pub fn amd_code_object(source: &str, architecture: Architecture) -> Result<Vec<u8>> {
    Ok(code_object(source, architecture)?.code)
}

pub(crate) fn code_object(source: &str, architecture: Architecture) -> Result<Loaded<Vec<u8>>> {
    let rocm = format!("{}/llvm/bin/clang", env::var("ROCM_PATH").unwrap_or_else(|_| "/opt/rocm".into()));
    let clang = Compiler::among("SMALTI_AMD_CLANG", &[&rocm, "amdclang", "clang-22", "clang"])
        .map_err(|reason| Error::Toolchain(format!("AMD GPUs need clang and lld, and {reason}. {REMEDY}")))?;
    let flags = amd::compiler_flags(architecture);
    let flags: Vec<&str> = flags.iter().map(String::as_str).collect();
    let key = Key::of(&[&clang.command, &clang.version, &flags.join(" "), source]);
    let build = || clang.compile(source, &flags, REMEDY);
    cache::load_or_build(Cache::from_environment().as_ref(), &key, build, |bytes| Ok(bytes.to_vec()))
}
