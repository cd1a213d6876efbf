//! Conversions to and from the float formats, each with a single rounding.

use half::{bf16, f16};

use crate::Scalar;

/// A binary float format narrower than F64.
#[derive(Clone, Copy)]
struct Format {
    fraction_bits: u32,
    bias: i32,
    largest: u64,
    /// What a magnitude past `largest` becomes.
    overflow: u64,
    nan: u64,
}

const E4M3: Format = Format { fraction_bits: 3, bias: 7, largest: 0x7e, overflow: 0x7e, nan: 0x7f };
const E5M2: Format = Format { fraction_bits: 2, bias: 15, largest: 0x7b, overflow: 0x7b, nan: 0x7f };
const E4M3_FNUZ: Format = Format { fraction_bits: 3, bias: 8, largest: 0x7f, overflow: 0x7f, nan: 0x80 };
const E5M2_FNUZ: Format = Format { fraction_bits: 2, bias: 16, largest: 0x7f, overflow: 0x7f, nan: 0x80 };
const F16: Format = Format { fraction_bits: 10, bias: 15, largest: 0x7bff, overflow: 0x7c00, nan: 0x7fff };
const BF16: Format = Format { fraction_bits: 7, bias: 127, largest: 0x7f7f, overflow: 0x7f80, nan: 0x7fff };

impl Format {
    /// The bit pattern, without its sign, of the value nearest to `value`; ties go to even.
    fn round_magnitude(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.nan;
        }
        let bits = value.abs().to_bits();
        let exponent = (bits >> 52) as i32 - 1023 + self.bias;
        let significand = bits & ((1 << 52) - 1) | 1 << 52;
        let dropped = 52 - self.fraction_bits + (1 - exponent).max(0) as u32;
        if dropped > 53 {
            return 0;
        }
        let odd = significand >> dropped & 1;
        let kept = (significand + (1 << (dropped - 1)) - 1 + odd) >> dropped;
        // The leading one, and any carry out of the rounding, add themselves to the exponent field.
        let rounded = (((exponent - 1).max(0) as u64) << self.fraction_bits) + kept;
        if rounded > self.largest { self.overflow } else { rounded }
    }
}

impl Scalar {
    #[inline]
    pub(crate) const fn sign_bit(self) -> u64 {
        1 << (self.bits() - 1)
    }

    /// The value of a bit pattern: exact for floats. I1 and pointers read as unsigned, other integers as signed.
    #[inline]
    pub fn to_f64(self, bits: u64) -> f64 {
        match self {
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
            Self::BF16 => f32::from_bits((bits as u32) << 16).into(),
            Self::F16 => f16::from_bits(bits as u16).to_f32_const().into(),
            Self::F8E5M2 => f16::from_bits((bits as u16) << 8).to_f32_const().into(),
            Self::F8E4M3 if bits & 0x7f == 0x7f => f64::NAN,
            // In an F16's fields the bias is 8 too large, for denormals too.
            Self::F8E4M3 => {
                let widened = (bits & 0x80) << 8 | (bits & 0x7f) << 7;
                f64::from(f16::from_bits(widened as u16).to_f32_const()) * 256.0
            }
            Self::F8E4M3Fnuz | Self::F8E5M2Fnuz if bits == 0x80 => f64::NAN,
            Self::F8E4M3Fnuz | Self::F8E5M2Fnuz => {
                let Format { fraction_bits, bias, .. } = if self == Self::F8E4M3Fnuz { E4M3_FNUZ } else { E5M2_FNUZ };
                f64::from_bits((bits & 0x80) << 56 | (bits & 0x7f) << (52 - fraction_bits)) * 2f64.powi(1023 - bias)
            }
            Self::I1 | Self::Ptr => bits as f64,
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => self.signed(bits) as f64,
        }
    }

    /// The bit pattern nearest to `value`, as [`CastOp::Float`](crate::CastOp::Float) rounds it.
    /// For an integer type it truncates and wraps.
    #[inline]
    pub fn from_f64(self, value: f64) -> u64 {
        let format = match self {
            Self::F32 => return (value as f32).to_bits().into(),
            Self::F64 => return value.to_bits(),
            Self::BF16 => BF16,
            Self::F16 => F16,
            Self::F8E5M2 => E5M2,
            Self::F8E4M3 => E4M3,
            Self::F8E4M3Fnuz => E4M3_FNUZ,
            Self::F8E5M2Fnuz => E5M2_FNUZ,
            _ => return self.truncate(value as i128 as u64),
        };
        let magnitude = format.round_magnitude(value);
        let is_negative = value.is_sign_negative() && !value.is_nan() && !(self.is_fnuz() && magnitude == 0);
        if is_negative { self.sign_bit() | magnitude } else { magnitude }
    }

    /// Like `from_f64`, from an F32, and quicker for the 16-bit formats.
    #[inline]
    pub(crate) fn round_f32(self, value: f32) -> u64 {
        match self {
            Self::F16 if !value.is_nan() => f16::from_f32_const(value).to_bits().into(),
            Self::BF16 if !value.is_nan() => bf16::from_f32_const(value).to_bits().into(),
            _ => self.from_f64(value.into()),
        }
    }

    pub(crate) fn round_toward_zero(self, value: f64) -> u64 {
        let nearest = self.from_f64(value);
        if self.to_f64(nearest).abs() > value.abs() { nearest - 1 } else { nearest }
    }

    /// The float nearest to an integer given by sign and magnitude.
    #[inline]
    pub(crate) fn round_integer(self, negative: bool, magnitude: u64) -> u64 {
        let bits = match self {
            Self::F32 => (magnitude as f32).to_bits().into(),
            Self::F64 => (magnitude as f64).to_bits(),
            // Bits that an F64 cannot hold stick to the lowest one that it can, so that only one rounding decides.
            _ if magnitude >> 53 != 0 => {
                let sticky = u64::from(magnitude & 0x7ff != 0) << 11;
                self.from_f64((magnitude & !0x7ff | sticky) as f64)
            }
            _ => self.from_f64(magnitude as f64),
        };
        if negative { bits | self.sign_bit() } else { bits }
    }
}

/// `a * b + c` in a float type, rounded once.
#[inline]
pub fn fma(ty: Scalar, a: u64, b: u64, c: u64) -> u64 {
    match ty {
        Scalar::F32 => {
            let [a, b, c] = [a, b, c].map(|bits| f32::from_bits(bits as u32));
            a.mul_add(b, c).to_bits().into()
        }
        Scalar::F64 => f64::from_bits(a).mul_add(f64::from_bits(b), f64::from_bits(c)).to_bits(),
        _ => ty.from_f64(add_to_odd(ty.to_f64(a) * ty.to_f64(b), ty.to_f64(c))),
    }
}

/// The sum, with its last bit set if it is inexact. Rounding that to a narrower format is then correct.
fn add_to_odd(a: f64, b: f64) -> f64 {
    let sum = a + b;
    let b_part = sum - a;
    let error = (a - (sum - b_part)) + (b - b_part);
    if !sum.is_finite() || error == 0.0 || sum.to_bits() & 1 == 1 {
        sum
    } else if error > 0.0 {
        sum.next_up()
    } else {
        sum.next_down()
    }
}
