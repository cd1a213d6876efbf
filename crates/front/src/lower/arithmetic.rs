//! Operators on run-time values, with Triton's rules of promotion.

use smalti_ir::{BinaryOp, CastOp, CompareOp, Op};

use super::Lowering;
use super::convert::literal_type;
use crate::DType;
use crate::diagnostic::{Result, bail};
use crate::value::{Tile, Val};

#[derive(Clone, Copy, PartialEq)]
pub enum Operator {
    Add,
    Sub,
    Mul,
    Div,
    FloorDiv,
    Mod,
    Pow,
    Shl,
    Shr,
    And,
    Or,
    Xor,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

impl Operator {
    /// Its symbol, and its name in Python's `operator` module.
    pub(super) fn spelling(self) -> (&'static str, &'static str) {
        match self {
            Self::Add => ("+", "add"),
            Self::Sub => ("-", "sub"),
            Self::Mul => ("*", "mul"),
            Self::Div => ("/", "truediv"),
            Self::FloorDiv => ("//", "floordiv"),
            Self::Mod => ("%", "mod"),
            Self::Pow => ("**", "pow"),
            Self::Shl => ("<<", "lshift"),
            Self::Shr => (">>", "rshift"),
            Self::And => ("&", "and_"),
            Self::Or => ("|", "or_"),
            Self::Xor => ("^", "xor"),
            Self::Eq => ("==", "eq"),
            Self::Ne => ("!=", "ne"),
            Self::Lt => ("<", "lt"),
            Self::Le => ("<=", "le"),
            Self::Gt => (">", "gt"),
            Self::Ge => (">=", "ge"),
        }
    }
}

/// C's rule, without the widening to 32 bits.
pub(super) fn promote_ints(a: DType, b: DType) -> DType {
    std::cmp::max_by_key(a, b, |dtype| (dtype.bits(), dtype.is_unsigned()))
}

/// The type that an operation on two numbers is done in.
fn common_type(lhs: &Val, rhs: &Val, divides: bool) -> Result<DType> {
    let type_of = |value: &Val| if let Val::Tile(tile) = value { Ok(tile.dtype) } else { literal_type(value) };
    let kind = |dtype: DType| (dtype.is_float(), dtype != DType::INT1);
    let (a, b) = (type_of(lhs)?, type_of(rhs)?);
    let either = |dtype| a == dtype || b == dtype;
    let common = match (lhs.is_number(), rhs.is_number()) {
        _ if a.is_pointer() || b.is_pointer() => {
            bail!("this operation does not take {a} and {b}"; help "convert the pointer with `.to(tl.int64)`")
        }
        (true, false) if kind(a) <= kind(b) => b,
        (false, true) if kind(b) <= kind(a) => a,
        _ if a == b => a,
        _ if either(DType::FP64) => DType::FP64,
        _ if either(DType::FP32) => DType::FP32,
        _ if either(DType::FP16) => DType::FP16,
        _ if either(DType::BF16) => DType::FP32,
        _ if a.is_fp8() && b.is_fp8() => return Ok(DType::FP16),
        _ if a.is_fp8() || b.is_fp8() => bail!("{a} and {b} have no common type"; help "convert one with `.to(...)`"),
        _ if divides && a.is_signed() != b.is_signed() => {
            bail!("Cannot use {a} and {b} in a division because they have different signedness"; help "convert one with `.to(...)`")
        }
        _ => promote_ints(a, b),
    };
    Ok(if divides && common.is_float() && common.bits() == 16 { DType::FP32 } else { common })
}

impl Lowering<'_> {
    pub fn operate(&mut self, op: Operator, lhs: &Val, rhs: &Val) -> Result<Val> {
        let operand = |value: &Val| value.is_number() || matches!(value, Val::Tile(_));
        if operand(lhs) && operand(rhs) && !(lhs.is_number() && rhs.is_number()) {
            self.checked_arithmetic(op, lhs, rhs).map(Val::Tile)
        } else {
            self.operate_on_constants(op, lhs, rhs)
        }
    }

