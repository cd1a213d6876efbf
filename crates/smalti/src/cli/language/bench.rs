//! `smalti bench serve`

use std::io::{self, Write};
use std::path::PathBuf;

use clap::{Parser, value_parser};
use smalti_serve::bench::{Bench, Figures, Load, Spread};
use smalti_serve::server::{Port, Settings};

use super::serve::{ServingFlags, api_key};
use crate::cli::Outcome;

/// Time a server of language models at several levels of concurrency
#[derive(Parser)]
#[command(name = "smalti bench serve")]
pub(in crate::cli) struct Request {
    /// A folder or a name on the hub, to be served on loopback for as long as this takes
    #[arg(required_unless_present = "url")]
    model: Option<PathBuf>,
    /// A server that is running, such as http://127.0.0.1:8000
    #[arg(long, conflicts_with_all = [
        "model", "ModelFlags", "devices", "max_length", "cache_tokens", "max_batch", "max_queue", "no_prefix_sharing"
    ])]
    url: Option<String>,
    /// That server's key [default: $SMALTI_API_KEY]
    #[arg(long, value_name = "KEY", conflicts_with = "model")]
    api_key: Option<String>,
    /// How many clients ask at once
    #[arg(long, value_delimiter = ',', default_value = "1,8,64", value_parser = value_parser!(u32).range(1..=4096))]
    concurrency: Vec<u32>,
    /// The length of each prompt, which is random
    #[arg(long, value_name = "TOKENS", default_value_t = 128, value_parser = value_parser!(u32).range(1..=1 << 20))]
    prompt_tokens: u32,
    /// The length of each answer
    #[arg(long, value_name = "TOKENS", default_value_t = 128, value_parser = value_parser!(u32).range(1..=1 << 20))]
    max_tokens: u32,
    /// How many at each level, but at least one for each client [default: 4 for each client]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    requests: Option<u32>,
    /// Print a line of JSON for each level
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ServingFlags,
}

pub(in crate::cli) fn bench(request: &Request) -> Outcome {
    let start = |model| request.flags.start(model, Port::bind("127.0.0.1", 0)?, Settings::new("model".into()));
    let server = request.model.as_deref().map(start).transpose()?;
    let bench = match &server {
        Some(server) => Bench::connect(&format!("http://{}", server.address()), None)?,
        None => Bench::connect(request.url.as_deref().unwrap_or_default(), api_key(request.api_key.as_deref())?)?,
    };
    let (prompt_tokens, max_tokens) = (request.prompt_tokens as usize, request.max_tokens as usize);
    // Whatever a server does only once is not timed.
    bench.measure(Load { concurrency: 1, requests: 1, prompt_tokens, max_tokens: max_tokens.min(4) })?;

    let mut out = io::stdout();
    if !request.json {
        writeln!(
            out,
            "{prompt_tokens} tokens in and {max_tokens} out; times in ms, as the median and the 99th percentile"
        )?;
        writeln!(out, "clients  requests  tokens/s  {:>19}  {:>19}", "to the first token", "between tokens")?;
    }
    for concurrency in request.concurrency.iter().map(|&clients| clients as usize) {
        let requests = request.requests.map_or(4 * concurrency, |requests| concurrency.max(requests as usize));
        let figures = bench.measure(Load { concurrency, requests, prompt_tokens, max_tokens })?;
        writeln!(out, "{}", if request.json { figures.json() } else { row(&figures) })?;
    }
    Ok(())
}

fn row(figures: &Figures) -> String {
    let cell =
        |spread: Option<Spread>| spread.map_or("-".into(), |Spread { median, p99 }| format!("{median:.2} {p99:9.2}"));
    let (Load { concurrency, requests, .. }, speed) = (figures.load, figures.tokens_per_second());
    let (first, between) = (cell(figures.first_token), cell(figures.between_tokens));
    format!("{concurrency:7}  {requests:8}  {speed:8.1}  {first:>19}  {between:>19}")
}
