//! Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use smalti_llm::{Model, Statistics};

/// The buckets' upper bounds, in seconds.
const BOUNDS: [f64; 18] =
    [0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

type Reading = fn(&Statistics) -> u64;

/// Those whose names end in `_total` are counters.
const OF_EACH_REPLICA: [(&str, &str, Reading); 11] = [
    ("replica_up", "1 unless the replica has failed", |replica| replica.failure.is_none().into()),
    ("pages", "Pages in the cache", |replica| replica.pages),
    ("pages_free", "Pages that no sequence holds", |replica| replica.free_pages),
    ("pages_cached", "Free pages that keep a prefix", |replica| replica.cached_pages),
    ("sequences_running", "Sequences in the batch", |replica| replica.running),
    ("sequences_preempted", "Sequences that gave up their pages and wait to resume", |replica| replica.preempted),
    ("steps_total", "Passes through the model", |replica| replica.steps),
    ("prompt_tokens_total", "Tokens of prompts", |replica| replica.prompt_tokens),
    ("cached_tokens_total", "Tokens of prompts that were in the cache", |replica| replica.shared_tokens),
    ("generated_tokens_total", "Tokens of answers", |replica| replica.generated_tokens),
    ("preemptions_total", "Times that a sequence gave up its pages", |replica| replica.preemptions),
];

#[derive(Default)]
pub(super) struct Metrics {
    pub times: Arc<Times>,
    responses: Mutex<BTreeMap<u16, u64>>,
}

#[derive(Default)]
pub(super) struct Times {
    pub first_token: Histogram,
    pub between_tokens: Histogram,
}

#[derive(Default)]
pub(super) struct Histogram {
    counts: [AtomicU64; BOUNDS.len() + 1],
    microseconds: AtomicU64,
}

impl Histogram {
    pub fn add(&self, time: Duration) {
        self.counts[BOUNDS.partition_point(|&bound| bound < time.as_secs_f64())].fetch_add(1, Relaxed);
        self.microseconds.fetch_add(time.as_micros() as u64, Relaxed);
    }

    fn samples(&self) -> Vec<String> {
        let (mut samples, mut count) = (Vec::new(), 0);
        for (bound, bucket) in BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]).zip(&self.counts) {
            count += bucket.load(Relaxed);
            samples.push(format!("_bucket{{le=\"{bound}\"}} {count}"));
        }
        samples.extend([format!("_sum {}", self.microseconds.load(Relaxed) as f64 / 1e6), format!("_count {count}")]);
        samples
    }
}

impl Metrics {
    pub fn count_response(&self, status: u16) {
        *self.responses.lock().unwrap_or_else(PoisonError::into_inner).entry(status).or_default() += 1;
    }

    pub fn report(&self, model: &Model) -> String {
        let mut text = String::new();
        let mut family = |name: &str, kind: &str, help: &str, samples: Vec<String>| {
            text += &format!("# HELP smalti_{name} {help}.\n# TYPE smalti_{name} {kind}\n");
            text.extend(samples.iter().map(|sample| format!("smalti_{name}{sample}\n")));
        };
        let replicas = model.statistics();
        for (name, help, read) in OF_EACH_REPLICA {
            let samples = replicas.iter().enumerate().map(|(index, replica)| {
                format!("{{replica=\"{index}\",device=\"{}\"}} {}", replica.device, read(replica))
            });
            family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help, samples.collect());
        }
        family("sequences_waiting", "gauge", "Sequences in the queue", vec![format!(" {}", model.waiting())]);
        let responses = self.responses.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let responses = responses.iter().map(|(status, count)| format!("{{status=\"{status}\"}} {count}"));
        family("responses_total", "counter", "Responses, but for health checks and metrics", responses.collect());
        let Times { first_token, between_tokens } = &*self.times;
        family("time_to_first_token_seconds", "histogram", "From a request to its first token", first_token.samples());
        family("time_between_tokens_seconds", "histogram", "From a token to the next", between_tokens.samples());
        text
    }
}
