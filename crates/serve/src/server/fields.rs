//! A JSON object whose fields are taken one by one, so that none can be overlooked.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};
use smalti_llm::Token;

use super::fault::{Fault, excerpt};

pub(super) struct Fields {
    /// The way to this object, such as `messages[2].`
    prefix: String,
    left: Map<String, Value>,
}

impl Fields {
    pub fn of_body(left: Map<String, Value>) -> Self {
        Self { prefix: String::new(), left }
    }

    pub fn nested(path: &str, value: Value) -> Result<Self, Fault> {
        match value {
            Value::Object(left) => Ok(Self { prefix: format!("{path}."), left }),
            _ => Err(Fault::invalid(path, "must be an object")),
        }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// A null counts as absent.
    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.left.remove(name).filter(|value| !value.is_null())
    }

    /// `read` gives `None` for a value that is not as `expected`.
    pub fn read<T>(
        &mut self,
        name: &str,
        expected: &str,
        read: impl FnOnce(Value) -> Option<T>,
    ) -> Result<Option<T>, Fault> {
        let Some(value) = self.take(name) else { return Ok(None) };
        read(value).map(Some).ok_or_else(|| Fault::invalid(&self.path(name), format!("must be {expected}")))
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>, Fault> {
        self.read(name, "true or false", |value| value.as_bool())
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>, Fault> {
        self.read(name, "a string", text)
    }

    pub fn required_text(&mut self, name: &str) -> Result<String, Fault> {
        self.text(name)?.ok_or_else(|| Fault::invalid(&self.path(name), "is required"))
    }

    pub fn number(&mut self, name: &str, range: RangeInclusive<f32>) -> Result<Option<f32>, Fault> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.read(name, &expected, |value| Some(value.as_f64()? as f32).filter(|number| range.contains(number)))
    }

    pub fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, Fault> {
        let expected = format!("an integer from {} to {}", range.start(), range.end());
        self.read(name, &expected, |value| usize::try_from(value.as_u64()?).ok().filter(|count| range.contains(count)))
    }

    /// For a feature that we lack, but that clients mention even when they do not use it.
    pub fn only(&mut self, name: &str, harmless: &[Value]) -> Result<(), Fault> {
        match self.take(name) {
            Some(value) if !harmless.contains(&value) => {
                let path = self.path(name);
                Err(Fault::unsupported(&path, format!("{path} = {}", excerpt(&value.to_string()))))
            }
            _ => Ok(()),
        }
    }

    /// Refuses whatever was not taken.
    pub fn finish(self) -> Result<(), Fault> {
        let Some((name, _)) = self.left.iter().find(|(_, value)| !value.is_null()) else { return Ok(()) };
        let path = self.path(&excerpt(name));
        Err(Fault::unsupported(&path, &path))
    }
}

pub(super) fn text(value: Value) -> Option<String> {
    if let Value::String(text) = value { Some(text) } else { None }
}

pub(super) fn list<T>(value: Value, item: impl FnMut(Value) -> Option<T>) -> Option<Vec<T>> {
    if let Value::Array(items) = value { items.into_iter().map(item).collect() } else { None }
}

pub(super) fn tokens(value: Value) -> Option<Vec<Token>> {
    list(value, |token| Token::try_from(token.as_u64()?).ok())
}
