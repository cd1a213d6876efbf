//! The code that served a launch.

use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple, PyType};
use smalti_runtime::{Kernel, Stage, Variant, catch_panics};

use crate::errors::runtime_error;
use crate::program::Program;

/// One variant of a kernel. `smalti.CompiledKernel` wraps it.
#[pyclass(frozen, module = "smalti._native")]
pub struct Code {
    variant: Arc<Variant>,
    #[pyo3(get)]
    target: String,
    /// The parameters through which the kernel may write.
    #[pyo3(get)]
    written: Vec<String>,
    front_end: Duration,
}

impl Code {
    pub fn new(py: Python<'_>, program: &Program, kernel: &Kernel, variant: &Arc<Variant>) -> PyResult<Self> {
        static WARNED: AtomicBool = AtomicBool::new(false);
        if let Some(reason) = variant.fallback().filter(|_| !WARNED.swap(true, Relaxed)) {
            PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &CString::new(reason)?, 1)?;
        }
        let (target, written) = (kernel.target().to_string(), program.written(kernel));
        Ok(Self { variant: variant.clone(), target, written, front_end: program.front_end })
    }
}

#[pymethods]
impl Code {
    /// The kernel's text under "tile", and under "thread" and "ptx" or under "c", as its target has them.
    #[getter]
    fn asm<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stages = [("tile", Stage::Tile), ("thread", Stage::Thread), ("ptx", Stage::Ptx), ("c", Stage::C)];
        let listings = catch_panics(|| stages.map(|(name, stage)| Some((name, self.variant.listing(stage)?))));
        listings.map_err(runtime_error)?.into_iter().flatten().into_py_dict(py)
    }

    /// The fast paths that were missed, each with its source line and its reason.
    #[getter]
    fn remarks(&self) -> Vec<String> {
        self.variant.remarks()
    }

    /// How the work is laid out on a GPU; empty on other targets.
    #[getter]
    fn schedule(&self) -> String {
        self.variant.schedule().unwrap_or_default()
    }

    /// The time that smalti's own passes took, from source to PTX or C.
    #[getter]
    fn compiler_seconds(&self) -> f64 {
        (self.front_end + self.variant.times().compiler).as_secs_f64()
    }

    /// The time that the driver or the C compiler took, or loading their work from the disk cache.
    #[getter]
    fn toolchain_seconds(&self) -> f64 {
        self.variant.times().toolchain.as_secs_f64()
    }

    /// Whether the machine code came from smalti's disk cache. An NVIDIA GPU's never does: its driver has its own.
    #[getter]
    fn cached(&self) -> bool {
        self.variant.times().cached
    }

    /// What a block uses: shared bytes, and if a driver has loaded it, its handle, registers and bytes of stack.
    #[getter]
    fn resources(&self) -> (Option<u32>, Option<(usize, u32, u32)>) {
        let loaded = self.variant.loaded().map(|loaded| (loaded.handle, loaded.registers, loaded.local_bytes));
        (self.variant.shared_bytes(), loaded)
    }

    /// Loaded code stays in its process: it is unpickled as None.
    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, Bound<'py, PyTuple>) {
        (py.None().bind(py).get_type(), PyTuple::empty(py))
    }
}
