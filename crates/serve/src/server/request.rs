//! A request's body to a job. This may take long, so it runs off the threads that answer.

use axum::http::StatusCode;
use serde_json::{Value, json};
use smalti_llm::{Refusal, Sampling, Token};

use super::Service;
use super::fault::{Fault, excerpt};
use super::fields::{self, Fields};
use crate::{Chat, Prompt, StopStrings, random_seed};

/// Of one request: its prompts times `n`.
const MOST_SEQUENCES: usize = 256;
/// In `logit_bias`, and in `stop_token_ids`.
const MOST_LISTED_TOKENS: usize = 1024;
/// In a body. Each takes many times its text in memory and time.
const MOST_VALUES: usize = 1 << 20;
/// OpenAI's, for a completion. A chat has none.
const DEFAULT_MAX_TOKENS: usize = 16;
/// They label a request for its sender's records, and change no answer.
const LABELS: [&str; 5] = ["user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Completion,
    Chat,
}

pub(super) struct Job {
    pub route: Route,
    pub inputs: Vec<Input>,
    /// For each input.
    pub choices: usize,
    pub sampling: Sampling,
    /// Whether the client chose the seed.
    pub is_seeded: bool,
    pub stops: StopStrings,
    pub stop_tokens: Vec<Token>,
    pub logprobs: Option<usize>,
    pub echo: bool,
    pub stream: bool,
    pub streams_usage: bool,
    pub shows_special: bool,
    pub shows_token_ids: bool,
    pub spells_tokens_as_ids: bool,
}

pub(super) struct Input {
    pub prompt: Prompt,
    /// As the client gave it, if it is to be echoed.
    pub text: Option<String>,
    pub max_tokens: Option<usize>,
}

/// A prompt before it is tokenised, which waits until all else is known to be right.
enum Source {
    Text { text: String, framed: bool },
    Tokens(Vec<Token>),
    Chat(Chat),
}

pub(super) fn read(service: &Service, route: Route, body: &[u8]) -> Result<Job, Fault> {
    let malformed = |reason: String| Fault::new(StatusCode::BAD_REQUEST, "invalid_json", reason);
    if separators(body) >= MOST_VALUES {
        let message = format!("the body has more than {MOST_VALUES} values");
        return Err(Fault::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message));
    }
    let mut fields = match serde_json::from_slice(body) {
        Ok(Value::Object(fields)) => Fields::of_body(fields),
        Ok(_) => return Err(malformed("the body must be a JSON object".into())),
        Err(error) => return Err(malformed(format!("the body is not valid JSON: {error}"))),
    };
    if let Some(name) = fields.text("model")? {
        check_model(service, &name)?;
    }
    let mut job = common(service, route, &mut fields)?;
    let (lengths, most_logprobs) = (0..=u32::MAX as usize, service.settings.max_logprobs);
    let mut max_tokens = fields.count("max_tokens", lengths.clone())?;
    let sources = match route {
        Route::Completion => {
            job.echo = fields.flag("echo")?.unwrap_or(false);
            job.logprobs = fields.count("logprobs", 0..=most_logprobs)?;
            fields.only("suffix", &[json!("")])?;
            fields.only("best_of", &[json!(job.choices)])?;
            prompts(&mut fields)?
        }
        Route::Chat => {
            max_tokens = fields.count("max_completion_tokens", lengths)?.or(max_tokens);
            job.logprobs = match (fields.flag("logprobs")?, fields.count("top_logprobs", 0..=most_logprobs)?) {
                (Some(true), top) => Some(top.unwrap_or(0)),
                (_, None | Some(0)) => None,
                _ => return Err(Fault::invalid("top_logprobs", "needs logprobs to be true")),
            };
            vec![Source::Chat(chat(&mut fields)?)]
        }
    };
    fields.finish()?;

    let sequences = sources.len() * job.choices;
    if sequences > MOST_SEQUENCES {
        return Err(Fault::invalid(
            "n",
            format!("times the number of prompts is {sequences}, which is over {MOST_SEQUENCES}"),
        ));
    }
    for source in sources {
        job.inputs.push(input(service, &job, source, max_tokens)?);
    }
    Ok(job)
}

/// The commas and opening brackets outside strings. Every value but the outermost follows one.
fn separators(json: &[u8]) -> usize {
    let (mut count, mut is_quoted, mut is_escaped) = (0, false, false);
    for &byte in json {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => is_quoted = !is_quoted,
            b',' | b'[' | b'{' if !is_quoted => count += 1,
            _ => {}
        }
    }
    count
}

