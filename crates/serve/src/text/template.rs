//! Chat templates, rendered as transformers renders them.

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

use super::python;

const NAME: &str = "template";

/// A conversation that is to be answered.
#[derive(Clone, Debug)]
pub struct Chat {
    /// Objects with a `role` and a `content`.
    pub(crate) messages: Vec<Value>,
    /// Further variables of the template, such as `enable_thinking`.
    pub(crate) variables: Map<String, Value>,
}

impl Chat {
    /// From roles and contents.
    pub fn new<'a>(messages: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let messages = messages.into_iter().map(|(role, content)| json!({"role": role, "content": content}));
        Self { messages: messages.collect(), variables: Map::new() }
    }

    /// Sets a variable of the template. `value` is JSON, or else a string.
    pub fn set(&mut self, name: &str, value: &str) {
        self.variables.insert(name.into(), serde_json::from_str(value).unwrap_or_else(|_| value.into()));
    }
}

pub(super) struct Template {
    environment: Environment<'static>,
    /// `bos_token` and its kin.
    tokens: Map<String, Value>,
}

impl Template {
    pub fn new(source: &str, tokens: Map<String, Value>) -> Result<Self, String> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(|error| error.to_string())?);
        python::install(&mut environment);
        // Jinja reads every kind of line end as a line feed.
        let source = without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
        environment.add_template_owned(NAME, source).map_err(|error| error.to_string())?;
        Ok(Self { environment, tokens })
    }

    pub fn render(&self, chat: &Chat) -> Result<String, String> {
        let defaults = [("add_generation_prompt", true.into()), ("tools", ().into()), ("documents", ().into())];
        let given =
            self.tokens.iter().chain(&chat.variables).map(|(name, value)| (name.as_str(), python::value(value)));
        let messages = ("messages", chat.messages.iter().map(python::value).collect());
        let variables = minijinja::Value::from_pairs(defaults.into_iter().chain(given).chain([messages]));

        // Fuel pays for instructions and for the bytes that they make, so an honest template needs more for a long chat.
        let bytes: usize = chat.messages.iter().filter_map(|message| message["content"].as_str()).map(str::len).sum();
        let mut environment = self.environment.clone();
        environment.set_fuel(Some((500_000 + 2_000 * chat.messages.len() + bytes).min(20_000_000) as u64));
        let rendered = environment.get_template(NAME).and_then(|template| template.render(variables));
        rendered.map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => "the chat template takes too long on these messages".into(),
            _ => format!("the chat template refuses these messages: {error}"),
        })
    }
}

/// `{% generation %}` marks the assistant's words for training. For rendering it is only a scope.
fn without_generation_tags(source: &str) -> String {
    let rename = |tag: &str| match tag.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+']).trim()) {
        Some("generation" | "endgeneration") => tag.replacen("generation", "with", 1),
        _ => tag.to_owned(),
    };
    Vec::from_iter(source.split("{%").map(rename)).join("{%")
}
