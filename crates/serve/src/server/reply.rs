//! A run's pieces as JSON, whole or as server-sent events.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, stream};
use serde_json::{Map, Value, json};
use smalti_llm::Token;

use super::fault::Fault;
use super::request::Route;
use super::run::{Piece, Run, Scored};
use super::unix_time;
use crate::random_seed;

/// Past so many scores, spelling them would hold up the other connections of a thread.
const MANY_SCORES: usize = 64;
/// The log probabilities of a reply that is not streamed. Each takes up to a kilobyte while it is spelt.
const MOST_GATHERED: usize = 1 << 19;
const FRAME_BYTES: usize = 16 << 10;

pub(super) fn json_response(value: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

pub(super) struct Reply {
    run: Run,
    id: String,
    created: u64,
}

impl Reply {
    pub fn new(run: Run) -> Self {
        let prefix = if run.job.route == Route::Chat { "chatcmpl" } else { "cmpl" };
        Self { run, id: format!("{prefix}-{:016x}{:016x}", random_seed(), random_seed()), created: unix_time() }
    }

    pub async fn whole(mut self) -> Result<Response, Fault> {
        let mut choices = Vec::from_iter((0..self.run.choices()).map(|_| Piece::default()));
        let (mut listed, each) = (0, 1 + self.run.job.logprobs.unwrap_or(0));
        while let Some(piece) = self.run.next().await? {
            listed += each * piece.scores.len();
            if listed > MOST_GATHERED {
                return Err(Fault::invalid(
                    "logprobs",
                    format!("come to over {MOST_GATHERED}: ask for fewer, or stream"),
                ));
            }
            choices[piece.choice].append(piece);
        }
        Ok(spell(choices.iter().map(|choice| choice.scores.len()).sum(), || {
            let mut reply = self.envelope(&choices);
            reply["usage"] = self.usage();
            json_response(&reply)
        }))
    }

    pub fn streamed(self) -> Response {
        let frames = stream::unfold(Some(self), async |reply| {
            let (mut reply, mut frame) = (reply?, String::new());
            let goes_on = reply.fill(&mut frame).await;
            Some((Ok::<_, Infallible>(frame), goes_on.then_some(reply)))
        });
        // The last header tells nginx not to gather the events.
        let headers =
            [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
        (headers, Body::from_stream(frames)).into_response()
    }

    /// Waits for one event, and adds any others that are ready. Says whether more will come.
    async fn fill(&mut self, frame: &mut String) -> bool {
        let send = |frame: &mut String, event: Value| *frame += &format!("data: {event}\n\n");
        while frame.len() < FRAME_BYTES {
            let next = if frame.is_empty() { Some(self.run.next().await) } else { self.run.next().now_or_never() };
            match next {
                None => break,
                Some(Ok(Some(piece))) if self.is_silent(&piece) => {}
                Some(Ok(Some(piece))) => spell(piece.scores.len(), || send(frame, self.envelope(&[piece]))),
                Some(Ok(None)) => {
                    if self.run.job.streams_usage {
                        let mut last = self.envelope(&[]);
                        last["usage"] = self.usage();
                        send(frame, last);
                    }
                    *frame += "data: [DONE]\n\n";
                    return false;
                }
                Some(Err(fault)) => {
                    send(frame, fault.json());
                    return false;
                }
            }
        }
        true
    }

    fn is_silent(&self, piece: &Piece) -> bool {
        let shows_tokens = self.run.job.shows_token_ids && !piece.tokens.is_empty();
        piece.text.is_empty() && piece.scores.is_empty() && piece.finish.is_none() && !piece.is_first && !shows_tokens
    }

    fn envelope(&self, pieces: &[Piece]) -> Value {
        let job = &self.run.job;
        let object = match (job.route, job.stream) {
            (Route::Completion, _) => "text_completion",
            (Route::Chat, false) => "chat.completion",
            (Route::Chat, true) => "chat.completion.chunk",
        };
        let model = &self.run.service.settings.name;
        let mut reply = json!({"id": self.id, "object": object, "created": self.created, "model": model});
        reply["choices"] = pieces.iter().map(|piece| self.choice(piece)).collect();
        if job.streams_usage {
            reply["usage"] = Value::Null;
        }
        if job.route == Route::Chat && job.shows_token_ids && pieces.iter().any(|piece| piece.is_first) {
            reply["prompt_token_ids"] = self.run.input(0).prompt.tokens[..].into();
        }
        reply
    }

    fn choice(&self, piece: &Piece) -> Value {
        let job = &self.run.job;
        let mut choice = json!({"index": piece.choice});
        if job.route == Route::Completion {
            choice["text"] = piece.text[..].into();
        } else {
            let message = &mut choice[if job.stream { "delta" } else { "message" }];
            if piece.is_first {
                message["role"] = "assistant".into();
            }
            message["content"] = piece.text[..].into();
        }
        choice["logprobs"] = match job.route {
            _ if job.logprobs.is_none() || (job.stream && piece.scores.is_empty()) => Value::Null,
            Route::Completion => self.completion_scores(&piece.scores),
            Route::Chat => self.chat_scores(&piece.scores),
        };
        choice["finish_reason"] = piece.finish.into();
        if job.shows_token_ids {
            choice["token_ids"] = piece.tokens[..].into();
            if job.route == Route::Completion && piece.is_first {
                choice["prompt_token_ids"] = self.run.input(piece.choice).prompt.tokens[..].into();
            }
        }
        choice
    }

    fn completion_scores(&self, scores: &[Scored]) -> Value {
        // The token that stands here is always among the alternatives. Of two that are spelt alike the likelier stays.
        let alternatives = |scored: &Scored| {
            let (score, mut all) = (scored.score.as_ref()?, Map::new());
            for &(token, logprob) in score.top.iter().chain(&[(scored.token, score.logprob)]) {
                all.entry(self.token(token)).or_insert(finite(logprob));
            }
            Some(all)
        };
        let column = |cell: &dyn Fn(&Scored) -> Value| scores.iter().map(cell).collect::<Value>();
        Value::from_iter([
            ("tokens", column(&|scored| self.token(scored.token).into())),
            ("token_logprobs", column(&|scored| scored.score.as_ref().map(|score| finite(score.logprob)).into())),
            ("top_logprobs", column(&|scored| alternatives(scored).into())),
            ("text_offset", column(&|scored| scored.offset.into())),
        ])
    }

    fn chat_scores(&self, scores: &[Scored]) -> Value {
        let entry = |token: Token, logprob: f32| {
            let bytes = self.run.service.language.tokenizer.bytes(token);
            json!({"token": self.token(token), "logprob": finite(logprob), "bytes": bytes})
        };
        let content = scores.iter().filter_map(|scored| {
            let score = scored.score.as_ref()?;
            let mut chosen = entry(scored.token, score.logprob);
            chosen["top_logprobs"] = score.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
            Some(chosen)
        });
        Value::from_iter([("content", content.collect::<Value>())])
    }

    /// A part of a character is spelt as OpenAI does it, like `bytes:\xe2\x80`.
    fn token(&self, token: Token) -> String {
        let bytes = self.run.service.language.tokenizer.bytes(token).filter(|_| !self.run.job.spells_tokens_as_ids);
        let Some(bytes) = bytes else { return format!("token_id:{token}") };
        String::from_utf8(bytes).unwrap_or_else(|error| {
            error.as_bytes().iter().fold("bytes:".into(), |text: String, byte| text + &format!("\\x{byte:02x}"))
        })
    }

    fn usage(&self) -> Value {
        let usage = &self.run.usage;
        json!({
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        })
    }
}

fn spell<T>(scores: usize, work: impl FnOnce() -> T) -> T {
    if scores > MANY_SCORES { tokio::task::block_in_place(work) } else { work() }
}

/// JSON has no infinity, and this is what OpenAI puts for it.
fn finite(logprob: f32) -> Value {
    logprob.max(-9999.0).into()
}
