//! The front end: Triton-language source to tile IR.
#![allow(dead_code, unused)]

mod diagnostic;
mod dtype;
mod host;

pub use diagnostic::{Diagnostic, ErrorKind, Report, Site};
pub use dtype::DType;
pub use host::{Argument, Constant, Handle, Host, Source};
use smalti_ir::Func;

/// Compiles `kernel`, given one argument for each of its parameters, in order.
pub fn compile(host: &mut dyn Host, kernel: Handle, arguments: &[Argument]) -> Result<Func, Diagnostic> {
    Err(Diagnostic::unsupported("lowering"))
}

/// Compiles the function `kernel` of a module's text, with no Python.
///
/// `signature` is like `a=*bf16:16, n=i32:16, stride=1, eps=fp32, BLOCK=1024, CAUSAL=True`.
pub fn compile_source(source: &str, kernel: &str, signature: &str) -> Result<Func, Diagnostic> {
    compile_module("<source>", source, kernel, &parse_signature(signature)?)
}

/// Reads a signature, as [`compile_source`] takes it.
pub fn parse_signature(signature: &str) -> Result<Vec<(String, Argument)>, Diagnostic> {
    Err(Diagnostic::unsupported("lowering"))
}

/// Compiles the function `kernel` of the module `source`, which diagnostics call `file`. Arguments go by name, in any
/// order, and a parameter with a default may be left out.
pub fn compile_module(
    file: &str,
    source: &str,
    kernel: &str,
    arguments: &[(String, Argument)],
) -> Result<Func, Diagnostic> {
    Err(Diagnostic::unsupported("lowering"))
}
