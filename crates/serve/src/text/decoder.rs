//! Tokens to text, one at a time.

use smalti_llm::Token;

use super::Tokenizer;

/// Holds back the start of a character until its last byte comes. Bytes that are no character become U+FFFD.
pub(crate) struct Decoder {
    unfinished: Vec<u8>,
    starts_text: bool,
    shows_special: bool,
    characters: usize,
}

impl Decoder {
    /// Unless it `starts_text`, a space before the first word is part of the text.
    pub fn new(starts_text: bool, shows_special: bool) -> Self {
        Self { unfinished: Vec::new(), starts_text, shows_special, characters: 0 }
    }

    pub fn push(&mut self, tokenizer: &Tokenizer, token: Token) -> String {
        let is_shown = self.shows_special || !tokenizer.is_special(token);
        let Some(bytes) = tokenizer.bytes(token).filter(|_| is_shown) else { return String::new() };
        let is_padding = std::mem::take(&mut self.starts_text) && tokenizer.is_padded() && bytes.starts_with(b" ");
        self.unfinished.extend(&bytes[usize::from(is_padding)..]);
        let last = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        self.take(self.unfinished.len() - if may_go_on { last.len() } else { 0 })
    }

    pub fn finish(&mut self) -> String {
        self.take(self.unfinished.len())
    }

    pub fn characters(&self) -> usize {
        self.characters
    }

    fn take(&mut self, bytes: usize) -> String {
        let text = String::from_utf8_lossy(self.unfinished.drain(..bytes).as_slice()).into_owned();
        self.characters += text.chars().count();
        text
    }
}
