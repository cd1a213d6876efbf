//! Bounds on integers.

use smalti_ir::{BinaryOp, CastOp, CompareOp, Func, Op, Scalar, Type, Value};

/// Inclusive bounds on every element of a value, read as signed. A boolean is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    pub low: i64,
    pub high: i64,
}

impl Default for Interval {
    fn default() -> Self {
        Self::full(Scalar::I64)
    }
}

/// The largest grid: a `NumPrograms` is a positive I32.
pub const ANY_GRID: [u32; 3] = [i32::MAX as u32; 3];

impl Interval {
    pub fn full(elem: Scalar) -> Self {
        if elem == Scalar::I1 {
            return Self { low: 0, high: 1 };
        }
        let high = i64::MAX >> (64 - elem.bits());
        Self { low: !high, high }
    }

    fn point(value: i64) -> Self {
        Self { low: value, high: value }
    }

    /// The smallest interval around `values`, or all of the type if any of them would wrap.
    fn around(elem: Scalar, values: &[i128]) -> Self {
        let full = Self::full(elem);
        let (low, high) = values.iter().fold((i128::MAX, i128::MIN), |(low, high), &x| (low.min(x), high.max(x)));
        if low < full.low.into() || high > full.high.into() {
            full
        } else {
            Self { low: low as i64, high: high as i64 }
        }
    }

    pub fn single(self) -> Option<i64> {
        (self.low == self.high).then_some(self.low)
    }

    pub fn is_non_negative(self) -> bool {
        self.low >= 0
    }

    pub fn union(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }

    /// Bounds on the index of a `For`.
    pub fn of_index(start: Self, end: Self, step: Self) -> Self {
        match step {
            _ if step.low >= 0 && start.low < end.high => Self { low: start.low, high: end.high - 1 },
            _ if step.high <= 0 && end.low < start.high => Self { low: end.low + 1, high: start.high },
            _ => start.union(end),
        }
    }

    /// Bounds on the result of an operation with no region, in a grid no larger than `grid`.
    pub fn of(func: &Func, op: &Op, args: &[Value], ty: &Type, grid: [u32; 3], known: impl Fn(Value) -> Self) -> Self {
        let (elem, full) = (ty.elem, Self::full(ty.elem));
        if !elem.is_int() {
            return full;
        }
        let arg = |at: usize| known(args[at]);
        match *op {
            Op::Const(bits) => Self::point(if elem == Scalar::I1 { bits as i64 } else { elem.signed(bits) }),
            Op::ProgramId(axis) => Self::around(elem, &[0, grid[usize::from(axis)].saturating_sub(1).into()]),
            Op::NumPrograms(axis) => Self::around(elem, &[1, grid[usize::from(axis)].into()]),
            Op::Iota => Self { low: 0, high: ty.elements() as i64 - 1 },
            Op::Broadcast | Op::Reshape | Op::Permute(_) | Op::MultipleOf(_) | Op::Contiguous(_) => arg(0),
            Op::Select => arg(1).union(arg(2)),
            Op::Binary(op) if elem != Scalar::I1 => Self::binary(op, elem, arg(0), arg(1)),
            Op::Compare(op) if func.ty(args[0]).elem != Scalar::I1 => {
                Self::compare(op, arg(0), arg(1)).map_or(full, |holds| Self::point(holds.into()))
            }
            Op::Cast(CastOp::SignExtend) if func.ty(args[0]).elem == Scalar::I1 => Self { low: -1, high: 0 },
            Op::Cast(CastOp::ZeroExtend) if !arg(0).is_non_negative() => {
                Self { low: 0, high: func.ty(args[0]).elem.truncate(u64::MAX) as i64 }
            }
            Op::Cast(CastOp::SignExtend | CastOp::ZeroExtend | CastOp::Truncate) => {
                Self::around(elem, &[arg(0).low.into(), arg(0).high.into()])
            }
            _ => full,
        }
    }

    /// A division by zero has no specified result, so these bounds need not cover it.
    fn binary(op: BinaryOp, elem: Scalar, a: Self, b: Self) -> Self {
        use BinaryOp::*;
        let corners = |b: Self, combine: fn(i128, i128) -> i128| {
            let pairs = [(a.low, b.low), (a.low, b.high), (a.high, b.low), (a.high, b.high)];
            Self::around(elem, &pairs.map(|(x, y)| combine(x.into(), y.into())))
        };
        let natural = a.is_non_negative() && b.is_non_negative();
        let counts = b.is_non_negative() && b.high < elem.bits().into();
        match op {
            Add => corners(b, |x, y| x + y),
            Sub => corners(b, |x, y| x - y),
            Mul => corners(b, |x, y| x * y),
            SMin => corners(b, i128::min),
            SMax => corners(b, i128::max),
            UMin if natural => corners(b, i128::min),
            UMax if natural => corners(b, i128::max),
            SDiv | UDiv if b.high > 0 && (natural || op == SDiv && b.is_non_negative()) => {
                corners(Self { low: b.low.max(1), ..b }, |x, y| x / y)
            }
            SRem | URem if natural && b.high > 0 => Self { low: 0, high: a.high.min(b.high - 1) },
            SRem | URem if a.is_non_negative() => Self { low: 0, high: a.high },
            SRem if b.low > 0 => Self { low: 1 - b.high, high: b.high - 1 },
            URem if b.low > 0 => Self { low: 0, high: b.high - 1 },
            And if natural => Self { low: 0, high: a.high.min(b.high) },
            And if a.is_non_negative() => Self { low: 0, high: a.high },
            And if b.is_non_negative() => Self { low: 0, high: b.high },
            Or | Xor if natural => Self { low: 0, high: i64::MAX >> ((a.high | b.high).leading_zeros() - 1) },
            Shl if counts => corners(b, |x, y| x << y),
            AShr if counts => corners(b, |x, y| x >> y),
            LShr if counts && natural => corners(b, |x, y| x >> y),
            _ => Self::full(elem),
        }
    }

    fn compare(op: CompareOp, a: Self, b: Self) -> Option<bool> {
        let decide = |always: bool, never: bool| (always || never).then_some(always);
        let apart = a.high < b.low || b.high < a.low;
        match op {
            CompareOp::ULt | CompareOp::ULe if !a.is_non_negative() || !b.is_non_negative() => None,
            CompareOp::SLt | CompareOp::ULt => decide(a.high < b.low, a.low >= b.high),
            CompareOp::SLe | CompareOp::ULe => decide(a.high <= b.low, a.low > b.high),
            CompareOp::Eq => decide(false, apart),
            CompareOp::Ne => decide(apart, false),
            _ => None,
        }
    }
}
