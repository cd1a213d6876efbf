//! Operators on compile-time values, which follow Python.

use std::cmp::Ordering;

use super::{Lowering, Operator, tuple_too_large};
use crate::diagnostic::{Result, bail};
use crate::value::Val;
use crate::{Diagnostic, limits};

impl Lowering<'_> {
    pub(super) fn operate_on_constants(&mut self, op: Operator, lhs: &Val, rhs: &Val) -> Result<Val> {
        use Operator::*;
        let (symbol, name) = op.spelling();
        match (op, lhs, rhs) {
            (_, Val::Object(_), _) | (_, _, Val::Object(_)) => self.ask_host(name, &[lhs, rhs]),
            (Eq | Ne, ..) => Ok(Val::Bool(self.equal(lhs, rhs)? == (op == Eq))),
            (Lt | Le | Gt | Ge, ..) => Ok(Val::Bool(match order(lhs, rhs)? {
                Some(Ordering::Less) => matches!(op, Lt | Le),
                Some(Ordering::Equal) => matches!(op, Le | Ge),
                Some(Ordering::Greater) => matches!(op, Gt | Ge),
                None => false,
            })),
            (Div | FloorDiv | Mod, ..) if lhs.is_number() && rhs.as_float() == Some(0.0) => bail!("division by zero"),
            (And, Val::Bool(a), Val::Bool(b)) => Ok(Val::Bool(a & b)),
            (Or, Val::Bool(a), Val::Bool(b)) => Ok(Val::Bool(a | b)),
            (Xor, Val::Bool(a), Val::Bool(b)) => Ok(Val::Bool(a ^ b)),
            (Add, Val::Str(a), Val::Str(b)) => Val::string(&format!("{a}{b}")),
            (Add, ..) if let (Some(a), Some(b)) = (lhs.as_tuple(), rhs.as_tuple()) => self.tuple([a, b].concat()),
            (Mul, Val::Str(text), count) | (Mul, count, Val::Str(text)) => {
                // Just past the limit is as good as far past it.
                let most = limits::CONSTANT_SIZE / text.len().max(1) + 1;
                Val::string(&text.repeat(count.int("the count of a repeated string")?.clamp(0, most as i128) as usize))
            }
            (Mul, Val::Tuple(items), count) | (Mul, count, Val::Tuple(items)) => {
                let length = count.int("the count of a repeated tuple")?.max(0).saturating_mul(items.len() as i128);
                if length > limits::CONSTANT_SIZE as i128 {
                    return Err(tuple_too_large());
                }
                self.tuple(items.iter().cycle().take(length as usize).cloned().collect())
            }
            _ if let (Some(a), Some(b)) = (lhs.as_int(), rhs.as_int())
                && op != Div
                && (op != Pow || b >= 0) =>
            {
                on_ints(op, a, b).map(Val::Int)
            }
            _ if let (Some(a), Some(b)) = (lhs.as_float(), rhs.as_float()) => on_floats(op, a, b).map(Val::Float),
            _ => bail!("`{symbol}` does not take {} and {}", lhs.kind(), rhs.kind()),
        }
    }

    pub(super) fn equal(&mut self, lhs: &Val, rhs: &Val) -> Result<bool> {
        self.spend(1)?;
        let holds_value = |value: &Val| value.is_number() || matches!(value, Val::Tile(_));
        match (lhs, rhs) {
            _ if let (Some(a), Some(b)) = (lhs.as_tuple(), rhs.as_tuple())
                && a.len() == b.len() =>
            {
                a.iter().zip(b).try_fold(true, |equal, (a, b)| Ok(equal && self.equal(a, b)?))
            }
            (Val::Object(_), _) | (_, Val::Object(_)) => self.ask_host("eq", &[lhs, rhs])?.flag("the result of `==`"),
            _ if lhs.is_number() && rhs.is_number() => Ok(order(lhs, rhs)? == Some(Ordering::Equal)),
            _ if holds_value(lhs) && holds_value(rhs) => {
                bail!("run-time values cannot be compared inside a tuple or with `in`"; help "compare each with `==`")
            }
            _ => Ok(lhs == rhs),
        }
    }

    /// Whether a compile-time value counts as true.
    pub fn truth(&mut self, value: &Val) -> Result<bool> {
        Ok(match value {
            Val::None => false,
            Val::Bool(_) | Val::Int(_) | Val::Float(_) => value.as_float() != Some(0.0),
            Val::Str(text) => !text.is_empty(),
            Val::Tuple(items) => !items.is_empty(),
            Val::Object(_) => self.ask_host("truth", &[value])?.flag("a truth value")?,
            Val::Tile(_) | Val::Range(_) => {
                bail!("this condition must be known at compile time, but is {}", value.kind();
                help "annotate what it depends on with `: tl.constexpr`")
            }
            _ => true,
        })
    }

    pub(super) fn ask_host(&mut self, operator: &str, operands: &[&Val]) -> Result<Val> {
        let operands = operands.iter().map(|operand| super::call::for_host(operand)).collect::<Result<Vec<_>>>()?;
        let result = self.host.operator(operator, &operands).map_err(Diagnostic::invalid)?;
        self.import(&result)
    }
}

