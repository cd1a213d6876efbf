//! What is asked of a model, and what it answers, in tokens.

/// An index into the vocabulary.
pub type Token = u32;

/// How the next token is drawn. The steps apply in the order of the fields, as in transformers.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the positive logits of the tokens in the prompt or the answer, and multiplies the negative. 1 is off.
    pub repetition_penalty: f32,
    /// Taken off the logit of each token in the answer so far.
    pub presence_penalty: f32,
    /// Likewise, once for each time that it is there.
    pub frequency_penalty: f32,
    /// Added to logits.
    pub bias: Vec<(Token, f32)>,
    /// 0 takes the likeliest token, and of equals the first.
    pub temperature: f32,
    /// Keeps so many of the likeliest tokens, and any that tie with the last. 0 is off.
    pub top_k: u32,
    /// Keeps the likeliest tokens until they have this share of the probability. 1 is off.
    pub top_p: f32,
    /// Keeps the tokens that have this share of the likeliest one's probability. 0 is off.
    pub min_p: f32,
    /// With the token's position, it decides the draw.
    pub seed: u64,
}

impl Default for Sampling {
    /// Greedy.
    fn default() -> Self {
        Self {
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            bias: Vec::new(),
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
        }
    }
}

/// One sequence to continue.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// At least one token.
    pub prompt: Vec<Token>,
    /// `None` goes on to the longest sequence that is allowed. With 0 the prompt is only read.
    pub max_tokens: Option<usize>,
    /// Any of these ends the answer, and is its last token.
    pub stop_tokens: Vec<Token>,
    pub sampling: Sampling,
    /// Whether each token comes with a [`Score`], and with how many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Whether the prompt's tokens are scored too. Such a prompt takes no pages that others computed.
    pub scores_prompt: bool,
}

impl Request {
    /// Greedy, to the longest length.
    pub fn new(prompt: Vec<Token>) -> Self {
        Self { prompt, ..Self::default() }
    }
}

/// Natural logarithms of probabilities, after the penalties and the bias but before the temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    /// Of the token that stands here.
    pub logprob: f32,
    /// The likeliest first.
    pub top: Vec<(Token, f32)>,
}

/// A request gets these in this order, and always an `End`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// If they were asked for: the scores of the prompt's tokens but the first, which nothing predicts.
    Prompt(Vec<Score>),
    /// The next token of the answer.
    Token(Token, Option<Score>),
    /// Its pages are free by now.
    End {
        /// Why.
        finish: Finish,
        /// The prompt's tokens whose keys and values were in the cache already.
        shared_tokens: usize,
    },
}

/// Why an answer ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Finish {
    /// At one of its `stop_tokens`.
    Stop,
    /// At `max_tokens`, or at the longest sequence.
    Length,
    /// Its ticket or the model was dropped.
    Cancelled,
    /// The device failed, or the logits were not numbers.
    Failed(String),
}

/// Takes a request's events. It is called on the model's thread, so it must not block.
pub type Listener = Box<dyn FnMut(Event) + Send>;

/// Why a request was not taken.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// The prompt, or that with `max_tokens`, is longer than the model or the cache allows.
    #[error("{0}")]
    TooLong(String),
    /// `field` is spelt as in OpenAI's API.
    #[error("{field} {reason}")]
    Invalid { field: &'static str, reason: String },
    #[error("the queue is full; try again later")]
    QueueFull,
    /// Every replica has failed.
    #[error("the model is not running: {0}")]
    Unavailable(String),
}
