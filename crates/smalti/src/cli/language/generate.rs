//! `smalti generate`

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;

use clap::Args;
use smalti_serve::llm::{PAGE_TOKENS, Sampling};
use smalti_serve::{Chat, Generated, Language, Prompt, StopStrings, random_seed};

use super::{ModelFlags, load, note};
use crate::cli::Outcome;

const DEFAULT_MAX_TOKENS: usize = 1024;

#[derive(Args)]
pub(in crate::cli) struct Request {
    /// A folder, or a name on Hugging Face's hub such as HuggingFaceTB/SmolLM2-135M-Instruct
    model: PathBuf,
    /// What to answer; - reads it from standard input
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "chat_template", "template_variable"])]
    raw: bool,
    /// A variable of the chat template, such as enable_thinking=false; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    template_variable: Vec<String>,
    /// The longest answer [default: 1024, or what the model has room for]
    #[arg(long, value_name = "TOKENS")]
    max_tokens: Option<u32>,
    /// 0 takes the likeliest token
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// Draw from the likeliest tokens that have this share of the probability
    #[arg(long, default_value_t = 1.0)]
    top_p: f32,
    /// Draw from so many of the likeliest tokens; 0 is all
    #[arg(long, default_value_t = 0)]
    top_k: u32,
    /// Makes the draws repeatable [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    #[command(flatten)]
    flags: ModelFlags,
}

pub(in crate::cli) fn generate(request: &Request) -> Outcome {
    let (stops, mut options) = (StopStrings::new(request.stop.clone())?, request.flags.options()?);
    let (folder, language) = request.flags.open(&request.model)?;
    let prompt = prompt(request, &language)?;
    let (prompt_tokens, given) = (prompt.tokens.len(), request.max_tokens.map(|tokens| tokens as usize));
    if prompt_tokens == 0 {
        return Err("the prompt is empty".into());
    }
    let length = prompt_tokens + given.unwrap_or(DEFAULT_MAX_TOKENS);
    (options.max_batch, options.cache_tokens) = (1, Some((length as u64).next_multiple_of(PAGE_TOKENS)));
    // So a length that the model cannot reach is refused before the weights are read.
    options.max_length = options.max_length.or(given.map(|_| length as u64));
    let in_our_terms = |message: String| {
        let ours = "the prompt's length plus --max-tokens";
        let message = message.replace("--cache-tokens", ours);
        if options.max_length == Some(length as u64) { message.replace("--max-length", ours) } else { message }
    };
    let model = load(&folder, &options).map_err(|error| in_our_terms(error.to_string()))?;
    let max_tokens = given.unwrap_or(DEFAULT_MAX_TOKENS.min(model.max_length().saturating_sub(prompt_tokens)).max(1));

    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.top_p, sampling.top_k) = (request.temperature, request.top_p, request.top_k);
    sampling.seed = request.seed.unwrap_or_else(random_seed);
    let (mut out, mut written) = (io::stdout().lock(), Ok(()));
    let generated =
        smalti_serve::generate((&model, &language), prompt, Some(max_tokens), sampling, stops, &mut |text| {
            written = out.write_all(text.as_bytes()).and_then(|()| out.flush());
            if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
    written.and_then(|()| writeln!(out))?;
    note(summary(prompt_tokens, &generated));
    Ok(())
}

fn prompt(request: &Request, language: &Language) -> Outcome<Prompt> {
    let text = if request.prompt == "-" { io::read_to_string(io::stdin())? } else { request.prompt.clone() };
    if request.raw {
        return Ok(language.prompt(&text, true, usize::MAX)?);
    }
    if let Some(obstacle) = language.chat_obstacle() {
        return Err(format!("{obstacle}: continue the text with --raw, or give a template with --chat-template").into());
    }
    let system = request.system.as_deref().map(|system| ("system", system));
    let mut chat = Chat::new(system.into_iter().chain([("user", text.as_str())]));
    for variable in &request.template_variable {
        let (name, value) = variable.split_once('=').ok_or("--template-variable takes NAME=VALUE")?;
        chat.set(name, value);
    }
    Ok(language.chat(&chat, usize::MAX)?)
}

fn summary(prompt_tokens: usize, generated: &Generated) -> String {
    let Generated { tokens, is_cut_short, first_token, last_token } = *generated;
    let mut line = format!("{prompt_tokens} tokens read and {tokens} written");
    if is_cut_short {
        line += ", which is the limit";
    }
    if tokens > 0 {
        line += &format!("; the first after {:.2} s", first_token.as_secs_f64());
    }
    if tokens > 1 {
        line += &format!(", then {:.1} a second", (tokens - 1) as f64 / (last_token - first_token).as_secs_f64());
    }
    line
}
