//! The language's element types, which unlike the IR's know their sign and what they point to.

use std::fmt;
use std::str::FromStr;

use smalti_num::Scalar;

/// A number type, or a pointer to a `DType`. It parses from a signature's names (`i32`, `*bf16`) and from the
/// language's (`int32`, `pointer<bf16>`), and prints as the latter.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DType {
    /// An index into `NUMBERS`.
    number: u8,
    pointers: u8,
}

struct Number {
    /// What `str(dtype)` gives.
    name: &'static str,
    in_signature: &'static str,
    /// Its name in the `language` module.
    attribute: &'static str,
    /// The IR lacks three FP8 formats. The prelude converts one, and the other two can only be named and compared.
    scalar: Option<Scalar>,
    class: Class,
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Signed,
    Unsigned,
    Float { mantissa: u32, bias: u32 },
}

macro_rules! numbers {
    ($($index:literal $constant:ident $name:literal $short:literal $attribute:literal $scalar:expr, $class:expr;)*) => {
        const NUMBERS: &[Number] = &[
            $(Number { name: $name, in_signature: $short, attribute: $attribute, scalar: $scalar, class: $class },)*
        ];
        impl DType {
            $(pub const $constant: Self = Self { number: $index, pointers: 0 };)*
        }
    };
}

numbers! {
    0 INT1 "int1" "i1" "int1" Some(Scalar::I1), Class::Unsigned;
    1 INT8 "int8" "i8" "int8" Some(Scalar::I8), Class::Signed;
    2 INT16 "int16" "i16" "int16" Some(Scalar::I16), Class::Signed;
    3 INT32 "int32" "i32" "int32" Some(Scalar::I32), Class::Signed;
    4 INT64 "int64" "i64" "int64" Some(Scalar::I64), Class::Signed;
    5 UINT8 "uint8" "u8" "uint8" Some(Scalar::I8), Class::Unsigned;
    6 UINT16 "uint16" "u16" "uint16" Some(Scalar::I16), Class::Unsigned;
    7 UINT32 "uint32" "u32" "uint32" Some(Scalar::I32), Class::Unsigned;
    8 UINT64 "uint64" "u64" "uint64" Some(Scalar::I64), Class::Unsigned;
    9 FP8E4NV "fp8e4nv" "fp8e4nv" "float8e4nv" Some(Scalar::F8E4M3), Class::Float { mantissa: 3, bias: 7 };
    10 FP8E5 "fp8e5" "fp8e5" "float8e5" Some(Scalar::F8E5M2), Class::Float { mantissa: 2, bias: 15 };
    11 FP16 "fp16" "fp16" "float16" Some(Scalar::F16), Class::Float { mantissa: 10, bias: 15 };
    12 BF16 "bf16" "bf16" "bfloat16" Some(Scalar::BF16), Class::Float { mantissa: 7, bias: 127 };
    13 FP32 "fp32" "fp32" "float32" Some(Scalar::F32), Class::Float { mantissa: 23, bias: 127 };
    14 FP64 "fp64" "fp64" "float64" Some(Scalar::F64), Class::Float { mantissa: 52, bias: 1023 };
    15 FP8E4B8 "fp8e4b8" "fp8e4b8" "float8e4b8" Some(Scalar::F8E4M3Fnuz), Class::Float { mantissa: 3, bias: 8 };
    16 FP8E4B15 "fp8e4b15" "fp8e4b15" "float8e4b15" None, Class::Float { mantissa: 3, bias: 15 };
    17 FP8E5B16 "fp8e5b16" "fp8e5b16" "float8e5b16" Some(Scalar::F8E5M2Fnuz), Class::Float { mantissa: 2, bias: 16 };
}

impl DType {
    pub const fn pointer_to(self) -> Self {
        Self { pointers: self.pointers.saturating_add(1), ..self }
    }

    pub fn pointee(self) -> Option<Self> {
        Some(Self { pointers: self.pointers.checked_sub(1)?, ..self })
    }

    /// The IR's type for it, unless it is an FP8 format that the IR lacks.
    pub fn scalar(self) -> Option<Scalar> {
        if self.is_pointer() { Some(Scalar::Ptr) } else { self.number().scalar }
    }

    pub fn bits(self) -> u32 {
        self.scalar().map_or(8, Scalar::bits)
    }

    pub fn is_pointer(self) -> bool {
        self.pointers > 0
    }

    /// `int1` counts as an unsigned integer.
    pub fn is_int(self) -> bool {
        self.is_signed() || self.is_unsigned()
    }

    pub fn is_signed(self) -> bool {
        self.class() == Some(Class::Signed)
    }

    pub fn is_unsigned(self) -> bool {
        self.class() == Some(Class::Unsigned)
    }

    pub fn is_float(self) -> bool {
        self.float_format().is_some()
    }

    pub(crate) fn is_fp8(self) -> bool {
        self.is_float() && self.bits() == 8
    }

    /// The mantissa's width and the exponent's bias.
    pub(crate) fn float_format(self) -> Option<(u32, u32)> {
        match self.class()? {
            Class::Float { mantissa, bias } => Some((mantissa, bias)),
            _ => None,
        }
    }

    /// The least and the greatest value of an integer type.
    pub(crate) fn int_range(self) -> (i128, i128) {
        let count = 1i128 << self.bits();
        if self.is_signed() { (-count / 2, count / 2 - 1) } else { (0, count - 1) }
    }

    pub(crate) fn int(bits: u32, signed: bool) -> Option<Self> {
        Self::numbers().find(|ty| ty.is_int() && ty.bits() == bits && (bits == 1 || ty.is_signed() == signed))
    }

    /// The type that `language.<name>` is.
    pub(crate) fn from_attribute(name: &str) -> Option<Self> {
        Self::numbers().find(|ty| ty.number().attribute == name)
    }

    fn numbers() -> impl Iterator<Item = Self> {
        (0..NUMBERS.len() as u8).map(|number| Self { number, pointers: 0 })
    }

    fn number(self) -> &'static Number {
        &NUMBERS[usize::from(self.number)]
    }

    fn class(self) -> Option<Class> {
        (!self.is_pointer()).then(|| self.number().class)
    }
}

impl FromStr for DType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut name, mut pointers) = (text, 0u8);
        // `*k` marks a pointer to constant memory, which changes no result.
        while let Some(pointee) = (name.strip_prefix("*k").or(name.strip_prefix('*')))
            .or_else(|| name.strip_prefix("pointer<")?.strip_suffix('>'))
        {
            (name, pointers) = (pointee, pointers.saturating_add(1));
        }
        let name = if name == "u1" { "i1" } else { name };
        let number = Self::numbers().find(|ty| name == ty.number().name || name == ty.number().in_signature);
        number.map(|ty| Self { pointers, ..ty }).ok_or_else(|| format!("`{text}` is not a type"))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pointee() {
            Some(pointee) => write!(f, "pointer<{pointee}>"),
            None => f.write_str(self.number().name),
        }
    }
}

impl fmt::Debug for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
