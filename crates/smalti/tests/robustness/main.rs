//! No source text makes the compiler panic or hang.

mod limits;
mod mutate;
mod mutations;

use smalti_ir::launch::PlainLaunch;
use smalti_ir::{Func, Scalar};
use smalti_runtime::{Architecture, Error, Kernel, Options, Stage, Target, catch_panics};

const AMPERE: Target = Target::Simulator { architecture: Architecture::Sm80, multiprocessors: 108, seed: 0 };

/// Takes a kernel through every stage short of machine code. A refusal is the inner error, and a bug the outer.
fn compile_everywhere(source: &str, kernel: &str, signature: &str) -> Result<Result<(), String>, String> {
    let outcome = catch_panics(|| {
        let mut func = match smalti_front::compile_source(source, kernel, signature) {
            Ok(func) => func,
            Err(diagnostic) => return vec![Err(Error::Setting(diagnostic.to_string()))],
        };
        let mut outcomes = vec![generate_code(func.clone(), Target::HOPPER), generate_code(func.clone(), AMPERE)];
        smalti_opt::widen::widen(&mut func);
        outcomes.push(smalti_ir::verify(&func).map_err(|error| Error::Internal(format!("once widened: {error}"))));
        outcomes
    });
    let errors = outcome.map_err(|panic| panic.to_string())?.into_iter().filter_map(Result::err);
    let (bugs, refusals): (Vec<_>, Vec<_>) = errors.map(|error| error.to_string()).partition(|text| is_bug(text));
    bugs.into_iter().next().map_or(Ok(refusals.into_iter().next().map_or(Ok(()), Err)), Err)
}

fn is_bug(message: &str) -> bool {
    message.contains("internal error")
}

fn generate_code(func: Func, target: Target) -> Result<(), Error> {
    let launch = sample_launch(&func);
    // Inline PTX is expanded for one target, and passed through for the other.
    let prepare = if target == AMPERE { Kernel::for_listing } else { Kernel::new };
    let kernel = prepare(func, target, Options::default())?;
    let c =
        (target == Target::HOPPER).then(|| smalti_cpu::compile(kernel.func(), &smalti_cpu::Options::host(), &launch));
    kernel.variant(&launch)?.listing(Stage::Ptx);
    Ok(c.transpose().map(drop)?)
}

/// Small arrays far apart, and sizes that 16 divides.
fn sample_launch(func: &Func) -> PlainLaunch {
    let mut launch = PlainLaunch { grid: [4, 2, 1], ..PlainLaunch::default() };
    for (index, &param) in (1..).zip(&func[func.body].params) {
        let (ty, start) = (func.ty(param).elem, index << 40);
        launch.arguments.push(if ty == Scalar::Ptr { start } else { ty.truncate(512) });
        launch.allocations.push((ty == Scalar::Ptr).then(|| start..start + (1 << 24)));
    }
    launch
}
