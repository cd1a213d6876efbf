//! From `kernel[grid](...)` to machine code. A warm launch runs no Python code of ours, and one like the last takes no
//! lock and hashes no argument.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHashMap;
use smalti_ir::launch::PlainLaunch;
use smalti_runtime::{Kernel, Target, Variant};

use crate::compiled::Code;
use crate::errors::{about, runtime_error};
use crate::fastcall::{self, Call};
use crate::host::Read;
use crate::launch::{self, LiveLaunch};
use crate::options::Settings;
use crate::program::{Interface, Program};
use crate::signature::{Arguments, Signature};
use crate::specialize::Specialized;
use crate::tokens::{Objects, Token};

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
    program: Py<Program>,
    target: Target,
    reads: Vec<Read>,
    source_edits: u64,
    /// The one `CompiledKernel` for each variant.
    compiled: boxcar::Vec<(Arc<Variant>, Py<PyAny>)>,
}

impl Specialization {
    #[inline(always)]
    fn is_for(&self, target: Target, settings: &Settings) -> bool {
        self.target == target && self.program.get().interface.settings == *settings
    }

    #[inline(always)]
    fn is_current(&self, py: Python<'_>) -> bool {
        self.source_edits == SOURCE_EDITS.load(Relaxed) && self.reads.iter().all(|read| read.is_current(py))
    }

    #[inline(always)]
    fn compiled<'py>(
        &self,
        function: &Bound<'py, Dispatcher>,
        kernel: &Kernel,
        variant: &Arc<Variant>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match crate::find(&self.compiled, |(known, _)| Arc::ptr_eq(known, variant)) {
            Some((_, known)) => Ok(known.bind(function.py()).clone()),
            None => self.wrap(function, kernel, variant),
        }
    }

    #[cold]
    fn wrap<'py>(
        &self,
        function: &Bound<'py, Dispatcher>,
        kernel: &Kernel,
        variant: &Arc<Variant>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let code = Code::new(function.py(), self.program.get(), kernel, variant)?;
        let compiled = function.call_method1("_wrap", (&self.program, code))?;
        self.compiled.push((variant.clone(), compiled.clone().unbind()));
        Ok(compiled)
    }
}

/// Positions in [`State::specializations`].
type Table = FxHashMap<Box<[Token]>, Vec<usize>>;

struct State {
    signature: Signature,
    objects: Arc<Objects>,
    /// `JITFunction.run`. A launch goes round it only if nobody has put another in its place.
    plain_run: Py<PyAny>,
    /// The environment is read at the first launch.
    defaults: PyOnceLock<Settings>,
    specializations: boxcar::Vec<Specialization>,
    /// The one that the last launch used.
    recent: AtomicUsize,
    /// No Python code may run while this is locked: it could let in another thread that then waits with the GIL.
    table: Mutex<Table>,
}

/// The native base class of `JITFunction`.
#[pyclass(frozen, subclass, module = "smalti._native")]
#[derive(Default)]
pub struct Dispatcher {
    state: OnceLock<State>,
    /// Whether this function has a setting or a hook that its launches have to heed.
    watched: AtomicBool,
}

#[pymethods]
impl Dispatcher {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Self::default()
    }

    fn _declare(&self, name: String, params: Vec<Bound<'_, PyAny>>, plain_run: Bound<'_, PyAny>) -> PyResult<()> {
        let state = State {
            signature: Signature::new(plain_run.py(), name, &params)?,
            objects: Arc::new(Objects::new(plain_run.py())),
            plain_run: plain_run.unbind(),
            defaults: PyOnceLock::new(),
            specializations: boxcar::Vec::new(),
            recent: AtomicUsize::new(0),
            table: Mutex::default(),
        };
        self.state.set(state).map_err(|_| PyTypeError::new_err("a JITFunction can be initialised only once"))
    }

    fn _watch(&self) {
        self.watched.store(true, Relaxed);
    }

    fn _is_watched(&self) -> bool {
        self.watched.load(Relaxed) || WATCHED.load(Relaxed)
    }

    /// A function of a launch's arguments that launches.
    fn _launcher<'py>(this: &Bound<'py, Self>, grid: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        fastcall::bind::<Launcher<true>>((this, grid).into_pyobject(this.py())?.as_any())
    }

    /// A function of a launch's arguments that runs the front end, and gives a `Job` for the rest.
    fn _planner<'py>(this: &Bound<'py, Self>, grid: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        fastcall::bind::<Launcher<false>>((this, grid).into_pyobject(this.py())?.as_any())
    }

    fn __getitem__<'py>(this: &Bound<'py, Self>, grid: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let run = this.get_type().getattr(intern!(this.py(), "run"))?;
        if this.get()._is_watched() || !run.is(&this.get().state()?.plain_run) {
            return this.call_method1("_through_run", (grid,));
        }
        Self::_launcher(this, grid)
    }
}

