//! How [`Op::Print`](crate::Op::Print) spells its lines, which are Triton's.

use crate::{Scalar, Type};

/// How one element is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notation {
    Signed,
    Unsigned,
    /// With six decimals, as C's `%f`.
    Float,
    /// The bit pattern after `0x`, padded with zeros to this many digits.
    Hex(u32),
}

impl Notation {
    pub fn of(elem: Scalar, hex: bool, signed: bool) -> Self {
        match elem {
            Scalar::Ptr => Self::Hex(1),
            _ if hex => Self::Hex(elem.bits().div_ceil(4)),
            _ if elem.is_float() => Self::Float,
            _ if signed => Self::Signed,
            _ => Self::Unsigned,
        }
    }

    /// The `printf` conversion for the element once it is extended to a 64-bit integer or a double.
    pub fn conversion(self) -> String {
        match self {
            Self::Signed => "%lld".into(),
            Self::Unsigned => "%llu".into(),
            Self::Float => "%f".into(),
            Self::Hex(digits) => format!("0x%0{digits}llx"),
        }
    }

    fn show(self, elem: Scalar, bits: u64) -> String {
        match self {
            Self::Signed => elem.signed(bits).to_string(),
            Self::Unsigned => bits.to_string(),
            Self::Float => format!("{:.6}", elem.to_f64(bits)).to_lowercase(),
            Self::Hex(digits) => format!("0x{bits:0width$x}", width = digits as usize),
        }
    }
}

/// How many columns an index takes on an axis of this size: those of the largest.
pub fn index_width(size: u32) -> usize {
    (size - 1).checked_ilog10().map_or(1, |log| log as usize + 1)
}

/// The `printf` format of one line. It takes the three program ids and the operand's indices, each as a 32-bit
/// integer, and then the element, as [`Notation::conversion`] says.
pub fn format(prefix: &str, operand: Option<(&Type, Notation)>) -> String {
    let prefix = prefix.replace('%', "%%");
    let Some((ty, notation)) = operand else { return format!("pid (%u, %u, %u){prefix}\n") };
    let indices: Vec<_> = ty.shape.iter().map(|&size| format!("%{}u", index_width(size))).collect();
    format!("pid (%u, %u, %u) idx ({}){prefix}{}\n", indices.join(", "), notation.conversion())
}

/// All the lines of one program, given the operand's elements in row-major order.
pub fn lines(program: [u32; 3], prefix: &str, operand: Option<(&Type, Notation, &[u64])>) -> String {
    let [x, y, z] = program;
    let Some((ty, notation, elements)) = operand else { return format!("pid ({x}, {y}, {z}){prefix}\n") };
    let line = |(at, &bits)| {
        let indices = coordinates(&ty.shape, at).into_iter().zip(&ty.shape);
        let indices: Vec<_> = indices.map(|(index, &size)| format!("{index:0$}", index_width(size))).collect();
        format!("pid ({x}, {y}, {z}) idx ({}){prefix}{}\n", indices.join(", "), notation.show(ty.elem, bits))
    };
    elements.iter().enumerate().map(line).collect()
}

fn coordinates(shape: &[u32], position: usize) -> Vec<u32> {
    (0..shape.len()).map(|axis| position as u32 / shape[axis + 1..].iter().product::<u32>() % shape[axis]).collect()
}
