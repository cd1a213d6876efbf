//! Text to tokens and back.

mod decoder;
mod python;
mod stop;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::path::Path;
use std::{fs, io};

pub(crate) use decoder::Decoder;
use serde_json::Value;
use smalti_llm::{Model, Refusal, Token};
pub use stop::StopStrings;
pub use template::Chat;
use template::Template;
pub(crate) use tokenizer::Tokenizer;

use crate::{Error, Result};

/// All that a model's folder says about text.
pub struct Language {
    pub(crate) tokenizer: Tokenizer,
    /// A model whose template is missing or unsupported still continues plain text, so the reason is kept for a chat.
    template: Result<Template, String>,
    end_tokens: Vec<Token>,
}

/// A prompt's tokens.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub tokens: Vec<Token>,
    /// How many of the first tokens stand for no text of the user's, as a BOS that the tokenizer added.
    pub(crate) added: usize,
    /// Whether the answer is a text of its own, as in a chat, rather than the rest of this one.
    pub(crate) is_closed: bool,
}

impl Prompt {
    pub(crate) fn of_tokens(tokens: Vec<Token>) -> Self {
        Self { tokens, added: 0, is_closed: false }
    }
}

impl Language {
    /// `template` is a file that stands in for the model's own chat template.
    pub fn load(folder: &Path, template: Option<&Path>) -> Result<Self> {
        let optional = |name: &str| {
            let path = folder.join(name);
            if path.exists() { read_json(&path) } else { Ok(Value::Null) }
        };
        let (config, generation) = (optional("config.json")?, optional("generation_config.json")?);
        let settings = optional("tokenizer_config.json")?;
        let tokenizer = Tokenizer::load(&folder.join("tokenizer.json"), &settings, &config)?;
        // Settings that list the added tokens are of the newer kind, and only those overrule the map.
        let (map, is_newer) = (optional("special_tokens_map.json")?, settings["added_tokens_decoder"].is_object());
        let named = named_tokens(if is_newer { [&map, &settings] } else { [&settings, &map] });

        // Chat models often list the end of a turn in only one of these places.
        let listed = [&generation, &config].into_iter().flat_map(|file| match &file["eos_token_id"] {
            Value::Array(ids) => ids.as_slice(),
            id => std::slice::from_ref(id),
        });
        let mut end_tokens = Vec::from_iter(listed.filter_map(|id| Token::try_from(id.as_u64()?).ok()));
        end_tokens.extend(named.get("eos_token").and_then(|token| tokenizer.id(token.as_str()?)));
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let template = match template {
            Some(path) => {
                let source = fs::read_to_string(path).map_err(|error| Error::file(path, error))?;
                Ok(Template::new(&source, named).map_err(|reason| Error::malformed(path, reason))?)
            }
            None => match template_source(folder, &settings)? {
                Some(source) => Template::new(&source, named)
                    .map_err(|reason| format!("the model's chat template is not supported ({reason})")),
                None => Err("the model has no chat template".into()),
            },
        };
        Ok(Self { tokenizer, template, end_tokens })
    }

    /// Any of them ends an answer. Those that the model has no row for can never come, and are left out.
    pub(crate) fn end_tokens_of(&self, model: &Model) -> Vec<Token> {
        self.end_tokens.iter().copied().filter(|&token| (token as usize) < model.vocabulary()).collect()
    }

    /// Why this model cannot chat, if it cannot.
    pub fn chat_obstacle(&self) -> Option<&str> {
        self.template.as_ref().err().map(String::as_str)
    }

    /// Text to be continued. `framed` adds what the tokenizer puts around every text, such as a BOS.
    ///
    /// A text of far more than `limit` tokens is refused before all of it is read.
    pub fn prompt(&self, text: &str, framed: bool, limit: usize) -> Result<Prompt> {
        // Cutting a text changes only the tokens next to the cut.
        let surely_too_many = limit.saturating_add(256);
        let mut bytes = surely_too_many.saturating_mul(6);
        while bytes < text.len() / 2 {
            if self.tokenizer.encode(&text[..text.floor_char_boundary(bytes)], false)?.tokens.len() > surely_too_many {
                let reason =
                    format!("the prompt has more than {limit} tokens, which is the most that a sequence may have");
                return Err(Refusal::TooLong(reason).into());
            }
            bytes *= 2;
        }
        self.tokenizer.encode(text, framed)
    }

    /// The template writes its own BOS, so the tokenizer adds none.
    pub fn chat(&self, chat: &Chat, limit: usize) -> Result<Prompt> {
        let lacking = |reason| Error::Input(format!("{reason}: give one with --chat-template"));
        let text = self.template.as_ref().map_err(lacking)?.render(chat).map_err(Error::Input)?;
        Ok(Prompt { is_closed: true, ..self.prompt(&text, false, limit)? })
    }
}

/// Turns an answer's tokens into its text as they come.
pub(crate) struct Answer {
    decoder: Decoder,
    stops: StopStrings,
    stop_tokens: Vec<Token>,
}

impl Answer {
    pub fn new(prompt: &Prompt, stops: StopStrings, stop_tokens: Vec<Token>, shows_special: bool) -> Self {
        let starts_text = prompt.is_closed || prompt.tokens.len() == prompt.added;
        Self { decoder: Decoder::new(starts_text, shows_special), stops, stop_tokens }
    }

    /// The text that is now certain.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: Token) -> String {
        if self.stop_tokens.contains(&token) {
            return String::new();
        }
        self.stops.push(&self.decoder.push(tokenizer, token))
    }

    /// Whether a stop string has come.
    pub fn is_stopped(&self) -> bool {
        self.stops.is_stopped()
    }

    /// The characters decoded so far, with those that are held back.
    pub fn characters(&self) -> usize {
        self.decoder.characters()
    }

    /// What was held back.
    pub fn finish(&mut self) -> String {
        self.stops.push(&self.decoder.finish()) + &self.stops.finish()
    }
}

pub(crate) fn read_json(path: &Path) -> Result<Value> {
    let bytes = fs::read(path).map_err(|error| Error::file(path, error))?;
    serde_json::from_slice(&bytes).map_err(|error| Error::malformed(path, error))
}

/// `bos_token` and its kin, as strings. Later files win.
fn named_tokens(files: [&Value; 2]) -> serde_json::Map<String, Value> {
    let entries = files.into_iter().filter_map(Value::as_object).flatten();
    let named = entries.filter(|(name, _)| name.ends_with("_token"));
    let text = |token: &Value| token.as_str().or(token["content"].as_str()).map(Value::from);
    named.filter_map(|(name, token)| Some((name.clone(), text(token)?))).collect()
}

fn template_source(folder: &Path, settings: &Value) -> Result<Option<String>> {
    let path = folder.join("chat_template.jinja");
    match fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        read => return read.map(Some).map_err(|error| Error::file(&path, error)),
    }
    let source = match &settings["chat_template"] {
        Value::Array(all) => all.iter().find(|one| one["name"] == "default").and_then(|one| one["template"].as_str()),
        only => only.as_str(),
    };
    Ok(source.map(str::to_owned))
}
