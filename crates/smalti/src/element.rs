//! The types of an array's elements.

use std::fmt;

use half::{bf16, f16};
use smalti_ir::Scalar;

/// A Rust type that buffers can hold.
pub trait Element: Copy + Default + Send + Sync + sealed::Plain + 'static {
    /// What a kernel knows it as.
    const DTYPE: DType;
}

mod sealed {
    /// Has no padding, and but for `bool` any bytes are a value.
    pub trait Plain {}
}

macro_rules! elements {
    ($($name:ident $rust:ident $inner:ident $spelt:literal,)*) => {
        /// An element type, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`tl.", $spelt, "`, held as [`", stringify!($rust), "`].")] $name,)*
        }

        impl DType {
            /// The bytes of one element.
            pub const fn size(self) -> usize {
                match self { $(Self::$name => size_of::<$rust>(),)* }
            }

            pub(crate) const fn inner(self) -> smalti_front::DType {
                match self { $(Self::$name => smalti_front::DType::$inner,)* }
            }
        }

        $(
            impl sealed::Plain for $rust {}
            impl Element for $rust {
                const DTYPE: DType = DType::$name;
            }
        )*
    };
}

elements! {
    Bool bool INT1 "int1",
    I8 i8 INT8 "int8",
    I16 i16 INT16 "int16",
    I32 i32 INT32 "int32",
    I64 i64 INT64 "int64",
    U8 u8 UINT8 "uint8",
    U16 u16 UINT16 "uint16",
    U32 u32 UINT32 "uint32",
    U64 u64 UINT64 "uint64",
    E4M3 E4M3 FP8E4NV "float8e4nv",
    E5M2 E5M2 FP8E5 "float8e5",
    F16 f16 FP16 "float16",
    BF16 bf16 BF16 "bfloat16",
    F32 f32 FP32 "float32",
    F64 f64 FP64 "float64",
}

macro_rules! float8 {
    ($(#[$doc:meta])* $name:ident, $scalar:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The value with this bit pattern.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bit pattern.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Rounds as a kernel's `.to()` does: to the nearest, ties to even, and saturating.
            pub fn from_f32(value: f32) -> Self {
                Self(Scalar::$scalar.from_f64(value.into()) as u8)
            }

            /// The same value.
            pub fn to_f32(self) -> f32 {
                Scalar::$scalar.to_f64(self.0.into()) as f32
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    };
}

float8! {
    /// The 8-bit float with no infinity, whose largest value is 448: PyTorch's `float8_e4m3fn`.
    E4M3, F8E4M3
}
float8! {
    /// The 8-bit float whose largest finite value is 57344: PyTorch's `float8_e5m2`.
    E5M2, F8E5M2
}
