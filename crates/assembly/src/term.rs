//! Tile values with operators, so that an instruction's meaning reads as a formula.

use std::cell::RefCell;
use std::ops;

use smalti_ir::{BinaryOp, Builder, CastOp, CompareOp, Op, Scalar, Type, UnaryOp, Value};

pub struct Terms<'f>(pub RefCell<Builder<'f>>);

impl<'f> Terms<'f> {
    pub fn new(builder: Builder<'f>) -> Self {
        Self(RefCell::new(builder))
    }

    pub fn of(&self, value: Value) -> Term<'_> {
        Term { value, sink: self }
    }
}

/// Hides the lifetime of the function, which a cell would make invariant.
trait Sink {
    fn with(&self, work: &mut dyn FnMut(&mut Builder));
}

impl Sink for Terms<'_> {
    fn with(&self, work: &mut dyn FnMut(&mut Builder)) {
        work(&mut self.0.borrow_mut());
    }
}

#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub value: Value,
    sink: &'a dyn Sink,
}

/// A term, or a number that takes the type and shape of the term beside it.
pub trait Beside<'a>: Copy {
    fn beside(self, other: Term<'a>) -> Term<'a>;
}

impl<'a> Beside<'a> for Term<'a> {
    fn beside(self, _: Term<'a>) -> Term<'a> {
        self
    }
}

/// A bit pattern.
impl<'a> Beside<'a> for u64 {
    fn beside(self, other: Term<'a>) -> Term<'a> {
        other.constant(other.elem(), self)
    }
}

impl<'a> Beside<'a> for f64 {
    fn beside(self, other: Term<'a>) -> Term<'a> {
        other.elem().from_f64(self).beside(other)
    }
}

pub fn integer_of(bits: u32) -> Scalar {
    match bits {
        1 => Scalar::I1,
        2..=8 => Scalar::I8,
        9..=16 => Scalar::I16,
        17..=32 => Scalar::I32,
        _ => Scalar::I64,
    }
}

impl<'a> Term<'a> {
    pub fn build<T>(self, mut work: impl FnMut(&mut Builder) -> T) -> T {
        let mut outcome = None;
        self.sink.with(&mut |builder| outcome = Some(work(builder)));
        outcome.expect("the sink runs the work")
    }

    pub fn make(self, work: impl FnMut(&mut Builder) -> Value) -> Self {
        Self { value: self.build(work), ..self }
    }

    pub fn ty(self) -> Type {
        self.build(|builder| builder.func.ty(self.value).clone())
    }

    pub fn elem(self) -> Scalar {
        self.ty().elem
    }

    pub fn width(self) -> u64 {
        self.elem().bits().into()
    }

    /// An operation whose result has this term's shape.
    pub fn emit(self, op: Op, args: &[Self], elem: Scalar) -> Self {
        let (ty, args) = (self.ty().with_elem(elem), args.iter().map(|arg| arg.value).collect::<Vec<_>>());
        self.make(|builder| builder.value(op.clone(), &args, ty.clone()))
    }

    pub fn constant(self, elem: Scalar, bits: u64) -> Self {
        self.emit(Op::Const(elem.truncate(bits)), &[], elem)
    }

    pub fn unary(self, op: UnaryOp) -> Self {
        self.emit(Op::Unary(op), &[self], self.elem())
    }

    pub fn binary(self, op: BinaryOp, other: impl Beside<'a>) -> Self {
        self.emit(Op::Binary(op), &[self, other.beside(self)], self.elem())
    }

    pub fn compare(self, op: CompareOp, other: impl Beside<'a>) -> Self {
        self.emit(Op::Compare(op), &[self, other.beside(self)], Scalar::I1)
    }

    pub fn cast(self, op: CastOp, to: Scalar) -> Self {
        if self.elem() == to { self } else { self.emit(Op::Cast(op), &[self], to) }
    }

    pub fn fma(self, factor: impl Beside<'a>, addend: impl Beside<'a>) -> Self {
        self.emit(Op::Fma, &[self, factor.beside(self), addend.beside(self)], self.elem())
    }

