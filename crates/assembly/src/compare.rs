//! Comparisons and selection.

use smalti_ir::{CompareOp, Scalar};

use crate::Result;
use crate::float::flushed;
use crate::machine::{Machine, exactly};
use crate::opcode::{DataType, Opcode};
use crate::read::Operand;
use crate::term::{Beside, Term};

const RELATIONS: &[&str] = &[
    "eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs", "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan",
];

fn holds<'a>(relation: &str, ty: DataType, a: Term<'a>, b: Term<'a>) -> Option<Term<'a>> {
    use CompareOp::*;
    let is_float = ty.elem.is_float();
    let (less, at_most) = match () {
        _ if is_float => (FLt, FLe),
        _ if ty.signed => (SLt, SLe),
        _ => (ULt, ULe),
    };
    Some(match (relation, is_float) {
        ("eq", _) => a.equals(b),
        ("ne", true) => a.below(b) | a.above(b),
        ("ne", false) => !a.equals(b),
        ("lt", _) => a.compare(less, b),
        ("le", _) => a.compare(at_most, b),
        ("gt", _) => b.compare(less, a),
        ("ge", _) => b.compare(at_most, a),
        ("lo", false) => a.below(b),
        ("ls", false) => !a.above(b),
        ("hi", false) => a.above(b),
        ("hs", false) => !a.below(b),
        ("nan", true) => a.is_nan() | b.is_nan(),
        ("num", true) => !holds("nan", ty, a, b)?,
        (_, true) => holds(relation.strip_suffix('u')?, ty, a, b)? | holds("nan", ty, a, b)?,
        _ => return None,
    })
}

/// `set` and `setp`.
pub fn set<'a>(machine: &mut Machine<'a>, opcode: &mut Opcode, operands: &[Operand]) -> Result<()> {
    let relation = opcode.take_any(RELATIONS).ok_or_else(|| opcode.refusal())?;
    let to = if opcode.name == "set" { opcode.take_type()? } else { DataType::PREDICATE };
    let (ty, flush) = (opcode.take_type()?, opcode.take("ftz"));
    if ty.elem.is_fp8() || ty.elem == Scalar::I1 || flush && !ty.elem.is_float() {
        return Err(opcode.refusal());
    }
    let (logic, [result, a, b]) = match opcode.take_any(&["and", "or", "xor"]) {
        Some(logic) => {
            (Some((logic, machine.read(&exactly::<4>(operands)?[3], DataType::PREDICATE)?)), exactly(&operands[..3])?)
        }
        None => (None, exactly(operands)?),
    };
    let combined = |test: Term<'a>| match logic {
        Some(("and", other)) => test & other,
        Some(("or", other)) => test | other,
        Some((_, other)) => test ^ other,
        None => test,
    };
    let lanes = machine.read_lanes(a, ty)?.into_iter().zip(machine.read_lanes(b, ty)?);
    let tests = lanes.map(|(a, b)| holds(relation, ty, flushed(a, flush), flushed(b, flush)));
    let tests: Vec<_> = tests.collect::<Option<_>>().ok_or_else(|| opcode.refusal())?;

    match (opcode.name, result) {
        // The second result is about the upper lane, or else about the opposite relation.
        ("setp", Operand::Vector(results)) => {
            let [p, q] = exactly(results)?;
            machine.write(p, combined(tests[0]), false)?;
            machine.write(q, combined(if ty.lanes == 2 { tests[1] } else { !tests[0] }), false)
        }
        ("setp", _) => machine.write(result, combined(tests[0]), false),
        _ => {
            let elem = if ty.lanes == 2 && to.lanes == 1 { Scalar::I16 } else { to.elem };
            let truth = if elem.is_float() { elem.from_f64(1.0) } else { u64::MAX };
            let lanes = tests.iter().map(|&test| test.constant(elem, 0)).zip(&tests);
            let lanes: Vec<_> = lanes.map(|(zero, &test)| zero.unless(combined(test), truth.beside(zero))).collect();
            machine.write(result, Term::join(&lanes), false)
        }
    }
}

pub fn select(machine: &mut Machine, ty: DataType, operands: &[Operand]) -> Result<()> {
    let [result, a, b, condition] = exactly(operands)?;
    let value = machine.read(b, ty)?.unless(machine.read(condition, DataType::PREDICATE)?, machine.read(a, ty)?);
    machine.write(result, value, ty.signed)
}
