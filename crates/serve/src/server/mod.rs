//! OpenAI's API over HTTP.
//!
//! `connections` accepts and drains, `routes` dispatches, `request` reads a body into a job, `run` follows the job's
//! sequences through the model, and `reply` spells what they yield.

mod connections;
mod fault;
mod fields;
mod metrics;
mod reply;
mod request;
mod routes;
mod run;

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use connections::Port;
use futures_util::future::select;
use metrics::Metrics;
use smalti_llm::Model;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, watch};

use crate::{Error, Language, Result};

/// The bodies of the largest size that may be in memory at once.
const HELD_BODIES: usize = 16;

#[derive(Clone, Debug)]
pub struct Settings {
    /// What requests call the model.
    pub name: String,
    pub api_key: Option<String>,
    pub max_body_bytes: usize,
    /// For a request's headers, and again for its body. An idle connection is closed after as long.
    pub read_timeout: Duration,
    /// The most of the likeliest tokens that a request may ask to see.
    pub max_logprobs: usize,
}

impl Settings {
    pub fn new(name: String) -> Self {
        Self { name, api_key: None, max_body_bytes: 8 << 20, read_timeout: Duration::from_secs(75), max_logprobs: 20 }
    }
}

/// What all requests share.
struct Service {
    model: Model,
    language: Language,
    settings: Settings,
    started: u64,
    metrics: Metrics,
    /// Turns at reading a body into a job, which bound the threads and the memory. Small ones never wait for large ones.
    small_bodies: Arc<Semaphore>,
    large_bodies: Arc<Semaphore>,
    /// The kibibytes of large bodies that may yet be held.
    room_for_bodies: Arc<Semaphore>,
    /// Turns true once. Each connection from before then holds a receiver until it is done.
    draining: watch::Sender<bool>,
}

/// It answers on its own threads until it is dropped.
pub struct Server {
    runtime: Runtime,
    service: Arc<Service>,
    address: SocketAddr,
}

impl Server {
    pub fn start(port: Port, model: Model, language: Language, settings: Settings) -> Result<Self> {
        // The other cores are the model's.
        let threads = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 4).clamp(1, 8));
        let runtime = Builder::new_multi_thread().worker_threads(threads).enable_all().build().map_err(cannot_serve)?;
        let service = Arc::new(Service {
            model,
            language,
            room_for_bodies: Arc::new(Semaphore::new(settings.max_body_bytes.div_ceil(1024) * HELD_BODIES)),
            settings,
            started: unix_time(),
            metrics: Metrics::default(),
            small_bodies: Arc::new(Semaphore::new(4 * threads)),
            large_bodies: Arc::new(Semaphore::new(threads + 1)),
            draining: watch::Sender::new(false),
        });
        let listener = runtime.block_on(async { port.listen() }).map_err(cannot_serve)?;
        let address = listener.local_addr().map_err(cannot_serve)?;
        runtime.spawn(connections::accept(listener, service.clone()));
        Ok(Self { runtime, service, address })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until SIGTERM or SIGINT. Requests under way then get `drain` to finish, unless a second signal comes.
    ///
    /// `ready` is called once the signals are caught. Returns how many requests were cut off.
    pub fn run(self, drain: Duration, ready: impl FnOnce()) -> Result<usize> {
        let draining = &self.service.draining;
        let cut_off = self.runtime.block_on(async {
            let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            let mut next_signal = async || {
                select(pin!(terminate.recv()), pin!(interrupt.recv())).await;
            };
            ready();
            next_signal().await;
            draining.send_replace(true);
            select(pin!(tokio::time::timeout(drain, draining.closed())), pin!(next_signal())).await;
            Ok(draining.receiver_count())
        });
        // A thread may still be tokenising for a client that has gone.
        self.runtime.shutdown_timeout(Duration::from_secs(1));
        cut_off.map_err(cannot_serve)
    }
}

fn cannot_serve(error: io::Error) -> Error {
    Error::Access(format!("cannot serve: {error}"))
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
