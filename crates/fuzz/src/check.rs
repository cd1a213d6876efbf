//! Runs a program in every way, and compares each with the interpreter on the program as generated.

use smalti_ir::{Func, Inst, Loc, Op, Values};
use smalti_opt::facts::AxisFacts;
use smalti_runtime::{Error, Kernel, Options, Stream, Target, catch_panics};

use crate::program::Memory;
use crate::random::Random;
use crate::{Program, facts};

const WARPS: [u32; 5] = [1, 2, 4, 8, 16];
const STAGES: [u32; 4] = [1, 2, 3, 4];
/// The transformations that a run may switch off. Each uncovers the code that stands in for it.
const SWITCHES: [&str; 10] = [
    "warp-specialization",
    "tma",
    "in-flight",
    "persistence",
    "tma-store",
    "storers",
    "riders",
    "passes",
    "skew",
    "ping-pong",
];

/// Where to run each program, besides the interpreter.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub targets: Vec<Target>,
    /// What every run's options start from.
    pub options: Options,
    /// How many of the pairs of a warp count and a stage count to try on GPUs, if not all.
    pub schedules: Option<usize>,
}

/// A run that went wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The target and its settings.
    pub run: String,
    pub problem: String,
    /// The driver failed, after which its context may refuse everything.
    pub is_fatal: bool,
}

/// Checks the text form, the optimiser and the axis facts on a program, and then each target.
/// It gives the first failure of each target.
pub fn check(program: &Program, plan: &Plan) -> Vec<Failure> {
    let reference = match catch_panics(|| check_ir(program)).unwrap_or_else(|panic| Err(panic.to_string())) {
        Ok(reference) => reference,
        Err(problem) => return vec![Failure { run: Target::Interpreter.to_string(), problem, is_fatal: false }],
    };
    plan.targets.iter().filter_map(|&target| check_target(&reference, program, target, plan).err()).collect()
}

/// Takes out each store and atomic that a failure does not need, with the work that led only to it.
pub fn shrink(program: &mut Program, plan: &Plan) {
    for inst in program.func.insts_within(program.func.body) {
        if matches!(program.func[inst].op, Op::Store(_) | Op::Atomic { .. }) {
            let whole = program.func.clone();
            switch_off(&mut program.func, inst);
            if check(program, plan).is_empty() {
                program.func = whole;
            }
        }
    }
}

/// Makes an atomic a constant, and gives a store a false mask, for the optimiser to remove it.
fn switch_off(func: &mut Func, inst: Inst) {
    if let Op::Atomic { .. } = func[inst].op {
        (func[inst].op, func[inst].args) = (Op::Const(0), Values::new());
        return;
    }
    let (body, never) = (func.body, func.add_inst(Op::Const(0), &[], &[], Loc::default()));
    func[inst].args[1] = func.add_result(never, func.ty(func[inst].args[1]).clone());
    func[body].insts.insert(0, never);
}

fn check_target(reference: &Memory, program: &Program, target: Target, plan: &Plan) -> Result<(), Failure> {
    let (random, splits) = (Random::new(!program.seed), Random::new(program.seed << 32));
    let count = if target == Target::Cpu { 1 } else { plan.schedules.unwrap_or(usize::MAX) };
    let mut schedules: Vec<_> = WARPS.iter().flat_map(|&warps| STAGES.map(|stages| (warps, stages))).collect();
    schedules = random.permutation(schedules.len()).into_iter().map(|at| schedules[at]).collect();
    // Most launches use 4 or 8 warps, so a short plan should try one of those.
    let usual = schedules.iter().position(|(warps, _)| matches!(warps, 4 | 8));
    schedules.swap(0, usual.unwrap_or(0));
    schedules.into_iter().take(count).try_for_each(|(warps, stages)| {
        let mut options = plan.options.clone();
        (options.warps, options.stages) = (warps, stages);
        options.split = splits.pick(&[1, 1, 1, 1, 1, 2, 3, 4, 8]);
        let (options, settings) = vary(&random, options);
        let (target, name) = match target {
            // With so few multiprocessors, a persistent block takes several tiles.
            Target::Simulator { architecture, .. } => {
                let (multiprocessors, seed) = (random.within(1..=3) * options.cluster.min(2), random.bits() % 1000);
                let name = format!("{target} ({settings}, {multiprocessors} SMs, order {seed})");
                (Target::Simulator { architecture, multiprocessors, seed }, name)
            }
            Target::Cuda(_) => (target, format!("{target} ({settings})")),
            _ => (target, target.to_string()),
        };
        let failure = |problem, is_fatal| Failure { run: name.clone(), problem, is_fatal };
        match run(program, target, options) {
            Ok(memory) => memory.compare(reference).map_err(|difference| failure(difference, false)),
            Err(error) => Err(failure(error.to_string(), matches!(error, Error::Driver { .. }))),
        }
    })
}

