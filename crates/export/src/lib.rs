//! Writes a kernel as a C header and source that launch it with the CUDA driver alone, or on the CPU with nothing else.
//!
//! The runtime compiles a variant when a launch needs one. Here all are compiled beforehand: `variants` makes a ladder
//! from the fastest to one that assumes nothing, `choice` spells the guards that pick among them, and `cuda` and `cpu`
//! spell the launch. The C that is the same for every kernel is in `c/`.

mod choice;
mod cpu;
mod cuda;
mod interface;
mod text;
mod variants;

use smalti_cpu::Vectors;
use smalti_front::DType;
use smalti_gpu::{Chip, Options};
use smalti_ir::Func;
use smalti_ir::launch::PlainLaunch;
use smalti_runtime::{Error, Kernel, Result, Target};

use self::interface::Interface;
pub use self::variants::Ladder;

const LONGEST_NAME: usize = 200;

pub enum Machine {
    Cuda(Chip),
    Cpu(Vectors),
}

pub struct Request {
    /// Starts the name of each C function, and names the files.
    pub name: String,
    /// Not yet optimised.
    pub func: Func,
    /// Of its parameters.
    pub types: Vec<DType>,
    pub machine: Machine,
    pub options: Options,
    /// The launch that the fastest variant is made for.
    pub sample: PlainLaunch,
}

pub struct Files {
    pub header: String,
    pub source: String,
    /// For the user: the variants, and the launches that have none.
    pub summary: String,
}

pub fn export(request: &Request) -> Result<Files> {
    check_name(&request.name)?;
    // This also checks the options and the IR.
    let kernel = Kernel::for_listing(request.func.clone(), Target::Cpu, request.options.clone())?;
    let interface = Interface::new(request, &kernel);
    let (body, summary) = match &request.machine {
        Machine::Cuda(Chip { architecture, .. }) if architecture.is_amd() => {
            return Err(Error::Setting(format!("--out writes C for NVIDIA GPUs and CPUs, not for {architecture}")));
        }
        Machine::Cuda(chip) => {
            let ladder = cuda_ladder(request, chip)?;
            let smalti_gpu::Compiled { schedule, remarks, .. } = &ladder.codes[0];
            let mut summary = format!("{}. The fastest:\n{}", ladder.summary(), schedule.to_string().trim_end());
            summary.extend(remarks.iter().map(|remark| format!("\n{remark}")));
            (cuda::source(request, chip, &interface, &ladder), summary)
        }
        &Machine::Cpu(vectors) => {
            let ladder = cpu::ladder(request, vectors)?;
            (cpu::source(request, vectors, &interface, &ladder), ladder.summary())
        }
    };
    Ok(Files { header: interface.header(), source: body + &interface.definitions(), summary })
}

/// The best launch that could come: everything is aligned, promised or not, since a guard will check.
pub fn sample_launch(func: &Func) -> PlainLaunch {
    let mut aligned = func.clone();
    aligned.params.iter_mut().for_each(|param| param.divisor = param.divisor.max(16));
    smalti_runtime::sample_launch(&aligned)
}

/// The variants that [`export`] writes for a GPU.
pub fn cuda_ladder(request: &Request, chip: &Chip) -> Result<Ladder<smalti_gpu::Compiled>> {
    variants::ladder(request.func.clone(), &request.sample, |func, sample| {
        Ok(smalti_gpu::compile(func, chip, &request.options, sample)?)
    })
}

fn check_name(name: &str) -> Result<()> {
    let is_identifier = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && name.starts_with(|first: char| !first.is_ascii_digit());
    if is_identifier && name.len() <= LONGEST_NAME && !name.to_lowercase().starts_with("smalti") {
        return Ok(());
    }
    Err(Error::Setting(format!(
        "{name:?} cannot name C functions: give --name up to {LONGEST_NAME} ASCII letters, digits and underscores, \
         starting with neither a digit nor `smalti`"
    )))
}
