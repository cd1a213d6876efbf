//! Elementwise builtins.

use smalti_ir::{BinaryOp, CastOp, Op, UnaryOp};

use crate::DType;
use crate::diagnostic::{Result, bail};
use crate::lower::{Args, Lowering, Operator, by_class};
use crate::names::Module;
use crate::value::{Tile, Val};

/// The signed, unsigned, float and NaN-propagating forms.
type Forms = [BinaryOp; 4];
pub const MINIMUM: Forms = [BinaryOp::SMin, BinaryOp::UMin, BinaryOp::FMin, BinaryOp::FMinNan];
pub const MAXIMUM: Forms = [BinaryOp::SMax, BinaryOp::UMax, BinaryOp::FMax, BinaryOp::FMaxNan];

pub fn cast(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [input, dtype, rounding, bitcast] = args.bind(2, ["input", "dtype", "fp_downcast_rounding", "bitcast"])?;
    let (input, to) = (cx.tile(&input)?, dtype.dtype("`dtype`")?);
    let from = input.dtype;
    if bitcast.flag("`bitcast`")? {
        return cx.bitcast(input, to).map(Val::Tile);
    }
    let toward_zero = rounding.choice("fp_downcast_rounding", &[("rtne", false), ("rtz", true)])?;
    match (toward_zero, from, to) {
        (Some(_), ..) if from != to && !(from.is_float() && to.is_float() && to.bits() < from.bits()) => {
            bail!("`fp_downcast_rounding` applies only to narrowing a float, not to {from} to {to}")
        }
        (Some(true), DType::FP32, DType::FP16 | DType::BF16) | (Some(true), DType::FP64, DType::FP32) => {
            cx.apply_cast(CastOp::FloatTowardZero, input, to)
        }
        (Some(true), ..) if from != to => return cx.call_language("_toward_zero", vec![input.into(), Val::DType(to)]),
        _ => cx.cast(input, to),
    }
    .map(Val::Tile)
}

pub fn select(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [condition, x, y] = args.bind(3, ["condition", "x", "y"])?;
    let condition = cx.tile_of(&condition, DType::INT1)?;
    let [x, y] = match (&x, &y) {
        (Val::Tile(x), Val::Tile(y)) if x.dtype == y.dtype => [*x, *y],
        _ => cx.promote(&x, &y, false)?,
    };
    cx.select(condition, x, y).map(Val::Tile)
}

pub fn operator(cx: &mut Lowering, args: Args, op: Operator) -> Result<Val> {
    let [x, y, sanitize] = args.bind(2, ["x", "y", "sanitize_overflow"])?;
    let checks = sanitize.is_none() || sanitize.flag("`sanitize_overflow`")?;
    if checks { cx.checked_arithmetic(op, &x, &y) } else { cx.arithmetic(op, &x, &y) }.map(Val::Tile)
}

/// Promotes two operands after giving each number its own type.
fn promote_as_tiles(cx: &mut Lowering, x: &Val, y: &Val) -> Result<[Tile; 2]> {
    let (x, y) = (cx.tile(x)?.into(), cx.tile(y)?.into());
    cx.promote(&x, &y, false)
}

pub fn extremum(cx: &mut Lowering, args: Args, [signed, unsigned, float, with_nan]: Forms) -> Result<Val> {
    let [x, y, propagate_nan] = args.bind(2, ["x", "y", "propagate_nan"])?;
    let float = match &propagate_nan {
        Val::None => float,
        Val::Builtin(name) if *name == Module::PropagateNan.name("NONE") => float,
        Val::Builtin(name) if *name == Module::PropagateNan.name("ALL") => with_nan,
        _ => bail!("`propagate_nan` must be tl.PropagateNan.NONE or tl.PropagateNan.ALL"),
    };
    let mut without_bf16 = |value: Val| match value {
        Val::Tile(tile) if tile.dtype == DType::BF16 => cx.cast(tile, DType::FP32).map(Val::Tile),
        _ => Ok(value),
    };
    let (x, y) = (without_bf16(x)?, without_bf16(y)?);
    let [x, y] = promote_as_tiles(cx, &x, &y)?;
    cx.binary(by_class(x.dtype, [signed, unsigned, float]), x, y).map(Val::Tile)
}

