//! Language models.

use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;

use smalti_runtime::catch_panics;
use smalti_serve::llm::{self, Model, Options, Plan, Refusal, Sampling};
use smalti_serve::{Chat, Language, Prompt, StopStrings, hub, random_seed};

use crate::{Device, Error, ErrorKind, Result};

/// How a [`LanguageModel`] is loaded. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LanguageOptions {
    /// A branch, a tag or a commit on the hub. `None` is `main`.
    pub revision: Option<String>,
    /// `fp32`, `bf16`, `fp8` or `int4`. `None` follows the checkpoint.
    pub precision: Option<String>,
    /// The tokens that the cache holds for all callers together. `None` takes what it can use, if there is room.
    pub cache_tokens: Option<usize>,
}

/// How an answer is drawn. The default is greedy, and goes on until the model ends it or has no more room.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Generation {
    /// The longest answer.
    pub max_tokens: Option<usize>,
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// Draws from the likeliest tokens that have this share of the probability.
    pub top_p: Option<f32>,
    /// Draws from so many of the likeliest tokens.
    pub top_k: Option<u32>,
    /// Makes the draws repeatable.
    pub seed: Option<u64>,
    /// The answer ends before the first of these.
    pub stop: Vec<String>,
}

/// One turn of a chat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Message<'a> {
    /// Instructions, which come first.
    System(&'a str),
    /// What the model is to answer.
    User(&'a str),
    /// What it answered before.
    Assistant(&'a str),
}

/// An answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// Without the prompt, and without what stopped it.
    pub text: String,
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// The answer's length.
    pub tokens: usize,
    /// Whether it ran into `max_tokens`, or into the longest sequence that there is room for.
    pub is_cut_short: bool,
}

/// A Hugging Face language model on a device. Calls from several threads run together, in one batch.
///
/// ```no_run
/// use smalti::{Device, Generation, LanguageModel, LanguageOptions, Message};
///
/// let model = LanguageModel::load("HuggingFaceTB/SmolLM2-135M-Instruct", Device::best()?, &LanguageOptions::default())?;
/// let mut generation = Generation::default();
/// generation.max_tokens = Some(64);
/// let answer = model.chat(&[Message::User("What is the capital of France?")], &generation)?;
/// println!("{}", answer.text);
/// # Ok::<(), smalti::Error>(())
/// ```
pub struct LanguageModel {
    model: Model,
    language: Language,
}

impl LanguageModel {
    /// From a folder, or by a name on the hub such as `owner/name`, which is downloaded once. It has streams of its own.
    pub fn load(model: impl AsRef<Path>, device: Device, options: &LanguageOptions) -> Result<Self> {
        let mut inner = Options::new(vec![device.target]);
        inner.precision = options.precision.as_deref().map(str::parse).transpose().map_err(Error::argument)?;
        inner.cache_tokens = options.cache_tokens.map(|tokens| tokens as u64);
        let load = || -> smalti_serve::Result<Self> {
            let folder = hub::locate(model.as_ref(), options.revision.as_deref(), &mut |_, _, _| ())?;
            let language = Language::load(&folder, None)?;
            Ok(Self { model: Plan::new(&folder, &inner)?.load(&mut |_, _| ())?, language })
        };
        Ok(catch_panics(load)??)
    }

    /// Continues a text.
    pub fn generate(&self, prompt: &str, generation: &Generation) -> Result<Completion> {
        self.generate_with(prompt, generation, |_| ControlFlow::Continue(()))
    }

    /// Answers the last message, through the model's chat template.
    pub fn chat(&self, messages: &[Message<'_>], generation: &Generation) -> Result<Completion> {
        self.chat_with(messages, generation, |_| ControlFlow::Continue(()))
    }

    /// As [`generate`](Self::generate), but `each` sees the text piece by piece, and may end it.
    pub fn generate_with(
        &self,
        prompt: &str,
        generation: &Generation,
        mut each: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        self.answer(self.language.prompt(prompt, true, self.model.max_length())?, generation, &mut each)
    }

    /// As [`chat`](Self::chat), but `each` sees the text piece by piece, and may end it.
    pub fn chat_with(
        &self,
        messages: &[Message<'_>],
        generation: &Generation,
        mut each: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        if let Some(obstacle) = self.language.chat_obstacle() {
            return Err(Error::new(ErrorKind::Model, obstacle));
        }
        let chat = Chat::new(messages.iter().map(|message| match *message {
            Message::System(text) => ("system", text),
            Message::User(text) => ("user", text),
            Message::Assistant(text) => ("assistant", text),
        }));
        self.answer(self.language.chat(&chat, self.model.max_length())?, generation, &mut each)
    }

    fn answer(
        &self,
        prompt: Prompt,
        generation: &Generation,
        each: &mut dyn FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        let mut sampling = Sampling::default();
        (sampling.temperature, sampling.seed) = (generation.temperature, generation.seed.unwrap_or_else(random_seed));
        (sampling.top_p, sampling.top_k) = (generation.top_p.unwrap_or(1.0), generation.top_k.unwrap_or(0));
        let (stops, prompt_tokens) = (StopStrings::new(generation.stop.clone())?, prompt.tokens.len());
        let (parts, mut text) = ((&self.model, &self.language), String::new());
        let generated = smalti_serve::generate(parts, prompt, generation.max_tokens, sampling, stops, &mut |piece| {
            text += piece;
            each(piece)
        })?;
        Ok(Completion { text, prompt_tokens, tokens: generated.tokens, is_cut_short: generated.is_cut_short })
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LanguageModel").field("max_length", &self.model.max_length()).finish_non_exhaustive()
    }
}

#[doc(hidden)]
impl From<smalti_serve::Error> for Error {
    fn from(error: smalti_serve::Error) -> Self {
        use smalti_serve::Error::{Access, Failed, Input, Load, Refused};
        let kind = match error {
            Access(_) => ErrorKind::File,
            Failed(_) | Refused(Refusal::Unavailable(_)) => ErrorKind::Device,
            Load(llm::Error::Memory(_)) | Refused(Refusal::QueueFull) => ErrorKind::OutOfResources,
            Input(_) | Refused(_) | Load(llm::Error::Option(_)) => ErrorKind::Argument,
            _ => ErrorKind::Model,
        };
        Self::new(kind, error)
    }
}
