//! Data whose arithmetic is exact, because its magnitude is tracked.

use smalti_ir::{BinaryOp, CastOp, CompareOp, DotPrecision, Op, Scalar, Type, UnaryOp, Value};

use super::Generator;

/// The largest magnitude of an input, and of a value that has been tamed.
pub const SMALL: f64 = 2.0;

/// A value that holds integers of at most this magnitude. Integer types wrap exactly, so their bound may be infinite.
#[derive(Clone, Copy)]
pub struct Data {
    pub value: Value,
    pub bound: f64,
}

impl Data {
    pub fn small(value: Value) -> Self {
        Self { value, bound: SMALL }
    }

    pub fn unbounded(value: Value) -> Self {
        Self { value, bound: f64::INFINITY }
    }
}

/// Every integer up to this magnitude is a value of the type.
pub fn capacity(elem: Scalar) -> f64 {
    match elem {
        Scalar::F8E5M2 => 8.0,
        Scalar::F8E4M3 => 16.0,
        Scalar::I8 => 127.0,
        Scalar::BF16 => 256.0,
        Scalar::F16 => 2048.0,
        Scalar::I16 => 32767.0,
        _ => 16_777_216.0,
    }
}

pub fn accumulator(operand: Scalar) -> Scalar {
    match operand {
        Scalar::I8 => Scalar::I32,
        Scalar::F64 => Scalar::F64,
        _ => Scalar::F32,
    }
}

impl Generator {
    /// Brings a value within `limit`, or within [`SMALL`], in a way that still depends on its low digits.
    pub fn tame(&self, x: Data, limit: f64) -> Data {
        let elem = self.elem(x.value);
        if x.bound <= limit.max(SMALL) || elem == Scalar::I1 {
            return Data { bound: x.bound.min(limit.max(SMALL)), ..x };
        }
        let integer = if elem.is_float() { self.convert_unchecked(x.value, Scalar::I32) } else { x.value };
        Data::small(self.convert_unchecked(self.with_constant(BinaryOp::SRem, integer, SMALL + 1.0), elem))
    }

    /// A cast between any two types. It may round, which is as deterministic as being exact.
    pub fn convert(&self, x: Data, to: Scalar) -> Data {
        let from = self.elem(x.value);
        let x = match to {
            _ if from == to => return x,
            Scalar::I1 => return Data::small(self.convert_unchecked(x.value, to)),
            _ if from.is_int() && to.is_int() => {
                if from.bits() < to.bits() && self.random.percent(25) {
                    return Data::unbounded(self.cast(CastOp::ZeroExtend, x.value, to));
                }
                x
            }
            _ if to.is_int() => self.tame(x, capacity(to)),
            _ => self.tame(x, 30_000.0),
        };
        // The coarsest format rounds up by an eighth at most.
        let bound = if to.is_float() && x.bound > capacity(to) { x.bound * 1.125 } else { x.bound };
        Data { value: self.convert_unchecked(x.value, to), bound }
    }

    fn convert_unchecked(&self, x: Value, to: Scalar) -> Value {
        let from = self.elem(x);
        let through = |op, middle| self.convert_unchecked(self.cast(op, x, middle), to);
        let zero = || self.constant(from, &[], 0.0);
        match (from.is_float(), to.is_float()) {
            _ if from == to => x,
            (true, true) if from == Scalar::F32 && to.bits() == 16 && self.random.percent(20) => {
                self.cast(CastOp::FloatTowardZero, x, to)
            }
            (true, true) => self.cast(CastOp::Float, x, to),
            _ if from.is_fp8() => through(CastOp::Float, self.random.pick(&[Scalar::F16, Scalar::F32])),
            (true, false) if to == Scalar::I1 => self.compare(CompareOp::FNe, x, zero()),
            (true, false) => self.cast(CastOp::FloatToSigned, x, to),
            _ if from == Scalar::I1 => through(CastOp::ZeroExtend, if to.is_int() { to } else { Scalar::I32 }),
            (false, true) if to.is_fp8() => through(CastOp::SignedToFloat, Scalar::F32),
            (false, true) => self.cast(CastOp::SignedToFloat, x, to),
            _ if to == Scalar::I1 => self.compare(CompareOp::Ne, x, zero()),
            _ => self.cast(if from.bits() < to.bits() { CastOp::SignExtend } else { CastOp::Truncate }, x, to),
        }
    }

    /// The value in a type that has arithmetic.
    pub fn computable(&self, x: Data) -> Data {
        match self.elem(x.value) {
            Scalar::I1 => self.convert(x, Scalar::I32),
            elem if elem.is_fp8() => self.convert(x, self.random.pick(&[Scalar::F16, Scalar::BF16, Scalar::F32])),
            _ => x,
        }
    }

