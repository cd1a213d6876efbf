//! A load on a server of OpenAI's completions, timed as its clients see it.

use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::http::{Method, Request};
use ureq::{Agent, Body};

use crate::client::client;
use crate::random::derive;
use crate::{Error, Result, random_seed};

/// For a server that does not say how many tokens it has.
const SMALLEST_VOCABULARY: u64 = 1000;

/// Each of `concurrency` clients sends its next request when its last is answered.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub concurrency: usize,
    pub requests: usize,
    pub prompt_tokens: usize,
    pub max_tokens: usize,
}

#[derive(Clone, Debug)]
pub struct Figures {
    pub load: Load,
    pub output_tokens: usize,
    /// From the first request to the last answer's end.
    pub seconds: f64,
    pub first_token: Option<Spread>,
    /// There is none if each answer has one token.
    pub between_tokens: Option<Spread>,
}

/// In milliseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub median: f64,
    pub p99: f64,
}

impl Spread {
    /// By nearest rank.
    fn of(mut times: Vec<Duration>) -> Option<Self> {
        times.sort_unstable();
        let at = |percent: usize| Some(times.get((times.len() * percent).div_ceil(100).checked_sub(1)?)?.as_secs_f64());
        Some(Self { median: 1e3 * at(50)?, p99: 1e3 * at(99)? })
    }
}

impl Figures {
    pub fn tokens_per_second(&self) -> f64 {
        self.output_tokens as f64 / self.seconds
    }

    /// One line.
    pub fn json(&self) -> String {
        let spread =
            |spread: Option<Spread>| spread.map(|Spread { median, p99 }| json!({"median": median, "p99": p99}));
        let figures = json!({
            "concurrency": self.load.concurrency,
            "requests": self.load.requests,
            "prompt_tokens": self.load.prompt_tokens,
            "max_tokens": self.load.max_tokens,
            "output_tokens": self.output_tokens,
            "seconds": self.seconds,
            "tokens_per_second": self.tokens_per_second(),
            "time_to_first_token_ms": spread(self.first_token),
            "time_between_tokens_ms": spread(self.between_tokens),
        });
        figures.to_string()
    }
}

/// One answer.
struct Timeline {
    sent: Instant,
    /// When each token came.
    arrivals: Vec<Instant>,
    /// By the server's own count, which is right even if it sends several tokens at once without their ids.
    tokens: usize,
}

pub struct Bench {
    agent: Agent,
    url: String,
    api_key: Option<String>,
    model: String,
    vocabulary: u64,
}

impl Bench {
    /// Asks the server at `url`, with or without `/v1`, for its first model.
    pub fn connect(url: &str, api_key: Option<String>) -> Result<Self> {
        // A proxy would be timed too.
        let agent = client().proxy(None).max_idle_connections(4096).max_idle_connections_per_host(4096);
        let agent = agent.timeout_per_read(Some(Duration::from_secs(600))).build().new_agent();
        let url = format!("{}/v1", url.trim_end_matches('/').trim_end_matches("/v1"));
        let mut bench = Self { agent, url, api_key, model: String::new(), vocabulary: 0 };
        let listing = bench.send(Method::GET, "models", String::new())?.read_to_vec().map_err(|e| bench.failed(e))?;
        let model = &serde_json::from_slice::<Value>(&listing).map_err(|error| bench.failed(error))?["data"][0];
        bench.model = model["id"].as_str().ok_or_else(|| bench.failed("it lists no model"))?.into();
        bench.vocabulary = model["vocab_size"].as_u64().unwrap_or(SMALLEST_VOCABULARY).max(1);
        Ok(bench)
    }

