//! Launches `attention.py`.

use std::f64::consts::LOG2_E;

use smalti_kernels::{Call, DType, Program, Tensor, program};

use super::{Biased, Kernels, Tuning, warps_for};
use crate::Result;
use crate::config::Config;
use crate::inputs::{Shape, Tensors};

static ROPE: Program = program!("attention.py", "rope");
static ATTENTION: Program = program!("attention.py", "attention");
static MERGE: Program = program!("attention.py", "merge");

const MOST_SPLITS: u64 = 32;

/// One layer's attention.
pub struct Paged<'a> {
    pub config: &'a Config,
    pub inputs: &'a Tensors,
    /// `[row, head, depth]`
    pub queries: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    pub window: Option<u64>,
}

/// A tile's lines, of which a token takes one for each head in a group; its keys; and its warps.
///
/// `singles` counts the runs if each is one token.
fn tiles(tuning: &Tuning, config: &Config, singles: Option<u64>) -> [u64; 3] {
    let group = config.group();
    match tuning.precision() {
        _ if tuning.is_cpu() && (singles.is_some() || tuning.deterministic) => [group, 64, 4],
        _ if tuning.is_cpu() => [group * (48 / group).max(1), 64, 4],
        Some(_) => [group.next_power_of_two().max(16), 32, 4],
        None if tuning.deterministic => [64, 64, 4],
        // Shared memory comes out of the L1 cache, and the kernels after this one keep that division, as the chip
        // never idles between them. Those of `single.py` need the cache for their loads in flight.
        None if singles == Some(1) => {
            [group.next_power_of_two().max(16), (4096 / config.depth.next_power_of_two()).min(64), 4]
        }
        None if singles.is_some() => [group.next_power_of_two().max(16), 64, 4],
        None if config.depth > 128 => [64, 64, 4],
        None => [128, 64, 8],
    }
}

/// The most tokens in a run.
pub fn run_length(tuning: &Tuning, config: &Config) -> u64 {
    tiles(tuning, config, None)[0] / config.group()
}

/// Into how many parts the keys of so many single tokens go, so that each processor has one.
pub fn splits(tuning: &Tuning, config: &Config, singles: u64) -> u64 {
    if tuning.deterministic { 1 } else { (tuning.processors / (singles * config.key_heads)).clamp(1, MOST_SPLITS) }
}

impl Kernels<'_> {
    pub fn rope(&self, paged: &Paged, qkv: &[Biased; 3], norms: &[Option<Tensor>; 2], angles: &Tensor) -> Result<()> {
        let config = paged.config;
        let heads = if self.tuning.is_cpu() { config.key_heads } else { 1 << config.key_heads.trailing_zeros().min(1) };
        let mut call = Call::over([paged.queries.shape()[0], config.key_heads / heads, 1])?;
        for (part, norm) in qkv.iter().zip([&norms[0], &norms[1], &None]) {
            call.tuple(3).array(&part.values).pointer(&part.bias).pointer(norm);
        }
        call.array(angles).pointer(&paged.inputs.slots).array(&paged.queries).array(&paged.keys).array(&paged.values);
        call.float(DType::FP32, config.epsilon).constants([config.group(), config.depth / 2, heads]);
        self.launch(&ROPE, call, warps_for(heads * config.group() * config.depth))
    }

    /// `room` is for the parts of a split, and for their weights.
    pub fn attend(&self, paged: &Paged, shape: Shape, room: &[Tensor; 2], out: &Tensor) -> Result<()> {
        let (&Config { heads, depth, .. }, Shape { singles, runs, .. }) = (paged.config, shape);
        self.attend_runs(paged, &paged.inputs.runs.narrowed(0, singles, runs), false, out, None)?;
        let (runs, splits) =
            (paged.inputs.runs.narrowed(0, 0, singles), splits(&self.tuning, paged.config, singles.max(1)));
        if splits == 1 {
            return self.attend_runs(paged, &runs, true, out, None);
        }
        let parts = Tensor::contiguous(room[0].address(), DType::FP32, &[singles, heads, splits, depth]);
        let logs = Tensor::contiguous(room[1].address(), DType::FP32, &[singles, heads, splits]);
        self.attend_runs(paged, &runs, true, &parts, Some(&logs))?;
        let (mut call, side) = (Call::over([singles, heads, 1])?, splits.next_power_of_two());
        call.array(&parts).array(&logs).array(out).size(splits, 1).constants([depth, side]);
        self.launch(&MERGE, call, warps_for(depth * side))
    }

    fn attend_runs(
        &self,
        paged: &Paged,
        runs: &Tensor,
        are_single: bool,
        out: &Tensor,
        logs: Option<&Tensor>,
    ) -> Result<()> {
        let (config, [lines, keys, warps]) =
            (paged.config, tiles(&self.tuning, paged.config, are_single.then_some(runs.shape()[0])));
        let mut call = Call::over([logs.map_or(1, |logs| logs.shape()[2]), config.key_heads, runs.shape()[0]])?;
        call.array(&paged.queries).array(&paged.keys).array(&paged.values).pointer(runs).pointer(&paged.inputs.tables);
        call.array(out).array(logs).float(DType::FP32, LOG2_E / (config.depth as f64).sqrt());
        call.constants([config.group(), config.depth]).constant(paged.window).constant(self.tuning.precision());
        call.constants([lines, keys]);
        self.launch(&ATTENTION, call, warps)
    }
}
