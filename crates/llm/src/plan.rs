//! Settles the options against a checkpoint and the devices' memory, before anything is allocated.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::path::Path;

use smalti_kernels::DType;
use smalti_runtime::{Architecture, Target, c_compiler};

use crate::arena::Arena;
use crate::checkpoint::{Checkpoint, read_text};
use crate::config::Config;
use crate::memory::{free_bytes, spell};
use crate::runner::Runner;
use crate::scratch::Scratch;
use crate::weights::{self, Transfer, Weights};
use crate::{Error, Model, Options, PAGE_TOKENS, Precision, Result};

/// Kept free on a GPU for machine code, graphs and the pieces of weights on their way.
const GPU_RESERVE: u64 = 1 << 30;
const HOST_RESERVE: u64 = 256 << 20;
/// A cache in host memory is no larger than this unasked, unless one sequence needs more.
const HOST_CACHE: u64 = 2 << 30;
/// A prompt is scored at least so many tokens at a time.
const LEAST_LOGIT_ROWS: u64 = 32;

/// What a model will take. It prints as a report.
pub struct Plan {
    config: Config,
    checkpoint: Checkpoint,
    options: Options,
    precision: Precision,
    weight_bytes: u64,
    stored_bytes: u64,
    max_length: u64,
    replicas: Vec<Sizes>,
}

/// All that is settled for one replica.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub target: Target,
    /// Of the operands of products, and of their results.
    pub activations: DType,
    pub cache: DType,
    pub fp8_activations: bool,
    pub deterministic: bool,
    pub max_batch: u64,
    pub step_tokens: u64,
    /// The most tokens of a step that get logits.
    pub logit_rows: u64,
    pub pages: u64,
    pub scratch_bytes: u64,
    free_bytes: Option<u64>,
}

impl Sizes {
    pub fn page_bytes(&self, config: &Config) -> u64 {
        let elements = 2 * config.layers.len() as u64 * config.key_heads * PAGE_TOKENS * config.depth;
        elements * u64::from(self.cache.bits() / 8)
    }
}

fn check(flag: &str, value: Option<u64>, range: RangeInclusive<u64>) -> Result<()> {
    match value.filter(|value| !range.contains(value)) {
        Some(value) => {
            Err(Error::Option(format!("{flag} must be from {} to {}, not {value}", range.start(), range.end())))
        }
        None => Ok(()),
    }
}

impl Plan {
    /// Reads `config.json` and the headers of the weights, and refuses a model that cannot fit.
    pub fn new(folder: &Path, options: &Options) -> Result<Self> {
        let config = Config::parse(&read_text(&folder.join("config.json"))?)?;
        check("the number of devices", Some(options.devices.len() as u64), 1..=64)?;
        check("--max-length", options.max_length, 1..=config.max_length)?;
        check("--cache-tokens", options.cache_tokens, 1..=1 << 30)?;
        check("--max-batch", Some(options.max_batch), 1..=1024)?;
        check("--step-tokens", options.step_tokens, 1..=32768)?;
        // A kernel falls back on the interpreter, but that would take minutes for each token.
        if options.devices.contains(&Target::Cpu) {
            c_compiler()
                .map_err(|reason| Error::Unsupported(format!("a model on the CPU needs gcc or clang: {reason}")))?;
        }
        let checkpoint = Checkpoint::open(folder)?;
        let norm = checkpoint.get("model.norm.weight", &[config.hidden])?;
        let table = checkpoint.get("model.embed_tokens.weight", &[config.vocabulary, config.hidden]).unwrap_or(norm);
        let precision = options.precision.unwrap_or(match table.element {
            _ if config.is_fp8 => Precision::Fp8,
            DType::FP32 => Precision::Fp32,
            _ => Precision::Bf16,
        });
        let mut arena = Arena::default();
        let (weights, transfers) = weights::lay_out(&config, &checkpoint, precision, &mut arena)?;
        let mut plan = Self {
            max_length: options.max_length.unwrap_or(config.max_length),
            config,
            checkpoint,
            options: options.clone(),
            precision,
            weight_bytes: arena.bytes,
            stored_bytes: transfers.iter().map(|transfer| transfer.source.values.bytes()).sum(),
            replicas: Vec::new(),
        };
        plan.replicas = options.devices.iter().map(|&target| plan.sizes(target, &weights)).collect::<Result<_>>()?;
        plan.max_length = plan.replicas.iter().map(|it| it.pages * PAGE_TOKENS).fold(plan.max_length, u64::min);
        Ok(plan)
    }

