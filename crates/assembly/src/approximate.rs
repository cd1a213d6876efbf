//! The `.approx` functions of F32. Each is within the error that PTX allows, but not bit for bit a GPU's result.

use std::f64::consts::{LOG2_E, TAU};

use smalti_ir::{CastOp, Scalar, UnaryOp};

use crate::term::{Beside, Term};

pub fn function<'a>(name: &str, x: Term<'a>) -> Option<Term<'a>> {
    Some(match name {
        "ex2" => {
            // The IR's own may flush a subnormal result.
            let is_tiny = x.below(-126.0);
            let power = x.unless(is_tiny, x + 64.0).unary(UnaryOp::Exp2);
            power.unless(is_tiny, power * 2f64.powi(-64))
        }
        "lg2" => logarithm(x),
        "sin" => {
            let turn = turns(x);
            sine(turn.unless(turn.abs().above(0.25), 0.5.beside(x).with_sign_of(turn) - turn)).unless(x.equals(0.0), x)
        }
        "cos" => sine(-turns(x).abs() + 0.25).unless(x.equals(0.0), 1.0),
        "tanh" => {
            let near = x * (x * x).polynomial(&[1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0]);
            let far = (-2.0).beside(x) / ((x.abs() * (2.0 * LOG2_E)).unary(UnaryOp::Exp2) + 1.0) + 1.0;
            near.unless(x.abs().above(0.25), far.with_sign_of(x))
        }
        _ => return None,
    })
}

/// What is left of an angle, in turns, after the nearest whole turn.
fn turns(x: Term<'_>) -> Term<'_> {
    let turns = x.fma(1.0 / TAU, -0.0);
    turns - turns.unary(UnaryOp::RoundEven)
}

/// Taylor's series, for up to a quarter turn.
fn sine(turn: Term<'_>) -> Term<'_> {
    let coefficients = (1..=7).scan(TAU, |next: &mut f64, k| {
        Some(std::mem::replace(next, *next * -TAU * TAU / f64::from(2 * k * (2 * k + 1))))
    });
    turn * (turn * turn).polynomial(&coefficients.collect::<Vec<_>>())
}

fn logarithm(x: Term<'_>) -> Term<'_> {
    let is_tiny = x.below(2f64.powi(-100));
    let bits = x.unless(is_tiny, x * 2f64.powi(64)).bits();
    let exponent = (bits - u64::from(std::f32::consts::FRAC_1_SQRT_2.to_bits())).shift_right(true, 23);
    let mantissa = (bits - (exponent << 23)).fit(Scalar::F32);
    // log(m) = 2 atanh((m - 1) / (m + 1))
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let series = (s * s).polynomial(&[1.0, 3.0, 5.0, 7.0, 9.0].map(|odd| 2.0 * LOG2_E / odd));
    let whole = exponent.unless(is_tiny, exponent - 64).cast(CastOp::SignedToFloat, Scalar::F32);
    let special = x.unless(x.below(0.0), f64::NAN).unless(x.equals(0.0), f64::NEG_INFINITY);
    special.unless(x.above(0.0) & x.below(f64::INFINITY), s.fma(series, whole))
}