pub(super) fn check_model(service: &Service, name: &str) -> Result<(), Fault> {
    let served = &service.settings.name;
    if name == served {
        return Ok(());
    }
    let message = format!("the model `{}` does not exist: this server has `{served}`", excerpt(name));
    Err(Fault::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model"))
}

fn input(service: &Service, job: &Job, source: Source, max_tokens: Option<usize>) -> Result<Input, Fault> {
    let (language, limit) = (&service.language, service.model.max_length());
    let field = if job.route == Route::Chat { "messages" } else { "prompt" };
    let blame = |error: crate::Error| Fault::from(error).about(field);
    let (prompt, text) = match source {
        Source::Text { text, framed } => (language.prompt(&text, framed, limit).map_err(blame)?, Some(text)),
        Source::Tokens(tokens) => (Prompt::of_tokens(tokens), None),
        Source::Chat(chat) => (language.chat(&chat, limit).map_err(blame)?, None),
    };
    let length = prompt.tokens.len();
    if length == 0 {
        return Err(Fault::invalid(field, "must have at least one token"));
    }
    // The model checks this too, but only after the prompt is copied for each choice.
    if length > limit {
        let reason = format!("the prompt has {length} tokens, and a sequence may have at most {limit}");
        return Err(blame(Refusal::TooLong(reason).into()));
    }
    let default = (job.route == Route::Completion).then(|| DEFAULT_MAX_TOKENS.min(limit - length).max(1));
    Ok(Input { prompt, text: text.filter(|_| job.echo), max_tokens: max_tokens.or(default) })
}

/// What both routes take.
fn common(service: &Service, route: Route, fields: &mut Fields) -> Result<Job, Fault> {
    let stops = fields.read("stop", "a string or a list of strings", |stop| match stop {
        Value::String(one) => Some(vec![one]),
        many => fields::list(many, fields::text),
    })?;
    let vocabulary = service.model.vocabulary();
    let expected = format!("a list of at most {MOST_LISTED_TOKENS} token ids below {vocabulary}");
    let is_valid =
        |ids: &Vec<Token>| ids.len() <= MOST_LISTED_TOKENS && ids.iter().all(|&id| (id as usize) < vocabulary);
    let stop_tokens = fields.read("stop_token_ids", &expected, |ids| fields::tokens(ids).filter(is_valid))?;
    let mut stop_tokens = stop_tokens.unwrap_or_default();
    if fields.flag("ignore_eos")? != Some(true) {
        stop_tokens.extend(service.language.end_tokens_of(&service.model));
    }

    let (stream, mut streams_usage) = (fields.flag("stream")?.unwrap_or(false), false);
    if let Some(options) = fields.take("stream_options") {
        if !stream {
            return Err(Fault::invalid("stream_options", "needs stream to be true"));
        }
        let mut options = Fields::nested("stream_options", options)?;
        streams_usage = options.flag("include_usage")?.unwrap_or(false);
        options.only("include_obfuscation", &[json!(false)])?;
        options.only("continuous_usage_stats", &[json!(false)])?;
        options.finish()?;
    }

    fields.only("response_format", &[json!({"type": "text"})])?;
    for label in LABELS {
        fields.take(label);
    }
    let seed = |seed: Value| seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
    let seed = fields.read("seed", "an integer of 64 bits", seed)?;
    Ok(Job {
        route,
        inputs: Vec::new(),
        choices: fields.count("n", 1..=MOST_SEQUENCES)?.unwrap_or(1),
        sampling: sampling(fields, seed.unwrap_or_else(random_seed))?,
        is_seeded: seed.is_some(),
        stops: StopStrings::new(stops.unwrap_or_default()).map_err(|error| Fault::from(error).about("stop"))?,
        stop_tokens,
        logprobs: None,
        echo: false,
        stream,
        streams_usage,
        shows_special: fields.flag("skip_special_tokens")? == Some(false),
        shows_token_ids: fields.flag("return_token_ids")?.unwrap_or(false),
        spells_tokens_as_ids: fields.flag("return_tokens_as_token_ids")?.unwrap_or(false),
    })
}

fn sampling(fields: &mut Fields, seed: u64) -> Result<Sampling, Fault> {
    let mut sampling = Sampling::default();
    sampling.temperature = fields.number("temperature", 0.0..=100.0)?.unwrap_or(1.0);
    sampling.top_p = fields.number("top_p", 0.0..=1.0)?.unwrap_or(1.0);
    sampling.min_p = fields.number("min_p", 0.0..=1.0)?.unwrap_or(0.0);
    sampling.presence_penalty = fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0);
    sampling.frequency_penalty = fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0);
    sampling.repetition_penalty = fields.number("repetition_penalty", 0.01..=100.0)?.unwrap_or(1.0);
    let top_k = |k: Value| if k == -1 { Some(0) } else { u32::try_from(k.as_u64()?).ok() };
    sampling.top_k = fields.read("top_k", "a positive integer, or 0 or -1 for all tokens", top_k)?.unwrap_or(0);
    if sampling.top_p == 0.0 {
        // OpenAI keeps the likeliest token however small the share.
        (sampling.top_p, sampling.top_k) = (1.0, 1);
    }
    sampling.seed = seed;

    let expected = format!("an object of at most {MOST_LISTED_TOKENS} token ids, each with a number from -100 to 100");
    let entry = |(token, bias): (&String, &Value)| {
        Some((token.parse().ok()?, bias.as_f64().filter(|bias| bias.abs() <= 100.0)? as f32))
    };
    let bias = |all: Value| all.as_object().filter(|all| all.len() <= MOST_LISTED_TOKENS)?.iter().map(entry).collect();
    sampling.bias = fields.read("logit_bias", &expected, bias)?.unwrap_or_default();
    Ok(sampling)
}

