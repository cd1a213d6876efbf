//! The dialect of C that kernels are written in: its types, and a library of helpers.

mod library;
mod operators;

use std::fmt;

use smalti_ir::Scalar;

pub use library::{link, unlink};
pub use operators::{Lanes, elementwise};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Unsigned,
    Signed,
    Float,
}

/// A C scalar or vector, spelt as in `f32` or `u32x16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub kind: Kind,
    pub bits: u32,
    pub lanes: u32,
}

impl Type {
    /// How values are held. A lane has 32 or 64 bits, so that all operands of an operation fill a register alike.
    /// I1 is all zeros or all ones. The other narrow types, floats too, are zero-extended bit patterns.
    pub fn holding(elem: Scalar, lanes: u32) -> Self {
        let kind = if matches!(elem, Scalar::F32 | Scalar::F64) { Kind::Float } else { Kind::Unsigned };
        Self { kind, bits: elem.bits().max(32), lanes }
    }

    /// How values lie in the user's arrays.
    pub fn in_memory(elem: Scalar, lanes: u32) -> Self {
        Self { bits: 8 * elem.bytes(), ..Self::holding(elem, lanes) }
    }

    pub fn mask(lanes: u32) -> Self {
        Self::holding(Scalar::I1, lanes)
    }

    pub fn with_lanes(self, lanes: u32) -> Self {
        Self { lanes, ..self }
    }

    pub fn signed(self) -> Self {
        Self { kind: Kind::Signed, ..self }
    }

    pub fn unsigned(self) -> Self {
        Self { kind: Kind::Unsigned, ..self }
    }

    pub fn elem_bytes(self) -> u64 {
        u64::from(self.bits / 8)
    }

    /// `scalar` in every lane.
    pub fn splat(self, scalar: &str) -> String {
        if self.lanes == 1 { scalar.to_owned() } else { format!("splat_{self}({scalar})") }
    }

    /// The bit pattern of `x`, which has this type.
    pub fn to_bits(self, x: &str) -> String {
        if self.kind == Kind::Float { format!("bits_{self}({x})") } else { x.to_owned() }
    }

    /// The value of this type with a bit pattern.
    pub fn of_bits(self, bits: &str) -> String {
        if self.kind == Kind::Float { format!("as_{self}({bits})") } else { bits.to_owned() }
    }

    fn parse(name: &str) -> Option<Self> {
        let kind = match name.get(..1)? {
            "u" => Kind::Unsigned,
            "i" => Kind::Signed,
            "f" => Kind::Float,
            _ => return None,
        };
        let (bits, lanes) = name[1..].split_once('x').unwrap_or((&name[1..], "1"));
        let bits = bits.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))?;
        Some(Self { kind, bits, lanes: lanes.parse().ok()? })
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = match self.kind {
            Kind::Unsigned => 'u',
            Kind::Signed => 'i',
            Kind::Float => 'f',
        };
        write!(f, "{letter}{}", self.bits)?;
        if self.lanes > 1 { write!(f, "x{}", self.lanes) } else { Ok(()) }
    }
}

/// A string literal, in which only harmless characters stand for themselves.
pub fn string(text: &str) -> String {
    let spell = |byte: u8| match byte {
        b' ' | b'%' | b'(' | b')' | b',' | b':' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", text.bytes().map(spell).collect::<String>())
}

/// A scalar constant, as it is held.
pub fn literal(elem: Scalar, bits: u64) -> String {
    let (single, double) = (f32::from_bits(bits as u32), f64::from_bits(bits));
    let text = match elem {
        Scalar::I1 if bits != 0 => "~0u".to_owned(),
        Scalar::F32 if single.is_finite() => format!("{single:?}f"),
        Scalar::F64 if double.is_finite() => format!("{double:?}"),
        Scalar::F32 => format!("as_f32({bits:#x}u)"),
        Scalar::F64 => format!("as_f64({bits:#x}ull)"),
        Scalar::I64 | Scalar::Ptr => format!("{bits}ull"),
        _ => format!("{bits}u"),
    };
    if text.starts_with('-') { format!("({text})") } else { text }
}
