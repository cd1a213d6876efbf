//! Several compiled kernels as one translation unit.

use crate::{ENTRY_SYMBOL, Vectors, c};

/// Starts the definition of each function of a kernel but its entry.
const DEFINITION: &str = "static __attribute__((noinline)) void ";

/// Joins sources that were compiled for `vectors`. Nothing is exported, and the entry of source `i` is named
/// [`ENTRY_SYMBOL`] with `_i` after it.
pub fn bundle(sources: &[&str], vectors: Vectors) -> String {
    let mut code = String::new();
    for (number, source) in sources.iter().enumerate() {
        let own =
            c::unlink(source).replace(&format!("\nvoid {ENTRY_SYMBOL}("), &format!("\n{DEFINITION}{ENTRY_SYMBOL}("));
        let names: Vec<_> = own.lines().filter_map(|line| line.strip_prefix(DEFINITION)?.split('(').next()).collect();
        code.extend(names.iter().map(|name| format!("#define {name} {name}_{number}\n")));
        code.push_str(&own);
        code.extend(names.iter().map(|name| format!("#undef {name}\n")));
    }
    c::link(&code, vectors)
}
