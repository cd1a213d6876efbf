//! The part of the language that is written in the language. A function is parsed only when a kernel calls it.

mod rounded;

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
    (Module::Language, include_str!("prelude/series.py")),
    (Module::Cuda, include_str!("prelude/cuda.py")),
    (Module::Libdevice, include_str!("prelude/libdevice/bessel.py")),
    (Module::Libdevice, include_str!("prelude/libdevice/circular.py")),
    (Module::Libdevice, include_str!("prelude/libdevice/exponential.py")),
    (Module::Libdevice, include_str!("prelude/libdevice/floats.py")),
    (Module::Libdevice, include_str!("prelude/libdevice/instructions.py")),
    (Module::Libdevice, include_str!("prelude/libdevice/special.py")),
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
    let written = FUNCTIONS.get(&(name.module, &*name.member)).map(ToString::to_string);
    let text = written.or_else(|| rounded::source(&name.member).filter(|_| name.module == Module::Libdevice))?;
    Some(Source { text, file: name.to_string(), first_line: 1 })
}

/// What the prelude's files import, a private function of theirs, or in libdevice any of its functions.
pub fn global(caller: &Name, name: &str) -> Option<Val> {
    match name {
        "tl" => Some(Module::Language.value()),
        "intrinsics" => Some(Module::Intrinsics.value()),
        "libdevice" => Some(Module::Libdevice.value()),
        _ if caller.module == Module::Libdevice => Some(caller.module.name(name)).filter(defines).map(Val::Builtin),
        _ if name.starts_with('_') => Module::Language.member(name),
        _ => None,
    }
}
