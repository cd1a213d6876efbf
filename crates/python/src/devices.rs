//! What `runtime.driver` tells libraries.

use std::collections::BTreeMap;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use smalti_runtime::{Architecture, Gpu, Target};

use crate::arrays::torch;
use crate::errors::runtime_error;

/// 0 if there is no driver.
#[pyfunction]
pub fn gpu_count() -> u32 {
    Gpu::count().unwrap_or(0)
}

#[pyfunction]
pub fn current_gpu(py: Python<'_>) -> PyResult<Option<u32>> {
    torch::current_device(py)
}

#[pyfunction]
pub fn current_stream(py: Python<'_>, ordinal: u32) -> PyResult<usize> {
    Ok(torch::current_stream(py, ordinal)?.0)
}

/// Under Triton's names, where it has them.
#[pyfunction]
pub fn gpu_properties(ordinal: u32) -> PyResult<BTreeMap<&'static str, u32>> {
    let gpu = Gpu::get(ordinal).map_err(runtime_error)?;
    Ok(BTreeMap::from([
        ("capability", gpu.capability),
        ("driver_version", gpu.driver_version),
        ("max_num_regs", gpu.registers),
        ("max_shared_mem", gpu.shared_bytes),
        ("mem_bus_width", gpu.memory_bus_bits),
        ("mem_clock_rate", gpu.memory_clock_khz),
        ("multiprocessor_count", gpu.multiprocessors),
        ("sm_clock_rate", gpu.clock_khz),
        ("warpSize", if gpu.is_amd() { 64 } else { 32 }),
    ]))
}

/// Such as "sm_90" or "gfx942".
#[pyfunction]
pub fn gpu_processor(ordinal: u32) -> PyResult<String> {
    Ok(Gpu::get(ordinal).map_err(runtime_error)?.processor())
}

/// What clang and lld make of an AMD kernel's C.
#[pyfunction]
pub fn amd_code_object(py: Python<'_>, source: &str, processor: &str) -> PyResult<Vec<u8>> {
    let architecture = Architecture::named(processor).filter(|architecture| architecture.is_amd());
    let architecture =
        architecture.ok_or_else(|| PyValueError::new_err(format!("{processor} is not gfx90a or gfx942")))?;
    py.detach(|| smalti_runtime::amd_code_object(source, architecture)).map_err(runtime_error)
}

/// All that the speed of a kernel depends on, of a GPU and its driver.
#[pyfunction]
pub fn gpu_identity(ordinal: u32) -> PyResult<String> {
    let gpu = Gpu::get(ordinal).map_err(runtime_error)?;
    Ok(format!("{}, {} multiprocessors, driver {}", gpu.name, gpu.multiprocessors, gpu.driver_version))
}

/// How many programs run at once on host arrays.
#[pyfunction]
pub fn host_processors() -> PyResult<u32> {
    Target::from_environment().and_then(|target| target.unwrap_or(Target::Cpu).processors()).map_err(runtime_error)
}