    /// Like [`arithmetic`](Self::arithmetic), with the assertion against overflow that the options may ask for.
    pub fn checked_arithmetic(&mut self, op: Operator, lhs: &Val, rhs: &Val) -> Result<Tile> {
        let result = self.arithmetic(op, lhs, rhs)?;
        let is_asked = self.options.debug && self.options.sanitize_overflow && self.in_user_code();
        let can_overflow = matches!(op, Operator::Add | Operator::Sub | Operator::Mul) && result.dtype.is_int();
        if is_asked && can_overflow && result.dtype.bits() < 64 {
            let [a, b] = self.promote(lhs, rhs, false)?;
            let (a, b) = (self.cast(a, DType::INT64)?, self.cast(b, DType::INT64)?);
            let exact = self.arithmetic(op, &a.into(), &b.into())?;
            let wrapped = self.cast(result, DType::INT64)?;
            let holds = self.compare(Operator::Eq, &exact.into(), &wrapped.into())?;
            let message = format!("int{} overflow detected for operation {}", result.dtype.bits(), op.spelling().1);
            self.effect(Op::Assert { message: message.into() }, &[holds]);
        }
        Ok(result)
    }

    /// Converts two operands to their common type and shape. A number adopts the other operand's type if it can.
    pub fn promote(&mut self, lhs: &Val, rhs: &Val, divides: bool) -> Result<[Tile; 2]> {
        let dtype = common_type(lhs, rhs, divides)?;
        for int in [lhs, rhs].into_iter().filter_map(Val::as_int).filter(|_| dtype.is_int()) {
            if !(dtype.int_range().0..=dtype.int_range().1).contains(&int) {
                bail!("{int} is out of range for {dtype}"; help "convert the other operand with `.to(...)` first");
            }
        }
        let operands = [self.tile_of(lhs, dtype)?, self.tile_of(rhs, dtype)?];
        self.broadcast(operands)
    }

    /// The operator, done at run time even on two numbers.
    pub fn arithmetic(&mut self, op: Operator, lhs: &Val, rhs: &Val) -> Result<Tile> {
        use Operator::*;
        match (op, lhs, rhs) {
            (Add | Sub, Val::Tile(pointer), index) | (Add, index, Val::Tile(pointer)) if pointer.dtype.is_pointer() => {
                let index = self.tile(index)?;
                return self.offset(*pointer, index, op == Sub);
            }
            (Eq | Ne | Lt | Le | Gt | Ge, ..) => return self.compare(op, lhs, rhs),
            _ => {}
        }
        let [mut a, mut b] = self.promote(lhs, rhs, matches!(op, Div | FloorDiv | Mod))?;
        if op == Div && a.dtype.is_int() {
            (a, b) = (self.cast(a, DType::FP32)?, self.cast(b, DType::FP32)?);
        }
        let shifted_is_signed = matches!((lhs, rhs), (Val::Tile(x), _) | (_, Val::Tile(x)) if x.dtype.is_signed());
        let signed = a.dtype.is_signed();
        let binary = match (op, a.dtype.is_float()) {
            (Add, false) => BinaryOp::Add,
            (Sub, false) => BinaryOp::Sub,
            (Mul, false) => BinaryOp::Mul,
            (FloorDiv, false) if signed => BinaryOp::SDiv,
            (FloorDiv, false) => BinaryOp::UDiv,
            (Mod, false) if signed => BinaryOp::SRem,
            (Mod, false) => BinaryOp::URem,
            (Shl, false) => BinaryOp::Shl,
            (Shr, false) if shifted_is_signed => BinaryOp::AShr,
            (Shr, false) => BinaryOp::LShr,
            (And, false) => BinaryOp::And,
            (Or, false) => BinaryOp::Or,
            (Xor, false) => BinaryOp::Xor,
            (Add, true) => BinaryOp::FAdd,
            (Sub, true) => BinaryOp::FSub,
            (Mul, true) => BinaryOp::FMul,
            (Div, true) => BinaryOp::FDiv,
            (Mod, true) => BinaryOp::FRem,
            (Pow, _) => bail!("`**` does not take run-time values"; help "multiply, or use tl.exp2 and tl.log2"),
            (FloorDiv, true) => bail!("`//` takes integers, not {}", a.dtype; help "use tl.floor(a / b)"),
            _ => bail!("invalid operands of type {}: `{}` takes integers", a.dtype, op.spelling().0),
        };
        self.binary(binary, a, b)
    }

