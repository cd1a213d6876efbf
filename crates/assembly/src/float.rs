//! Arithmetic on floats.

use smalti_ir::{BinaryOp, Scalar, UnaryOp};

use crate::machine::Machine;
use crate::opcode::{DataType, Opcode};
use crate::read::Operand;
use crate::rounding::{self, Rounding};
use crate::term::{Beside, Term};
use crate::{Result, approximate};

/// With `flush`, a subnormal becomes the zero of its sign.
pub fn flushed(x: Term<'_>, flush: bool) -> Term<'_> {
    let least_normal: u64 = match x.elem() {
        _ if !flush => return x,
        Scalar::F16 => 1 << 10,
        Scalar::BF16 => 1 << 7,
        Scalar::F32 => 1 << 23,
        _ => 1 << 52,
    };
    x.unless(x.abs().below(least_normal), (x.bits() & 1 << (x.width() - 1)).fit(x.elem()))
}

/// Applies `.sat` or `.relu`.
pub fn limited<'a>(x: Term<'a>, limit: Option<&str>) -> Term<'a> {
    match limit {
        Some("sat") => x.binary(BinaryOp::FMax, 0.0).binary(BinaryOp::FMin, 1.0),
        Some(_) => x.binary(BinaryOp::FMaxNan, 0.0),
        None => x,
    }
}

pub fn arithmetic(machine: &mut Machine, opcode: &mut Opcode, ty: DataType, operands: &[Operand]) -> Result<()> {
    let name = opcode.name;
    let (flush, limit) = (opcode.take("ftz"), opcode.take_any(&["sat", "relu"]));
    let rounding = opcode.take_with(Rounding::parse);
    let is_approximate = opcode.take("approx");
    let is_full = name == "div" && opcode.take("full");
    let is_extremum = matches!(name, "min" | "max");
    let [keeps_nan, xors_signs, by_size] = ["NaN", "xorsign", "abs"].map(|word| is_extremum && opcode.take(word));
    let (refusal, is_half) = (opcode.refusal(), ty.elem.bits() == 16);
    if ty.elem.is_fp8() || is_half && rounding.is_some_and(|rounding| rounding != Rounding::Nearest) {
        return Err(refusal);
    }
    let exact = rounding.or((is_approximate || is_full).then_some(Rounding::Nearest)).filter(|_| !is_half);

    machine.by_lane(ty, operands, |sources| {
        let sources: Vec<_> = sources.iter().map(|&source| flushed(source, flush)).collect();
        let result = match (name, &sources[..], rounding) {
            // Only these may be fused.
            ("add", &[a, b], None) => a + b,
            ("sub", &[a, b], None) => a - b,
            ("mul", &[a, b], None) => a * b,
            ("add", &[a, b], Some(rounding)) => rounding::add(a, b, rounding),
            ("sub", &[a, b], Some(rounding)) => rounding::add(a, -b, rounding),
            ("mul", &[a, b], Some(rounding)) => rounding::multiply(a, b, rounding),
            ("fma" | "mad", &[a, b, c], Some(rounding)) if let Some(sum) = rounding::fma(a, b, c, rounding) => sum,
            ("div", &[a, b], None) if is_approximate && !is_half => {
                // It multiplies by a reciprocal, which is zero for the largest divisors.
                a / b.unless(b.abs().above(2f64.powi(126)), b * f64::INFINITY)
            }
            ("div", &[a, b], _) if let Some(rounding) = exact => rounding::divide(a, b, rounding),
            ("rcp" | "rsqrt", &[a], None) if is_approximate && flush && ty.elem == Scalar::F64 => {
                // These two use the upper words alone.
                let divisor = if name == "rcp" { upper_word(a) } else { upper_word(a).unary(UnaryOp::SqrtExact) };
                upper_word(1.0.beside(a) / divisor)
            }
            ("rcp", &[a], _) if let Some(rounding) = exact => rounding::divide(1.0.beside(a), a, rounding),
            ("sqrt", &[a], _) if let Some(rounding) = exact => rounding::root(a, rounding),
            ("rsqrt", &[a], None) if exact.is_some() => 1.0.beside(a) / a.unary(UnaryOp::SqrtExact),
            (_, &[a], None) if is_approximate && ty.elem != Scalar::F64 => {
                approximate::function(name, a.float(Scalar::F32)).ok_or(&refusal)?.float(ty.elem)
            }
            ("abs", &[a], None) => a.abs(),
            ("neg", &[a], None) => -a,
            ("copysign", &[sign, a], None) => a.with_sign_of(sign),
            ("min" | "max", &[a, b] | &[a, b, _], None) => {
                let forms =
                    if keeps_nan { [BinaryOp::FMinNan, BinaryOp::FMaxNan] } else { [BinaryOp::FMin, BinaryOp::FMax] };
                let (op, size) = (forms[usize::from(name == "max")], |x| if by_size { Term::abs(x) } else { x });
                let best = sources[1..].iter().fold(size(a), |best, &other| best.binary(op, size(other)));
                if xors_signs { best.with_sign_of(a.bits() ^ b.bits()).unless(best.is_nan(), best) } else { best }
            }
            _ => return Err(refusal.clone()),
        };
        Ok(limited(flushed(result, flush), limit))
    })
}

fn upper_word(x: Term<'_>) -> Term<'_> {
    (x.bits() & u64::MAX << 32).fit(Scalar::F64).unless(x.is_nan(), x)
}
