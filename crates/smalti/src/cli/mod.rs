//! The command line, for the `smalti` binary and for `python -m smalti`.

mod compile;
mod export;
#[cfg(feature = "serve")]
mod language;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use clap::{Parser, Subcommand};
use smalti_runtime::{Cache, Gpu, catch_panics};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// A compiler for Triton kernels, for Hopper GPUs and for CPUs.
#[derive(Parser)]
#[command(name = "smalti", version)]
enum Action {
    /// Run a Python program with `triton` meaning smalti, in its child processes too
    #[command(
        override_usage = "smalti run [OPTIONS] FILE [ARGUMENTS]...\n       smalti run [OPTIONS] -m MODULE [ARGUMENTS]..."
    )]
    Run {
        /// Report accesses outside a tensor, offsets that overflow and races between programs; needs no GPU
        #[arg(long)]
        sanitize: bool,
        /// Let a sanitized kernel reach all of the storage that a view is part of
        #[arg(long, requires = "sanitize")]
        whole_storage: bool,
        /// What to pass to Python
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run a Python program, and say what each of its kernels got from the compiler and why it is no faster
    #[command(disable_help_flag = true)]
    Explain {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Print a kernel's tile IR, thread IR, PTX or C, or write C that launches it; needs no GPU
    Compile(compile::Request),
    /// Compare an operator with a float64 reference
    #[command(disable_help_flag = true)]
    Check {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Time an operator or the FP8 GEMMs beside their peers, or with `bench serve` a language model's server
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Make an engine of an ONNX model
    #[command(disable_help_flag = true)]
    Build {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run an engine or an ONNX model on arrays from .npy or .npz files
    #[command(disable_help_flag = true)]
    Infer {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Answer one prompt with a language model
    #[cfg(feature = "serve")]
    Generate(language::generate::Request),
    /// Serve a language model over OpenAI's API
    #[cfg(feature = "serve")]
    Serve(language::serve::Request),
    /// The rest of `bench` is in Python, so its arguments are parsed apart.
    #[cfg(feature = "serve")]
    #[command(skip)]
    BenchServe(language::bench::Request),
    /// List what kernels can run on
    Devices,
    /// Show or clear the disk cache of machine code
    Cache {
        #[command(subcommand)]
        action: Option<CacheAction>,
    },
}

#[derive(Subcommand)]
enum CacheAction {
    /// Remove every entry
    Clear,
}

/// Takes the arguments after the program's name, and the interpreter for `run`. Returns the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>, python: &OsStr) -> u8 {
    let action = match parse(Vec::from_iter(arguments)) {
        Ok(action) => action,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let outcome = catch_panics(|| match action {
        Action::Run { sanitize: true, whole_storage, arguments } => {
            run(python, &["smalti._inspect", "sanitize", if whole_storage { "storage" } else { "tensor" }], &arguments)
        }
        Action::Run { arguments, .. } => run(python, &["smalti._run"], &arguments),
        Action::Explain { arguments } => run(python, &["smalti._inspect", "explain"], &arguments),
        Action::Check { arguments } => run(python, &["smalti._measure", "check"], &arguments),
        Action::Bench { arguments } => run(python, &["smalti._measure", "bench"], &arguments),
        Action::Build { arguments } => run(python, &["smalti._engine", "build"], &arguments),
        Action::Infer { arguments } => run(python, &["smalti._engine", "infer"], &arguments),
        Action::Compile(request) => compile::compile(&request),
        #[cfg(feature = "serve")]
        Action::Generate(request) => language::generate::generate(&request),
        #[cfg(feature = "serve")]
        Action::Serve(request) => language::serve::serve(&request),
        #[cfg(feature = "serve")]
        Action::BenchServe(request) => language::bench::bench(&request),
        Action::Devices => devices(),
        Action::Cache { action } => cache(action),
    });
    let Err(error) = outcome.unwrap_or_else(|panic| Err(panic.into())) else { return 0 };
    // A reader such as `head` has seen all that it wants.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return 0;
    }
    let message = error.to_string();
    let _ = writeln!(io::stderr(), "error: {}", message.strip_prefix("error: ").unwrap_or(&message));
    1
}

fn parse(arguments: Vec<OsString>) -> Result<Action, clap::Error> {
    let named = |name: &str, arguments: &[OsString]| [&[name.into()], arguments].concat();
    #[cfg(feature = "serve")]
    if let Some(arguments) = arguments.strip_prefix(&["bench".into(), "serve".into()]) {
        return Parser::try_parse_from(named("smalti bench serve", arguments)).map(Action::BenchServe);
    }
    Action::try_parse_from(named("smalti", &arguments))
}

fn run(python: &OsStr, module: &[&str], arguments: &[OsString]) -> Outcome {
    let error = Command::new(python).arg("-m").args(module).args(arguments).exec();
    Err(format!("cannot start {}: {error}", python.display()).into())
}

fn devices() -> Outcome {
    let mut out = io::stdout().lock();
    match Gpu::count() {
        Ok(count) => {
            for ordinal in 0..count {
                let gpu = Gpu::get(ordinal)?;
                let (processor, platform) = (gpu.processor(), if gpu.is_amd() { "HIP" } else { "CUDA" });
                let Gpu { name, multiprocessors, memory_bytes, driver_version, .. } = gpu;
                writeln!(
                    out,
                    "cuda:{ordinal:<5} {name}, {processor}, {multiprocessors} multiprocessors, {} GiB, {platform} {}.{}{}",
                    memory_bytes >> 30,
                    driver_version / 1000,
                    driver_version % 1000 / 10,
                    if gpu.is_supported() { "" } else { " (not supported)" }
                )?;
            }
        }
        Err(reason) => writeln!(out, "cuda       {reason}")?,
    }
    let compiler = smalti_runtime::c_compiler().unwrap_or_else(|reason| format!("{reason}: the interpreter stands in"));
    let (threads, vectors) = (smalti_cpu::threads(), smalti_cpu::Options::host().vectors);
    writeln!(out, "cpu        {threads} threads, {vectors:?} vectors, {compiler}")?;
    writeln!(out, "interp     the reference interpreter")?;
    Ok(writeln!(out, "sim:sm_90  a simulated Hopper GPU that checks for races; also sm_80, sm_89, gfx90a, gfx942")?)
}

fn cache(action: Option<CacheAction>) -> Outcome {
    let Some(cache) = Cache::from_environment() else { return Ok(writeln!(io::stdout(), "the cache is off")?) };
    let (usage, verb) = match action {
        Some(CacheAction::Clear) => (cache.clear(), "removed "),
        None => (cache.usage(), ""),
    };
    let folder = cache.folder().display();
    let usage = usage.map_err(|error| format!("{folder}: {error}"))?;
    Ok(writeln!(io::stdout(), "{folder}: {verb}{} entries, {:.1} MB", usage.entries, usage.bytes as f64 / 1e6)?)
}
