//! The front end: Triton-language source to tile IR.
//!
//! It runs a kernel's text at compile time. Constants are computed as Python would, calls are inlined, and whatever
//! depends on a run-time value becomes an instruction, typed by Triton's rules. It knows no target, and it reaches the
//! program around the kernel only through a [`Host`].

mod builtins;
mod diagnostic;
mod dtype;
mod host;
mod kernel;
mod limits;
mod lower;
mod module;
mod names;
mod prelude;
mod signature;
mod syntax;
mod value;

pub use diagnostic::{Diagnostic, ErrorKind, Report, Site};
pub use dtype::DType;
pub use host::{Argument, Class, Constant, Handle, Host, Options, Source};
pub use kernel::compile;
pub use module::{Parameter, compile_module, compile_module_with, compile_source, parameters_of};
pub use signature::parse_signature;
