//! Objects that stand for an array: `TensorWrapper`, `MockTensor`, and whatever else has a `data_ptr` and a `dtype`.

use std::cell::OnceCell;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use smalti_front::DType;
use smalti_runtime::Target;

use super::{Array, Extent, Place, torch};
use crate::package::{MOCK_TENSOR, TENSOR_WRAPPER};

pub fn array<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Array<'py>>> {
    let py = object.py();
    if TENSOR_WRAPPER.includes(object)? {
        let base = object.getattr(intern!(py, "base"))?;
        let base = if TENSOR_WRAPPER.includes(&base)? { None } else { Array::of_any(&base)? };
        let base = base.ok_or_else(|| PyTypeError::new_err("the base of a TensorWrapper must be an array"))?;
        return Ok(Some(Array { element: element(object)?, ..base }));
    }
    if !(object.hasattr(intern!(py, "data_ptr"))? && object.hasattr(intern!(py, "dtype"))?) {
        return Ok(None);
    }
    let address = object.call_method0(intern!(py, "data_ptr"))?.extract()?;
    let (place, extent) = if MOCK_TENSOR.includes(object)? {
        (Place::Nowhere, Extent::Known(0..0))
    } else {
        // A library's own view of a tensor may pass its storage on. Otherwise the extent stays unknown.
        (place(object)?, Extent::Later(torch::storage, OnceCell::new()))
    };
    Ok(Some(Array { address, element: element(object)?, place, read_only: false, owner: object.clone(), extent }))
}

fn element(object: &Bound<'_, PyAny>) -> PyResult<DType> {
    let name = object.py().import("smalti._utils")?.call_method1("canonicalize_dtype", (object.getattr("dtype")?,))?;
    name.extract::<&str>()?.parse().map_err(PyTypeError::new_err)
}

/// With no `device` of its own, it is where Triton would take it to be.
fn place(object: &Bound<'_, PyAny>) -> PyResult<Place> {
    let device = object.getattr_opt("device")?.map(|device| device.to_string());
    let gpu = match device.as_deref() {
        Some("cpu") => None,
        None => torch::current_device(object.py())?,
        Some("cuda") => torch::current_device(object.py())?.or(Some(0)),
        Some(other) => Some(
            other
                .strip_prefix("cuda:")
                .and_then(|ordinal| ordinal.parse().ok())
                .ok_or_else(|| PyTypeError::new_err(format!("the array is on {other}; kernels run on cpu and cuda")))?,
        ),
    };
    Ok(gpu.map_or(Place::Host, |ordinal| Place::On(Target::Cuda(ordinal))))
}
