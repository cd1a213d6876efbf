//! NumPy's arrays, read through the C side of its array interface.

use std::cell::OnceCell;
use std::ffi::{c_char, c_int, c_void};
use std::ops::Range;
use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};
use smalti_front::DType;

use super::{Array, ELEMENTS, Extent, FLOATS, Place, SIGNED, UNSIGNED, imported, sized, span};

const C_CONTIGUOUS: c_int = 0x1;
const NOT_SWAPPED: c_int = 0x200;
const WRITEABLE: c_int = 0x400;

/// NumPy's `PyArrayInterface`.
#[repr(C)]
struct Interface {
    two: c_int,
    rank: c_int,
    kind: c_char,
    element_bytes: c_int,
    flags: c_int,
    shape: *const isize,
    strides: *const isize,
    data: *mut c_void,
    description: *mut c_void,
}

struct Classes {
    array: Py<PyType>,
    scalar: Py<PyType>,
}

fn classes(py: Python<'_>) -> Option<&'static Classes> {
    static CLASSES: PyOnceLock<Classes> = PyOnceLock::new();
    let class = |name| Some(imported(intern!(py, "numpy"))?.getattr(name).ok()?.cast_into().ok()?.unbind());
    let find = || Some(Classes { array: class("ndarray")?, scalar: class("generic")? });
    CLASSES.get_or_try_init(py, || find().ok_or(())).ok()
}

pub fn is_array(object: &Bound<'_, PyAny>) -> bool {
    classes(object.py()).is_some_and(|classes| crate::is_of_class(object, &classes.array))
}

pub fn is_scalar(object: &Bound<'_, PyAny>) -> bool {
    classes(object.py()).is_some_and(|classes| crate::is_of_class(object, &classes.scalar))
}

fn inspect<T>(array: &Bound<'_, PyAny>, read: impl FnOnce(&Interface) -> T) -> PyResult<T> {
    let capsule = array.getattr(intern!(array.py(), "__array_struct__"))?.cast_into::<PyCapsule>()?;
    // SAFETY: by NumPy's protocol this capsule holds an `Interface`, for as long as it lives.
    Ok(read(unsafe { capsule.pointer_checked(None)?.cast().as_ref() }))
}

impl Interface {
    fn span(&self) -> Range<u64> {
        let (address, bytes, rank) = (self.data as u64, self.element_bytes as u64, self.rank as usize);
        if rank == 0 {
            return address..address + bytes;
        }
        // SAFETY: NumPy gives a size and a stride for each axis.
        let (shape, strides) =
            unsafe { (slice::from_raw_parts(self.shape, rank), slice::from_raw_parts(self.strides, rank)) };
        span(address, bytes, shape.iter().zip(strides).map(|(&size, &stride)| (size as i64, stride as i64)))
    }

    fn element(&self) -> Option<DType> {
        let bits = 8 * self.element_bytes as u32;
        match self.kind as u8 {
            b'b' => Some(DType::INT1),
            b'i' => sized(SIGNED, bits),
            b'u' => sized(UNSIGNED, bits),
            b'f' => sized(FLOATS, bits),
            _ => None,
        }
    }
}

pub fn array<'py>(array: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
    let (address, element, flags) = inspect(array, |raw| (raw.data as u64, raw.element(), raw.flags))?;
    let by_name = || {
        let name: String = array.getattr("dtype").ok()?.getattr("name").ok()?.extract().ok()?;
        ELEMENTS.iter().find(|(known, _)| *known == name).map(|&(_, dtype)| dtype)
    };
    let Some(element) = element.or_else(by_name).filter(|_| flags & NOT_SWAPPED != 0) else {
        return Err(PyTypeError::new_err(format!("arrays of {} are not supported", array.getattr("dtype")?)));
    };
    let (read_only, extent) = (flags & WRITEABLE == 0, Extent::Later(allocation, OnceCell::new()));
    Ok(Array { address, element, place: Place::Host, read_only, owner: array.clone(), extent })
}

/// The bytes of the outermost array of which this one is a view.
fn allocation(array: &Bound<'_, PyAny>) -> PyResult<Range<u64>> {
    let own = inspect(array, Interface::span)?;
    let base = array.getattr(intern!(array.py(), "base"))?;
    if !is_array(&base) {
        return Ok(own);
    }
    allocation(&base).map(|whole| whole.start.min(own.start)..whole.end.max(own.end))
}

/// Lends the bytes of a C-contiguous array, and says whether they may be written.
pub fn contiguous_bytes(array: &Bound<'_, PyAny>) -> PyResult<(*mut [u8], bool)> {
    if is_array(array)
        && let (bytes, flags) = inspect(array, |raw| (raw.span(), raw.flags))?
        && flags & C_CONTIGUOUS != 0
    {
        let bytes = std::ptr::slice_from_raw_parts_mut(bytes.start as *mut u8, (bytes.end - bytes.start) as usize);
        return Ok((bytes, flags & WRITEABLE != 0));
    }
    Err(PyTypeError::new_err("expected a C-contiguous NumPy array"))
}