    fn sizes(&self, target: Target, weights: &Weights) -> Result<Sizes> {
        let (options, architecture) = (&self.options, target.chip()?.map(|chip| chip.architecture));
        let cache = if self.precision == Precision::Fp32 { DType::FP32 } else { DType::BF16 };
        let rounds = options.fp8_activations.unwrap_or(architecture == Some(Architecture::Sm90));
        let step_tokens =
            options.step_tokens.unwrap_or(if architecture.is_some() { 2048 } else { 256 }.max(options.max_batch));
        let is_on_host = |target: Target| !matches!(target, Target::Cuda(_));
        let sharers =
            options.devices.iter().filter(|&&other| other == target || is_on_host(other) && is_on_host(target));
        let sharers = sharers.count() as u64;
        let mut sizes = Sizes {
            target,
            // A CPU multiplies in float32 anyway.
            activations: if architecture.is_some() { cache } else { DType::FP32 },
            cache,
            fp8_activations: rounds && self.precision == Precision::Fp8,
            deterministic: options.deterministic,
            max_batch: options.max_batch.min(step_tokens),
            step_tokens,
            logit_rows: options.max_batch.max(LEAST_LOGIT_ROWS).min(step_tokens),
            pages: 0,
            scratch_bytes: 0,
            free_bytes: free_bytes(target)?.map(|bytes| bytes / sharers),
        };
        let mut arena = Arena::default();
        Scratch::lay_out(&self.config, weights, &sizes, &mut arena)?;
        sizes.scratch_bytes = arena.bytes;
        sizes.pages = self.pages(&sizes, is_on_host(target))?;
        Ok(sizes)
    }

    fn pages(&self, sizes: &Sizes, is_on_host: bool) -> Result<u64> {
        let (page_bytes, free) = (sizes.page_bytes(&self.config), sizes.free_bytes.unwrap_or(u64::MAX));
        let fixed = self.weight_bytes + sizes.scratch_bytes + if is_on_host { HOST_RESERVE } else { GPU_RESERVE };
        let (room, longest) = (free.saturating_sub(fixed) / page_bytes, self.max_length.div_ceil(PAGE_TOKENS));
        let pages = match self.options.cache_tokens {
            Some(tokens) => tokens.div_ceil(PAGE_TOKENS),
            None => {
                let share =
                    if is_on_host { (HOST_CACHE / page_bytes).max(longest).min(room / 2) } else { room * 9 / 10 };
                let least = if self.options.max_length.is_some() { longest } else { 1 };
                (sizes.max_batch * longest).min(share).min((1 << 30) / PAGE_TOKENS).max(least)
            }
        };
        if pages <= room {
            return Ok(pages);
        }
        let remedy = if room > 0 {
            let flag = if self.options.cache_tokens.is_some() { "--cache-tokens" } else { "--max-length" };
            format!("There is room for {} tokens: lower {flag} to that", room * PAGE_TOKENS)
        } else {
            self.remedy_for_weights(free.saturating_sub(fixed - self.weight_bytes + page_bytes))
        };
        Err(Error::Memory(format!(
            "the model does not fit {}, which has {} free for it: the weights take {}, a cache of {} tokens {}, and work {}. {remedy}",
            sizes.target,
            spell(free),
            spell(self.weight_bytes),
            pages * PAGE_TOKENS,
            spell(pages.saturating_mul(page_bytes)),
            spell(fixed - self.weight_bytes),
        )))
    }

    fn remedy_for_weights(&self, room: u64) -> String {
        let bytes_in = |precision| {
            let mut arena = Arena::default();
            weights::lay_out(&self.config, &self.checkpoint, precision, &mut arena).map_or(u64::MAX, |_| arena.bytes)
        };
        let smaller = [Precision::Bf16, Precision::Fp8, Precision::Int4].into_iter().map(|it| (it, bytes_in(it)));
        match smaller.into_iter().find(|&(_, bytes)| bytes <= room) {
            Some((precision, bytes)) => format!("With --precision {precision} the weights take {}", spell(bytes)),
            None => {
                "No precision fits: free some memory, lower --step-tokens, or use a larger device or a smaller model"
                    .into()
            }
        }
    }

    /// `progress` is told how many bytes of weights have been read, and of how many.
    pub fn load(self, progress: &mut dyn FnMut(u64, u64)) -> Result<Model> {
        let (mut done, all) = (0, self.stored_bytes * self.replicas.len() as u64);
        let mut advance = |bytes| {
            done += bytes;
            progress(done, all);
        };
        let runners = self.replicas.iter().map(|sizes| Runner::load(&self, *sizes, &mut advance));
        Model::start(runners.collect::<Result<_>>()?, &self.options, self.max_length, self.config.vocabulary)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn max_length(&self) -> u64 {
        self.max_length
    }

    pub(crate) fn weight_bytes(&self) -> u64 {
        self.weight_bytes
    }

    pub(crate) fn weights_at(&self, address: u64) -> Result<(Weights, Vec<Transfer>)> {
        weights::lay_out(&self.config, &self.checkpoint, self.precision, &mut Arena::at(address))
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { config, precision, max_length, .. } = self;
        write!(
            f,
            "{}, {} layers, {precision}, up to {max_length} tokens in a sequence",
            config.class,
            config.layers.len()
        )?;
        for sizes in &self.replicas {
            let cache = sizes.pages * sizes.page_bytes(config);
            write!(
                f,
                "\n{}: weights {}, cache {} for {} tokens, work {}; {} in all",
                sizes.target,
                spell(self.weight_bytes),
                spell(cache),
                sizes.pages * PAGE_TOKENS,
                spell(sizes.scratch_bytes),
                spell(self.weight_bytes + cache + sizes.scratch_bytes),
            )?;
            sizes.free_bytes.map_or(Ok(()), |free| write!(f, " of {} free", spell(free)))?;
        }
        Ok(())
    }
}
