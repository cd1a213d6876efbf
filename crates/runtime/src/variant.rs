//! The code of a kernel for one kind of launch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use smalti_gpu::Chip;
use smalti_ir::Func;
use smalti_ir::launch::Launch;
use smalti_simt::{ptx, sim};

use crate::kernel::pointer_arguments;
use crate::{Error, Gpu, Options, Result, Stream, Target, catch_panics, cc, cuda};

/// Program ids are I32.
const LARGEST_GRID: [u32; 3] = [i32::MAX as u32; 3];
const LARGEST_GPU_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];

/// A form that a kernel takes on its way to machine code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    Tile,
    Thread,
    Ptx,
    C,
}

/// How long it took to make a variant from tile IR.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Times {
    /// In smalti's own passes.
    pub compiler: Duration,
    /// In the driver or the C compiler, or reading their work from the disk cache.
    pub toolchain: Duration,
    /// Whether the machine code came from smalti's disk cache. A GPU's never does: its driver has its own.
    pub cached: bool,
}

pub struct Variant {
    func: Arc<Func>,
    code: Code,
    pub(crate) times: Times,
}

enum Code {
    /// With the reason, if the CPU was asked for.
    Interpreted(Option<String>),
    Cpu(smalti_cpu::Compiled, cc::Library),
    Simulated(smalti_gpu::Compiled, sim::Config),
    Cuda(smalti_gpu::Compiled, cuda::Function),
}

impl Variant {
    pub(crate) fn compile(func: &Arc<Func>, target: Target, options: &Options, launch: &dyn Launch) -> Result<Self> {
        let mut times = Times::default();
        let code = match target {
            Target::Interpreter => Code::Interpreted(None),
            Target::Cpu => match timed(&mut times.toolchain, cc::Compiler::find) {
                Ok(compiler) => {
                    let mut machine = smalti_cpu::Options::host();
                    machine.fuse_multiply_add = options.fuse_multiply_add;
                    let compiled = timed(&mut times.compiler, || smalti_cpu::compile(func, &machine, launch))?;
                    let flags = machine.compiler_flags();
                    let loaded = timed(&mut times.toolchain, || compiler.load(&compiled.source, &flags))?;
                    times.cached = loaded.cached;
                    Code::Cpu(compiled, loaded.code)
                }
                Err(reason) => Code::Interpreted(Some(format!(
                    "{reason}, so kernels run on the interpreter, which is far slower. Install gcc or clang, or set CC"
                ))),
            },
            Target::Simulator { architecture, multiprocessors, seed } => {
                let chip = Chip::new(architecture, multiprocessors);
                let compiled = timed(&mut times.compiler, || smalti_gpu::compile(func, &chip, options, launch))?;
                let mut config = sim::Config::default();
                config.seed = seed;
                Code::Simulated(compiled, config)
            }
            Target::Cuda(ordinal) => {
                let gpu = Gpu::get(ordinal)?;
                let chip = gpu.chip()?;
                let compiled = timed(&mut times.compiler, || smalti_gpu::compile(func, &chip, options, launch))?;
                let ptx = timed(&mut times.compiler, || ptx::print(&compiled.kernel));
                let load = || cuda::Function::load(gpu, &compiled, &ptx, options.dependent_launch);
                let function = timed(&mut times.toolchain, load)?;
                Code::Cuda(compiled, function)
            }
        };
        Ok(Self { func: func.clone(), code, times })
    }

    pub(crate) fn admits(&self, launch: &dyn Launch) -> bool {
        match &self.code {
            Code::Interpreted(_) => true,
            Code::Cpu(compiled, _) => compiled.assumptions.admit(launch),
            Code::Simulated(compiled, _) | Code::Cuda(compiled, _) => compiled.assumptions.admit(launch),
        }
    }

    /// # Safety
    /// This is the kernel's variant for `launch`, which is as [`crate::Kernel::launch`] asks.
    pub unsafe fn run(&self, launch: &dyn Launch, stream: Stream) -> Result<()> {
        if within(launch.grid(), LARGEST_GRID)?.contains(&0) {
            return Ok(());
        }
        // SAFETY: the caller's promise, and each piece of machine code was made from the `Compiled` beside it.
        catch_panics(|| unsafe {
            match &self.code {
                Code::Interpreted(_) => {
                    smalti_ir::interpret(&self.func, launch).map_err(|fault| Error::Fault(fault.to_string()))
                }
                Code::Cpu(compiled, library) => {
                    smalti_cpu::run(library.entry, compiled, launch).map_err(|fault| Error::Fault(fault.to_string()))
                }
                Code::Simulated(compiled, config) => {
                    let grid = within(compiled.grid(launch), LARGEST_GPU_GRID)?;
                    let arguments: Vec<_> = compiled.arguments(launch).collect();
                    let buffers: Vec<_> =
                        pointer_arguments(&self.func).filter_map(|at| launch.allocation(at)).collect();
                    sim::run(&compiled.kernel, grid, &arguments, &buffers, config)
                        .map_err(|fault| Error::Fault(fault.to_string()))
                }
                Code::Cuda(compiled, function) => {
                    let grid = within(compiled.grid(launch), LARGEST_GPU_GRID)?;
                    function.launch(grid, compiled.arguments(launch), stream)
                }
            }
        })?
    }

    /// Whether [`Variant::run`] may ask a launch for its allocations.
    pub fn checks_bounds(&self) -> bool {
        matches!(self.code, Code::Interpreted(_) | Code::Simulated(..))
    }

    fn gpu_code(&self) -> Option<&smalti_gpu::Compiled> {
        match &self.code {
            Code::Simulated(compiled, _) | Code::Cuda(compiled, _) => Some(compiled),
            Code::Interpreted(_) | Code::Cpu(..) => None,
        }
    }

    /// The kernel's text at `stage`, if it passes through that on its target.
    pub fn listing(&self, stage: Stage) -> Option<String> {
        match (stage, &self.code) {
            (Stage::Tile, _) => Some(self.func.to_string()),
            (Stage::Thread, _) => Some(self.gpu_code()?.kernel.to_string()),
            (Stage::Ptx, _) => Some(ptx::print(&self.gpu_code()?.kernel)),
            (Stage::C, Code::Cpu(compiled, _)) => Some(compiled.source.clone()),
            (Stage::C, _) => None,
        }
    }

    /// The fast paths that the kernel missed, and why.
    pub fn remarks(&self) -> Vec<String> {
        self.gpu_code().iter().flat_map(|compiled| &compiled.remarks).map(ToString::to_string).collect()
    }

    /// How the work is laid out on a GPU.
    pub fn schedule(&self) -> Option<String> {
        Some(self.gpu_code()?.schedule.to_string())
    }

    /// Why the interpreter stands in for the CPU, if it does. The user should hear of it.
    pub fn fallback(&self) -> Option<&str> {
        match &self.code {
            Code::Interpreted(reason) => reason.as_deref(),
            _ => None,
        }
    }

    pub fn times(&self) -> Times {
        self.times
    }
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let outcome = work();
    *total += began.elapsed();
    outcome
}

fn within(grid: [u32; 3], largest: [u32; 3]) -> Result<[u32; 3]> {
    match (0..3).find(|&axis| grid[axis] > largest[axis]) {
        None => Ok(grid),
        Some(axis) => Err(Error::Launch(format!(
            "the grid has {} programs along axis {axis}, and this target takes at most {}{}",
            grid[axis],
            largest[axis],
            if largest[axis] < largest[0] { ": put the long side on axis 0" } else { "" }
        ))),
    }
}
