//! From `kernel[grid](...)` to machine code. A warm launch runs no Python code of ours and allocates next to nothing.

use std::ffi::CString;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyRuntimeWarning, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHashMap;
use smalti_runtime::{Kernel, Options, Stream, Target, Variant, catch_panics, options_from_environment};

use crate::arrays::{Place, torch};
use crate::compiled::CompiledKernel;
use crate::errors::{about, runtime_error, source_error};
use crate::host::{PythonHost, Read};
use crate::launch::{self, BareLaunch, Destination, LiveLaunch};
use crate::signature::Signature;
use crate::specialize::{Objects, Pointer, Specialized, Token};

/// How often any function's source has been replaced. Any kernel might call that function.
static SOURCE_EDITS: AtomicU64 = AtomicU64::new(0);

#[pyfunction]
pub fn note_source_edit() {
    SOURCE_EDITS.fetch_add(1, Relaxed);
}

/// Whether `knobs.runtime` may hold a setting or a hook that launches have to heed.
static WATCHED: AtomicBool = AtomicBool::new(false);

#[pyfunction]
pub fn set_watched(watched: bool) {
    WATCHED.store(watched, Relaxed);
}

/// What the front end made of one set of tokens, for one target and options.
struct Specialization {
    kernel: Kernel,
    options: Options,
    reads: Vec<Read>,
    source_edits: u64,
    front_end: Duration,
    compiled: boxcar::Vec<Py<CompiledKernel>>,
}

impl Specialization {
    fn is_for(&self, target: Target, options: &Options) -> bool {
        self.kernel.target() == target && self.options == *options
    }

    fn is_current(&self, py: Python<'_>) -> bool {
        self.source_edits == SOURCE_EDITS.load(Relaxed) && self.reads.iter().all(|read| read.is_current(py))
    }

    /// The one Python object for `variant`.
    fn compiled(&self, py: Python<'_>, variant: &Arc<Variant>, pointers: &[Pointer]) -> PyResult<Py<CompiledKernel>> {
        if let Some((_, known)) = self.compiled.iter().find(|(_, known)| Arc::ptr_eq(&known.get().variant, variant)) {
            return Ok(known.clone_ref(py));
        }
        static WARNED: AtomicBool = AtomicBool::new(false);
        if let Some(reason) = variant.fallback().filter(|_| !WARNED.swap(true, Relaxed)) {
            PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &CString::new(reason)?, 1)?;
        }
        let written = pointers.iter().filter(|pointer| self.kernel.writes(pointer.index));
        let written = written.map(|pointer| pointer.parameter.to_owned()).collect();
        let compiled = Py::new(py, CompiledKernel::new(&self.kernel, variant, written, self.front_end))?;
        self.compiled.push(compiled.clone_ref(py));
        Ok(compiled)
    }
}

type Table = FxHashMap<Box<[Token]>, Vec<Arc<Specialization>>>;

/// Launches one `JITFunction`, which each call names again: holding it would make a cycle that Python cannot see.
#[pyclass(frozen, module = "smalti._native")]
pub struct Dispatcher {
    signature: Signature,
    objects: Objects,
    /// The environment is read at the first launch.
    defaults: PyOnceLock<Options>,
    /// No Python code may run while this is locked: it could let in another thread that then waits with the GIL.
    table: Mutex<Table>,
}

#[pymethods]
impl Dispatcher {
    #[new]
    fn new(py: Python<'_>, name: String, params: Vec<Bound<'_, PyAny>>) -> PyResult<Self> {
        Ok(Self {
            signature: Signature::new(py, name, &params)?,
            objects: Objects::new(py),
            defaults: PyOnceLock::new(),
            table: Mutex::default(),
        })
    }

    /// With `warmup` the launcher only compiles.
    fn launcher(this: Py<Self>, function: Py<PyAny>, grid: Py<PyAny>, warmup: bool) -> Launcher {
        Launcher { dispatcher: this, function, grid, warmup }
    }
}

/// What `kernel[grid]` gives. It takes its arguments as they come, where a `functools.partial` would copy them twice.
#[pyclass(frozen, module = "smalti._native")]
pub struct Launcher {
    dispatcher: Py<Dispatcher>,
    function: Py<PyAny>,
    grid: Py<PyAny>,
    warmup: bool,
}

#[pymethods]
impl Launcher {
    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Py<CompiledKernel>> {
        let py = args.py();
        self.dispatcher.get().launch(self.function.bind(py), self.grid.bind(py), self.warmup, args, kwargs)
    }
}

