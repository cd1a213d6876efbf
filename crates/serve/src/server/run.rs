//! A job's sequences on their way through the model. Dropping a run cancels them.

use std::sync::Arc;
use std::time::Instant;

use smalti_llm::{Event, Finish, Listener, Request, Score, Ticket, Token};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::Service;
use super::fault::Fault;
use super::request::{Input, Job};
use crate::random::derive;
use crate::text::{Answer, Decoder, Tokenizer};

/// A stretch of one choice. Those of a choice add up to all of it.
#[derive(Default)]
pub(super) struct Piece {
    pub choice: usize,
    pub is_first: bool,
    pub text: String,
    /// Of the answer.
    pub tokens: Vec<Token>,
    /// If they were asked for. An echoed prompt's come first.
    pub scores: Vec<Scored>,
    pub finish: Option<&'static str>,
}

impl Piece {
    pub fn append(&mut self, next: Self) {
        (self.choice, self.finish) = (next.choice, next.finish);
        self.is_first |= next.is_first;
        self.text += &next.text;
        self.tokens.extend(next.tokens);
        self.scores.extend(next.scores);
    }
}

pub(super) struct Scored {
    pub token: Token,
    /// Nothing predicts a prompt's first token.
    pub score: Option<Score>,
    /// In characters, from the start of the choice's text.
    pub offset: usize,
}

#[derive(Default)]
pub(super) struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
}

struct Choice {
    answer: Answer,
    ticket: Option<Ticket>,
    has_begun: bool,
    echoed_characters: usize,
}

pub(super) struct Run {
    pub service: Arc<Service>,
    pub job: Job,
    pub usage: Usage,
    choices: Vec<Choice>,
    unfinished: usize,
    /// It has no bound, so that a slow reader never holds up the model. `max_tokens` limits what it can hold.
    events: UnboundedReceiver<(usize, Event)>,
}

impl Run {
    pub fn start(service: Arc<Service>, job: Job, arrival: Instant) -> Result<Self, Fault> {
        let (sender, events) = unbounded_channel();
        let inputs = || job.inputs.iter().flat_map(|input| std::iter::repeat_n(input, job.choices));
        let requests = inputs()
            .enumerate()
            .map(|(index, input)| (request(&job, input, index), listener(&service, index, sender.clone(), arrival)));
        let tickets = service.model.submit(requests.collect())?;
        let choices = Vec::from_iter(inputs().zip(tickets).map(|(input, ticket)| Choice {
            answer: Answer::new(&input.prompt, job.stops.clone(), job.stop_tokens.clone(), job.shows_special),
            ticket: Some(ticket),
            has_begun: false,
            echoed_characters: 0,
        }));
        let usage =
            Usage { prompt: job.inputs.iter().map(|input| input.prompt.tokens.len()).sum(), ..Usage::default() };
        Ok(Self { service, job, usage, unfinished: choices.len(), choices, events })
    }

    pub fn choices(&self) -> usize {
        self.choices.len()
    }

    pub fn input(&self, choice: usize) -> &Input {
        &self.job.inputs[choice / self.job.choices]
    }

    /// `None` once every choice has finished.
    pub async fn next(&mut self) -> Result<Option<Piece>, Fault> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let (index, event) = self.events.recv().await.ok_or_else(stopped)?;
        let (tokenizer, choice) = (&self.service.language.tokenizer, &mut self.choices[index]);
        let mut piece = Piece { choice: index, is_first: !choice.has_begun, ..Piece::default() };
        choice.has_begun = true;

        let (prompt_scores, event) = match event {
            Event::Prompt(scores) => (scores, None),
            event => (Vec::new(), Some(event)),
        };
        if piece.is_first && self.job.echo {
            let input = &self.job.inputs[index / self.job.choices];
            let scores = self.job.logprobs.map(|_| prompt_scores);
            (piece.text, piece.scores) = tokio::task::block_in_place(|| echo(tokenizer, input, scores));
            choice.echoed_characters = piece.text.chars().count();
        }
        match event {
            Some(Event::Token(token, score)) if !choice.answer.is_stopped() => {
                let offset = choice.echoed_characters + choice.answer.characters();
                piece.scores.extend(score.map(|score| Scored { token, score: Some(score), offset }));
                piece.text += &choice.answer.push(tokenizer, token);
                piece.tokens.push(token);
                self.usage.completion += 1;
                // Its end still comes, and says what was cached.
                choice.ticket.take_if(|_| choice.answer.is_stopped());
            }
            Some(Event::End { finish, shared_tokens }) => {
                let was_stopped = choice.answer.is_stopped();
                piece.text += &choice.answer.finish();
                piece.finish = Some(match finish {
                    Finish::Failed(reason) if !was_stopped => return Err(Fault::internal(reason)),
                    Finish::Cancelled if !was_stopped => return Err(stopped()),
                    Finish::Length if !choice.answer.is_stopped() => "length",
                    _ => "stop",
                });
                // A prompt counts once, however many choices it has.
                self.usage.cached += if index % self.job.choices == 0 { shared_tokens } else { 0 };
                self.unfinished -= 1;
            }
            _ => {}
        }
        Ok(Some(piece))
    }
}

fn stopped() -> Fault {
    Fault::unavailable("the model stopped before the answer was complete")
}

/// With the client's seed, a prompt's first choice is the same whatever `n` and the other prompts are. Without one, no two
/// sequences share their draws.
fn request(job: &Job, input: &Input, index: usize) -> Request {
    let mut request = Request::new(input.prompt.tokens.clone());
    (request.max_tokens, request.stop_tokens) = (input.max_tokens, job.stop_tokens.clone());
    (request.logprobs, request.scores_prompt) = (job.logprobs, job.echo && job.logprobs.is_some());
    request.sampling = job.sampling.clone();
    let choice = if job.is_seeded { index % job.choices } else { index };
    if choice > 0 {
        request.sampling.seed = derive(job.sampling.seed, choice as u64);
    }
    request
}

/// Times are taken here, on the model's thread, where a slow client cannot stretch them.
fn listener(service: &Service, index: usize, events: UnboundedSender<(usize, Event)>, arrival: Instant) -> Listener {
    let (times, mut last) = (service.metrics.times.clone(), None);
    Box::new(move |event| {
        if let Event::Token(..) = event {
            let now = Instant::now();
            match last.replace(now) {
                None => times.first_token.add(now - arrival),
                Some(last) => times.between_tokens.add(now - last),
            }
        }
        let _ = events.send((index, event));
    })
}

fn echo(tokenizer: &Tokenizer, input: &Input, scores: Option<Vec<Score>>) -> (String, Vec<Scored>) {
    let (mut decoder, mut decoded, mut scored) = (Decoder::new(true, true), String::new(), Vec::new());
    let mut scores = scores.map(|scores| std::iter::once(None).chain(scores.into_iter().map(Some)));
    for (position, &token) in input.prompt.tokens.iter().enumerate() {
        let offset = decoder.characters();
        scored.extend(scores.as_mut().and_then(Iterator::next).map(|score| Scored { token, score, offset }));
        if position >= input.prompt.added {
            decoded += &decoder.push(tokenizer, token);
        }
    }
    (input.text.clone().unwrap_or(decoded + &decoder.finish()), scored)
}