    /// Emits `op` on operands of one type and shape. The IR has no arithmetic on FP8 or booleans, so they are widened.
    pub fn binary(&mut self, op: BinaryOp, a: Tile, b: Tile) -> Result<Tile> {
        let bitwise = matches!(op, BinaryOp::And | BinaryOp::Or | BinaryOp::Xor);
        let operands = if bitwise { [a, b] } else { [self.widen(a)?, self.widen(b)?] };
        let result = self.elementwise(Op::Binary(op), &operands, operands[0].dtype)?;
        if a.dtype == DType::INT1 && !bitwise {
            self.apply_cast(CastOp::Truncate, result, a.dtype)
        } else {
            self.cast(result, a.dtype)
        }
    }

    pub fn widen(&mut self, tile: Tile) -> Result<Tile> {
        match tile.dtype {
            DType::INT1 => self.cast(tile, DType::UINT8),
            dtype if dtype.is_fp8() => self.cast(tile, DType::FP32),
            _ => Ok(tile),
        }
    }

    fn compare(&mut self, op: Operator, lhs: &Val, rhs: &Val) -> Result<Tile> {
        // Here a number does not adopt the other operand's type.
        let (lhs, rhs) = (self.tile(lhs)?.into(), self.tile(rhs)?.into());
        let [a, b] = self.promote(&lhs, &rhs, false)?;
        let (a, b) = (self.widen(a)?, self.widen(b)?);
        let [signed, unsigned, float] = match op {
            Operator::Eq => [CompareOp::Eq, CompareOp::Eq, CompareOp::FEq],
            Operator::Ne => [CompareOp::Ne, CompareOp::Ne, CompareOp::FNe],
            Operator::Lt | Operator::Gt => [CompareOp::SLt, CompareOp::ULt, CompareOp::FLt],
            _ => [CompareOp::SLe, CompareOp::ULe, CompareOp::FLe],
        };
        let compare = by_class(a.dtype, [signed, unsigned, float]);
        let operands = if matches!(op, Operator::Gt | Operator::Ge) { [b, a] } else { [a, b] };
        self.elementwise(Op::Compare(compare), &operands, DType::INT1)
    }

    /// `pointer + index`, or `pointer - index`.
    pub fn offset(&mut self, pointer: Tile, index: Tile, backward: bool) -> Result<Tile> {
        let Some(pointee) = pointer.dtype.pointee().filter(|_| index.dtype.is_int()) else {
            bail!("a pointer can only be offset by an integer, not by {}", index.dtype);
        };
        let narrow = index.dtype.is_signed() && index.dtype.bits() <= 32;
        let mut index = self.cast(index, if narrow { DType::INT32 } else { DType::INT64 })?;
        if backward {
            index = self.negate(index)?;
        }
        let operands = self.broadcast([pointer, index])?;
        self.elementwise(Op::Offset { stride: pointee.bits().div_ceil(8) }, &operands, pointer.dtype)
    }

    /// A subtraction from zero, so a zero stays positive.
    pub(super) fn negate(&mut self, tile: Tile) -> Result<Tile> {
        self.arithmetic(Operator::Sub, &Val::Bool(false), &tile.into())
    }

    pub fn invert(&mut self, tile: Tile) -> Result<Tile> {
        if !tile.dtype.is_int() {
            bail!("`~` takes integers, not {}", tile.dtype);
        }
        let ones = self.tile_of(&Val::Int(-1), tile.dtype)?;
        self.arithmetic(Operator::Xor, &tile.into(), &ones.into())
    }

    /// The values as tiles of one shape.
    pub fn broadcast_all(&mut self, values: &[Val]) -> Result<Vec<Tile>> {
        let tiles = values.iter().map(|value| self.tile(value)).collect::<Result<Vec<_>>>()?;
        let Some(&first) = tiles.first() else { return Ok(tiles) };
        let widest =
            tiles.iter().try_fold(first, |widest, &tile| self.broadcast([widest, tile]).map(|[wider, _]| wider))?;
        tiles.into_iter().map(|tile| Ok(self.broadcast([tile, widest])?[0])).collect()
    }

    pub fn select(&mut self, condition: Tile, if_true: Tile, if_false: Tile) -> Result<Tile> {
        let operands = self.broadcast([condition, if_true, if_false])?;
        self.elementwise(Op::Select, &operands, if_true.dtype)
    }
}

/// Picks the signed, the unsigned or the float form of an operation.
pub fn by_class<T>(dtype: DType, [signed, unsigned, float]: [T; 3]) -> T {
    match dtype {
        _ if dtype.is_float() => float,
        _ if dtype.is_signed() => signed,
        _ => unsigned,
    }
}
