//! Directed rounding: round to nearest, find on which side the exact result lies, and step to that neighbour.

use smalti_ir::{CastOp, CompareOp, Scalar, UnaryOp};

use crate::term::{Beside, Term};

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Nearest,
    TowardZero,
    Down,
    Up,
}

impl Rounding {
    pub fn parse(modifier: &str) -> Option<Self> {
        Some(match modifier {
            "rn" => Self::Nearest,
            "rz" => Self::TowardZero,
            "rm" => Self::Down,
            "rp" => Self::Up,
            _ => return None,
        })
    }

    /// `sides` tells where the exact result is below `nearest`, and where above.
    fn correct<'a>(self, nearest: Term<'a>, sides: impl FnOnce() -> [Term<'a>; 2]) -> Term<'a> {
        if self == Self::Nearest {
            return nearest;
        }
        let ([below, above], negative, bits) = (sides(), nearest.sign_is_set(), nearest.bits());
        let (inward, outward) = (bits - 1, bits + 1);
        let stepped = match self {
            Self::Down => bits.unless(below, inward.unless(negative, outward)),
            Self::Up => bits.unless(above, outward.unless(negative, inward)),
            _ => bits.unless(below & !negative | above & negative, inward),
        };
        stepped.fit(nearest.elem())
    }
}

/// Where the exact result is below and above, from anything with the sign of `exact - nearest`. NaN is neither.
fn sides(excess: Term<'_>) -> [Term<'_>; 2] {
    [excess.below(0.0), excess.above(0.0)]
}

/// An addition that no product is fused into.
fn sum<'a>(a: Term<'a>, b: Term<'a>) -> Term<'a> {
    a.fma(1.0, b)
}

pub fn add<'a>(a: Term<'a>, b: Term<'a>, rounding: Rounding) -> Term<'a> {
    if rounding == Rounding::Down {
        // This also gives a sum of zero its sign.
        return -add(-a, -b, Rounding::Up);
    }
    let nearest = sum(a, b);
    rounding.correct(nearest, || {
        let swap = a.abs().below(b.abs());
        sides(sum(sum(a.unless(swap, b), -nearest), b.unless(swap, a)))
    })
}

/// Something with the sign of `x * y - z`, for a `z` near that product, however small.
fn product_less<'a>(x: Term<'a>, y: Term<'a>, z: Term<'a>) -> Term<'a> {
    let (tiny, lift) = if x.elem() == Scalar::F32 { (-70, 80) } else { (-900, 600) };
    let lifted = |value: Term<'a>, condition| value.unless(condition, value * 2f64.powi(lift));
    let (is_tiny, is_zero, swap) = (z.abs().below(2f64.powi(tiny)), z.equals(0.0), x.abs().above(y.abs()));
    let (smaller, larger) = (x.unless(swap, y), y.unless(swap, x));
    lifted(smaller, is_tiny).fma(lifted(larger, is_zero), -lifted(z, is_tiny))
}

pub fn multiply<'a>(a: Term<'a>, b: Term<'a>, rounding: Rounding) -> Term<'a> {
    let nearest = a.fma(b, -0.0);
    rounding.correct(nearest, || sides(product_less(a, b, nearest)))
}

pub fn divide<'a>(a: Term<'a>, b: Term<'a>, rounding: Rounding) -> Term<'a> {
    let nearest = a / b;
    rounding.correct(nearest, || sides(-product_less(nearest, b.abs(), a.unless(b.sign_is_set(), -a))))
}

pub fn root(a: Term<'_>, rounding: Rounding) -> Term<'_> {
    let nearest = a.unary(UnaryOp::SqrtExact);
    rounding.correct(nearest, || sides(-product_less(nearest, nearest, a)))
}

/// None for F64 in a directed mode, where no wider type holds the product.
pub fn fma<'a>(a: Term<'a>, b: Term<'a>, c: Term<'a>, rounding: Rounding) -> Option<Term<'a>> {
    match a.elem() {
        _ if rounding == Rounding::Nearest => Some(a.fma(b, c)),
        Scalar::F32 => {
            // Rounding twice in one direction does no harm.
            let [a, b, c] = [a, b, c].map(|x| x.float(Scalar::F64));
            Some(narrow(add(a * b, c, rounding), Scalar::F32, rounding))
        }
        _ => None,
    }
}

/// From F32 or F64, to a type of at least 16 bits.
pub fn narrow(x: Term<'_>, to: Scalar, rounding: Rounding) -> Term<'_> {
    let nearest = x.float(to);
    rounding.correct(nearest, || {
        let back = nearest.float(x.elem());
        [x.below(back), x.above(back)]
    })
}

pub fn from_integer(x: Term<'_>, signed: bool, to: Scalar, rounding: Rounding) -> Term<'_> {
    let (there, back, less) = match signed {
        true => (CastOp::SignedToFloat, CastOp::FloatToSigned, CompareOp::SLt),
        false => (CastOp::UnsignedToFloat, CastOp::FloatToUnsigned, CompareOp::ULt),
    };
    let nearest = x.cast(there, to);
    rounding.correct(nearest, || {
        let wide = if to.bits() == 16 { nearest.float(Scalar::F32) } else { nearest };
        let end = 2f64.powi(x.width() as i32 - i32::from(signed)).beside(wide);
        let (too_high, too_low) = (!wide.below(end), wide.below(-end));
        let whole = wide.unless(too_high | too_low, 0.0).cast(back, x.elem());
        [too_high | x.compare(less, whole) & !too_low, too_low | whole.compare(less, x) & !too_high]
    })
}
