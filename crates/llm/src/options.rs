//! The choices that are made when a model is loaded.

use std::fmt::{self, Display};
use std::str::FromStr;

use smalti_runtime::Target;

/// How the layers' weights are kept and multiplied. Norms, sums and the residual stream are float32 in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Nothing is rounded below float32. Weights that the checkpoint has in 16 bits stay so, as widening is exact.
    Fp32,
    /// Weights and the cache are bfloat16.
    Bf16,
    /// As `Bf16`, but the layers' weights are E4M3 with a scale for each block of 128 by 128.
    Fp8,
    /// As `Bf16`, but the layers' weights have 4 bits, with a scale and an offset for each 64 of a row.
    Int4,
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let all = [Self::Fp32, Self::Bf16, Self::Fp8, Self::Int4];
        let found = all.into_iter().find(|precision| precision.to_string() == name);
        found.ok_or_else(|| format!("unknown precision `{name}`: use fp32, bf16, fp8 or int4"))
    }
}

impl Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fp32 => "fp32",
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Int4 => "int4",
        })
    }
}

/// The messages of errors name these by their flags, such as `--cache-tokens`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// A replica runs on each.
    pub devices: Vec<Target>,
    /// `None` follows the checkpoint: FP8 or float32 if it is that, and otherwise bfloat16.
    pub precision: Option<Precision>,
    /// Whether FP8 weights meet inputs that are rounded to FP8 too. `None` does so on Hopper, where it is faster.
    pub fp8_activations: Option<bool>,
    /// The most tokens of a prompt and its answer. `None` is the model's own limit.
    pub max_length: Option<u64>,
    /// What each replica's cache holds. `None` is as much as `max_batch` sequences can use, if there is room.
    pub cache_tokens: Option<u64>,
    /// The most sequences that a replica runs at once.
    pub max_batch: u64,
    /// The most tokens in one step. A longer prompt goes in chunks. `None` suits the device.
    pub step_tokens: Option<u64>,
    /// The requests that may wait, beyond `max_batch` for each replica.
    pub max_queue: u64,
    /// Whether sequences that start alike share pages.
    pub prefix_sharing: bool,
    /// Whether a sequence's logits have the same bits whatever runs beside it and however it is cut into steps.
    pub deterministic: bool,
}

impl Options {
    pub fn new(devices: Vec<Target>) -> Self {
        Self {
            devices,
            precision: None,
            fp8_activations: None,
            max_length: None,
            cache_tokens: None,
            max_batch: 128,
            step_tokens: None,
            max_queue: 1024,
            prefix_sharing: true,
            deterministic: false,
        }
    }
}