/// Sometimes asks for clusters, and sometimes switches transformations off. Also describes the options.
fn vary(random: &Random, mut options: Options) -> (Options, String) {
    let mut settings = format!("{} warps, {} stages, K in {}", options.warps, options.stages, options.split);
    if random.percent(35) {
        options.cluster = 2;
        settings += ", clusters of 2";
    }
    if options.disabled == Options::default().disabled && random.percent(35) {
        let list = [(); 2].map(|()| random.pick(&SWITCHES)).join(",");
        options.disabled = list.parse().expect("these are the names of transformations");
        settings += &format!(", without {list}");
    }
    (options, settings)
}

fn run(program: &Program, target: Target, options: Options) -> Result<Memory<'_>, Error> {
    let (kernel, memory) = (Kernel::new(program.func.clone(), target, options)?, Memory::new(program));
    // SAFETY: the reference run showed that the program stays within these host allocations.
    unsafe {
        match target {
            Target::Cuda(_) => kernel.launch_on_copies(&memory.launch)?,
            _ => kernel.launch(&memory.launch, Stream::default())?,
        };
    }
    Ok(memory)
}

/// Gives the memory after the reference run.
fn check_ir(program: &Program) -> Result<Memory<'_>, String> {
    let reference = interpret(program, &program.func).map_err(|error| format!("as generated: {error}"))?;
    let text = format!("{:#}", program.func);
    let mut func = smalti_ir::parse(&text).map_err(|error| format!("parsing: {error}"))?;
    if format!("{func:#}") != text {
        return Err("the text form does not round-trip".into());
    }
    smalti_opt::optimize(&mut func);
    let outcome = interpret(program, &func).and_then(|memory| memory.compare(&reference));
    outcome.map_err(|error| format!("optimised: {error}"))?;
    Ok(reference)
}

fn interpret<'a>(program: &'a Program, func: &Func) -> Result<Memory<'a>, String> {
    smalti_ir::verify(func).map_err(|error| error.to_string())?;
    let (memory, facts) = (Memory::new(program), AxisFacts::within_grid(func, program.grid));
    let mut verdict = Ok(());
    let mut watch = |value, elements: &[u64]| {
        if verdict.is_ok() {
            verdict = facts::check(func, &facts, value, elements);
        }
    };
    // SAFETY: the allocations are `memory`'s buffers, and generated programs make no pointers of their own.
    unsafe { smalti_ir::trace(func, &memory.launch, &mut watch) }.map_err(|error| error.to_string())?;
    verdict.map(|()| memory)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::generate;

    #[test]
    fn a_program_that_loses_its_stores_is_caught() {
        for seed in 0..16 {
            let program = generate(seed);
            let mut broken = program.func.clone();
            for inst in broken.insts_within(broken.body) {
                if let Op::Store(_) = broken[inst].op {
                    switch_off(&mut broken, inst);
                }
            }
            let [right, wrong] = [&program.func, &broken].map(|func| interpret(&program, func).unwrap());
            assert!(wrong.compare(&right).is_err(), "seed {seed}");
        }
    }
}
