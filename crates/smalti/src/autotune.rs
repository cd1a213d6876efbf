//! Chooses among a kernel's configurations by timing them.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smalti_runtime::{Backup, Cache, Gpu, Stopwatch, Target, Variant};

use crate::argument::Value;
use crate::kernel::bind::{Bound, MOST_NESTING, deeper};
use crate::kernel::memo::Memo;
use crate::kernel::token::Token;
use crate::{Argument, Config, Device, Error, ErrorKind, Grid, Kernel, Result};

/// The first round warms up, and is not counted.
const LEAST_ROUNDS: usize = 4;
const MOST_ROUNDS: usize = 200;

/// A kernel with several configurations, which launches the fastest for each key.
///
/// A key is the device, the type of each array, and the values of the `tl.constexpr` arguments and of those that are
/// named as keys. At its first launch the configurations are timed, and the arrays still end as one launch would leave
/// them. The choice is kept in the disk cache, so other processes need not time again.
///
/// A configuration is skipped if its tiles do not fit or a `static_assert` fails. The first that compiles is taken
/// untimed on the interpreter and the simulator, and also, for that launch alone, while a graph is captured or if
/// there is no memory to save the arrays in.
///
/// ```
/// use smalti::{Autotuner, Config, Device, Kernel, args};
///
/// let source = "
/// import triton
/// import triton.language as tl
///
/// @triton.jit
/// def increment(x, n, BLOCK: tl.constexpr):
///     i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
///     tl.store(x + i, tl.load(x + i, mask=i < n) + 1, mask=i < n)
/// ";
/// let configs = [64, 1024].map(|block| Config::new().constant("BLOCK", block));
/// let tuner = Autotuner::new(&Kernel::from_source(source, "increment")?, configs, &["n"])?;
///
/// let (device, n) = (Device::best()?, 5000);
/// let x = device.zeros::<i32>(n)?;
/// let grid = |config: &Config| Ok(n.div_ceil(config.size("BLOCK")?));
/// // SAFETY: in any configuration, the kernel touches the `n` elements of `x`.
/// let chosen = unsafe { tuner.launch(device, grid, args![&x, n])? };
/// println!("the best block has {} elements", chosen.size("BLOCK")?);
/// assert_eq!(x.to_vec()?, vec![1; n]);
/// # Ok::<(), smalti::Error>(())
/// ```
pub struct Autotuner {
    candidates: Vec<(Config, Kernel)>,
    /// By argument.
    is_key: Vec<bool>,
    budget: Duration,
    /// Positions among the candidates.
    choices: Memo<usize>,
}

/// A candidate that has compiled for the launch at hand.
struct Trial<'a> {
    candidate: usize,
    bound: Bound,
    kernel: &'a smalti_runtime::Kernel,
    variant: &'a Arc<Variant>,
}

impl Autotuner {
    /// All `configs` set the same constants, which launches leave out. `keys` names arguments that are no arrays.
    pub fn new(kernel: &Kernel, configs: impl IntoIterator<Item = Config>, keys: &[&str]) -> Result<Self> {
        let candidates = configs.into_iter().map(|config| kernel.with_config(&config).map(|kernel| (config, kernel)));
        let candidates = candidates.collect::<Result<Vec<_>>>()?;
        let Some((_, first)) = candidates.first() else { return Err(Error::argument("there is no configuration")) };
        if candidates.iter().any(|(_, other)| other.open != first.open) {
            return Err(Error::argument("the configurations must all set the same constants"));
        }
        let parameters = || first.open.iter().map(|(parameter, _)| parameter);
        if let Some(key) = keys.iter().find(|key| parameters().all(|parameter| parameter.name != **key)) {
            return Err(Error::argument(format!("the key `{key}` is not an argument of `{}`", kernel.name())));
        }
        let is_key = parameters().map(|it| it.is_constexpr || keys.contains(&it.name.as_str())).collect();
        Ok(Self { candidates, is_key, budget: Duration::from_millis(100), choices: Memo::new() })
    }

