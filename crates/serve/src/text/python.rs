//! What chat templates expect of Python and of transformers.

use std::ffi::CString;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::Value as Json;

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", to_json);
    // Templates ask this of `tools`, which is None.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
}

pub(super) fn value(json: &Json) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(truth) => (*truth).into(),
        Json::Number(number) => number.as_i64().map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => text.into(),
        Json::Array(items) => items.iter().map(value).collect(),
        Json::Object(fields) => Value::from_pairs(fields.iter().map(|(name, field)| (name.as_str(), value(field)))),
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// In local time, and by the C library, as Python does it.
fn strftime_now(format: &str) -> Result<String, Error> {
    let format = CString::new(format).map_err(|_| invalid("the format of a date has a null in it"))?;
    let mut text = [0u8; 1024];
    // SAFETY: zeros are a valid `tm`, each pointer is to a live local, and `strftime` is told the buffer's size.
    let length = unsafe {
        let (now, mut time) = (libc::time(std::ptr::null_mut()), std::mem::zeroed());
        libc::localtime_r(&now, &mut time);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &time)
    };
    Ok(String::from_utf8_lossy(&text[..length]).into_owned())
}

/// The arguments of `json.dumps`.
struct Layout {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
}

/// Unlike Jinja's own filter, it escapes no HTML and keeps the order of keys.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(64));
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| invalid("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let layout = Layout { ensure_ascii: flag("ensure_ascii")?, sort_keys: flag("sort_keys")?, indent, comma, colon };
    options.assert_all_used()?;
    dump(value, &layout, 0)
}

fn dump(value: &Value, layout: &Layout, depth: usize) -> Result<String, Error> {
    if depth > 128 {
        return Err(invalid("tojson is given a value that nests too deeply"));
    }
    let (open, close, items) = match value.kind() {
        ValueKind::None => return Ok("null".into()),
        ValueKind::Bool => return Ok(value.is_true().to_string()),
        ValueKind::Number => return Ok(value.to_string()),
        ValueKind::String => return Ok(quote(&value.to_string(), layout)),
        ValueKind::Seq | ValueKind::Iterable => {
            let items = value.try_iter()?.map(|item| dump(&item, layout, depth + 1));
            ('[', ']', items.collect::<Result<Vec<_>, _>>()?)
        }
        ValueKind::Map => {
            let mut keys = Vec::from_iter(value.try_iter()?);
            if layout.sort_keys {
                keys.sort();
            }
            let field = |key: &Value| {
                let item = dump(&value.get_item(key)?, layout, depth + 1)?;
                Ok(quote(&key.to_string(), layout) + &layout.colon + &item)
            };
            ('{', '}', keys.iter().map(field).collect::<Result<_, Error>>()?)
        }
        kind => return Err(invalid(format!("tojson is given a value that is {kind}"))),
    };
    let line = |depth: usize| match layout.indent {
        Some(indent) if !items.is_empty() => format!("\n{}", " ".repeat(indent * depth)),
        _ => String::new(),
    };
    let inside = items.join(&format!("{}{}", layout.comma, line(depth + 1)));
    Ok(format!("{open}{}{inside}{}{close}", line(depth + 1), line(depth)))
}

fn quote(text: &str, layout: &Layout) -> String {
    let quoted = Json::from(text).to_string();
    if !layout.ensure_ascii {
        return quoted;
    }
    let escape = |unit: u16| if unit < 0x7f { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    quoted.encode_utf16().map(escape).collect()
}
