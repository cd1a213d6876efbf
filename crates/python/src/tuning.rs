//! What autotuning and benchmarks need of the runtime.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use smalti_runtime::{Cache, Gpu, Stream, Target};

use crate::arrays::{Array, torch};
use crate::errors::{about, runtime_error};
use crate::launch::{Destination, destination};
use crate::values::Pointer;

/// Values, each with the name of the parameter that it is passed for.
type Named<'py> = Vec<(String, Bound<'py, PyAny>)>;

fn arrays_among<'a, 'py>(values: &'a Named<'py>) -> PyResult<Vec<Pointer<'a, 'py>>> {
    let mut pointers = Vec::new();
    for (index, (parameter, value)) in values.iter().enumerate() {
        let array =
            Array::of_any(value).map_err(|error| about(value.py(), &format!("argument `{parameter}`"), error))?;
        pointers.extend(array.map(|array| Pointer { index, parameter, array }));
    }
    Ok(pointers)
}

/// The GPU that would run a launch with these values, on the arrays where they are.
#[pyfunction]
pub fn gpu_of(py: Python<'_>, values: Named<'_>) -> PyResult<Option<u32>> {
    Ok(match destination(py, &arrays_among(&values)?)? {
        Destination { target: Target::Cuda(ordinal), copies: false } => Some(ordinal),
        _ => None,
    })
}

/// Waits for every GPU that smalti has used.
#[pyfunction]
pub fn synchronize(py: Python<'_>) -> PyResult<()> {
    py.detach(Gpu::synchronize_all).map_err(runtime_error)
}

/// What `remember` left in the disk cache under `key`, unless it has been damaged.
#[pyfunction]
pub fn recall(key: &str) -> Option<String> {
    Cache::from_environment()?.recall(key)
}

#[pyfunction]
pub fn remember(key: &str, text: &str) {
    Cache::from_environment().inspect(|cache| cache.remember(key, text));
}

/// A copy of all that a kernel could reach through some arguments.
#[pyclass(frozen, module = "smalti._native")]
pub struct Backup {
    backup: smalti_runtime::Backup,
    target: Target,
    /// Keep the memory alive.
    _owners: Vec<Py<PyAny>>,
}

#[pymethods]
impl Backup {
    /// Saves the writable arrays among those of `values` that `names` has.
    #[new]
    fn new(py: Python<'_>, values: Named<'_>, names: Vec<String>) -> PyResult<Self> {
        let mut arrays = arrays_among(&values)?;
        let Destination { target, copies } = destination(py, &arrays)?;
        let target = if copies { Target::Cpu } else { target };
        arrays.retain(|pointer| !pointer.array.read_only && names.iter().any(|name| name == pointer.parameter));
        let extent = |pointer: &Pointer| {
            let unknown = || PyValueError::new_err(format!("`{}` has no known extent to save", pointer.parameter));
            pointer.array.allocation().ok_or_else(unknown)
        };
        let ranges = arrays.iter().map(extent).collect::<PyResult<Vec<_>>>()?;
        // SAFETY: the ranges are those of writable arrays that the target reaches, and their owners are kept.
        let backup = py.detach(|| unsafe { smalti_runtime::Backup::new(target, ranges.into_iter()) });
        let _owners = arrays.into_iter().map(|pointer| pointer.array.owner.unbind()).collect();
        Ok(Self { backup: backup.map_err(runtime_error)?, target, _owners })
    }

    fn restore(&self, py: Python<'_>) -> PyResult<()> {
        let stream = match self.target {
            Target::Cuda(ordinal) => torch::current_stream(py, ordinal)?,
            _ => Stream::default(),
        };
        // SAFETY: the stream is the target's.
        py.detach(|| unsafe { self.backup.restore(stream) }).map_err(runtime_error)
    }
}
