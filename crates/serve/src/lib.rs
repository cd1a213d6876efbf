//! Language models from text outwards. `smalti_llm` works in tokens; this crate finds a model's files, turns text and
//! chats into tokens and back, and answers OpenAI's API over HTTP.

pub mod bench;
mod client;
mod generate;
pub mod hub;
mod random;
pub mod server;
mod text;

use std::fmt::Display;
use std::path::Path;

pub use generate::{Generated, generate};
pub use random::random_seed;
pub use smalti_llm as llm;
pub use text::{Chat, Language, Prompt, StopStrings};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file or a server cannot be reached.
    #[error("{0}")]
    Access(String),
    /// One of the model's files is malformed, or uses something unsupported.
    #[error("{0}")]
    Model(String),
    /// A wrong prompt or setting.
    #[error("{0}")]
    Input(String),
    /// The model stopped in the middle of an answer.
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Load(#[from] llm::Error),
    #[error(transparent)]
    Refused(#[from] llm::Refusal),
}

impl Error {
    fn file(path: &Path, reason: impl Display) -> Self {
        Self::Access(format!("{}: {reason}", path.display()))
    }

    fn malformed(path: &Path, reason: impl Display) -> Self {
        Self::Model(format!("{}: {reason}", path.display()))
    }
}
