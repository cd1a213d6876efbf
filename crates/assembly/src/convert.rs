//! `cvt`.

use smalti_ir::{BinaryOp, CastOp, Scalar, UnaryOp};

use crate::Result;
use crate::float::{flushed, limited};
use crate::machine::{Machine, exactly};
use crate::opcode::{DataType, Opcode};
use crate::read::Operand;
use crate::rounding::{self, Rounding};
use crate::term::{Beside, Term};

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Plain(DataType),
    Tf32,
    /// Two floats of four bits.
    E2M1x2,
}

impl Format {
    fn parse(name: &str) -> Option<Self> {
        match name {
            "tf32" => Some(Self::Tf32),
            "e2m1x2" => Some(Self::E2M1x2),
            _ => DataType::parse(name).filter(|ty| ty.elem != Scalar::I1).map(Self::Plain),
        }
    }

    fn lanes(self) -> usize {
        match self {
            Self::Plain(ty) => ty.lanes,
            Self::Tf32 => 1,
            Self::E2M1x2 => 2,
        }
    }
}

pub fn cvt<'a>(machine: &mut Machine<'a>, opcode: &mut Opcode, operands: &[Operand]) -> Result<()> {
    let (Some(to), Some(from)) = (opcode.take_with(Format::parse), opcode.take_with(Format::parse)) else {
        return Err(opcode.refusal());
    };
    let sources = match (from, to.lanes()) {
        (Format::Plain(ty), 2) if ty == DataType::plain(Scalar::F32) => {
            let [_, high, low] = exactly(operands)?;
            vec![machine.read(low, ty)?, machine.read(high, ty)?]
        }
        (Format::Plain(ty), lanes) if lanes == ty.lanes => machine.read_lanes(&exactly::<2>(operands)?[1], ty)?,
        (Format::E2M1x2, 2) => {
            let byte = machine.read(&exactly::<2>(operands)?[1], DataType::plain(Scalar::I8))?.fit(Scalar::I32);
            vec![from_e2m1(byte), from_e2m1(byte >> 4)]
        }
        _ => return Err(opcode.refusal()),
    };
    let from_signed = matches!(from, Format::Plain(ty) if ty.signed);
    let result = match to {
        Format::Plain(ty) if ty.elem.is_int() && ty.lanes == 1 => to_integer(opcode, sources[0], from_signed, ty)?,
        Format::Plain(ty) if ty.elem.is_float() => {
            let lanes = to_floats(opcode, &sources, from_signed, ty.elem)?;
            if ty.lanes == 1 { lanes[0] } else { Term::join(&lanes) }
        }
        Format::Tf32 if sources[0].elem() == Scalar::F32 => to_tf32(opcode, sources[0])?,
        Format::E2M1x2 if sources[0].elem().is_float() && opcode.take("rn") && opcode.take("satfinite") => {
            let relu = opcode.take_any(&["relu"]);
            let [low, high] = [0, 1].map(|lane| to_e2m1(limited(sources[lane].float(Scalar::F32), relu)));
            (low | high << 4).fit(Scalar::I8)
        }
        _ => return Err(opcode.refusal()),
    };
    machine.write(&operands[0], result, matches!(to, Format::Plain(ty) if ty.signed))
}

