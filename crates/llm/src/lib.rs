//! Runs Llama and Qwen models on tile programs. It knows tokens, and neither text nor HTTP.
//!
//! A [`Plan`] reads a checkpoint's headers and works out its memory, and loading it gives a [`Model`]. Each replica of
//! that is a thread, on which a `Scheduler` chooses what goes into each step and a `Runner` computes it.

mod arena;
mod checkpoint;
mod config;
mod exchange;
mod forward;
mod inputs;
mod kernels;
mod load;
mod memory;
mod model;
mod options;
mod pages;
mod penalties;
mod plan;
mod request;
mod rope;
mod runner;
mod sampler;
mod scheduler;
mod scratch;
mod sequence;
mod weights;

pub use model::{Model, Statistics, Ticket};
pub use options::{Options, Precision};
pub use pages::PAGE_TOKENS;
pub use plan::Plan;
pub use request::{Event, Finish, Listener, Refusal, Request, Sampling, Score, Token};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files are missing, damaged or at odds with one another.
    #[error("{0}")]
    Model(String),
    #[error("{0}")]
    Unsupported(String),
    /// One of the [`Options`] is out of range.
    #[error("{0}")]
    Option(String),
    /// The model does not fit. The message has the remedy.
    #[error("{0}")]
    Memory(String),
    #[error(transparent)]
    Kernels(#[from] smalti_kernels::Error),
}

impl From<smalti_runtime::Error> for Error {
    fn from(error: smalti_runtime::Error) -> Self {
        Self::Kernels(error.into())
    }
}

/// Names what is wrong or unsupported in the text of a `config.json`, before any weights are fetched.
pub fn check_config(text: &str) -> Result<()> {
    config::Config::parse(text).map(drop)
}
