//! Arrays that smalti itself keeps on a target. `smalti.DeviceArray` adds the shape.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use smalti_front::DType;
use smalti_runtime::{Buffer, Target};

use super::{Array, Extent, Place, numpy};
use crate::errors::runtime_error;

#[pyclass(frozen, subclass, module = "smalti._native")]
pub struct DeviceArray {
    buffer: Buffer,
    element: DType,
    target: Target,
}

#[pymethods]
impl DeviceArray {
    #[new]
    fn new(array: &Bound<'_, PyAny>, device: Option<&str>) -> PyResult<Self> {
        let (bytes, _) = numpy::contiguous_bytes(array)?;
        let element = numpy::array(array)?.element;
        // SAFETY: the array, which is held, owns these bytes.
        let bytes = unsafe { &*bytes };
        let upload = || {
            let target = device.map_or_else(Target::best, str::parse)?;
            Ok(Self { buffer: Buffer::from_bytes(target, bytes)?, element, target })
        };
        array.py().detach(upload).map_err(runtime_error)
    }

    #[getter]
    fn device(&self) -> String {
        self.target.to_string()
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.target.synchronize()).map_err(runtime_error)
    }

    fn _copy_to(&self, array: &Bound<'_, PyAny>) -> PyResult<()> {
        let (bytes, true) = numpy::contiguous_bytes(array)? else {
            return Err(PyValueError::new_err("the array is read-only"));
        };
        // SAFETY: the array, which is held, owns these bytes and lets them be written.
        let bytes = unsafe { &mut *bytes };
        array.py().detach(|| self.buffer.read(0, bytes)).map_err(runtime_error)
    }
}

impl DeviceArray {
    pub(super) fn array<'py>(object: &Bound<'py, Self>) -> Array<'py> {
        let Self { buffer, element, target } = object.get();
        let (address, extent) = (buffer.addresses().start, Extent::Known(buffer.addresses()));
        let owner = object.clone().into_any();
        Array { address, element: *element, place: Place::On(*target), read_only: false, owner, extent }
    }
}