/// The nearest integer of another type.
pub fn saturated(x: Term<'_>, signed: bool, to: DataType) -> Term<'_> {
    let x = x.resize(signed, Scalar::I64);
    let largest = to.elem.truncate(u64::MAX) >> u32::from(to.signed);
    let clamped = match (signed, to.signed) {
        (true, true) => x.binary(BinaryOp::SMax, !largest).binary(BinaryOp::SMin, largest),
        (true, false) => x.binary(BinaryOp::SMax, 0).binary(BinaryOp::UMin, largest),
        (false, _) => x.binary(BinaryOp::UMin, largest),
    };
    clamped.fit(to.elem)
}

/// A float in a type that has every operation.
fn computable(x: Term<'_>, flush: bool) -> Term<'_> {
    if x.width() < 32 { x.float(Scalar::F32) } else { flushed(x, flush && x.elem() == Scalar::F32) }
}

fn take_whole_rounding(opcode: &mut Opcode) -> Option<Rounding> {
    opcode.take_with(|word| Rounding::parse(word.strip_suffix('i')?))
}

fn whole(x: Term<'_>, rounding: Rounding) -> Term<'_> {
    match rounding {
        Rounding::Nearest => x.unary(UnaryOp::RoundEven),
        Rounding::TowardZero => x.abs().unary(UnaryOp::Floor).with_sign_of(x),
        Rounding::Down => x.unary(UnaryOp::Floor),
        Rounding::Up => x.unary(UnaryOp::Ceil),
    }
}

fn to_integer<'a>(opcode: &mut Opcode, x: Term<'a>, signed: bool, to: DataType) -> Result<Term<'a>> {
    let saturates = opcode.take("sat");
    if x.elem().is_int() {
        return Ok(if saturates { saturated(x, signed, to) } else { x.resize(signed, to.elem) });
    }
    let rounding = take_whole_rounding(opcode).ok_or_else(|| opcode.refusal())?;
    let x = whole(computable(x, opcode.take("ftz")), rounding);
    let largest = to.elem.truncate(u64::MAX) >> u32::from(to.signed);
    let end = 2f64.powi(largest.count_ones() as i32);
    let (least, cast) = if to.signed { (-end, CastOp::FloatToSigned) } else { (0.0, CastOp::FloatToUnsigned) };
    let of_nan = if x.width() == 64 || to.bits() == 64 { 1 << (to.bits() - 1) } else { 0 };
    let fitting = x.binary(BinaryOp::FMax, least).unless(!x.below(end), 0.0);
    Ok(fitting.cast(cast, to.elem).unless(!x.below(end), largest).unless(x.is_nan(), of_nan))
}

fn to_floats<'a>(opcode: &mut Opcode, sources: &[Term<'a>], signed: bool, to: Scalar) -> Result<Vec<Term<'a>>> {
    let (flush, limit) = (opcode.take("ftz"), opcode.take_any(&["sat", "relu"]));
    let (to_whole, is_finite) = (take_whole_rounding(opcode), opcode.take("satfinite"));
    let rounding = opcode.take_with(Rounding::parse).unwrap_or(Rounding::Nearest);
    let from = sources[0].elem();
    let is_plain_fp8 = from.is_float() && is_finite && rounding == Rounding::Nearest;
    if to.is_fp8() && !is_plain_fp8 || from.is_int() && (to_whole.is_some() || is_finite) || is_finite && to.bits() > 16
    {
        return Err(opcode.refusal());
    }
    let convert = |&x: &Term<'a>| {
        if from.is_int() {
            return limited(rounding::from_integer(x, signed, to, rounding), limit);
        }
        let mut x = limited(computable(x, flush), limit);
        if let Some(rounding) = to_whole {
            x = whole(x, rounding);
        }
        if is_finite && !to.is_fp8() {
            let largest = to.to_f64(to.from_f64(f64::INFINITY) - 1);
            x = x.binary(BinaryOp::FMinNan, largest).binary(BinaryOp::FMaxNan, -largest);
        }
        match to {
            Scalar::F64 => x.float(to),
            Scalar::F32 => flushed(rounding::narrow(x, to, rounding), flush),
            _ => rounding::narrow(x, to, rounding).bits().unless(x.is_nan(), to.truncate(u64::MAX) >> 1),
        }
    };
    Ok(sources.iter().map(convert).collect())
}

fn to_tf32<'a>(opcode: &mut Opcode, x: Term<'a>) -> Result<Term<'a>> {
    const DROPPED: u64 = (1 << 13) - 1;
    let mut x = limited(x, opcode.take_any(&["relu"]));
    if opcode.take("satfinite") {
        let largest = f64::from(f32::from_bits(f32::MAX.to_bits() & !DROPPED as u32));
        x = x.binary(BinaryOp::FMinNan, largest).binary(BinaryOp::FMaxNan, -largest);
    }
    let bias = match opcode.take_any(&["rna", "rn", "rz"]).ok_or_else(|| opcode.refusal())? {
        "rna" => (DROPPED / 2 + 1).beside(x.bits()),
        "rn" => (x.bits() >> 13 & 1) + DROPPED / 2,
        _ => 0.beside(x.bits()),
    };
    Ok((x.bits() + bias).unless(x.is_nan(), 0x7fff_ffff) & !DROPPED)
}

/// The four bits, in an I32. A NaN becomes the largest value.
fn to_e2m1(x: Term<'_>) -> Term<'_> {
    const VALUES: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let size = x.abs();
    let code = (1..8).fold(x.bits() >> 31 << 3, |code, step: usize| {
        // A tie goes to the even code.
        let middle = f64::midpoint(VALUES[step - 1], VALUES[step]);
        code + (if step.is_multiple_of(2) { !size.below(middle) } else { size.above(middle) }).fit(Scalar::I32)
    });
    code.unless(x.is_nan(), 7)
}

/// The low four bits of an I32, as an F32.
fn from_e2m1(code: Term<'_>) -> Term<'_> {
    // They are the sign, the two low exponent bits and the top fraction bit of an F16 that is 2^14 times too small.
    ((code & 7) << 9 | (code & 8) << 12).fit(Scalar::F16).float(Scalar::F32) * 2f64.powi(14)
}
