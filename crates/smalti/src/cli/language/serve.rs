//! `smalti serve`

use std::env::{self, VarError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use smalti_runtime::Target;
use smalti_serve::server::{Port, Server, Settings};

use super::{ModelFlags, load, note};
use crate::cli::Outcome;

const A_DAY: u64 = 24 * 60 * 60;

#[derive(Args)]
pub(in crate::cli) struct Request {
    /// A folder, or a name on Hugging Face's hub such as HuggingFaceTB/SmolLM2-135M-Instruct
    model: PathBuf,
    /// The address to listen on; 0.0.0.0 is all
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any that is free
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// What clients must send as their bearer token [default: $SMALTI_API_KEY, which other users cannot see]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// What requests call the model [default: MODEL]
    #[arg(long, value_name = "NAME")]
    served_name: Option<String>,
    /// The most of the likeliest tokens that a request may ask to see [default: 20]
    #[arg(long, value_name = "N")]
    max_logprobs: Option<usize>,
    /// The largest request [default: 8388608]
    #[arg(long, value_name = "BYTES")]
    max_body_bytes: Option<usize>,
    /// How long a client may take to send its headers, or its body, or to read, and may stay idle [default: 75]
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(1..=A_DAY))]
    read_seconds: Option<u64>,
    /// How long requests under way may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = 25, value_parser = value_parser!(u64).range(..=A_DAY))]
    drain_seconds: u64,
    #[command(flatten)]
    flags: ServingFlags,
}

/// How many sequences are kept, and where.
#[derive(Args)]
#[command(next_help_heading = "Batching")]
pub(super) struct ServingFlags {
    /// Run a replica on each of these, behind one queue, such as cuda:0,cuda:1
    #[arg(long, value_delimiter = ',', conflicts_with = "device")]
    devices: Vec<Target>,
    /// The most tokens of a prompt and its answer [default: the model's limit]
    #[arg(long, value_name = "TOKENS")]
    max_length: Option<u64>,
    /// What each replica's cache holds [default: what its batch can use, if there is room]
    #[arg(long, value_name = "TOKENS")]
    cache_tokens: Option<u64>,
    /// The most sequences that a replica runs at once [default: 128]
    #[arg(long, value_name = "SEQUENCES")]
    max_batch: Option<u64>,
    /// The most sequences that wait; further requests get 429 [default: 1024]
    #[arg(long, value_name = "SEQUENCES")]
    max_queue: Option<u64>,
    /// Keep sequences that start alike from sharing pages
    #[arg(long)]
    no_prefix_sharing: bool,
    #[command(flatten)]
    model_flags: ModelFlags,
}

impl ServingFlags {
    /// It accepts no connection until every kernel is compiled.
    pub(super) fn start(&self, model: &Path, port: Port, settings: Settings) -> Outcome<Server> {
        let mut options = self.model_flags.options()?;
        if !self.devices.is_empty() {
            options.devices = self.devices.clone();
        }
        (options.max_length, options.cache_tokens) = (self.max_length, self.cache_tokens);
        options.max_batch = self.max_batch.unwrap_or(options.max_batch);
        options.max_queue = self.max_queue.unwrap_or(options.max_queue);
        options.prefix_sharing = !self.no_prefix_sharing;

        let (folder, language) = self.model_flags.open(model)?;
        if let Some(obstacle) = language.chat_obstacle() {
            note(format_args!("{obstacle}, so chats will be refused unless --chat-template gives one"));
        }
        let start = Instant::now();
        let model = load(&folder, &options)?;
        let loaded = start.elapsed();
        note(format_args!("loaded in {:.1} s; compiling", loaded.as_secs_f64()));
        model.warm_up()?;
        note(format_args!("compiled in {:.1} s", (start.elapsed() - loaded).as_secs_f64()));
        Ok(Server::start(port, model, language, settings)?)
    }
}

pub(in crate::cli) fn serve(request: &Request) -> Outcome {
    let mut settings =
        Settings::new(request.served_name.clone().unwrap_or_else(|| request.model.display().to_string()));
    settings.api_key = api_key(request.api_key.as_deref())?;
    settings.max_logprobs = request.max_logprobs.unwrap_or(settings.max_logprobs);
    settings.max_body_bytes = request.max_body_bytes.unwrap_or(settings.max_body_bytes);
    settings.read_timeout = request.read_seconds.map_or(settings.read_timeout, Duration::from_secs);
    let is_open = settings.api_key.is_none();

    let server = request.flags.start(&request.model, Port::bind(&request.host, request.port)?, settings)?;
    let address = server.address();
    if is_open && !address.ip().is_loopback() {
        note("warning: there is no API key, so anyone who can reach this address can use the model");
    }
    let announce = || drop(writeln!(io::stdout(), "listening on http://{address}"));
    match server.run(Duration::from_secs(request.drain_seconds), announce)? {
        0 => note("stopped"),
        cut_off => note(format_args!("stopped, with {cut_off} of the requests unanswered")),
    }
    Ok(())
}

/// An empty key is most likely a variable that was meant to be set, and must not leave the server open.
pub(super) fn api_key(flag: Option<&str>) -> Outcome<Option<String>> {
    match flag.map_or_else(|| env::var("SMALTI_API_KEY"), |key| Ok(key.into())) {
        Err(VarError::NotPresent) => Ok(None),
        Ok(key) if !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(Some(key)),
        _ => Err("the API key must be printable ASCII without spaces, and not empty".into()),
    }
}