    /// This term, but `other` where the condition holds.
    pub fn unless(self, condition: Self, other: impl Beside<'a>) -> Self {
        self.emit(Op::Select, &[condition, other.beside(self), self], self.elem())
    }

    /// The bit pattern, as an integer.
    pub fn bits(self) -> Self {
        self.cast(CastOp::Bitcast, integer_of(self.elem().bits()))
    }

    /// The bit pattern in another type: its low bits, or with zeros above it.
    pub fn fit(self, to: Scalar) -> Self {
        if self.elem() == to {
            self
        } else {
            self.bits().resize(false, integer_of(to.bits())).cast(CastOp::Bitcast, to)
        }
    }

    pub fn resize(self, signed: bool, to: Scalar) -> Self {
        let extend = if signed { CastOp::SignExtend } else { CastOp::ZeroExtend };
        self.cast(if to.bits() < self.elem().bits() { CastOp::Truncate } else { extend }, to)
    }

    pub fn float(self, to: Scalar) -> Self {
        self.cast(CastOp::Float, to)
    }

    /// Part `index` of the bit pattern, counting from the low end.
    pub fn part(self, index: usize, elem: Scalar) -> Self {
        (self.bits() >> (index as u64 * u64::from(elem.bits()))).fit(elem)
    }

    /// The bit patterns side by side, the first at the low end.
    pub fn join(parts: &[Self]) -> Self {
        let width = parts[0].width();
        let whole = integer_of(width as u32 * parts.len() as u32);
        (1..).zip(&parts[1..]).fold(parts[0].fit(whole), |low, (index, part)| low | part.fit(whole) << (index * width))
    }

    pub fn shift_right(self, signed: bool, count: impl Beside<'a>) -> Self {
        self.binary(if signed { BinaryOp::AShr } else { BinaryOp::LShr }, count)
    }

    pub fn equals(self, other: impl Beside<'a>) -> Self {
        self.compare(if self.elem().is_float() { CompareOp::FEq } else { CompareOp::Eq }, other)
    }

    /// Of floats, or of unsigned integers.
    pub fn below(self, other: impl Beside<'a>) -> Self {
        self.compare(if self.elem().is_float() { CompareOp::FLt } else { CompareOp::ULt }, other)
    }

    pub fn above(self, other: impl Beside<'a>) -> Self {
        other.beside(self).below(self)
    }

    pub fn is_nan(self) -> Self {
        self.compare(CompareOp::FNe, self)
    }

    pub fn sign_is_set(self) -> Self {
        self.bits().compare(CompareOp::SLt, 0)
    }

    pub fn abs(self) -> Self {
        self.unary(if self.elem().is_float() { UnaryOp::FAbs } else { UnaryOp::Abs })
    }

    pub fn with_sign_of(self, other: Self) -> Self {
        (self.abs().bits() | other.bits() & 1 << (self.width() - 1)).fit(self.elem())
    }

    /// Horner's rule, the constant term first.
    pub fn polynomial(self, coefficients: &[f64]) -> Self {
        let terms = coefficients.iter().rev().map(|coefficient| coefficient.beside(self));
        terms.reduce(|sum, coefficient| sum.fma(self, coefficient)).expect("a polynomial has a term")
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $integer:ident $float:ident,)*) => {$(
        impl<'a, T: Beside<'a>> ops::$trait<T> for Term<'a> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(if self.elem().is_float() { BinaryOp::$float } else { BinaryOp::$integer }, other)
            }
        }
    )*};
}

operators! {
    Add add Add FAdd,
    Sub sub Sub FSub,
    Mul mul Mul FMul,
    Div div UDiv FDivExact,
    BitAnd bitand And And,
    BitOr bitor Or Or,
    BitXor bitxor Xor Xor,
    Shl shl Shl Shl,
    Shr shr LShr LShr,
}

impl ops::Not for Term<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self ^ u64::MAX
    }
}

impl ops::Neg for Term<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        if self.elem().is_float() { self.unary(UnaryOp::FNeg) } else { 0.beside(self) - self }
    }
}
