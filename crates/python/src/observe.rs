//! Shows every launch to a Python function, for `smalti explain` and the sanitizer.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use smalti_inspect::sanitize::{self, Layout};
use smalti_inspect::{Place, profile};
use smalti_ir::launch::{Launch, PlainLaunch};
use smalti_ir::{Func, Scalar};
use smalti_runtime::{
    CpuError, Error, Gpu, Kernel, Observer, Options, Rehearsal, Result, Stage, Stream, Target, Variant, catch_panics,
};

use crate::errors::runtime_error;
use crate::values::Pointer;

thread_local! {
    /// The arrays of the launch that this thread is making, by argument.
    static ARRAYS: RefCell<Vec<(usize, Py<PyAny>)>> = const { RefCell::new(Vec::new()) };
    /// What the observer raised, on its way through the runtime.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Tells the observer which objects the arguments of this thread's next launch are, for as long as it lives.
pub struct Announcement;

impl Announcement {
    #[inline(always)]
    pub fn of(pointers: &[Pointer]) -> Option<Self> {
        smalti_runtime::observer()?;
        ARRAYS.set(pointers.iter().map(|pointer| (pointer.index, pointer.array.owner.clone().unbind())).collect());
        Some(Self)
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        ARRAYS.take();
    }
}

/// The exception behind the error that an observed launch has just given.
pub fn raised() -> Option<PyErr> {
    RAISED.take()
}

/// From now on `function` is called with each launch, and has to run it.
#[pyfunction]
pub fn observe(function: Py<PyAny>, indices_as_written: bool) -> PyResult<()> {
    smalti_runtime::observe(Box::new(Relay { function, indices_as_written })).map_err(runtime_error)
}

/// The text of one of the library's files.
#[pyfunction]
pub fn library_source(file: &str) -> Option<String> {
    smalti_kernels::compiled_source(file)
}

struct Relay {
    function: Py<PyAny>,
    indices_as_written: bool,
}

impl Observer for Relay {
    unsafe fn launch(&self, variant: &Variant, launch: &dyn Launch, stream: Stream) -> Result<()> {
        let count = variant.func().params.len();
        let launch = PlainLaunch {
            grid: launch.grid(),
            arguments: (0..count).map(|index| launch.argument(index)).collect(),
            allocations: (0..count).map(|index| launch.allocation(index)).collect(),
        };
        let outcome = Python::attach(|py| {
            let (variant, is_over) = (std::ptr::from_ref(variant) as usize, AtomicBool::new(false));
            let observed = Bound::new(py, Observed { variant, launch, stream, arrays: ARRAYS.take(), is_over })?;
            let outcome = self.function.call1(py, (&observed,));
            observed.get().is_over.store(true, Relaxed);
            outcome.map(drop)
        });
        outcome.map_err(|error| {
            RAISED.set(Some(error));
            Error::Fault("the launch's observer failed".into())
        })
    }

    fn wants_indices_as_written(&self) -> bool {
        self.indices_as_written
    }
}

/// A launch that has not run yet. It is of use only during the call that it is passed to, and on that thread.
#[pyclass(frozen, unsendable, module = "smalti._native")]
pub struct Observed {
    /// The address of its `Variant`.
    variant: usize,
    launch: PlainLaunch,
    stream: Stream,
    #[pyo3(get)]
    arrays: Vec<(usize, Py<PyAny>)>,
    is_over: AtomicBool,
}

impl Observed {
    fn variant(&self) -> PyResult<&Variant> {
        if self.is_over.load(Relaxed) {
            return Err(PyRuntimeError::new_err("the launch is over"));
        }
        // SAFETY: this thread is still inside `Relay::launch`, which borrows the variant.
        Ok(unsafe { &*(self.variant as *const Variant) })
    }

    fn detached<T: Send>(&self, py: Python<'_>, work: impl FnOnce(&Variant) -> Result<T> + Send) -> PyResult<T> {
        let variant = self.variant()?;
        py.detach(|| catch_panics(|| work(variant))?).map_err(runtime_error)
    }

    /// What runs the launch: for the simulator, which would take hours, it is the CPU's code for the same tile IR.
    fn runner<T>(&self, variant: &Variant, work: impl FnOnce(&Variant) -> Result<T>) -> Result<T> {
        static STAND_INS: Mutex<Vec<(Arc<Func>, Arc<Kernel>)>> = Mutex::new(Vec::new());
        let (Target::Simulator { .. }, Some(compiled)) = (variant.target(), variant.gpu_code()) else {
            return work(variant);
        };
        let stand_ins = || STAND_INS.lock().unwrap_or_else(PoisonError::into_inner);
        let known = stand_ins().iter().find(|(func, _)| Arc::ptr_eq(func, variant.func())).map(|it| it.1.clone());
        let kernel = match known {
            Some(kernel) => kernel,
            None => {
                let mut options = Options::default();
                options.fuse_multiply_add = compiled.kernel.fuse_multiply_add;
                let kernel = Kernel::new(Func::clone(variant.func()), Target::Cpu, options)?;
                let kernel = Arc::new(kernel.with_driver_options(variant.driver_options())?);
                stand_ins().push((variant.func().clone(), kernel.clone()));
                kernel
            }
        };
        match kernel.variant(&self.launch) {
            Err(Error::Cpu(CpuError::TilesTooLarge(_))) => work(variant),
            found => work(found?),
        }
    }
}

type Finding = (&'static str, Place, String, Option<Place>, u64);
type Axes = Vec<(u64, i64)>;

#[pymethods]
impl Observed {
    #[getter]
    fn name(&self) -> PyResult<&str> {
        Ok(&self.variant()?.func().name)
    }

    /// Tells the code of this launch from that of others.
    #[getter]
    fn code(&self) -> usize {
        self.variant
    }

    #[getter]
    fn target(&self) -> PyResult<String> {
        Ok(self.variant()?.target().to_string())
    }

    #[getter]
    fn grid(&self) -> (u32, u32, u32) {
        self.launch.grid.into()
    }

    /// For each its name, its kind, its value or address, the divisor that the code knows, and its allocation's bytes.
    #[getter]
    #[expect(clippy::type_complexity)]
    fn arguments(&self) -> PyResult<Vec<(&str, &'static str, i64, u32, Option<u64>)>> {
        let func = self.variant()?.func();
        let describe = |(index, param): (usize, &'_ smalti_ir::Param)| {
            let (elem, bits) = (func.ty(func[func.body].params[index]).elem, self.launch.arguments[index]);
            let (kind, value) = match elem {
                Scalar::Ptr => ("pointer", bits as i64),
                _ if elem.is_float() => ("float", 0),
                _ => ("integer", elem.signed(elem.truncate(bits))),
            };
            let bytes = self.launch.allocation(index).map(|all| all.end - all.start);
            (func.params[index].name.as_str(), kind, value, param.divisor, bytes)
        };
        Ok(func.params.iter().enumerate().map(describe).collect())
    }

    /// Whether the launch goes into a CUDA graph, so that nothing else may run now.
    #[getter]
    fn is_captured(&self) -> PyResult<bool> {
        let Target::Cuda(ordinal) = self.variant()?.target() else { return Ok(false) };
        // SAFETY: the stream is the launch's.
        let is_capturing = unsafe { Gpu::get(ordinal).map_err(runtime_error)?.is_capturing(self.stream) };
        // The driver refuses to say it of the default stream while another is captured.
        Ok(is_capturing.unwrap_or(true))
    }

    fn run(&self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: this is the launch that was asked for, on its own variant or one that was chosen for it.
        self.detached(py, |variant| self.runner(variant, |runner| unsafe { runner.run(&self.launch, self.stream) }))
    }

    /// Runs the launch on the interpreter. Gives the findings, and what stopped it, if anything did.
    fn sanitize(&self, py: Python<'_>, layouts: Vec<Option<(u64, Axes)>>) -> PyResult<(Vec<Finding>, Option<String>)> {
        let layout = |(element_bytes, axes): (u64, Axes)| Layout { element_bytes: element_bytes.max(1), axes };
        let layouts: Vec<_> = layouts.into_iter().map(|known| known.map(layout)).collect();
        self.detached(py, |variant| {
            if let target @ Target::Cuda(_) = variant.target() {
                return Err(Error::Launch(format!("the sanitizer checks host tensors, and these are on {target}")));
            }
            // SAFETY: this is the launch that was asked for, on host memory.
            let (findings, error) = unsafe { sanitize::run(variant.func(), &self.launch, &layouts) };
            let findings = findings.into_iter().map(|it| (it.kind.name(), it.place, it.message, it.related, it.count));
            Ok((findings.collect(), error.map(|error| error.to_string())))
        })
    }

    /// The device that would run the launch, and the seconds of several runs on copies of what it writes.
    fn time(&self, py: Python<'_>) -> PyResult<(String, Vec<f64>)> {
        let time = |runner: &Variant| {
            let refuse = |why: &str| Err(Error::Launch(why.into()));
            if !smalti_inspect::writes_only_through_arguments(runner.func()) {
                return refuse("it prints, or writes through pointers that it loads, so it cannot be repeated unseen");
            }
            if runner.fallback().is_some() || !matches!(runner.target(), Target::Cpu | Target::Cuda(_)) {
                return refuse("no device can run it here");
            }
            // SAFETY: the arrays outlive this call, the copies are like them to every guard, and the kernel writes only
            // through its arguments.
            let times = unsafe { Rehearsal::new(runner, &self.launch, runner.target())?.time(runner)? };
            Ok((runner.target().to_string(), times))
        };
        self.detached(py, |variant| self.runner(variant, time))
    }

    /// What the compiler made of the kernel.
    fn compiled<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (variant, facts) = (self.variant()?, PyDict::new(py));
        facts.set_item("files", &variant.func().files)?;
        facts.set_item("tile", format!("{:#}", variant.func()))?;
        let Some(compiled) = variant.gpu_code() else { return Ok(facts) };
        let (kernel, remarks) = (&compiled.kernel, compiled.remarks.iter());
        let chip = variant.target().chip().map_err(runtime_error)?;
        facts.set_item("remarks", remarks.map(|it| ((&it.file, it.line), &it.text)).collect::<Vec<_>>())?;
        facts.set_item("ptx", self.detached(py, |variant| Ok(variant.listing(Stage::Ptx)))?)?;
        facts.set_item("schedule", variant.schedule())?;
        facts.set_item("architecture", kernel.architecture.to_string())?;
        facts.set_item("chip", chip.map(|chip| (chip.multiprocessors, chip.shared_bytes)))?;
        facts.set_item("block", (kernel.threads, compiled.schedule.warps, kernel.shared_bytes))?;
        facts.set_item("blocks", compiled.grid(&self.launch).map(u64::from).iter().product::<u64>())?;
        facts.set_item("live_registers", profile::live_registers(kernel))?;
        facts.set_item("loaded", variant.loaded().map(|loaded| (loaded.registers, loaded.local_bytes)))?;
        Ok(facts)
    }

    /// Runs a sample of the programs on the interpreter, and one block on the simulator, on copies of the arrays.
    fn measure<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (work, traffic) = self.detached(py, |variant| {
            let mut func = Func::clone(variant.func());
            // What cannot be expanded stops the interpreter, which then says so.
            let plain = if smalti_assembly::expand(&mut func).is_ok() { &func } else { &**variant.func() };
            // SAFETY: the arrays outlive this call, and all that is written or not on the host is copied.
            unsafe {
                let copies = Rehearsal::new(variant, &self.launch, Target::Cpu)?;
                let work = profile::work(plain, &copies.launch);
                let Some(compiled) = variant.gpu_code().filter(|_| variant.listing(Stage::Ptx).is_some()) else {
                    return Ok((work, None));
                };
                copies.refresh()?;
                variant.target().synchronize()?;
                Ok((work, Some(profile::traffic(variant.func(), compiled, &copies.launch))))
            }
        })?;
        let facts = PyDict::new(py);
        let sites = work.sites.into_iter().map(|it| {
            let (kind, tile) = ((it.writes, it.is_atomic), (it.shape.to_vec(), it.element_bytes));
            (it.place, kind, it.tensor, it.operands, tile, it.bytes, it.sectors, it.step)
        });
        facts.set_item("sites", sites.collect::<Vec<_>>())?;
        facts.set_item("work", (work.sampled, work.failure, work.dots, work.flops))?;
        facts
            .set_item("largest_tile", work.largest_tile.map(|(place, shape, bytes)| (place, shape.to_vec(), bytes)))?;
        if let Some(traffic) = traffic {
            let streams = traffic.streams.into_iter();
            let streams =
                streams.map(|it| (it.place, it.is_shared, it.writes, it.tensor, it.bytes, it.requests, it.cost));
            facts.set_item("traffic", (streams.collect::<Vec<_>>(), traffic.cut_short))?;
        }
        Ok(facts)
    }
}
