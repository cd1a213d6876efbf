//! One launch: its grid, its target and its run-time values.

use std::ops::Range;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use smalti_ir::launch::{Launch, PlainLaunch};
use smalti_runtime::Target;

use crate::arrays::{Place, torch};
use crate::errors::{about, runtime_error};
use crate::signature::Signature;
use crate::specialize::Pointer;

/// A launch that finds an allocation when asked, which needs the interpreter.
pub struct LiveLaunch<'a, 'py> {
    pub bare: BareLaunch<'a>,
    pub pointers: &'a [Pointer<'a, 'py>],
}

/// A launch that knows no allocation, which is enough for machine code.
#[derive(Clone, Copy)]
pub struct BareLaunch<'a> {
    pub grid: [u32; 3],
    pub values: &'a [u64],
}

impl LiveLaunch<'_, '_> {
    /// The same with every allocation found, for use without the GIL.
    pub fn resolve(&self) -> PlainLaunch {
        let allocations = (0..self.bare.values.len()).map(|index| self.allocation(index)).collect();
        PlainLaunch { grid: self.bare.grid, arguments: self.bare.values.into(), allocations }
    }
}

impl Launch for LiveLaunch<'_, '_> {
    fn grid(&self) -> [u32; 3] {
        self.bare.grid
    }

    fn argument(&self, index: usize) -> u64 {
        self.bare.values[index]
    }

    fn allocation(&self, index: usize) -> Option<Range<u64>> {
        self.pointers.iter().find(|pointer| pointer.index == index)?.array.allocation()
    }
}

impl Launch for BareLaunch<'_> {
    fn grid(&self) -> [u32; 3] {
        self.grid
    }

    fn argument(&self, index: usize) -> u64 {
        self.values[index]
    }

    fn allocation(&self, _: usize) -> Option<Range<u64>> {
        None
    }
}

/// A grid is a tuple or a list of sizes, or a function from the arguments, by name, to one.
pub fn grid(given: &Bound<'_, PyAny>, signature: &Signature, arguments: &[Bound<'_, PyAny>]) -> PyResult<[u32; 3]> {
    let py = given.py();
    let given = if given.is_callable() {
        let by_name = PyDict::new(py);
        for (parameter, value) in signature.parameters.iter().zip(arguments) {
            by_name.set_item(&parameter.name, value)?;
        }
        &given.call1((by_name,))?
    } else {
        given
    };
    let sizes = match (given.cast::<PyTuple>(), given.cast::<PyList>()) {
        (Ok(tuple), _) => tuple,
        (_, Ok(list)) => &list.to_tuple(),
        _ => {
            return Err(PyTypeError::new_err(format!(
                "the grid must be a tuple, as in kernel[(4,)](...), not {given:?}"
            )));
        }
    };
    if !(1..=3).contains(&sizes.len()) {
        return Err(PyValueError::new_err(format!("the grid must have 1, 2 or 3 sizes, not {}", sizes.len())));
    }
    let mut grid = [1; 3];
    for (axis, size) in sizes.iter().enumerate() {
        let size: i64 = size.extract().map_err(|error| about(py, "the grid", error))?;
        if !(0..=i32::MAX.into()).contains(&size) {
            return Err(PyValueError::new_err(format!("the grid's sizes must be from 0 to 2**31 - 1, not {size}")));
        }
        grid[axis] = size as u32;
    }
    Ok(grid)
}

pub struct Destination {
    pub target: Target,
    /// Whether the arrays are on the host and the target is a GPU.
    pub copies: bool,
}

/// A kernel runs where its arrays are.
pub fn destination(py: Python<'_>, pointers: &[Pointer]) -> PyResult<Destination> {
    let placed = pointers.iter().find_map(|pointer| match pointer.array.place {
        Place::On(target) => Some((pointer, target)),
        Place::Host | Place::Nowhere => None,
    });
    let Some((first, target)) = placed else {
        let on_host = pointers.iter().any(|pointer| pointer.array.place == Place::Host);
        let target = match Target::from_environment().map_err(runtime_error)? {
            Some(target) => target,
            None if !on_host => torch::current_device(py)?.map_or(Target::Cpu, Target::Cuda),
            None => Target::Cpu,
        };
        return Ok(Destination { target, copies: on_host && matches!(target, Target::Cuda(_)) });
    };
    let is_out_of_reach = |pointer: &&Pointer| match (pointer.array.place, target) {
        (Place::On(other), _) => other != target,
        (Place::Host, Target::Cuda(_)) => !pointer.array.is_pinned(),
        (Place::Host | Place::Nowhere, _) => false,
    };
    let Some(stray) = pointers.iter().find(is_out_of_reach) else { return Ok(Destination { target, copies: false }) };
    let place = if let Place::On(other) = stray.array.place { other.to_string() } else { "the host".into() };
    Err(PyValueError::new_err(format!(
        "`{}` is on {place} and `{}` is on {target}: move all of a launch's arrays to one device",
        stray.parameter, first.parameter
    )))
}
