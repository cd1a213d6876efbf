//! Spells the choice of a variant. The helpers that it calls are in `c/common.h`.

use smalti_ir::launch::{Guard, HostExpr};
use smalti_ir::{BinaryOp, Scalar};

use crate::Ladder;
use crate::variants::Condition;

/// Defines `smalti_choose`, which gives the number of a launch's code.
pub fn function<C>(ladder: &Ladder<C>) -> String {
    let mut text = String::from("static int smalti_choose(const smalti_call *call) {\n  (void)call;\n");
    for rung in &ladder.rungs {
        if rung.conditions.is_empty() {
            return text + &format!("  return {};\n}}\n\n", rung.code);
        }
        let tests: Vec<_> = rung.conditions.iter().map(condition).collect();
        text += &format!("  if ({})\n    return {};\n", tests.join(" &&\n      "), rung.code);
    }
    text + "  return smalti_fail(SMALTI_NO_VARIANT, \"no variant suits these sizes, strides and addresses\", \"\");\n}\n\n"
}

fn condition(condition: &Condition) -> String {
    match condition {
        Condition::Smaller(argument, bytes) => format!("call->bytes[{argument}] < {bytes}ull"),
        Condition::Holds(Guard::MultipleOf(value, divisor)) => format!("{} % {divisor}ll == 0", integer(value)),
        Condition::Holds(Guard::Within(value, range)) => {
            format!("smalti_within({}, {}, {})", integer(value), constant(range.start), constant(range.end))
        }
        Condition::Holds(Guard::Positive(argument)) => format!("smalti_is_positive(call->values[{argument}])"),
        Condition::Holds(Guard::Disjoint(a, b)) => format!("smalti_are_apart(call, {a}, {b})"),
    }
}

/// A `long long` with the value that [`HostExpr::evaluate`] gives.
pub fn integer(value: &HostExpr) -> String {
    match value {
        HostExpr::Const(value) => constant(*value),
        HostExpr::Argument(index, ty) => format!("smalti_signed({}, call->values[{index}])", ty.bits()),
        HostExpr::NumPrograms(axis) => format!("(long long)call->grid[{axis}]"),
        HostExpr::Binary(BinaryOp::Mul, Scalar::I64, operands) if operands[0] == HostExpr::Const(1) => {
            integer(&operands[1])
        }
        HostExpr::Binary(op, ty, operands) => {
            let (op, [lhs, rhs]) = (format!("{op:?}").to_uppercase(), operands.each_ref().map(integer));
            format!("smalti_apply(SMALTI_{op}, {}, {lhs}, {rhs})", ty.bits())
        }
    }
}

fn constant(value: i64) -> String {
    if value == i64::MIN { "INT64_MIN".into() } else { format!("{value}ll") }
}