    pub fn measure(&self, load: Load) -> Result<Figures> {
        let (taken, seed) = (AtomicUsize::new(0), random_seed());
        let client = || {
            let indices = std::iter::repeat_with(|| taken.fetch_add(1, Relaxed)).take_while(|&i| i < load.requests);
            let timelines = indices.map(|index| self.complete(&load, derive(seed, index as u64)));
            timelines.collect::<Result<Vec<_>>>().inspect_err(|_| taken.store(load.requests, Relaxed))
        };
        let start = Instant::now();
        let timelines = thread::scope(|scope| {
            let clients = (0..load.concurrency).map(|_| thread::Builder::new().spawn_scoped(scope, client));
            let clients = clients.collect::<Result<Vec<_>, _>>().map_err(|error| self.failed(error))?;
            let join =
                |client: thread::ScopedJoinHandle<'_, _>| client.join().map_err(|_| self.failed("a client failed"))?;
            clients.into_iter().map(join).collect::<Result<Vec<Vec<Timeline>>>>()
        })?;
        let seconds = start.elapsed().as_secs_f64();
        let timelines = || timelines.iter().flatten();
        let first = timelines().filter_map(|timeline| Some(*timeline.arrivals.first()? - timeline.sent));
        let between = timelines().flat_map(|timeline| timeline.arrivals.windows(2).map(|pair| pair[1] - pair[0]));
        Ok(Figures {
            load,
            output_tokens: timelines().map(|timeline| timeline.tokens).sum(),
            seconds,
            first_token: Spread::of(first.collect()),
            between_tokens: Spread::of(between.collect()),
        })
    }

    /// The prompt is random, so that none is found in the server's cache.
    fn complete(&self, load: &Load, seed: u64) -> Result<Timeline> {
        let prompt = Vec::from_iter((0..load.prompt_tokens as u64).map(|index| derive(seed, index) % self.vocabulary));
        let body = json!({
            "model": self.model,
            "prompt": prompt,
            "max_tokens": load.max_tokens,
            "temperature": 0,
            "ignore_eos": true,
            "return_token_ids": true,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let (body, sent) = (body.to_string(), Instant::now());
        let (mut arrivals, mut counted, mut is_complete) = (Vec::new(), None, false);
        for line in BufReader::new(self.send(Method::POST, "completions", body)?.into_reader()).lines() {
            let (line, now) = (line.map_err(|error| self.failed(error))?, Instant::now());
            match line.strip_prefix("data:").map(str::trim) {
                None => {}
                Some("[DONE]") => is_complete = true,
                Some(event) => {
                    let event: Value = serde_json::from_str(event).map_err(|error| self.failed(error))?;
                    if let Some(message) = event["error"]["message"].as_str() {
                        return Err(self.failed(message));
                    }
                    arrivals.extend(std::iter::repeat_n(now, tokens_in(&event["choices"][0]).min(load.max_tokens)));
                    counted = event["usage"]["completion_tokens"].as_u64().or(counted);
                }
            }
        }
        if !is_complete {
            return Err(self.failed("an answer broke off"));
        }
        Ok(Timeline { sent, tokens: counted.map_or(arrivals.len(), |count| count as usize), arrivals })
    }

    fn send(&self, method: Method, route: &str, body: String) -> Result<Body> {
        let mut request = Request::builder().method(&method).uri(format!("{}/{route}", self.url));
        if let Some(key) = &self.api_key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let response = match method {
            Method::GET => request.body(()).map(|request| self.agent.run(request)),
            _ => request.header("content-type", "application/json").body(body).map(|request| self.agent.run(request)),
        };
        let response = response.map_err(|error| self.failed(error))?.map_err(|error| self.failed(error))?;
        let (status, mut body) = (response.status(), response.into_body());
        if status.is_success() {
            return Ok(body);
        }
        let error: Value = serde_json::from_slice(&body.read_to_vec().unwrap_or_default()).unwrap_or_default();
        Err(self.failed(format!("{status}: {}", error["error"]["message"].as_str().unwrap_or("no reason given"))))
    }

    fn failed(&self, reason: impl std::fmt::Display) -> Error {
        Error::Access(format!("{}: {reason}", self.url))
    }
}

/// A token may have no text, so ids are counted where the server gives them.
fn tokens_in(choice: &Value) -> usize {
    match (choice["token_ids"].as_array(), choice["text"].as_str()) {
        (Some(ids), _) => ids.len(),
        (None, Some(text)) => usize::from(!text.is_empty() || choice["finish_reason"].is_null()),
        (None, None) => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let spread = |count| Spread::of((1..=count).rev().map(Duration::from_secs).collect());
        assert_eq!(spread(0), None);
        assert_eq!(spread(1), Some(Spread { median: 1e3, p99: 1e3 }));
        assert_eq!(spread(200), Some(Spread { median: 100e3, p99: 198e3 }));
    }
}
