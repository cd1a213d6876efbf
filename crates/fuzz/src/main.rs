//! Long runs of the generator: `smalti-fuzz --seeds 0..10000`.

use std::ops::Range;
use std::process::ExitCode;

use clap::Parser;
use smalti_fuzz::{Failure, Family, Plan, check, generate, shrink};
use smalti_runtime::{Target, options_from_environment};

/// Runs random tile programs on each target and compares the results with the interpreter's.
#[derive(Parser)]
struct Arguments {
    /// One seed, or the seeds from A up to but not including B.
    #[arg(long, value_name = "A..B", default_value = "0..100", value_parser = parse_seeds)]
    seeds: Range<u64>,
    /// Only the seeds whose programs are of this kind.
    #[arg(long)]
    family: Option<Family>,
    /// Any of interp, cpu, sim:sm_80, sim:sm_89, sim:sm_90 and cuda [default: all that this machine has]
    #[arg(long, value_delimiter = ',')]
    targets: Vec<Target>,
    /// Try only this many pairs of a warp count and a stage count for each program.
    #[arg(long)]
    schedules: Option<usize>,
    /// Do not shrink and print the programs that fail.
    #[arg(long)]
    brief: bool,
    /// Print each program before running it.
    #[arg(long)]
    print: bool,
}

fn parse_seeds(text: &str) -> Result<Range<u64>, std::num::ParseIntError> {
    Ok(match text.split_once("..") {
        Some((start, end)) => start.parse()?..end.parse()?,
        None => text.parse().map(|seed: u64| seed..seed.saturating_add(1))?,
    })
}

fn report(seed: u64, failures: &[Failure]) {
    for failure in failures {
        println!("seed {seed} ({:?}) on {}: {}", Family::of(seed), failure.run, failure.problem);
    }
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let Arguments { seeds, family, mut targets, schedules, brief, print } = Arguments::parse();
    // No program runs twice, so none belongs in the user's cache.
    let cache = tempfile::tempdir()?;
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("SMALTI_CACHE_DIR", cache.path()) };
    if targets.is_empty() {
        targets = vec![Target::Cpu, Target::HOPPER];
        targets.extend(Target::best().ok().filter(|target| matches!(target, Target::Cuda(_))));
    }
    let names: Vec<_> = targets.iter().map(Target::to_string).collect();
    targets.retain(|&target| target != Target::Interpreter);
    let plan = Plan { targets, options: options_from_environment()?, schedules };
    let (mut ran, mut failed) = (0, 0);
    for seed in seeds.filter(|&seed| family.is_none_or(|family| Family::of(seed) == family)) {
        let mut program = generate(seed);
        if print {
            println!("{program}");
        }
        let failures = check(&program, &plan);
        report(seed, &failures);
        if !failures.is_empty() && !brief {
            if !failures.iter().any(|failure| failure.is_fatal) {
                shrink(&mut program, &plan);
                report(seed, &check(&program, &plan));
            }
            if smalti_runtime::catch_panics(|| smalti_opt::optimize(&mut program.func)).is_ok() {
                println!("// shrunk and optimised");
            }
            println!("{program}");
        }
        (ran, failed) = (ran + 1, failed + usize::from(!failures.is_empty()));
        if failures.iter().any(|failure| failure.is_fatal) {
            println!("stopping at seed {seed}, because the driver failed");
            break;
        }
        if ran % 100 == 0 {
            eprintln!("up to seed {seed}, {failed} of {ran} programs failed");
        }
    }
    println!("{failed} of {ran} programs failed on {}", names.join(", "));
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