/// `None` if either is NaN.
fn order(lhs: &Val, rhs: &Val) -> Result<Option<Ordering>> {
    Ok(match (lhs, rhs) {
        _ if let (Some(a), Some(b)) = (lhs.as_int(), rhs.as_int()) => Some(a.cmp(&b)),
        _ if let (Some(a), Some(b)) = (lhs.as_float(), rhs.as_float()) => a.partial_cmp(&b),
        (Val::Str(a), Val::Str(b)) => Some(a.cmp(b)),
        (Val::Tuple(a), Val::Tuple(b)) => {
            let mut orders = a.iter().zip(&**b).map(|(a, b)| order(a, b));
            let first_difference = orders.find(|order| !matches!(order, Ok(Some(Ordering::Equal))));
            first_difference.unwrap_or(Ok(Some(a.len().cmp(&b.len()))))?
        }
        _ => bail!("{} and {} have no order", lhs.kind(), rhs.kind()),
    })
}

fn on_ints(op: Operator, a: i128, b: i128) -> Result<i128> {
    let rounded_up = |remainder: i128| remainder != 0 && (remainder < 0) != (b < 0);
    let result = match op {
        Operator::Add => a.checked_add(b),
        Operator::Sub => a.checked_sub(b),
        Operator::Mul => a.checked_mul(b),
        Operator::FloorDiv => a.checked_rem(b).map(|remainder| a / b - i128::from(rounded_up(remainder))),
        Operator::Mod => a.checked_rem(b).map(|remainder| remainder + if rounded_up(remainder) { b } else { 0 }),
        Operator::Pow => u32::try_from(b).ok().and_then(|b| a.checked_pow(b)),
        Operator::Shl | Operator::Shr if b < 0 => bail!("the shift count {b} is negative"),
        Operator::Shl => (b < 127).then(|| a.checked_mul(1 << b)).flatten(),
        Operator::Shr => Some(a >> b.min(127)),
        Operator::And => Some(a & b),
        Operator::Or => Some(a | b),
        Operator::Xor => Some(a ^ b),
        _ => bail!("`{}` does not give an integer", op.spelling().0),
    };
    result.ok_or_else(|| Diagnostic::limit("a compile-time integer must fit in 128 bits"))
}

fn on_floats(op: Operator, a: f64, b: f64) -> Result<f64> {
    let modulo = || if a % b != 0.0 && (a % b < 0.0) != (b < 0.0) { a % b + b } else { a % b };
    Ok(match op {
        Operator::Add => a + b,
        Operator::Sub => a - b,
        Operator::Mul => a * b,
        Operator::Div => a / b,
        Operator::FloorDiv => ((a - modulo()) / b).round(),
        Operator::Mod => modulo(),
        Operator::Pow if a.is_finite() && b.is_finite() && !a.powf(b).is_finite() => {
            bail!("{a} ** {b} is not a finite real number")
        }
        Operator::Pow => a.powf(b),
        _ => bail!("`{}` takes integers, not floats", op.spelling().0),
    })
}
