//! Puts in front of a kernel the definitions that it names, and no others: headers would triple the compile time.
//!
//! The `.h` files beside this one hold templates. Each starts with a line `//@ NAME TAG...`, and defines `NAME_$T` for
//! any type `$T` that has all the tags; the first that fits is taken. The template named `type` defines `$T` itself.
//!
//! | Tag | Holds for |
//! | --- | --- |
//! | `f32`, `u16`, ... | that element type |
//! | `float`, `narrow` | floats; elements of under 32 bits |
//! | `scalar`, `x8`, ... | that many lanes |
//! | `avx`, `avx512` | vectors held in one register of at least that instruction set |
//! | `avx2` | `avx` vectors on a machine without AVX-512 |
//! | `wide` | `avx` vectors of at least 8 lanes, which fill a register even at 16 bits a lane |
//! | `fma` | anything, on a machine known to fuse multiplication and addition |
//!
//! [`expand`] lists the placeholders. Instructions are spelt in `asm`, on which gcc and clang agree, unlike builtins.

use std::sync::LazyLock;

use rustc_hash::FxHashSet;

use super::{Kind, Type};
use crate::Vectors;

const PREAMBLE: &str = include_str!("preamble.h");
const FILES: [&str; 4] =
    [include_str!("lanes.h"), include_str!("memory.h"), include_str!("arithmetic.h"), include_str!("formats.h")];

struct Template {
    name: &'static str,
    tags: Vec<&'static str>,
    text: String,
}

static TEMPLATES: LazyLock<Vec<Template>> = LazyLock::new(|| {
    let parse = |section: &'static str| {
        let mut lines = section.lines();
        let mut words = lines.next()?.split_whitespace();
        let code = lines.filter(|line| !line.is_empty() && !line.trim_start().starts_with("//"));
        Some(Template {
            name: words.next()?,
            tags: words.collect(),
            text: code.flat_map(|line| [line, "\n"]).collect(),
        })
    };
    FILES.iter().flat_map(|file| file.split("//@ ").skip(1)).filter_map(parse).collect()
});

/// A whole translation unit that ends with `code`.
pub fn link(code: &str, vectors: Vectors) -> String {
    let mut unit = PREAMBLE.to_owned();
    define_names(code, vectors, &mut FxHashSet::default(), &mut unit);
    unit + "\n" + code
}

/// The `code` that [`link`] was given. No definition has an empty line.
pub fn unlink(unit: &str) -> &str {
    unit.split_once("\n\n").map_or(unit, |(_, code)| code)
}

fn define_names(code: &str, vectors: Vectors, defined: &mut FxHashSet<(&'static str, Type)>, unit: &mut String) {
    for word in code.split(|c: char| !c.is_ascii_alphanumeric() && c != '_') {
        let (name, ty) = word.rsplit_once('_').unwrap_or(("type", word));
        let Some(ty) = Type::parse(ty) else { continue };
        let fits =
            |template: &&Template| template.name == name && template.tags.iter().all(|tag| has(ty, vectors, tag));
        if let Some(template) = TEMPLATES.iter().find(fits)
            && defined.insert((template.name, ty))
        {
            let text = expand(&template.text, ty);
            define_names(&text, vectors, defined, unit);
            unit.push_str(&text);
        }
    }
}

fn has(ty: Type, vectors: Vectors, tag: &str) -> bool {
    let in_register = (128..=32 * vectors.lanes()).contains(&(ty.bits.max(32) * ty.lanes));
    match tag {
        "float" => ty.kind == Kind::Float,
        "narrow" => ty.bits < 32,
        "scalar" => ty.lanes == 1,
        "fma" => vectors != Vectors::Portable,
        "avx" => in_register && vectors != Vectors::Portable,
        "wide" => has(ty, vectors, "avx") && ty.lanes >= 8,
        "avx2" => in_register && vectors == Vectors::Avx2,
        "avx512" => in_register && vectors == Vectors::Avx512,
        _ => match tag.strip_prefix('x') {
            Some(lanes) => lanes.parse() == Ok(ty.lanes),
            None => Type::parse(tag) == Some(ty.with_lanes(1)),
        },
    }
}

fn expand(template: &str, ty: Type) -> String {
    let by_width = |choices: [&str; 4]| choices[ty.bits.ilog2() as usize - 3].to_owned();
    let each_lane = |item: &dyn Fn(u32) -> String| (0..ty.lanes).map(item).collect::<Vec<_>>().join(", ");
    let zip = |from: u32| each_lane(&|lane| (from + lane / 2 + lane % 2 * ty.lanes).to_string());
    let mut pieces = template.split('$');
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (placeholder, rest) = piece.split_at(1);
        text += &match placeholder {
            "T" => ty.to_string(),
            "E" => ty.with_lanes(1).to_string(),
            "H" => ty.with_lanes(ty.lanes / 2).to_string(),
            "U" => ty.unsigned().to_string(),
            "I" => ty.signed().to_string(),
            // As held in a register.
            "R" => Type { bits: ty.bits.max(32), ..ty }.to_string(),
            "N" => ty.lanes.to_string(),
            "B" => ty.bits.to_string(),
            "x" if ty.lanes == 1 => String::new(),
            "x" => format!("x{}", ty.lanes),
            // The suffixes of x86 instructions on floats and on integers, and of C's float functions.
            "p" => by_width(["", "", "ps", "pd"]),
            "w" => by_width(["b", "w", "d", "q"]),
            "f" => by_width(["", "", "f", ""]),
            // Lists with an item for each lane: `x`; the lane's number; the low or high halves of two vectors, zipped.
            "*" => each_lane(&|_| "x".to_owned()),
            "#" => each_lane(&|lane| lane.to_string()),
            "<" => zip(0),
            ">" => zip(ty.lanes / 2),
            // An immediate operand in `asm`.
            "=" => "$".to_owned(),
            _ => unreachable!("the library has no placeholder ${placeholder}"),
        };
        text += rest;
    }
    text
}
