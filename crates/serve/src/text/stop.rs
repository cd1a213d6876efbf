//! Stop strings.

use crate::{Error, Result};

const MOST_STRINGS: usize = 32;
const MOST_BYTES: usize = 256;

/// Passes text on up to the first stop string, and holds back whatever may yet become one.
///
/// The first is the one that ends first, so that it does not matter where tokens happen to end.
#[derive(Clone, Debug, Default)]
pub struct StopStrings {
    strings: Vec<String>,
    held: String,
    is_stopped: bool,
}

impl StopStrings {
    pub fn new(strings: Vec<String>) -> Result<Self> {
        if strings.len() > MOST_STRINGS || strings.iter().any(|string| !(1..=MOST_BYTES).contains(&string.len())) {
            return Err(Error::Input(format!(
                "stop takes up to {MOST_STRINGS} strings, of 1 to {MOST_BYTES} bytes each"
            )));
        }
        Ok(Self { strings, ..Self::default() })
    }

    pub(crate) fn push(&mut self, text: &str) -> String {
        if self.is_stopped {
            return String::new();
        }
        self.held += text;
        let found =
            self.strings.iter().filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((_, start)) = found.min() {
            self.is_stopped = true;
            self.held.truncate(start);
            return self.finish();
        }
        let begins_a_stop = |&start: &usize| self.strings.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let certain = self.held.char_indices().map(|(start, _)| start).find(begins_a_stop);
        self.held.drain(..certain.unwrap_or(self.held.len())).collect()
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub(crate) fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
