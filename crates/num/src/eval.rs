//! What each operation computes.
//!
//! Where an operation's result is unspecified or may be approximate, this gives one valid answer.

use crate::{AtomicOp, BinaryOp, CastOp, CompareOp, Scalar, UnaryOp};

impl UnaryOp {
    #[inline]
    pub fn apply(self, ty: Scalar, x: u64) -> u64 {
        let float = |function: fn(f64) -> f64| ty.from_f64(function(ty.to_f64(x)));
        match self {
            Self::Abs => ty.truncate(ty.signed(x).unsigned_abs()),
            Self::FAbs => x & !ty.sign_bit(),
            Self::FNeg => x ^ ty.sign_bit(),
            Self::Exp => float(f64::exp),
            Self::Exp2 => float(f64::exp2),
            Self::Sqrt | Self::SqrtExact => float(f64::sqrt),
            Self::Rsqrt => float(|x| x.sqrt().recip()),
            Self::Floor => float(f64::floor),
            Self::Ceil => float(f64::ceil),
            Self::RoundEven => float(f64::round_ties_even),
        }
    }
}

/// Float arithmetic. An F64 has over twice the digits of any narrower format, so rounding twice does no harm.
macro_rules! arithmetic {
    ($ty:ident, $a:ident $op:tt $b:ident) => {
        match $ty {
            Scalar::F32 => u64::from((f32::from_bits($a as u32) $op f32::from_bits($b as u32)).to_bits()),
            _ => $ty.from_f64($ty.to_f64($a) $op $ty.to_f64($b)),
        }
    };
}

impl BinaryOp {
    #[inline]
    pub fn apply(self, ty: Scalar, a: u64, b: u64) -> u64 {
        let width = u64::from(ty.bits());
        let pick = |first: bool| if first { a } else { b };
        ty.truncate(match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::UMulHigh => ((u128::from(a) * u128::from(b)) >> width) as u64,
            Self::SDiv | Self::UDiv if b == 0 => u64::MAX,
            Self::SRem | Self::URem if b == 0 => a,
            Self::SDiv => ty.signed(a).wrapping_div(ty.signed(b)) as u64,
            Self::UDiv => a / b,
            Self::SRem => ty.signed(a).wrapping_rem(ty.signed(b)) as u64,
            Self::URem => a % b,
            Self::SMin => pick(ty.signed(a) < ty.signed(b)),
            Self::UMin => a.min(b),
            Self::SMax => pick(ty.signed(a) > ty.signed(b)),
            Self::UMax => a.max(b),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::Shl | Self::LShr if b >= width => 0,
            Self::Shl => a << b,
            Self::LShr => a >> b,
            Self::AShr => (ty.signed(a) >> b.min(63)) as u64,
            Self::FAdd => arithmetic!(ty, a + b),
            Self::FSub => arithmetic!(ty, a - b),
            Self::FMul => arithmetic!(ty, a * b),
            Self::FDiv | Self::FDivExact => arithmetic!(ty, a / b),
            Self::FRem => arithmetic!(ty, a % b),
            Self::FMin | Self::FMax | Self::FMinNan | Self::FMaxNan => {
                let (x, y) = (ty.to_f64(a), ty.to_f64(b));
                if x.is_nan() || y.is_nan() {
                    pick(x.is_nan() == matches!(self, Self::FMinNan | Self::FMaxNan))
                } else {
                    // The total order puts -0 below +0, as PTX does.
                    pick(x.total_cmp(&y).is_lt() == matches!(self, Self::FMin | Self::FMinNan))
                }
            }
        })
    }
}

impl CompareOp {
    #[inline]
    pub fn apply(self, ty: Scalar, a: u64, b: u64) -> bool {
        match self {
            Self::Eq => a == b,
            Self::Ne => a != b,
            Self::SLt => ty.signed(a) < ty.signed(b),
            Self::SLe => ty.signed(a) <= ty.signed(b),
            Self::ULt => a < b,
            Self::ULe => a <= b,
            Self::FEq => ty.to_f64(a) == ty.to_f64(b),
            Self::FNe => ty.to_f64(a) != ty.to_f64(b),
            Self::FLt => ty.to_f64(a) < ty.to_f64(b),
            Self::FLe => ty.to_f64(a) <= ty.to_f64(b),
        }
    }
}

impl CastOp {
    #[inline]
    pub fn apply(self, from: Scalar, to: Scalar, x: u64) -> u64 {
        match self {
            Self::Bitcast | Self::ZeroExtend => x,
            Self::Truncate => to.truncate(x),
            Self::SignExtend => to.truncate(from.signed(x) as u64),
            Self::Float if from == Scalar::F32 => to.round_f32(f32::from_bits(x as u32)),
            Self::Float => to.from_f64(from.to_f64(x)),
            Self::FloatTowardZero => to.round_toward_zero(from.to_f64(x)),
            Self::FloatToSigned => {
                let largest = (to.sign_bit() - 1) as i64;
                to.truncate((from.to_f64(x) as i64).clamp(-largest - 1, largest) as u64)
            }
            Self::FloatToUnsigned => (from.to_f64(x) as u64).min(to.truncate(u64::MAX)),
            Self::SignedToFloat => to.round_integer(from.signed(x) < 0, from.signed(x).unsigned_abs()),
            Self::UnsignedToFloat => to.round_integer(false, x),
        }
    }
}

impl AtomicOp {
    /// What memory holds afterwards. For `CompareExchange`, that is once the comparison has succeeded.
    #[inline]
    pub fn apply(self, ty: Scalar, old: u64, value: u64) -> u64 {
        let op = match self {
            Self::Add => BinaryOp::Add,
            Self::FAdd => BinaryOp::FAdd,
            Self::SMin => BinaryOp::SMin,
            Self::UMin => BinaryOp::UMin,
            Self::SMax => BinaryOp::SMax,
            Self::UMax => BinaryOp::UMax,
            Self::And => BinaryOp::And,
            Self::Or => BinaryOp::Or,
            Self::Xor => BinaryOp::Xor,
            Self::Exchange | Self::CompareExchange => return value,
        };
        op.apply(ty, old, value)
    }
}
