//! The one error type.

use std::fmt;

use smalti_front::Diagnostic;
use smalti_runtime::{CpuError, Error as Runtime, GpuError};

/// The result of all that can fail in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. It prints as a message for the user; a mistake in a kernel comes with its line and a caret.
#[derive(Clone)]
pub struct Error(Box<Report>);

#[derive(Clone)]
struct Report {
    kind: ErrorKind,
    message: String,
    location: Option<(String, u32)>,
}

/// What a program may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A wrong argument, shape, grid or setting. Nothing was launched.
    Argument,
    /// A kernel's source cannot be read, has a mistake, or uses something unsupported.
    Compilation,
    /// A `tl.static_assert` failed.
    StaticAssertion,
    /// The kernel's tiles, or a language model, do not fit the device.
    OutOfResources,
    /// No driver, no such GPU, no memory, or a failure that the driver reports.
    Device,
    /// The driver or the C compiler did not make machine code; its log is in the message.
    Toolchain,
    /// The kernel failed an assertion, or the interpreter or the simulator caught it.
    Fault,
    /// An ONNX model, a saved engine or a language model is malformed, or uses something unsupported.
    Model,
    /// A model or an engine cannot be read, written or downloaded.
    File,
    /// A bug in smalti.
    Internal,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Report { kind, message: message.to_string(), location: None }))
    }

    pub(crate) fn argument(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Argument, message)
    }

    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file and the line, counting from 1, of a mistake in a kernel's source.
    pub fn location(&self) -> Option<(&str, u32)> {
        self.0.location.as_ref().map(|(file, line)| (file.as_str(), *line))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// `unwrap` and `main` print this form, and a caret needs its lines unescaped.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<Diagnostic> for Error {
    fn from(diagnostic: Diagnostic) -> Self {
        let kind = match diagnostic.kind {
            smalti_front::ErrorKind::StaticAssertion => ErrorKind::StaticAssertion,
            _ => ErrorKind::Compilation,
        };
        let location = diagnostic.sites.first().map(|site| (site.file.clone(), site.line));
        Self(Box::new(Report { kind, message: diagnostic.to_string(), location }))
    }
}

#[doc(hidden)]
impl From<Runtime> for Error {
    fn from(error: Runtime) -> Self {
        let kind = match error {
            Runtime::Setting(_) | Runtime::Launch(_) => ErrorKind::Argument,
            Runtime::Gpu(GpuError::OutOfSharedMemory { .. }) | Runtime::Cpu(CpuError::TilesTooLarge(_)) => {
                ErrorKind::OutOfResources
            }
            Runtime::Assembly(_) | Runtime::Gpu(_) | Runtime::Cpu(_) => ErrorKind::Compilation,
            Runtime::Device(_) | Runtime::Driver { .. } => ErrorKind::Device,
            Runtime::Toolchain(_) => ErrorKind::Toolchain,
            Runtime::Fault(_) => ErrorKind::Fault,
            _ => ErrorKind::Internal,
        };
        Self::new(kind, error)
    }
}

#[doc(hidden)]
impl From<smalti_kernels::Error> for Error {
    fn from(error: smalti_kernels::Error) -> Self {
        match error {
            smalti_kernels::Error::Runtime(error) => error.into(),
            _ => Self::argument(error),
        }
    }
}
