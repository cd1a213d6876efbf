//! The Python binding, `smalti._native`. The package around it is in `python/smalti`.

mod arrays;
mod compiled;
mod devices;
mod dispatcher;
mod engine;
mod errors;
mod fastcall;
mod host;
mod launch;
mod library;
mod observe;
mod options;
mod package;
mod program;
mod signature;
mod specialize;
mod tokens;
mod tuning;
mod values;

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::PyType;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<arrays::DeviceArray>()?;
    module.add_class::<compiled::Code>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<program::Program>()?;
    module.add_class::<library::deep_gemm::GemmCall>()?;
    module.add_class::<library::ops::Operators>()?;
    module.add_function(wrap_pyfunction!(library::deep_gemm::quantize, module)?)?;
    module.add_function(wrap_pyfunction!(library::deep_gemm::library_compilations, module)?)?;
    module.add_function(wrap_pyfunction!(devices::current_gpu, module)?)?;
    module.add_function(wrap_pyfunction!(devices::current_stream, module)?)?;
    module.add_function(wrap_pyfunction!(devices::gpu_count, module)?)?;
    module.add_function(wrap_pyfunction!(devices::gpu_identity, module)?)?;
    module.add_function(wrap_pyfunction!(devices::gpu_processor, module)?)?;
    module.add_function(wrap_pyfunction!(devices::gpu_properties, module)?)?;
    module.add_function(wrap_pyfunction!(devices::amd_code_object, module)?)?;
    module.add_function(wrap_pyfunction!(devices::host_processors, module)?)?;
    module.add_class::<dispatcher::Dispatcher>()?;
    module.add_function(wrap_pyfunction!(dispatcher::set_watched, module)?)?;
    module.add_function(wrap_pyfunction!(dispatcher::note_source_edit, module)?)?;
    module.add_class::<observe::Observed>()?;
    module.add_function(wrap_pyfunction!(observe::observe, module)?)?;
    module.add_function(wrap_pyfunction!(observe::library_source, module)?)?;
    module.add_class::<tuning::Backup>()?;
    module.add_function(wrap_pyfunction!(tuning::recall, module)?)?;
    module.add_function(wrap_pyfunction!(tuning::remember, module)?)?;
    module.add_function(wrap_pyfunction!(tuning::gpu_of, module)?)?;
    module.add_function(wrap_pyfunction!(tuning::synchronize, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}

/// The command line. Returns the exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>, python: OsString) -> u8 {
    py.detach(|| smalti::cli::main(arguments, &python))
}

/// `isinstance`, without its hooks, which are slow when the answer is no.
fn is_of_class(object: &Bound<'_, PyAny>, class: &Py<PyType>) -> bool {
    // SAFETY: both objects are alive, and the second is a type.
    unsafe { pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), class.as_ptr().cast()) != 0 }
}

/// Searches a list whose first item is nearly always the one, and spares that the cost of an iterator.
#[inline(always)]
fn find<T>(items: &boxcar::Vec<T>, is_wanted: impl Fn(&T) -> bool) -> Option<&T> {
    let search = || items.iter().map(|(_, item)| item).find(|item| is_wanted(item));
    items.get(0).filter(|first| is_wanted(first)).or_else(search)
}
