//! `smalti compile`.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use smalti_cpu::Vectors;
use smalti_export::Machine;
use smalti_ir::launch::PlainLaunch;
use smalti_ir::{Func, Scalar};
use smalti_runtime::{Kernel, Stage, Target, options_from_environment, sample_launch};

use super::{Outcome, export};

#[derive(Args)]
pub struct Request {
    /// A Python file; it is read, not run
    file: PathBuf,
    /// The function to compile; may be left out if the file has only one
    kernel: Option<String>,
    /// A type or a constant for each parameter: "x=*bf16:16, n=i32, eps=fp32, BLOCK=1024" (:16 is a known divisor)
    #[arg(long, short, default_value = "")]
    signature: String,
    /// What to print; the default is the last form that the kernel takes
    #[arg(long, short, value_enum)]
    emit: Option<Form>,
    /// Print nothing, and write a C header and source that launch the kernel into this folder
    #[arg(long, short, value_name = "DIR", conflicts_with = "emit")]
    out: Option<PathBuf>,
    /// What the files and the C functions of --out are called; the default is the kernel's name
    #[arg(long, requires = "out")]
    name: Option<String>,
    /// sm_80 (A100, and any later card), sm_89, sm_90, gfx90a, gfx942, cpu (this one), cpu:avx512, cpu:avx2 or cpu:portable
    #[arg(long, default_value = "sm_90", value_parser = Arch::parse)]
    arch: Arch,
    /// Of the GPU; the default is 132. Another number costs only speed
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1024))]
    multiprocessors: Option<u32>,
    #[arg(long, default_value_t = 4)]
    num_warps: u32,
    #[arg(long, default_value_t = 3)]
    num_stages: u32,
    /// With 2, blocks run in clusters of two where they can
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=2))]
    num_ctas: u32,
    /// This many blocks share each program's loop of dots
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=8))]
    split_k_ctas: u32,
    /// Check the kernel's assertions
    #[arg(long)]
    debug: bool,
    /// Compile for programmatic dependent launch
    #[arg(long)]
    launch_pdl: bool,
    /// Never fuse a multiplication into an addition
    #[arg(long)]
    no_fp_fusion: bool,
    /// The grid of the launch to compile for
    #[arg(long, value_delimiter = ',', default_value = "1024", value_name = "X[,Y[,Z]]")]
    grid: Vec<u32>,
    /// Arguments of the launch to compile for; other integers are 4096 (in a listing, 4095 with no divisor) and floats 1
    #[arg(long, value_delimiter = ',', value_name = "NAME=NUMBER,...")]
    values: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Form {
    Tile,
    Thread,
    Ptx,
    C,
}

#[derive(Clone, Copy)]
enum Arch {
    /// As its simulator.
    Gpu(Target),
    Cpu(Vectors),
}

impl Arch {
    fn parse(name: &str) -> Result<Self, &'static str> {
        Ok(match name {
            "cpu" => Self::Cpu(smalti_cpu::Options::host().vectors),
            "cpu:avx512" => Self::Cpu(Vectors::Avx512),
            "cpu:avx2" => Self::Cpu(Vectors::Avx2),
            "cpu:portable" => Self::Cpu(Vectors::Portable),
            _ => Self::Gpu(format!("sim:{name}").parse().map_err(|_| "unknown target; --help lists them")?),
        })
    }
}

