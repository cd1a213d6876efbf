//! The engine, on arrays as bytes. `smalti.Engine` is the interface.

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::import_exception;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;
use smalti_engine::{Array, Dimension, Error, Port};
use smalti_runtime::Target;

use crate::errors::runtime_error;

import_exception!(smalti.errors, ModelError);

/// A name, NumPy's name of the type, the shape and the elements.
type Named<Data> = (String, String, Vec<u64>, Data);

#[derive(IntoPyObject)]
enum Size {
    Fixed(u64),
    Symbolic(String),
}

/// A name, NumPy's name of the type, and the shape if its rank is known.
type Declared = (String, &'static str, Option<Vec<Size>>);

/// A name, a kind and a shape.
type Layer = (String, String, Vec<u64>);

#[pyclass(frozen, module = "smalti._native")]
pub struct Engine(smalti_engine::Engine);

fn error(error: Error) -> PyErr {
    match error {
        Error::Runtime(error) => runtime_error(error),
        Error::Input(message) => PyValueError::new_err(message),

        Error::Io { ref reason, .. } => std::io::Error::new(reason.kind(), error.to_string()).into(),
        _ => ModelError::new_err(error.to_string()),
    }
}

fn target(device: Option<&str>) -> PyResult<Target> {
    device.map_or_else(Target::best, str::parse).map_err(runtime_error)
}

fn arrays(inputs: &[Named<PyBackedBytes>]) -> PyResult<Vec<(&str, Array)>> {
    let arrays = inputs.iter().map(|(name, dtype, shape, bytes)| {
        let refuse = |reason: String| PyValueError::new_err(format!("the input {name:?}: {reason}"));
        let dtype = Array::dtype_named(dtype).ok_or_else(|| refuse(format!("arrays of {dtype} are not supported")))?;
        Ok((name.as_str(), Array::new(dtype, shape, bytes.to_vec()).map_err(|why| refuse(why.to_string()))?))
    });
    arrays.collect()
}

fn declared(port: &Port) -> Declared {
    let size = |dimension: &Dimension| match dimension {
        Dimension::Fixed(size) => Size::Fixed(*size),
        Dimension::Symbolic(name) => Size::Symbolic(name.clone()),
    };
    (port.name.clone(), port.dtype_name(), port.shape.as_ref().map(|shape| shape.iter().map(size).collect()))
}

#[pymethods]
impl Engine {
    #[staticmethod]
    fn build(py: Python<'_>, path: PathBuf, device: Option<&str>, precision: &str) -> PyResult<Self> {
        let target = target(device)?;
        py.detach(|| smalti_engine::Engine::build(&path, target, precision.parse()?)).map(Self).map_err(error)
    }

    #[staticmethod]
    fn from_onnx(py: Python<'_>, model: &[u8], device: Option<&str>, precision: &str) -> PyResult<Self> {
        let target = target(device)?;
        let build = || smalti_engine::Engine::from_onnx(model.into(), None, target, precision.parse()?);
        py.detach(build).map(Self).map_err(error)
    }

    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf, device: Option<&str>) -> PyResult<Self> {
        let target = target(device)?;
        py.detach(|| smalti_engine::Engine::load(&path, target)).map(Self).map_err(error)
    }

    #[staticmethod]
    fn operators() -> Vec<&'static str> {
        smalti_engine::operators()
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.save(&path)).map_err(error)
    }

    fn ports(&self) -> [Vec<Declared>; 2] {
        [self.0.inputs(), self.0.outputs()].map(|ports| ports.iter().map(declared).collect())
    }

    /// The device and the precision.
    fn settings(&self) -> (String, &'static str) {
        (self.0.target().to_string(), self.0.precision().name())
    }

    /// The layers, the bytes of the arena and those of the constants.
    fn summary(&self, py: Python<'_>, inputs: Vec<Named<PyBackedBytes>>) -> PyResult<(Vec<Layer>, u64, u64)> {
        let inputs = arrays(&inputs)?;
        let summary = py.detach(|| self.0.summary(&inputs)).map_err(error)?;
        let layers = summary.layers.into_iter().map(|layer| (layer.name, layer.kind, layer.shape));
        Ok((layers.collect(), summary.arena_bytes, summary.constant_bytes))
    }

    /// An exception from `progress`, or an interrupt, ends the work.
    fn prepare(&self, py: Python<'_>, inputs: Vec<Named<PyBackedBytes>>, progress: Py<PyAny>) -> PyResult<()> {
        let (inputs, mut raised) = (arrays(&inputs)?, None);
        let mut report = |done: usize, all: usize| {
            raised = Python::attach(|py| py.check_signals().and_then(|()| progress.call1(py, (done, all))).err());
            raised.is_none()
        };
        let outcome = py.detach(|| self.0.prepare(&inputs, &mut report));
        raised.map_or_else(|| outcome.map_err(error), Err)
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Named<PyBackedBytes>>,
    ) -> PyResult<Vec<Named<Bound<'py, PyByteArray>>>> {
        let inputs = arrays(&inputs)?;
        let outputs = py.detach(|| self.0.run(&inputs)).map_err(error)?;
        let named = |(port, array): (&Port, Array)| {
            (port.name.clone(), array.dtype_name().into(), array.shape().into(), PyByteArray::new(py, array.bytes()))
        };
        Ok(self.0.outputs().iter().zip(outputs).map(named).collect())
    }

    /// In seconds.
    fn profile(&self, py: Python<'_>, inputs: Vec<Named<PyBackedBytes>>) -> PyResult<Vec<f64>> {
        let inputs = arrays(&inputs)?;
        Ok(py.detach(|| self.0.profile(&inputs)).map_err(error)?.iter().map(|time| time.as_secs_f64()).collect())
    }
}