fn prompts(fields: &mut Fields) -> Result<Vec<Source>, Fault> {
    let framed = fields.flag("add_special_tokens")?.unwrap_or(true);
    let one = |prompt: Value| match prompt {
        Value::String(text) => Some(Source::Text { text, framed }),
        tokens => fields::tokens(tokens).map(Source::Tokens),
    };
    let all = |prompt: Value| match prompt.get(0) {
        Some(Value::String(_) | Value::Array(_)) => fields::list(prompt, one),
        _ => one(prompt).map(|only| vec![only]),
    };
    let sources = fields.read("prompt", "a string, a list of token ids, or a list of either", all)?;
    sources.ok_or_else(|| Fault::invalid("prompt", "is required"))
}

fn chat(fields: &mut Fields) -> Result<Chat, Fault> {
    for name in ["tools", "functions"] {
        fields.only(name, &[json!([])])?;
    }
    // With no tools, these all mean the same.
    for name in ["tool_choice", "function_call"] {
        fields.only(name, &[json!("none"), json!("auto")])?;
    }
    fields.flag("parallel_tool_calls")?;
    fields.only("modalities", &[json!(["text"])])?;
    fields.only("store", &[json!(false)])?;

    let object = |value| if let Value::Object(object) = value { Some(object) } else { None };
    let mut variables = fields.read("chat_template_kwargs", "an object", object)?.unwrap_or_default();
    if variables.contains_key("messages") {
        return Err(Fault::invalid("chat_template_kwargs", "cannot set messages"));
    }
    if let Some(add) = fields.flag("add_generation_prompt")? {
        variables.insert("add_generation_prompt".into(), add.into());
    }
    let messages = fields.read("messages", "a list", |messages| fields::list(messages, Some))?.unwrap_or_default();
    if messages.is_empty() {
        return Err(Fault::invalid("messages", "must have at least one message"));
    }
    let read = |(index, value)| message(Fields::nested(&format!("messages[{index}]"), value)?);
    Ok(Chat { messages: messages.into_iter().enumerate().map(read).collect::<Result<_, _>>()?, variables })
}

fn message(mut fields: Fields) -> Result<Value, Fault> {
    let role = match fields.required_text("role")?.as_str() {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        other => return Err(Fault::unsupported(&fields.path("role"), format!("the role `{}`", excerpt(other)))),
    };
    // Clients send back what they were given, or what OpenAI would have given.
    for name in ["tool_calls", "annotations"] {
        fields.only(name, &[json!([])])?;
    }
    let path = fields.path("content");
    let content = match fields.take("content") {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let read = |(index, value)| part(Fields::nested(&format!("{path}[{index}]"), value)?);
            parts.into_iter().enumerate().map(read).collect::<Result<Vec<_>, _>>()?.join("\n")
        }
        _ => return Err(Fault::invalid(&path, "must be a string or a list of parts")),
    };
    let mut message = json!({"role": role, "content": content});
    for name in ["name", "reasoning_content"] {
        if let Some(text) = fields.text(name)? {
            message[name] = text.into();
        }
    }
    fields.finish().map(|()| message)
}

fn part(mut fields: Fields) -> Result<String, Fault> {
    let kind = fields.required_text("type")?;
    if kind != "text" {
        return Err(Fault::unsupported(&fields.path("type"), format!("content of the type `{}`", excerpt(&kind))));
    }
    let text = fields.required_text("text")?;
    fields.finish().map(|()| text)
}