impl Dispatcher {
    fn launch<'py>(
        &self,
        function: &Bound<'py, PyAny>,
        grid: &Bound<'py, PyAny>,
        warmup: bool,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Py<CompiledKernel>> {
        let py = function.py();
        let work = || {
            let mut options =
                self.defaults.get_or_try_init(py, options_from_environment).map_err(runtime_error)?.clone();
            let arguments = self.signature.bind(args, kwargs, &mut options)?;
            let grid = launch::grid(grid, &self.signature, &arguments)?;
            let mut specialized = Specialized::new(&self.objects);
            for (parameter, value) in self.signature.parameters.iter().zip(&arguments) {
                let subject = || format!("argument `{}` of {}()", parameter.name, self.signature.kernel);
                specialized.add(parameter, value).map_err(|error| about(py, &subject(), error))?;
            }
            let destination = launch::destination(py, &specialized.pointers)?;
            let specialization = self.specialization(function, &specialized, destination.target, options)?;
            // An empty grid compiles too, so that a mistake does not wait for the first launch with work in it.
            let bare = BareLaunch { grid: grid.map(|size| size.max(1)), values: &specialized.values };
            let live = LiveLaunch { bare, pointers: &specialized.pointers };
            let variant = if warmup || grid.contains(&0) {
                variant(py, &specialization.kernel, &live)?
            } else {
                run(py, &specialization.kernel, &live, &destination)?
            };
            specialization.compiled(py, variant, &specialized.pointers)
        };
        catch_panics(work).map_err(runtime_error)?
    }
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn specialization<'py>(
        &self,
        function: &Bound<'py, PyAny>,
        specialized: &Specialized<'_, 'py>,
        target: Target,
        options: Options,
    ) -> PyResult<Arc<Specialization>> {
        let (py, tokens) = (function.py(), &specialized.tokens[..]);
        let known = self.table().get(tokens).and_then(|all| all.iter().find(|it| it.is_for(target, &options)).cloned());
        if let Some(known) = known.filter(|known| known.is_current(py)) {
            return Ok(known);
        }
        let (began, source_edits) = (Instant::now(), SOURCE_EDITS.load(Relaxed));
        let mut host = PythonHost::new(py);
        let (handle, arguments) = (host.handle(function), specialized.arguments(py, &mut host)?);
        let func = smalti_front::compile(&mut host, handle, &arguments).map_err(|error| source_error(&error))?;
        assert_eq!(func.params.len(), specialized.values.len(), "each run-time value is one parameter");
        let (front_end, reads) = (began.elapsed(), host.into_reads());
        let kernel = py.detach(|| Kernel::new(func, target, options.clone())).map_err(runtime_error)?;
        let fresh =
            Arc::new(Specialization { kernel, options, reads, source_edits, front_end, compiled: boxcar::Vec::new() });

        let mut table = self.table();
        let all = table.entry(tokens.into()).or_default();
        let stale = all.iter().position(|it| it.is_for(target, &fresh.options)).map(|at| all.swap_remove(at));
        all.push(fresh.clone());
        // Dropping Python objects can run Python code.
        drop((table, stale));
        Ok(fresh)
    }
}

fn variant<'a>(py: Python<'_>, kernel: &'a Kernel, live: &LiveLaunch) -> PyResult<&'a Arc<Variant>> {
    if let Some(variant) = kernel.ready_variant(live) {
        return Ok(variant);
    }
    let launch = live.resolve();
    py.detach(|| kernel.variant(&launch)).map_err(runtime_error)
}

/// A launch is as safe as its kernel: like any foreign call from Python, it is trusted to stay within its arrays.
fn run<'a>(
    py: Python<'_>,
    kernel: &'a Kernel,
    live: &LiveLaunch,
    destination: &Destination,
) -> PyResult<&'a Arc<Variant>> {
    if let Some(pointer) = live.pointers.iter().find(|pointer| pointer.array.read_only && kernel.writes(pointer.index))
    {
        let (name, kernel) = (pointer.parameter, &kernel.func().name);
        return Err(PyValueError::new_err(format!(
            "`{name}` is read-only, and {kernel}() may write to it; pass a copy"
        )));
    }
    if let Some(pointer) = live.pointers.iter().find(|pointer| pointer.array.place == Place::Nowhere) {
        return Err(PyValueError::new_err(format!(
            "`{}` is a MockTensor, which only `warmup` takes",
            pointer.parameter
        )));
    }
    if destination.copies {
        let launch = live.resolve();
        // SAFETY: the kernel was specialised on these values, and the arrays are on the host and held until it ends.
        return py.detach(|| unsafe { kernel.launch_on_copies(&launch) }).map_err(runtime_error);
    }
    let variant = variant(py, kernel, live)?;
    let stream = match destination.target {
        Target::Cuda(ordinal) => torch::current_stream(py, ordinal)?,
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
