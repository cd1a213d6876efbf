//! A request on its way.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use crate::pages::{PAGE, Page, Pages, Prefix};
use crate::penalties::Penalties;
use crate::{Event, Finish, Listener, Refusal, Request, Score, Token};

/// The most tokens that a [`Score`] may list.
const MOST_LOGPROBS: usize = 1024;

/// An event that has not been handed over yet.
pub struct Letter(Arc<Mutex<Listener>>, Event);

impl Letter {
    pub fn deliver(self) {
        // A listener that panics loses its own events and no others.
        let _ = smalti_runtime::catch_panics(|| self.0.lock().unwrap_or_else(PoisonError::into_inner)(self.1));
    }
}

pub struct Sequence {
    pub request: Request,
    /// The prompt, and the answer so far.
    pub tokens: Vec<Token>,
    pub penalties: Penalties,
    /// The most tokens that it may reach.
    limit: usize,
    /// The tokens whose keys and values are in its pages.
    pub computed: usize,
    pub pages: Vec<Page>,
    /// How many of its pages have been offered to others, and what those stand for.
    published: (usize, Prefix),
    /// Unknown until it first runs.
    pub shared_tokens: Option<usize>,
    /// While the prompt is being scored.
    prompt_scores: Option<Vec<Score>>,
    listener: Arc<Mutex<Listener>>,
    pub cancelled: Arc<AtomicBool>,
}

/// What the logits at one position gave.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// `None` if they were not finite.
    pub token: Option<Token>,
    pub score: Option<Score>,
}

impl Sequence {
    pub fn new(request: Request, listener: Listener, max_length: usize, vocabulary: usize) -> Result<Self, Refusal> {
        check(&request, max_length, vocabulary)?;
        Ok(Self {
            tokens: request.prompt.clone(),
            penalties: Penalties::new(&request),
            limit: request.max_tokens.map_or(max_length, |most| request.prompt.len() + most),
            computed: 0,
            pages: Vec::new(),
            published: Default::default(),
            shared_tokens: None,
            prompt_scores: request.scores_prompt.then(Vec::new),
            listener: Arc::new(Mutex::new(listener)),
            cancelled: Arc::default(),
            request,
        })
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    /// The tokens that have yet to be computed. There is always one.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// The first position whose logits are still wanted. All after it are too.
    pub fn first_wanted(&self) -> usize {
        self.prompt_scores.as_ref().map_or(self.tokens.len() - 1, Vec::len)
    }

    /// The positions among the next `count` whose logits are wanted.
    pub fn wanted(&self, count: usize) -> Range<usize> {
        let end = self.computed + count;
        self.first_wanted().clamp(self.computed, end)..end
    }

    /// Takes the pages that have been computed before.
    pub fn share(&mut self, pages: &mut Pages) {
        for tokens in self.tokens[..self.first_wanted()].as_chunks().0 {
            let Some((page, prefix)) = pages.share(self.published.1, tokens) else { break };
            self.pages.push(page);
            self.published = (self.pages.len(), prefix);
        }
        self.computed = self.pages.len() * PAGE;
    }

    pub fn missing_pages(&self) -> usize {
        self.tokens.len().div_ceil(PAGE) - self.pages.len()
    }

    /// Offers the pages that it has filled.
    pub fn publish(&mut self, pages: &mut Pages) {
        let (full, (done, mut prefix)) = (self.tokens[..self.computed].as_chunks().0, self.published);
        for (page, tokens) in self.pages.iter_mut().zip(full).skip(done) {
            (*page, prefix) = pages.publish(*page, prefix, tokens);
        }
        self.published = (full.len(), prefix);
    }

    pub fn release(&mut self, pages: &mut Pages) {
        pages.release(&std::mem::take(&mut self.pages));
        (self.computed, self.published) = Default::default();
    }

    /// Takes in what the first wanted position gave, and says if that ends it.
    pub fn advance(&mut self, outcome: Outcome, outbox: &mut Vec<Letter>) -> Option<Finish> {
        let Some(token) = outcome.token else {
            return Some(Finish::Failed(
                "the model's logits are not finite: its weights are damaged or overflow".into(),
            ));
        };
        if let Some(scores) = self.prompt_scores.as_mut().filter(|scores| scores.len() + 1 < self.tokens.len()) {
            scores.extend(outcome.score);
            return None;
        }
        if let Some(scores) = self.prompt_scores.take() {
            outbox.push(self.letter(Event::Prompt(scores)));
        }
        if self.tokens.len() < self.limit {
            self.tokens.push(token);
            self.penalties.note(token, &self.request.sampling);
            outbox.push(self.letter(Event::Token(token, outcome.score)));
            if self.request.stop_tokens.contains(&token) {
                return Some(Finish::Stop);
            }
        }
        (self.tokens.len() == self.limit).then_some(Finish::Length)
    }

    /// It holds no pages.
    pub fn end(self, finish: Finish) -> Letter {
        self.letter(Event::End { finish, shared_tokens: self.shared_tokens.unwrap_or(0) })
    }

    fn letter(&self, event: Event) -> Letter {
        Letter(self.listener.clone(), event)
    }
}

fn check(request: &Request, max_length: usize, vocabulary: usize) -> Result<(), Refusal> {
    let Request { prompt, sampling, .. } = request;
    let invalid = |field, reason: String| Err(Refusal::Invalid { field, reason });
    if prompt.is_empty() {
        return invalid("prompt", "must have at least one token".into());
    }
    let (length, answer) = (prompt.len(), request.max_tokens.unwrap_or(1));
    if length.saturating_add(answer) > max_length {
        return Err(Refusal::TooLong(format!(
            "the maximum context length is {max_length} tokens, but the prompt has {length} and the answer needs room for {answer}"
        )));
    }
    let biased = Vec::from_iter(sampling.bias.iter().map(|(token, _)| *token));
    for (field, tokens) in [("prompt", prompt), ("logit_bias", &biased)] {
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return invalid(field, format!("has the token {token}, and the vocabulary ends at {}", vocabulary - 1));
        }
    }
    if request.logprobs.is_some_and(|count| count > MOST_LOGPROBS) {
        return invalid("logprobs", format!("must be at most {MOST_LOGPROBS}"));
    }
    let numbers = [
        ("temperature", sampling.temperature, 0.0..=100.0),
        ("top_p", sampling.top_p, 0.0..=1.0),
        ("min_p", sampling.min_p, 0.0..=1.0),
        ("repetition_penalty", sampling.repetition_penalty, 0.01..=100.0),
        ("presence_penalty", sampling.presence_penalty, -100.0..=100.0),
        ("frequency_penalty", sampling.frequency_penalty, -100.0..=100.0),
    ];
    let biases = sampling.bias.iter().map(|&(_, bias)| ("logit_bias", bias, -1e6..=1e6));
    match numbers.into_iter().chain(biases).find(|(_, value, range)| !range.contains(value)) {
        Some((field, value, range)) => {
            invalid(field, format!("must be from {} to {}, not {value}", range.start(), range.end()))
        }
        None => Ok(()),
    }
}
