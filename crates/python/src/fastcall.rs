//! Python functions that take their arguments as the interpreter holds them.
//!
//! A class's `__call__` gets a new tuple and a new dict under the stable ABI, which costs a tenth of a launch.

use std::ffi::CStr;
use std::{ptr, slice};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smalti_runtime::catch_panics;

use crate::errors::runtime_error;

pub struct Call<'a, 'py> {
    pub positional: &'a [Bound<'py, PyAny>],
    /// The values for `names`.
    pub named: &'a [Bound<'py, PyAny>],
    pub names: Option<&'a Bound<'py, PyTuple>>,
}

pub trait Function {
    const NAME: &'static CStr;

    /// `context` is what [`bind`] was given.
    fn call<'py>(context: &Bound<'py, PyAny>, call: Call<'_, 'py>) -> PyResult<Bound<'py, PyAny>>;
}

pub fn bind<'py, F: Function>(context: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let definition: &'static ffi::PyMethodDef = const {
        &ffi::PyMethodDef {
            ml_name: F::NAME.as_ptr(),
            ml_meth: ffi::PyMethodDefPointer { PyCFunctionFastWithKeywords: enter::<F> },
            ml_flags: ffi::METH_FASTCALL | ffi::METH_KEYWORDS,
            ml_doc: ptr::null(),
        }
    };
    // SAFETY: Python only reads the definition, which lives for ever and whose flags describe `enter`.
    unsafe {
        let function = ffi::PyCFunction_NewEx(ptr::from_ref(definition).cast_mut(), context.as_ptr(), ptr::null_mut());
        Bound::from_owned_ptr_or_err(context.py(), function)
    }
}

unsafe extern "C" fn enter<F: Function>(
    context: *mut ffi::PyObject,
    values: *const *mut ffi::PyObject,
    positional: ffi::Py_ssize_t,
    names: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    let work = |py: Python<'_>| {
        // SAFETY: by the calling convention, `names` is null or a tuple, and `values` holds a live object for each
        // position and then for each name. A `Bound` is a pointer that is not null, and borrowed ones are not dropped.
        let (context, names, values) = unsafe {
            let names = Borrowed::from_ptr_or_opt(py, names).map(|names| names.cast_unchecked::<PyTuple>());
            let count = positional as usize + names.map_or(0, |names| names.len());
            let values = if count == 0 { &[] } else { slice::from_raw_parts(values.cast::<Bound<PyAny>>(), count) };
            (Borrowed::from_ptr(py, context), names, values)
        };
        let (positional, named) = values.split_at(positional as usize);
        let call = Call { positional, named, names: names.as_deref() };
        match catch_panics(|| F::call(&context, call)).unwrap_or_else(|panic| Err(runtime_error(panic))) {
            Ok(result) => result.into_ptr(),
            Err(error) => {
                error.restore(py);
                ptr::null_mut()
            }
        }
    };
    // SAFETY: the interpreter is running, since it made this call.
    unsafe { Python::attach_unchecked(work) }
}
