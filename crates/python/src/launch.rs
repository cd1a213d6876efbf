//! One launch: its grid, its target and its run-time values.

use std::ops::Range;
use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smalti_ir::launch::{Launch, PlainLaunch};
use smalti_runtime::{Kernel, Stream, Target, Variant};

use crate::arrays::{Place, torch};
use crate::errors::{about, runtime_error};
use crate::observe::Announcement;
use crate::signature::{Arguments, Signature};
use crate::values::{Pointer, Values, small_integer};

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

impl<'a, 'py> LiveLaunch<'a, 'py> {
    /// An empty grid compiles too, so that a mistake does not wait for the first launch with work in it.
    pub fn new(grid: [u32; 3], values: &'a Values<'_, 'py>) -> Self {
        Self {
            bare: BareLaunch { grid: grid.map(|size| size.max(1)), values: &values.bits },
            pointers: &values.pointers,
        }
    }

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
#[inline(always)]
pub fn grid(given: &Bound<'_, PyAny>, signature: &Signature, arguments: &Arguments) -> PyResult<[u32; 3]> {
    if given.is_exact_instance_of::<PyTuple>() || !given.is_callable() {
        return sizes(given);
    }
    sizes(&given.call1((signature.by_name(given.py(), arguments)?,))?)
}

fn sizes(given: &Bound<'_, PyAny>) -> PyResult<[u32; 3]> {
    let sizes = if let Ok(tuple) = given.cast_exact::<PyTuple>().or_else(|_| given.cast()) {
        tuple
    } else if let Ok(list) = given.cast::<PyList>() {
        &list.to_tuple()
    } else {
        return Err(PyTypeError::new_err(format!("the grid must be a tuple, as in kernel[(4,)](...), not {given:?}")));
    };
    let (mut grid, count) = ([1; 3], sizes.len());
    if !(1..=3).contains(&count) {
        return Err(PyValueError::new_err(format!("the grid must have 1, 2 or 3 sizes, not {count}")));
    }
    for (axis, programs) in grid[..count].iter_mut().enumerate() {
        *programs = size(&*sizes.get_borrowed_item(axis)?)?;
    }
    Ok(grid)
}

#[inline(always)]
pub fn size(given: &Bound<'_, PyAny>) -> PyResult<u32> {
    let size = small_integer(given)
        .map_or_else(|| given.extract().map_err(|error| about(given.py(), "the grid", error)), Ok)?;
    if !(0..=i32::MAX.into()).contains(&size) {
        return Err(PyValueError::new_err(format!("the grid's sizes must be from 0 to 2**31 - 1, not {size}")));
    }
    Ok(size as u32)
}

pub struct Destination {
    pub target: Target,
    /// Whether the arrays are on the host and the target is a GPU.
    pub copies: bool,
}

/// A kernel runs where its arrays are.
#[inline(always)]
pub fn destination(py: Python<'_>, pointers: &[Pointer]) -> PyResult<Destination> {
    if let [first, others @ ..] = pointers
        && let Place::On(target @ Target::Cuda(gpu)) = first.array.place
        && others.iter().all(|pointer| matches!(pointer.array.place, Place::On(Target::Cuda(own)) if own == gpu))
    {
        return Ok(Destination { target, copies: false });
    }
    destination_in_general(py, pointers)
}

fn destination_in_general(py: Python<'_>, pointers: &[Pointer]) -> PyResult<Destination> {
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

/// Compiles for a launch, runs it unless its grid is empty, and gives the code. With no `stream`, it is PyTorch's.
///
/// A launch is as safe as its kernel: like any foreign call from Python, it is trusted to stay within its arrays.
#[inline(always)]
pub fn run<'a>(
    py: Python<'_>,
    kernel: &'a Kernel,
    grid: [u32; 3],
    values: &Values,
    destination: &Destination,
    stream: Option<Stream>,
) -> PyResult<&'a Arc<Variant>> {
    let live = LiveLaunch::new(grid, values);
    if grid.contains(&0) {
        return variant(py, kernel, &live);
    }
    for Pointer { index, parameter, array } in live.pointers {
        if array.read_only && kernel.writes(*index) {
            let kernel = &kernel.func().name;
            return Err(PyValueError::new_err(format!(
                "`{parameter}` is read-only, and {kernel}() may write to it; pass a copy"
            )));
        }
        if matches!(array.place, Place::Nowhere) {
            return Err(PyValueError::new_err(format!("`{parameter}` is a MockTensor, which only `warmup` takes")));
        }
    }
    let _announcement = Announcement::of(live.pointers);
    if destination.copies {
        let launch = live.resolve();
        // SAFETY: the kernel was specialised on these values, and the arrays are on the host and held until it ends.
        return py.detach(|| unsafe { kernel.launch_on_copies(&launch) }).map_err(runtime_error);
    }
    let variant = variant(py, kernel, &live)?;
    let stream = match (destination.target, stream) {
        (Target::Cuda(_), Some(stream)) => stream,
        (Target::Cuda(ordinal), None) => torch::current_stream(py, ordinal)?,
        _ => Stream::default(),
    };
    let (bare, resolved) = (live.bare, variant.checks_bounds().then(|| live.resolve()));
    // SAFETY: the variant was chosen for these values, and the arrays and the stream are its target's.
    let outcome = py.detach(|| unsafe {
        match &resolved {
            Some(launch) => variant.run(launch, stream),
            None => variant.run(&bare, stream),
        }
    });
    outcome.map(|()| variant).map_err(runtime_error)
}

#[inline(always)]
fn variant<'a>(py: Python<'_>, kernel: &'a Kernel, live: &LiveLaunch) -> PyResult<&'a Arc<Variant>> {
    if let Some(variant) = kernel.ready_variant(live) {
        return Ok(variant);
    }
    let launch = live.resolve();
    py.detach(|| kernel.variant(&launch)).map_err(runtime_error)
}
