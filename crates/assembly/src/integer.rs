//! Arithmetic on integers, and operations on bits.

use smalti_ir::{BinaryOp, Scalar};

use crate::Result;
use crate::convert::saturated;
use crate::machine::Machine;
use crate::opcode::{DataType, Opcode};
use crate::read::Operand;
use crate::term::{Beside, Term, integer_of};

pub fn arithmetic(machine: &mut Machine, opcode: &mut Opcode, ty: DataType, operands: &[Operand]) -> Result<()> {
    let (name, signed) = (opcode.name, ty.signed);
    let is_logic = matches!(name, "and" | "or" | "xor" | "not");
    if ty.elem.bits() < 16 && !is_logic {
        return Err(opcode.refusal());
    }
    if matches!(name, "add" | "sub" | "min" | "max") {
        let saturates = signed && ty.elem == Scalar::I32 && matches!(name, "add" | "sub") && opcode.take("sat");
        let is_rectified = signed && matches!(name, "min" | "max") && opcode.take("relu");
        let op = match name {
            "add" => BinaryOp::Add,
            "sub" => BinaryOp::Sub,
            "min" => [BinaryOp::UMin, BinaryOp::SMin][usize::from(signed)],
            _ => [BinaryOp::UMax, BinaryOp::SMax][usize::from(signed)],
        };
        return machine.by_lane(ty, operands, |sources| match *sources {
            [a, b] if saturates => {
                Ok(saturated(a.resize(true, Scalar::I64).binary(op, b.resize(true, Scalar::I64)), true, ty))
            }
            [a, b] if is_rectified => Ok(a.binary(op, b).binary(BinaryOp::SMax, 0)),
            [a, b] => Ok(a.binary(op, b)),
            _ => bail!("the instruction takes 3 operands"),
        });
    }

    let half = opcode.take_with(|word| (name.starts_with('m') && ["lo", "hi", "wide"].contains(&word)).then_some(word));
    let Some((result, sources)) = operands.split_first().filter(|_| ty.lanes == 1) else {
        return Err(opcode.refusal());
    };
    let type_of = |position| match (name, position) {
        ("shl" | "shr", 1) | ("bfe", 1 | 2) | ("bfi", 2 | 3) => DataType::WORD,
        ("mad", 2) if half == Some("wide") => DataType::plain(integer_of(2 * ty.bits())),
        _ => ty,
    };
    let sources = sources.iter().enumerate().map(|(position, source)| machine.read(source, type_of(position)));
    let sources = sources.collect::<Result<Vec<_>>>()?;
    let is_word = ty.elem == Scalar::I32;
    let value = match (name, &sources[..]) {
        ("and", &[a, b]) => a & b,
        ("or", &[a, b]) => a | b,
        ("xor", &[a, b]) => a ^ b,
        ("not", &[a]) => !a,
        ("cnot", &[a]) => a.equals(0).fit(ty.elem),
        ("neg", &[a]) => -a,
        ("abs", &[a]) => a.abs(),
        ("mul", &[a, b]) if let Some(product) = multiply(half, signed, a, b) => product,
        ("mad", &[a, b, c]) if let Some(product) = multiply(half, signed, a, b) => product + c,
        ("div", &[a, b]) => a.binary(if signed { BinaryOp::SDiv } else { BinaryOp::UDiv }, b),
        ("rem", &[a, b]) => a.binary(if signed { BinaryOp::SRem } else { BinaryOp::URem }, b),
        ("shl", &[a, count]) => a << shift_count(count, a),
        ("shr", &[a, count]) => a.shift_right(signed, shift_count(count, a)),
        ("shf", &[low, high, count])
            if is_word
                && let Some(direction) = opcode.take_any(&["l", "r"])
                && let Some(mode) = opcode.take_any(&["wrap", "clamp"]) =>
        {
            let count = if mode == "wrap" { count & 31 } else { count.binary(BinaryOp::UMin, 32) };
            let rest = -count + 32;
            if direction == "l" { high << count | low >> rest } else { low >> count | high << rest }
        }
        ("popc", &[a]) => ones(a),
        ("clz", &[a]) => leading_zeros(a),
        ("bfind", &[a]) => {
            let zeros = leading_zeros(if signed { a ^ a.shift_right(true, a.width() - 1) } else { a });
            let found = if opcode.take("shiftamt") { zeros } else { -zeros + (a.width() - 1) };
            found.unless(zeros.equals(a.width()), u64::MAX)
        }
        ("brev", &[a]) => (0..a.width().ilog2()).fold(a, |a, level| {
            let (low, distance) = (low_halves(level), 1 << level);
            (a & low) << distance | a >> distance & low
        }),
        ("bfe", &[a, start, length]) => {
            let (start, length) = (shift_count(start & 255, a), shift_count(length & 255, a));
            let (field, above) = (a.shift_right(signed, start), u64::MAX.beside(a) << length);
            let is_negative = (field.shift_right(true, length - 1) & 1).equals(1) & length.above(0);
            if signed { (field & !above).unless(is_negative, field | above) } else { field & !above }
        }
        ("bfi", &[field, base, start, length]) => {
            let (start, length) = (shift_count(start & 255, base), shift_count(length & 255, base));
            let mask = !(u64::MAX.beside(base) << length) << start;
            base & !mask | field << start & mask
        }
        ("prmt", &[a, b, selector]) if is_word => permute(a, b, selector),
        ("lop3", &[a, b, c, table]) => (0..8).fold(0.beside(a), |sum, row: u64| {
            let [a, b, c] = [(a, 4), (b, 2), (c, 1)].map(|(input, bit)| if row & bit == 0 { !input } else { input });
            sum | a & b & c & -(table >> row & 1)
        }),
        ("dp4a", &[a, b, c]) if is_word => {
            let other = opcode.take_type()?;
            (0..4).fold(c, |sum, index| {
                let [a, b] =
                    [(a, ty), (b, other)].map(|(x, ty)| x.part(index, Scalar::I8).resize(ty.signed, Scalar::I32));
                sum + a * b
            })
        }
        _ => return Err(opcode.refusal()),
    };
    machine.write(result, value, signed)
}