pub fn abs(cx: &mut Lowering, args: Args) -> Result<Val> {
    let x = cx.tile(&args.bind(1, ["x"])?[0])?;
    match x.dtype {
        dtype if dtype.is_pointer() => bail!("a pointer has no absolute value"),
        dtype if dtype.is_unsigned() => Ok(x),
        dtype if dtype.is_fp8() => {
            let bits = cx.bitcast(x, DType::INT8)?;
            let magnitude = cx.arithmetic(Operator::And, &bits.into(), &Val::Int(0x7f))?;
            cx.bitcast(magnitude, dtype)
        }
        dtype => cx.elementwise(Op::Unary(if dtype.is_float() { UnaryOp::FAbs } else { UnaryOp::Abs }), &[x], dtype),
    }
    .map(Val::Tile)
}

fn wide(cx: &mut Lowering, value: &Val) -> Result<Tile> {
    let tile = cx.tile(value)?;
    if !matches!(tile.dtype, DType::FP32 | DType::FP64) {
        bail!("this function takes fp32 or fp64, not {}", tile.dtype; help "convert with `.to(tl.float32)`");
    }
    Ok(tile)
}

/// Its argument as a run-time value, which must be fp32 or fp64.
pub fn wide_float(cx: &mut Lowering, args: Args) -> Result<Val> {
    wide(cx, &args.bind(1, ["x"])?[0]).map(Val::Tile)
}

pub fn unary(cx: &mut Lowering, args: Args, op: UnaryOp) -> Result<Val> {
    let x = wide(cx, &args.bind(1, ["x"])?[0])?;
    cx.elementwise(Op::Unary(op), &[x], x.dtype).map(Val::Tile)
}

pub fn divide(cx: &mut Lowering, args: Args, op: BinaryOp) -> Result<Val> {
    let [x, y, exact] = args.bind(2, ["x", "y", "ieee_rounding"])?;
    let op = if exact.flag("`ieee_rounding`")? { BinaryOp::FDivExact } else { op };
    let [x, y] = promote_as_tiles(cx, &x, &y)?;
    if !x.dtype.is_float() {
        bail!("this division takes floats, not {}", x.dtype; help "use `/` or `//`");
    }
    cx.binary(op, x, y).map(Val::Tile)
}

pub fn multiply_high(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [x, y] = args.bind(2, ["x", "y"])?;
    let [x, y] = promote_as_tiles(cx, &x, &y)?;
    if !x.dtype.is_int() || x.dtype.bits() < 32 {
        bail!("`tl.umulhi` takes 32-bit or 64-bit integers, not {}", x.dtype);
    }
    cx.binary(BinaryOp::UMulHigh, x, y).map(Val::Tile)
}

pub fn fma(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [x, y, z] = args.bind(3, ["x", "y", "z"])?;
    let [product, _] = promote_as_tiles(cx, &x, &y)?;
    let dtype = promote_as_tiles(cx, &product.into(), &z)?[0].dtype;
    if !dtype.is_float() || dtype.is_fp8() {
        bail!("`tl.fma` takes floats of at least 16 bits, not {dtype}");
    }
    let operands = [cx.tile(&x)?.into(), cx.tile(&y)?.into(), cx.tile(&z)?.into()];
    fma_in(cx, dtype, operands.each_ref())
}

/// An `fma` whose constants keep all the precision of the first operand's type.
pub fn fma_in_type_of_first(cx: &mut Lowering, args: Args) -> Result<Val> {
    let operands = args.bind(3, ["x", "y", "z"])?;
    let dtype = wide(cx, &operands[0])?.dtype;
    fma_in(cx, dtype, operands.each_ref())
}

fn fma_in(cx: &mut Lowering, dtype: DType, [x, y, z]: [&Val; 3]) -> Result<Val> {
    let operands = [cx.tile_of(x, dtype)?, cx.tile_of(y, dtype)?, cx.tile_of(z, dtype)?];
    let operands = cx.broadcast(operands)?;
    cx.elementwise(Op::Fma, &operands, dtype).map(Val::Tile)
}

/// Horner's rule. The coefficients are a string of numbers, the constant term first.
pub fn polynomial(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [x, coefficients] = args.bind(2, ["x", "coefficients"])?;
    let (dtype, mut sum) = (wide(cx, &x)?.dtype, Val::None);
    for word in coefficients.to_string().split_whitespace().rev() {
        let Ok(coefficient) = word.parse().map(Val::Float) else { bail!("`{word}` is not a coefficient") };
        sum = if sum.is_none() { coefficient } else { fma_in(cx, dtype, [&sum, &x, &coefficient])? };
    }
    Ok(sum)
}
