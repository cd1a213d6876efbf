//! The classes that the Python package defines.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

/// A class, by its module and name.
pub struct Class(&'static str, &'static str, PyOnceLock<Py<PyType>>);

pub static CONSTEXPR: Class = Class::new("smalti.language", "constexpr");
pub static DTYPE: Class = Class::new("smalti.language", "dtype");
pub static JIT: Class = Class::new("smalti", "JITFunction");
pub static DESCRIPTOR: Class = Class::new("smalti.tools.tensor_descriptor", "TensorDescriptor");
pub static MOCK_TENSOR: Class = Class::new("smalti", "MockTensor");
pub static TENSOR_WRAPPER: Class = Class::new("smalti", "TensorWrapper");

impl Class {
    const fn new(module: &'static str, name: &'static str) -> Self {
        Self(module, name, PyOnceLock::new())
    }

    pub fn get<'py>(&'static self, py: Python<'py>) -> PyResult<&'py Bound<'py, PyType>> {
        self.2.import(py, self.0, self.1)
    }

    pub fn includes(&'static self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(crate::is_of_class(object, self.get(object.py())?.as_unbound()))
    }
}
