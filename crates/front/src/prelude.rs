//! The part of the language that is written in the language. A function is parsed only when a kernel calls it.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use crate::Source;
use crate::names::{Module, Name};
use crate::value::Val;

const FILES: &[(Module, &str)] = &[
    (Module::Language, include_str!("prelude/standard.py")),
    (Module::Language, include_str!("prelude/movement.py")),
    (Module::Language, include_str!("prelude/random.py")),
    (Module::Language, include_str!("prelude/formats.py")),
    (Module::Language, include_str!("prelude/elementary.py")),
    (Module::Language, include_str!("prelude/trigonometry.py")),
    (Module::Libdevice, include_str!("prelude/libdevice.py")),
];

/// Each function's text, which runs from its `def` to the two blank lines after it.
static FUNCTIONS: LazyLock<FxHashMap<(Module, &str), &str>> = LazyLock::new(|| {
    let functions = |(module, file): (Module, &'static str)| {
        file.split("\n\n\n")
            .filter_map(move |text| Some(((module, text.strip_prefix("def ")?.split('(').next()?), text)))
    };
    FILES.iter().copied().flat_map(functions).collect()
});

pub fn defines(name: &Name) -> bool {
    FUNCTIONS.contains_key(&(name.module, &*name.member))
}

pub fn source(name: &Name) -> Option<Source> {
    let text = FUNCTIONS.get(&(name.module, &*name.member))?;
    Some(Source { text: text.to_string(), file: name.to_string(), first_line: 1 })
}

/// What the prelude's files import, or a private function of theirs.
pub fn global(name: &str) -> Option<Val> {
    match name {
        "tl" => Some(Module::Language.value()),
        "intrinsics" => Some(Module::Intrinsics.value()),
        _ if name.starts_with('_') => Module::Language.member(name),
        _ => None,
    }
}
