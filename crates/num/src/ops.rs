//! The scalar operations.
//!
//! Float arithmetic is defined on F16, BF16, F32 and F64, and rounds to nearest even. FP8 is only moved, cast and
//! multiplied in dots. A back end may fuse a multiplication into an addition unless the launch forbids it.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    /// Of a signed integer; wraps.
    Abs,
    FAbs,
    /// Flips the sign bit.
    FNeg,
    /// F32 only. May be approximate, as are `Exp2`, `Sqrt` and `Rsqrt`, and all four may flush denormals.
    Exp,
    /// F32 only.
    Exp2,
    /// F32 or F64, as are all that follow.
    Sqrt,
    /// Correctly rounded.
    SqrtExact,
    Rsqrt,
    Floor,
    Ceil,
    /// To the nearest integer, ties to even.
    RoundEven,
}

/// Both operands and the result have one type. Integer arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// The high half of the unsigned product; I32 or I64.
    UMulHigh,
    /// Truncates. As for the next three, a zero divisor or an overflow gives an unspecified value and never traps.
    SDiv,
    UDiv,
    /// Takes the dividend's sign.
    SRem,
    URem,
    SMin,
    UMin,
    SMax,
    UMax,
    And,
    Or,
    Xor,
    /// The count is unsigned, and counts past the width shift everything out, here and in the next two.
    Shl,
    LShr,
    AShr,
    FAdd,
    FSub,
    FMul,
    /// Within 2 ulp for F32.
    FDiv,
    /// Correctly rounded.
    FDivExact,
    /// C's `fmod`.
    FRem,
    /// Returns the other operand if one is NaN, as does `FMax`.
    FMin,
    FMax,
    /// Returns NaN if either operand is NaN, as does `FMaxNan`.
    FMinNan,
    FMaxNan,
}

impl BinaryOp {
    pub const fn is_commutative(self) -> bool {
        use BinaryOp::*;
        !matches!(self, Sub | SDiv | UDiv | SRem | URem | Shl | LShr | AShr | FSub | FDiv | FDivExact | FRem)
    }
}

/// Gives I1. "Greater" is spelt by swapping the operands. Of the float comparisons only `FNe` holds for a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CompareOp {
    Eq,
    Ne,
    SLt,
    SLe,
    ULt,
    ULe,
    FEq,
    FNe,
    FLt,
    FLe,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CastOp {
    /// Between types of one width, `Ptr` and I64 included.
    Bitcast,
    /// To a narrower integer; to I1 it keeps the lowest bit.
    Truncate,
    SignExtend,
    ZeroExtend,
    /// Between any two float types, to nearest even. To FP8 it saturates to the largest finite value.
    Float,
    /// From F32 to F16 or BF16, or from F64 to F32, toward zero.
    FloatTowardZero,
    /// Truncates; out of range the result is unspecified. This and the next three take no FP8 and no I1.
    FloatToSigned,
    FloatToUnsigned,
    SignedToFloat,
    UnsignedToFloat,
}

/// A read-modify-write that returns the old value. The integer forms take I32 and I64, `FAdd` F16 to F64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AtomicOp {
    Add,
    FAdd,
    SMin,
    UMin,
    SMax,
    UMax,
    And,
    Or,
    Xor,
    Exchange,
    /// Takes the expected value, then the new one. Also takes I16.
    CompareExchange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryOrder {
    Relaxed,
    Acquire,
    Release,
    AcquireRelease,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryScope {
    Block,
    Device,
    System,
}

/// Where an access may be cached: PTX's `.ca`, `.cg`, `.cs`, `.cv`, `.wb` and `.wt`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheHint {
    AllLevels,
    Global,
    Streaming,
    Volatile,
    WriteBack,
    WriteThrough,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Eviction {
    First,
    Last,
}
