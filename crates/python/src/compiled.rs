//! What a launch returns.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use smalti_runtime::{Kernel, Stage, Variant, catch_panics};

use crate::errors::runtime_error;

/// The code that served a launch. Launches that run the same code return the same object.
#[pyclass(frozen, module = "smalti")]
pub struct CompiledKernel {
    pub variant: Arc<Variant>,
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    target: String,
    /// The parameters through which the kernel may write.
    #[pyo3(get, name = "_written")]
    written: Vec<String>,
    front_end: Duration,
}

impl CompiledKernel {
    pub fn new(kernel: &Kernel, variant: &Arc<Variant>, written: Vec<String>, front_end: Duration) -> Self {
        Self {
            variant: variant.clone(),
            name: kernel.func().name.clone(),
            target: kernel.target().to_string(),
            written,
            front_end,
        }
    }
}

#[pymethods]
impl CompiledKernel {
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

    /// Whether the machine code came from smalti's disk cache. A GPU's never does: its driver has its own.
    #[getter]
    fn cached(&self) -> bool {
        self.variant.times().cached
    }

    fn __repr__(&self) -> String {
        format!("<CompiledKernel {} for {}>", self.name, self.target)
    }
}