    /// For about how long each configuration is timed. The default is 100 ms, and each runs at least four times.
    #[must_use]
    pub fn with_budget(self, budget: Duration) -> Self {
        Self { budget, ..self }
    }

    /// Launches the best configuration, and returns it. `grid` gives the grid for a configuration.
    ///
    /// # Safety
    /// As for [`Kernel::launch`], with every configuration. While it times, it saves and restores all of each buffer
    /// that the kernel may write, so nothing else uses any part of those. Memory that is reached through addresses
    /// stored in an array is not restored.
    pub unsafe fn launch<G: Into<Grid>>(
        &self,
        device: Device,
        grid: impl Fn(&Config) -> Result<G>,
        arguments: &[Argument<'_>],
    ) -> Result<&Config> {
        let grid = |config: &Config| grid(config).map(Into::into);
        let mut key = Bound::new(device, [0; 3]);
        self.describe(arguments, &mut key)?;
        let choice = match self.choices.get(&key.tokens) {
            Some(&choice) => choice,
            // SAFETY: the caller's promise.
            None => unsafe { self.choose(device, &grid, arguments, &key.tokens) }?,
        };
        let (config, kernel) = &self.candidates[choice];
        // SAFETY: the caller's promise.
        match unsafe { kernel.launch(device, grid(config)?, arguments) } {
            // The choice was made for other arguments with the same key.
            Err(error) if is_unfit(&error) => {
                let Trial { candidate, bound, variant, .. } = self.trials(device, &grid, arguments, 1)?.remove(0);
                // SAFETY: the variant is the launch's, and the rest is the caller's promise.
                unsafe { variant.run(&bound, device.stream) }?;
                Ok(&self.candidates[candidate].0)
            }
            outcome => outcome.map(|()| config),
        }
    }

    fn describe(&self, arguments: &[Argument], key: &mut Bound) -> Result<()> {
        let kernel = &self.candidates[0].1;
        kernel.check_count(arguments.len())?;
        for (((parameter, _), &is_key), argument) in kernel.open.iter().zip(&self.is_key).zip(arguments) {
            let outcome = add_to_key(key, &argument.0, is_key, MOST_NESTING);
            outcome.map_err(|why| kernel.wrong_argument(&parameter.name, &why))?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Autotuner::launch`].
    #[cold]
    unsafe fn choose(
        &self,
        device: Device,
        grid: &dyn Fn(&Config) -> Result<Grid>,
        arguments: &[Argument],
        key: &[Token],
    ) -> Result<usize> {
        let first_that_fits = || self.trials(device, grid, arguments, 1).map(|trials| trials[0].candidate);
        if !device.is_gpu() && device.target != Target::Cpu || self.candidates.len() == 1 {
            return Ok(*self.choices.insert(key, first_that_fits()?));
        }
        let (cache, name) = (Cache::from_environment(), self.name_on_disk(device, key)?);
        let recalled = cache.as_ref().and_then(|cache| cache.recall(&name)?.parse().ok());
        if let Some(choice) = recalled.filter(|&choice| choice < self.candidates.len()) {
            return Ok(*self.choices.insert(key, choice));
        }
        if let Target::Cuda(ordinal) = device.target
            // SAFETY: the stream is the device's.
            && unsafe { Gpu::get(ordinal)?.is_capturing(device.stream) }?
        {
            return first_that_fits();
        }
        let trials = self.trials(device, grid, arguments, usize::MAX)?;
        let written = trials.iter().flat_map(|Trial { bound, kernel, .. }| {
            bound.pointers.iter().filter(|pointer| kernel.writes(pointer.index)).map(|it| it.allocation.clone())
        });
        // SAFETY: the arguments lend these allocations, and none that is written is read-only.
        let Ok(backup) = (unsafe { Backup::new(device.target, written) }) else { return Ok(trials[0].candidate) };
        // SAFETY: the caller's promise, and the stream is the device's.
        let (fastest, restored) = unsafe { (self.race(device, &trials, &backup), backup.restore(device.stream)) };
        let choice = fastest?;
        restored?;
        cache.inspect(|cache| cache.remember(&name, &choice.to_string()));
        Ok(*self.choices.insert(key, choice))
    }

    fn name_on_disk(&self, device: Device, key: &[Token]) -> Result<String> {
        let model = match device.target {
            Target::Cuda(ordinal) => Gpu::get(ordinal)?.name.clone(),
            Target::Cpu => format!("{:?}", smalti_cpu::Options::host().vectors),
            other => format!("{:?}", other.chip()?),
        };
        let kernels: Vec<_> = self.candidates.iter().map(|(_, kernel)| kernel.identity()).collect();
        let version = concat!("smalti-rust-", env!("CARGO_PKG_VERSION"));
        Ok(format!("{:?}", (version, model, device.processors()?, kernels, &self.is_key, &key[1..])))
    }

    /// The first candidates that compile: at least one, and at most `most`.
    fn trials(
        &self,
        device: Device,
        grid: &dyn Fn(&Config) -> Result<Grid>,
        arguments: &[Argument],
        most: usize,
    ) -> Result<Vec<Trial<'_>>> {
        let (mut trials, mut refusal) = (Vec::new(), None);
        for (candidate, (config, kernel)) in self.candidates.iter().enumerate() {
            let mut bound = Bound::new(device, grid(config)?.sizes()?);
            match kernel.prepare(device.target, arguments, &mut bound) {
                Ok((kernel, variant)) => trials.push(Trial { candidate, bound, kernel, variant }),
                Err(error) if is_unfit(&error) => refusal = Some(error),
                Err(error) => return Err(error),
            }
            if trials.len() == most {
                break;
            }
        }
        refusal.filter(|_| trials.is_empty()).map_or(Ok(trials), Err)
    }

    /// The candidate with the least median time. They take turns, so that a change of clock or load meets all alike.
    ///
    /// # Safety
    /// As for [`Autotuner::launch`].
    unsafe fn race(&self, device: Device, trials: &[Trial], backup: &Backup) -> Result<usize> {
        let stopwatch = if let Target::Cuda(ordinal) = device.target { Some(Stopwatch::new(ordinal)?) } else { None };
        // SAFETY: each variant is its launch's, the stream is the device's, and the rest is the caller's promise.
        let time = |trial: &Trial| unsafe {
            backup.restore(device.stream)?;
            let run = || trial.variant.run(&trial.bound, device.stream);
            let Some(stopwatch) = &stopwatch else {
                device.target.synchronize()?;
                let began = Instant::now();
                return run().and_then(|()| device.target.synchronize()).map(|()| began.elapsed());
            };
            stopwatch.time(device.stream, run)
        };
        let (began, budget) = (Instant::now(), self.budget.saturating_mul(trials.len() as u32));
        let mut times = vec![Vec::new(); trials.len()];
        for _ in (0..MOST_ROUNDS).take_while(|&round| round < LEAST_ROUNDS || began.elapsed() < budget) {
            for (trial, times) in trials.iter().zip(&mut times) {
                times.push(time(trial)?);
            }
        }
        let medians = times.iter_mut().map(|times| {
            let counted = &mut times[1..];
            *counted.select_nth_unstable(counted.len() / 2).1
        });
        Ok(medians.zip(trials).min_by_key(|&(median, _)| median).map_or(0, |(_, trial)| trial.candidate))
    }
}

fn add_to_key(key: &mut Bound, value: &Value, is_key: bool, nesting: u32) -> Result<(), String> {
    match value {
        Value::Array(array) => key.tokens.push(Token::Type(array.dtype.inner())),
        Value::Descriptor(tensor, ..) => key.tokens.push(Token::Type(tensor.dtype().inner())),
        Value::Tuple(items) => items.iter().try_for_each(|it| add_to_key(key, &it.0, is_key, deeper(nesting)?))?,
        _ if is_key => key.constant(value, nesting)?,
        _ => {}
    }
    Ok(())
}

fn is_unfit(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OutOfResources | ErrorKind::StaticAssertion)
}

impl fmt::Debug for Autotuner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Autotuner({} configurations of {})", self.candidates.len(), self.candidates[0].1.name())
    }
}