    /// A random operation on two values of one type that has arithmetic.
    pub fn arithmetic(&self, a: Data, b: Data) -> Data {
        use BinaryOp::*;
        let elem = self.elem(a.value);
        if elem.is_int() {
            let op = self.random.pick(&[Add, Add, Add, Sub, Mul, Mul, SMin, SMax, UMin, UMax, And, Or, Xor]);
            return Data::unbounded(self.binary(op, a.value, b.value));
        }
        let op = self.random.pick(&[FAdd, FAdd, FAdd, FSub, FMul, FMul, FMin, FMax, FMinNan, FMaxNan]);
        let limit = if op == FMul { (capacity(elem) / 2.0).sqrt() } else { capacity(elem) / 2.0 };
        let (a, b) = (self.tame(a, limit), self.tame(b, limit));
        match op {
            FMul if self.random.percent(30) => Data {
                value: self.elementwise(Op::Fma, &[a.value, b.value, a.value], elem),
                bound: a.bound * (b.bound + 1.0),
            },
            FMul => Data { value: self.mul(a.value, b.value), bound: a.bound * b.bound },
            _ => Data { value: self.binary(op, a.value, b.value), bound: a.bound + b.bound },
        }
    }

    /// A random operation on one value of a type that has arithmetic.
    pub fn unary(&self, x: Data) -> Data {
        use BinaryOp::*;
        use UnaryOp::*;
        let (random, elem) = (&self.random, self.elem(x.value));
        let unary = |op, x| self.elementwise(Op::Unary(op), &[x], elem);
        if elem.is_int() {
            let with = |op, choices: &[i32]| self.binary(op, x.value, self.given(elem, random.pick(choices).into()));
            return Data::unbounded(match random.below(12) {
                0 => unary(Abs, x.value),
                1 if elem.bits() >= 32 => with(UMulHigh, &[-1, 0x1234_5679, -77_777]),
                1..=4 => with(random.pick(&[SDiv, UDiv, SRem, SRem, URem]), &[1, 2, 3, 4, 8, 16, 32, 48, 64, -16]),
                5 | 6 => with(random.pick(&[Shl, LShr, AShr]), &[0, 1, 2, 3, 4, 7, 31, 70]),
                7 => with(random.pick(&[And, Or, Xor]), &[0, 1, 3, 7, 15, 23, 16, 64, -16, -4, -1]),
                _ => with(random.pick(&[Add, Add, Sub, Mul, SMin, SMax]), &[0, 1, 2, 3, 4, 16, 32, 48, -1, -16, -64]),
            });
        }
        let rounded = |x| unary(random.pick(&[Floor, Ceil, RoundEven]), x);
        let value = match random.below(if elem.bits() >= 32 { 6 } else { 2 }) {
            0 => unary(FAbs, x.value),
            1 => unary(FNeg, x.value),
            2 => rounded(self.with_constant(FMul, x.value, 0.5)),
            3 => rounded(self.with_constant(FDivExact, x.value, 3)),
            4 => rounded(unary(SqrtExact, unary(FAbs, x.value))),
            _ => self.with_constant(FRem, x.value, 5),
        };
        Data { value, ..x }
    }

    pub fn comparison(&self, a: Value, b: Value) -> Value {
        use CompareOp::*;
        let ops: &[_] =
            if self.elem(a).is_float() { &[FEq, FNe, FLt, FLe] } else { &[Eq, Ne, SLt, SLt, SLe, ULt, ULe] };
        let (a, b) = if self.random.percent(50) { (a, b) } else { (b, a) };
        self.compare(self.random.pick(ops), a, b)
    }

    /// The element types of a dot's two operands.
    pub fn dot_types(&self) -> [Scalar; 2] {
        use Scalar::*;
        let elem = self.random.weighted(&[(6, F16), (6, BF16), (4, F32), (4, F8E4M3), (1, F8E5M2), (3, I8), (1, F64)]);
        [elem, if elem.is_fp8() && self.random.percent(30) { F8E5M2 } else { elem }]
    }

    /// `acc + a @ b`, or `a @ b`.
    pub fn dot(&self, a: Value, b: Value, acc: Option<Value>) -> Value {
        let mut ty = Type { elem: accumulator(self.elem(a)), shape: self.shape(a) };
        let last = ty.rank() - 1;
        ty.shape[last] = self.shape(b)[last];
        let is_f32 = self.elem(a) == Scalar::F32;
        let op = Op::Dot(if is_f32 && self.random.percent(70) { DotPrecision::Tf32 } else { DotPrecision::Ieee });
        match acc {
            Some(acc) if self.random.percent(70) => self.value(op, &[a, b, acc], ty),
            _ => {
                let product = self.value(op, &[a, b, self.constant(ty.elem, &ty.shape, 0.0)], ty);
                acc.map_or(product, |acc| self.add(acc, product))
            }
        }
    }
}
