//! The frequencies of rotary position embeddings, with each kind of scaling.

use std::f64::consts::TAU;

use crate::config::{Fields, required, wrong};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct Rope {
    /// In radians for each position, one for each pair of a head.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosines and the sines.
    pub magnitude: f64,
    /// The longest sequence that they serve.
    pub reach: u64,
}

impl Rope {
    /// Older files have `rope_theta` beside `rope_scaling`, and newer ones have both in `rope_parameters`.
    pub fn parse(config: Fields, depth: u64, length: u64) -> Result<Self> {
        let (none, older) = (Default::default(), config.object("rope_scaling")?.filter(|it| !it.0.is_empty()));
        let own = older.or(config.object("rope_parameters")?).unwrap_or(Fields(&none));
        let either = |name| Ok::<_, Error>(own.number(name)?.or(config.number(name)?));
        if either("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
            return Err(Error::Unsupported("a partial_rotary_factor other than 1 is not supported".into()));
        }
        if own.0.values().any(|value| value.is_object()) {
            return Err(Error::Unsupported("RoPE parameters that differ between layers are not supported".into()));
        }
        let base = either("rope_theta")?.unwrap_or(10000.0);
        let original = either("original_max_position_embeddings")?.unwrap_or(length as f64);
        let given = |name| required(name, own.number(name)?);
        // Rounded as transformers does, since an ulp of a frequency grows with the position.
        let plain = |pair: u64| 1.0 / (base.powf(f64::from((2 * pair) as f32 / depth as f32)) as f32);
        // `kept` gives the share of a pair's frequency that is not slowed by `factor`.
        let blended = |factor: f64, kept: &dyn Fn(u64, f64) -> f64| {
            let each = (0..depth / 2).map(|pair| (f64::from(plain(pair)), pair));
            let each = each.map(|(frequency, pair)| (frequency, kept(pair, frequency).clamp(0.0, 1.0)));
            Vec::from_iter(each.map(|(frequency, kept)| (frequency * (kept + (1.0 - kept) / factor)) as f32))
        };
        let (mut magnitude, mut reach) = (1.0, length);
        let frequencies = match own.text("rope_type")?.or(own.text("type")?).unwrap_or("default") {
            // Dynamic scaling starts past `length`, where the keys in a cache would no longer fit the frequencies.
            "default" | "dynamic" => blended(1.0, &|_, _| 1.0),
            "linear" => blended(given("factor")?, &|_, _| 0.0),
            "llama3" => {
                let (low, high) = (given("low_freq_factor")?, given("high_freq_factor")?);
                blended(given("factor")?, &|_, frequency| (original * frequency / TAU - low) / (high - low))
            }
            "yarn" => {
                let factor = own.number("factor")?.unwrap_or(length as f64 / original);
                let (first, last) = yarn_ramp(own, base, original, depth as f64)?;
                (magnitude, reach) =
                    (yarn_magnitude(own, factor)?, length.max((original * factor) as u64).min(1 << 24));
                blended(factor, &|pair, _| 1.0 - (pair as f64 - first) / (last - first))
            }
            other => {
                return Err(Error::Unsupported(format!(
                    "RoPE scaling of the type {other:.80} is not supported; these are: linear, dynamic, llama3, yarn"
                )));
            }
        };
        if !frequencies.iter().all(|frequency| frequency.is_finite()) {
            return Err(wrong("the parameters of RoPE give no finite frequencies".into()));
        }
        Ok(Self { frequencies, magnitude, reach })
    }
}

fn nonzero(fields: Fields, name: &str) -> Result<Option<f64>> {
    Ok(fields.number(name)?.filter(|&number| number != 0.0))
}

/// The pairs between which YaRN goes from keeping a frequency to slowing it.
fn yarn_ramp(fields: Fields, base: f64, original: f64, depth: f64) -> Result<(f64, f64)> {
    let pair_that_turns = |times: f64| depth / 2.0 * (original / (times * TAU)).log(base);
    let mut first = pair_that_turns(nonzero(fields, "beta_fast")?.unwrap_or(32.0));
    let mut last = pair_that_turns(nonzero(fields, "beta_slow")?.unwrap_or(1.0));
    if fields.flag("truncate")?.unwrap_or(true) {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(depth - 1.0));
    Ok((first, if first == last { last + 0.001 } else { last }))
}

fn yarn_magnitude(fields: Fields, factor: f64) -> Result<f64> {
    let grown = |rate: f64| 1.0 + 0.1 * rate * factor.max(1.0).ln();
    let rates = nonzero(fields, "mscale")?.zip(nonzero(fields, "mscale_all_dim")?);
    Ok(fields.number("attention_factor")?.unwrap_or(rates.map_or(grown(1.0), |(own, all)| grown(own) / grown(all))))
}
