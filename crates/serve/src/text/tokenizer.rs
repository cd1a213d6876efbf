//! `tokenizer.json`, read as transformers reads it.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use smalti_llm::Token;
use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, Model};

use super::Prompt;
use crate::{Error, Result};

/// How the vocabulary spells bytes.
#[derive(Clone, Copy, PartialEq)]
enum Spelling {
    /// A printable character for each byte, as in GPT-2.
    ByteLevel,
    /// `▁` for a space and `<0x0A>` for a stray byte. `padded` if a space is put before the text, and taken off again.
    SentencePiece { padded: bool },
}

pub(crate) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    spelling: Spelling,
    added: HashMap<Token, AddedToken>,
}

impl Tokenizer {
    /// `settings` is `tokenizer_config.json`, and `config` is `config.json`.
    pub fn load(path: &Path, settings: &Value, config: &Value) -> Result<Self> {
        let bytes = fs::read(path).map_err(|error| Error::file(path, error))?;
        Self::new(&bytes, settings, config).map_err(|reason| Error::malformed(path, reason))
    }

    pub(super) fn new(json: &[u8], settings: &Value, config: &Value) -> tokenizers::Result<Self> {
        let mut inner = tokenizers::Tokenizer::from_bytes(json)?;
        // They are left over from training, and would silently change a prompt.
        inner.with_padding(None).with_truncation(None)?;
        let mut spelling = spelling(&serde_json::to_value(inner.get_decoder())?)?;

        // For this class transformers ignores the file, whose older form puts a space after every special token.
        let is_llama = settings["tokenizer_class"].as_str().is_some_and(|class| class.contains("LlamaTokenizer"));
        if is_llama && config["model_type"] == "llama" && spelling != Spelling::ByteLevel {
            let padded = settings["add_prefix_space"] != false;
            let scheme = match (padded, settings["legacy"] == true) {
                (false, _) => PrependScheme::Never,
                (true, false) => PrependScheme::First,
                (true, true) => PrependScheme::Always,
            };
            inner
                .with_normalizer(None::<NormalizerWrapper>)?
                .with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
            spelling = Spelling::SentencePiece { padded };
        }

        add_listed_tokens(&mut inner, settings)?;
        Ok(Self { added: inner.get_added_tokens_decoder().into_iter().collect(), inner, spelling })
    }

    pub fn encode(&self, text: &str, framed: bool) -> Result<Prompt> {
        let failed = |error| Error::Input(format!("the prompt cannot be tokenised: {error}"));
        let encoding = self.inner.encode_fast(text, framed).map_err(failed)?;
        let added = encoding.get_special_tokens_mask().iter().take_while(|&&mask| mask == 1).count();
        Ok(Prompt { tokens: encoding.get_ids().to_vec(), added, is_closed: false })
    }

    pub fn id(&self, token: &str) -> Option<Token> {
        self.inner.token_to_id(token)
    }

    pub fn is_special(&self, token: Token) -> bool {
        self.added.get(&token).is_some_and(|token| token.special)
    }

    /// Whether a text's first space is the tokenizer's own.
    pub fn is_padded(&self) -> bool {
        self.spelling == Spelling::SentencePiece { padded: true }
    }

    /// They may be part of a character. Models often have more rows than the tokenizer has tokens, and those have none.
    pub fn bytes(&self, token: Token) -> Option<Vec<u8>> {
        let added = self.added.get(&token).map(|token| token.content.clone());
        Some(match self.spelling {
            Spelling::ByteLevel if let Some(text) = added => text.into_bytes(),
            Spelling::ByteLevel => {
                let piece = self.inner.get_model().id_to_token(token)?;
                piece.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| piece.into_bytes())
            }
            Spelling::SentencePiece { .. } => {
                let piece = added.or_else(|| self.inner.get_model().id_to_token(token))?;
                let digits = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                match digits.filter(|digits| digits.len() == 2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
                    Some(byte) => vec![byte],
                    None => piece.replace('▁', " ").into_bytes(),
                }
            }
        })
    }
}

/// Printable bytes stand for themselves, and the others take the characters from U+0100 on, in order.
fn byte_of(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

/// Knowing each token's bytes makes streaming exact, where running the file's decoder on a window of tokens is not.
fn spelling(decoder: &Value) -> Result<Spelling, String> {
    let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(decoder), Vec::as_slice);
    let mut steps = steps.iter().filter(|step| step["type"] != "ByteFallback" && step["type"] != "Fuse");
    let spaces = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    match (steps.next(), steps.next(), steps.next()) {
        (Some(only), None, _) if only["type"] == "ByteLevel" => Ok(Spelling::ByteLevel),
        (Some(only), None, _) if only["type"] == "Metaspace" && only["replacement"] == "▁" => {
            Ok(Spelling::SentencePiece { padded: only["prepend_scheme"] != "never" })
        }
        (Some(first), second, None) if *first == spaces && second.is_none_or(|second| *second == strip) => {
            Ok(Spelling::SentencePiece { padded: second.is_some() })
        }
        _ => Err(format!("the decoder {decoder} is not supported: only byte-level and SentencePiece ones are")),
    }
}

/// Fine-tuned models may list their new tokens in `tokenizer_config.json` alone.
fn add_listed_tokens(tokenizer: &mut tokenizers::Tokenizer, settings: &Value) -> tokenizers::Result<()> {
    let known = tokenizer.get_added_tokens_decoder();
    let listed = settings["added_tokens_decoder"].as_object().into_iter().flatten();
    let mut new = Vec::from_iter(listed.filter_map(|(id, token)| {
        let flag = |name: &str| token[name] == true;
        let token = AddedToken::from(token["content"].as_str()?, flag("special"))
            .lstrip(flag("lstrip"))
            .rstrip(flag("rstrip"))
            .single_word(flag("single_word"))
            .normalized(flag("normalized"));
        id.parse::<Token>().ok().filter(|id| known.get(id) != Some(&token)).map(|id| (id, token))
    }));
    if !new.is_empty() {
        new.sort_by_key(|(id, _)| *id);
        tokenizer.add_tokens(new.into_iter().map(|(_, token)| token))?;
    }
    let known = tokenizer.get_added_vocabulary().get_vocab();
    let extra = ["additional_special_tokens", "extra_special_tokens"].map(|name| settings[name].as_array());
    let extra = extra.into_iter().flatten().flatten().filter_map(|token| token.as_str().or(token["content"].as_str()));
    let extra =
        Vec::from_iter(extra.filter(|text| !known.contains_key(*text)).map(|text| AddedToken::from(text, true)));
    if !extra.is_empty() {
        tokenizer.add_special_tokens(extra)?;
    }
    Ok(())
}