impl Dispatcher {
    fn state(&self) -> PyResult<&State> {
        self.state.get().ok_or_else(|| PyTypeError::new_err("JITFunction.__init__ has not been called"))
    }
}

struct Launcher<const RUNS: bool>;

impl<const RUNS: bool> fastcall::Function for Launcher<RUNS> {
    const NAME: &'static CStr = c"launch";

    fn call<'py>(context: &Bound<'py, PyAny>, call: Call<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        let py = context.py();
        // SAFETY: `_launcher` and `_planner` made this pair.
        let (function, grid) = unsafe {
            let pair = context.cast_unchecked::<PyTuple>();
            (pair.get_borrowed_item(0)?.cast_unchecked::<Dispatcher>(), pair.get_borrowed_item(1)?)
        };
        let state = function.get().state()?;
        let signature = &state.signature;
        let mut settings = state.defaults.get_or_try_init(py, Settings::from_environment)?.clone();
        let mut arguments = Arguments::new();
        signature.bind(py, &call, &mut arguments, &mut settings)?;
        // Only warming up may do without a grid.
        let grid = if !RUNS && grid.is_none() { [1; 3] } else { launch::grid(&grid, signature, &arguments)? };
        let mut specialized = Specialized::new(&state.objects);
        for (parameter, value) in signature.parameters.iter().zip(arguments.iter().flatten()) {
            let subject = || format!("argument `{}` of {}()", parameter.name, signature.kernel);
            specialized.add(parameter, value).map_err(|error| about(py, &subject(), error))?;
        }
        let destination = launch::destination(py, &specialized.values.pointers)?;
        let (at, specialization) =
            state.specialization(&function, &specialized.tokens, destination.target, &settings)?;
        if !RUNS {
            let (function, launch) =
                (function.to_owned().unbind(), LiveLaunch::new(grid, &specialized.values).resolve());
            return Ok(Bound::new(py, Job { function, specialization: at, launch })?.into_any());
        }
        let kernel = specialization.program.get().kernel(py, destination.target, true)?;
        let variant = launch::run(py, kernel, grid, &specialized.values, &destination, None)?;
        specialization.compiled(&function, kernel, variant)
    }
}

impl State {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(always)]
    fn specialization(
        &self,
        function: &Bound<'_, Dispatcher>,
        tokens: &[Token],
        target: Target,
        settings: &Settings,
    ) -> PyResult<(usize, &Specialization)> {
        let at = self.recent.load(Relaxed);
        if let Some(recent) = self.specializations.get(at)
            && *recent.program.get().interface.tokens == *tokens
            && recent.is_for(target, settings)
            && recent.is_current(function.py())
        {
            return Ok((at, recent));
        }
        let at = self.find_or_compile(function, tokens, target, settings)?;
        self.recent.store(at, Relaxed);
        Ok((at, &self.specializations[at]))
    }

    #[inline(never)]
    fn find_or_compile(
        &self,
        function: &Bound<'_, Dispatcher>,
        tokens: &[Token],
        target: Target,
        settings: &Settings,
    ) -> PyResult<usize> {
        let (py, suits) = (function.py(), |at: &usize| self.specializations[*at].is_for(target, settings));
        let known = self.table().get(tokens).and_then(|all| all.iter().copied().find(suits));
        if let Some(at) = known.filter(|&at| self.specializations[at].is_current(py)) {
            return Ok(at);
        }
        let source_edits = SOURCE_EDITS.load(Relaxed);
        let interface = Interface {
            parameters: self.signature.parameters.iter().map(|it| (it.name.clone(), it.is_constexpr)).collect(),
            tokens: tokens.into(),
            objects: self.objects.clone(),
            settings: settings.clone(),
        };
        let (program, reads) = Program::compile(function, interface)?;
        let (program, compiled) = (Py::new(py, program)?, boxcar::Vec::new());
        let at = self.specializations.push(Specialization { program, target, reads, source_edits, compiled });
        let mut table = self.table();
        let all = table.entry(tokens.into()).or_default();
        all.retain(|stale| !suits(stale));
        all.push(at);
        Ok(at)
    }
}

/// The part of compiling for a launch that needs no Python. Any thread may call it, to get the `CompiledKernel`.
#[pyclass(frozen, module = "smalti._native")]
struct Job {
    function: Py<Dispatcher>,
    specialization: usize,
    launch: PlainLaunch,
}

#[pymethods]
impl Job {
    fn __call__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let specialization = &self.function.get().state()?.specializations[self.specialization];
        let kernel = specialization.program.get().kernel(py, specialization.target, true)?;
        let variant = py.detach(|| kernel.variant(&self.launch)).map_err(runtime_error)?;
        specialization.compiled(self.function.bind(py), kernel, variant)
    }
}
