//! Errors as the exceptions of `smalti.errors`.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::import_exception;
use pyo3::prelude::*;
use smalti_front::{Diagnostic, ErrorKind};
use smalti_runtime::{CpuError, Error, GpuError};

import_exception!(smalti.errors, SmaltiError);
import_exception!(smalti.errors, CompilationError);
import_exception!(smalti.errors, CompileTimeAssertionFailure);
import_exception!(smalti.errors, UnsupportedLanguageConstruct);
import_exception!(smalti.errors, OutOfResources);
import_exception!(smalti.errors, DeviceError);
import_exception!(smalti.errors, KernelFault);
import_exception!(smalti.errors, ToolchainError);

pub fn runtime_error(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Setting(_) | Error::Launch(_) => PyValueError::new_err(message),
        Error::Device(_) | Error::Driver { .. } => DeviceError::new_err(message),
        Error::Gpu(GpuError::OutOfSharedMemory { .. }) | Error::Cpu(CpuError::TilesTooLarge(_)) => {
            OutOfResources::new_err(message)
        }
        Error::Assembly(_) | Error::Gpu(_) | Error::Cpu(_) => CompilationError::new_err(message),
        Error::Toolchain(_) => ToolchainError::new_err(message),
        Error::Fault(_) => crate::observe::raised().unwrap_or_else(|| KernelFault::new_err(message)),
        _ => SmaltiError::new_err(message),
    }
}

pub fn source_error(diagnostic: &Diagnostic) -> PyErr {
    let (message, site) = (diagnostic.to_string(), diagnostic.sites.first());
    let message = message.strip_prefix("error: ").unwrap_or(&message).to_owned();
    let arguments = (message, site.map(|site| site.file.clone()), site.map(|site| site.line));
    match diagnostic.kind {
        ErrorKind::StaticAssertion => CompileTimeAssertionFailure::new_err(arguments),
        ErrorKind::Unsupported => UnsupportedLanguageConstruct::new_err(arguments),
        _ => CompilationError::new_err(arguments),
    }
}

/// Says which argument or option a complaint about a value is about.
pub fn about(py: Python<'_>, subject: &str, error: PyErr) -> PyErr {
    let message = format!("{subject}: {}", error.value(py));
    if error.is_instance_of::<PyTypeError>(py) {
        PyTypeError::new_err(message)
    } else if error.is_instance_of::<PyValueError>(py) || error.is_instance_of::<pyo3::exceptions::PyOverflowError>(py)
    {
        PyValueError::new_err(message)
    } else {
        error
    }
}