/// A count of 32 bits, in the type of what it shifts.
fn shift_count<'a>(count: Term<'a>, shifted: Term<'a>) -> Term<'a> {
    count.binary(BinaryOp::UMin, shifted.width()).fit(shifted.elem())
}

fn multiply<'a>(half: Option<&str>, signed: bool, a: Term<'a>, b: Term<'a>) -> Option<Term<'a>> {
    let wide = || a.resize(signed, integer_of(2 * a.elem().bits())) * b.resize(signed, integer_of(2 * a.elem().bits()));
    Some(match (half?, a.elem()) {
        ("lo", _) => a * b,
        ("hi", Scalar::I16) => wide().part(1, Scalar::I16),
        ("hi", _) => {
            let (high, sign) = (a.binary(BinaryOp::UMulHigh, b), |x: Term<'a>| x.shift_right(true, x.width() - 1));
            if signed { high - (sign(a) & b) - (sign(b) & a) } else { high }
        }
        (_, Scalar::I64) => return None,
        _ => wide(),
    })
}

/// Ones in the low half of each run of `2 << level` bits.
fn low_halves(level: u32) -> u64 {
    u64::MAX / ((1 << (1 << level)) + 1)
}

fn ones(a: Term<'_>) -> Term<'_> {
    let by_byte = (0..3).fold(a, |a, level| (a & low_halves(level)) + (a >> (1 << level) & low_halves(level)));
    ((by_byte * (u64::MAX / 255)) >> (a.width() - 8)).fit(Scalar::I32)
}

fn leading_zeros(a: Term<'_>) -> Term<'_> {
    ones(!(0..a.width().ilog2()).fold(a, |a, level| a | a >> (1 << level)))
}

/// Each four bits of the selector pick one of eight bytes, or with their top bit, that byte's sign.
fn permute<'a>(a: Term<'a>, b: Term<'a>, selector: Term<'a>) -> Term<'a> {
    (0..4).fold(0.beside(a), |result, index: u64| {
        let choice = selector >> (4 * index);
        let byte = a.unless((choice & 4).equals(4), b) >> ((choice & 3) << 3);
        result | (byte.unless((choice & 8).equals(8), -(byte >> 7 & 1)) & 255) << (8 * index)
    })
}