/// The listing goes to standard output; the schedule and the remarks go to standard error.
pub fn compile(request: &Request) -> Outcome {
    let file = request.file.to_string_lossy();
    let source = fs::read_to_string(&request.file).map_err(|error| format!("cannot read {file}: {error}"))?;
    let name = request.kernel.as_deref().map_or_else(|| only_kernel(&source), Ok)?;
    let signature = smalti_front::parse_signature(&request.signature)?;
    let front = smalti_front::Options { debug: request.debug, warps: Some(request.num_warps), ..Default::default() };
    let func = smalti_front::compile_module_with(&file, &source, name, &signature, front)?;
    let launch = launch_of(&func, request)?;

    let mut options = options_from_environment()?;
    (options.warps, options.stages) = (request.num_warps, request.num_stages.max(1));
    (options.cluster, options.split) = (request.num_ctas, request.split_k_ctas);
    (options.dependent_launch, options.fuse_multiply_add) = (request.launch_pdl, !request.no_fp_fusion);
    let (mut target, vectors) = match request.arch {
        Arch::Gpu(target) => (target, smalti_cpu::Options::host().vectors),
        Arch::Cpu(vectors) => (Target::Cpu, vectors),
    };
    if let (Target::Simulator { multiprocessors, .. }, Some(count)) = (&mut target, request.multiprocessors) {
        *multiprocessors = count;
    }
    if let Some(folder) = &request.out {
        let (name, types) = (request.name.as_deref().unwrap_or(name).into(), export::types(&func, &signature));
        let machine = target.chip()?.map_or(Machine::Cpu(vectors), Machine::Cuda);
        return export::write(&smalti_export::Request { name, func, types, machine, options, sample: launch }, folder);
    }

    let has_ptx = target != Target::Cpu && !target.is_amd();
    let form = request.emit.unwrap_or(if has_ptx { Form::Ptx } else { Form::C });
    let prepare = if has_ptx && !matches!(form, Form::C) { Kernel::for_listing } else { Kernel::new };
    let kernel = prepare(func, target, options)?;
    let stage = match form {
        Form::Tile => return print(&kernel.func().to_string()),
        Form::C if target.is_amd() => Stage::C,
        Form::C => {
            let machine = smalti_cpu::Options { vectors, fuse_multiply_add: !request.no_fp_fusion };
            return print(&smalti_cpu::compile(kernel.func(), &machine, &launch)?.source);
        }
        _ if target == Target::Cpu => return Err("for a CPU there is only --emit tile and --emit c".into()),
        Form::Thread => Stage::Thread,
        Form::Ptx if has_ptx => Stage::Ptx,
        Form::Ptx => return Err("for AMD's cards there is no PTX: use --emit c".into()),
    };
    let variant = kernel.variant(&launch)?;
    print(&variant.listing(stage).unwrap_or_default())?;
    for note in variant.schedule().into_iter().chain(variant.remarks()) {
        writeln!(io::stderr(), "{}", note.trim_end())?;
    }
    Ok(())
}

fn print(listing: &str) -> Outcome {
    Ok(writeln!(io::stdout(), "{}", listing.trim_end())?)
}

fn only_kernel(source: &str) -> Outcome<&str> {
    let (mut kernels, mut decorated) = (Vec::new(), false);
    for line in source.lines() {
        decorated |= line.starts_with('@') && line.contains("jit");
        if let Some(rest) = line.strip_prefix("def ")
            && std::mem::take(&mut decorated)
        {
            kernels.extend(rest.split('(').next().map(str::trim));
        }
    }
    match kernels[..] {
        [kernel] => Ok(kernel),
        [] => Err("the file has no @jit function at its top level".into()),
        _ => Err(format!("name the kernel after the file: one of {}", kernels.join(", ")).into()),
    }
}

/// Code is always made for a launch.
fn launch_of(func: &Func, request: &Request) -> Outcome<PlainLaunch> {
    let sample = if request.out.is_some() { smalti_export::sample_launch } else { sample_launch };
    let mut launch = PlainLaunch { grid: [1; 3], ..sample(func) };
    launch.grid.get_mut(..request.grid.len()).ok_or("a grid has at most three axes")?.copy_from_slice(&request.grid);
    for given in &request.values {
        let (name, text) = given.split_once('=').ok_or_else(|| format!("--values takes NAME=NUMBER, not `{given}`"))?;
        let (name, text) = (name.trim(), text.trim());
        let index = func.params.iter().position(|param| param.name == name);
        let index = index.ok_or_else(|| format!("`{name}` is not a run-time argument of `{}`", func.name))?;
        let (ty, divisor) = (func.ty(func[func.body].params[index]).elem, func.params[index].divisor);
        let suits = |value: &i64| ty.is_int() && fits(ty, *value) && value % i64::from(divisor) == 0;
        let bits = match ty.is_float() {
            true => text.parse().ok().map(|value| ty.from_f64(value)),
            false => text.parse().ok().filter(suits).map(|value| ty.truncate(value as u64)),
        };
        launch.arguments[index] =
            bits.ok_or_else(|| format!("`{text}` is no value for `{name}`, which is {ty}:{divisor}"))?;
    }
    Ok(launch)
}

/// The IR's integers have no sign, so either reading will do.
fn fits(ty: Scalar, value: i64) -> bool {
    ty.signed(value as u64) == value || ty.truncate(value as u64) == value as u64
}
