//! `tl.dot`.

use smalti_ir::{DotPrecision, Op, Shape};

use crate::DType;
use crate::diagnostic::{Result, bail};
use crate::lower::{Args, Lowering, check_shape};
use crate::value::{Tile, Val};

#[derive(Clone, Copy)]
enum Method {
    Direct(DotPrecision),
    /// The prelude function that builds it from several narrower dots.
    Split(&'static str),
}

const METHODS: [(&str, Method); 5] = [
    ("tf32", Method::Direct(DotPrecision::Tf32)),
    ("ieee", Method::Direct(DotPrecision::Ieee)),
    ("tf32x3", Method::Split("_dot_tf32x3")),
    ("bf16x3", Method::Split("_dot_bf16x3")),
    ("bf16x6", Method::Split("_dot_bf16x6")),
];

pub fn dot(cx: &mut Lowering, args: Args) -> Result<Val> {
    let names = ["input", "other", "acc", "input_precision", "allow_tf32", "max_num_imprecise_acc", "out_dtype"];
    let [a, b, acc, precision, allow_tf32, _, out_dtype] = args.bind(2, names)?;
    let (mut a, mut b) = (cx.tile(&a)?, cx.tile(&b)?);
    if a.dtype.is_fp8() && b.dtype.is_fp8() && [a.dtype, b.dtype].contains(&DType::FP8E4B15) {
        (a, b) = (cx.cast(a, DType::FP16)?, cx.cast(b, DType::FP16)?);
    }
    let method = method_of(cx, &precision, &allow_tf32)?;
    let shape = product_shape(&cx.shape(a), &cx.shape(b))?;
    let (sum_type, result_type) = product_types(a.dtype, b.dtype, &out_dtype)?;
    let acc = match acc {
        Val::None => cx.emit(Op::Const(0), &[], sum_type, &shape)?,
        Val::Tile(acc) if acc.dtype == result_type && cx.shape(acc) == shape => cx.cast(acc, sum_type)?,
        _ => bail!("the accumulator must be {result_type}{shape:?}, not {}", cx.describe(&acc)),
    };
    let precision = match method {
        _ if a.dtype != DType::FP32 => DotPrecision::Ieee,
        Method::Direct(precision) => precision,
        Method::Split(function) => return cx.call_language(function, vec![a.into(), b.into(), acc.into()]),
    };
    let operands = [one_batch_axis(cx, a)?, one_batch_axis(cx, b)?, one_batch_axis(cx, acc)?];
    let product = cx.emit(Op::Dot(precision), &operands, sum_type, &cx.shape(operands[2]))?;
    let product = cx.reshape(product, &shape)?;
    cx.cast(product, result_type).map(Val::Tile)
}

fn method_of(cx: &mut Lowering, precision: &Val, allow_tf32: &Val) -> Result<Method> {
    const SETTING: &str = "TRITON_F32_DEFAULT";
    let (what, name) = match (precision, allow_tf32) {
        (Val::None, _) if !allow_tf32.is_none() && !allow_tf32.flag("`allow_tf32`")? => ("allow_tf32", "ieee".into()),
        (Val::None, _) => (SETTING, cx.host.setting(SETTING).unwrap_or_default()),
        (_, Val::None) => ("input_precision", precision.to_string()),
        _ => bail!("give `input_precision` or `allow_tf32`, not both"),
    };
    Ok(Val::string(&name.to_lowercase())?.choice(what, &METHODS)?.unwrap_or(Method::Direct(DotPrecision::Tf32)))
}

fn product_shape(a: &[u32], b: &[u32]) -> Result<Shape> {
    match (a, b) {
        ([batch @ .., m, k], [other_batch @ .., other_k, n]) if batch == other_batch => {
            if k != other_k {
                bail!("cannot multiply {a:?} by {b:?}: the first has {k} columns and the second {other_k} rows";
                    help "transpose an operand with tl.trans, or load it in the other order");
            }
            check_shape(batch.iter().chain([m, n]).map(|&size| size.into()))
        }
        _ => bail!("`tl.dot` takes two matrices with the same batch axes, not shapes {a:?} and {b:?}"),
    }
}

/// The type that products are summed in, and the type of the result.
fn product_types(a: DType, b: DType, out_dtype: &Val) -> Result<(DType, DType)> {
    let wanted = if out_dtype.is_none() { DType::FP32 } else { out_dtype.dtype("`out_dtype`")? };
    Ok(match a {
        _ if a != b && !(a.is_fp8() && b.is_fp8()) => {
            bail!("the operands of `tl.dot` must have one type, but are {a} and {b}"; help "convert one with `.to(...)`")
        }
        DType::INT8 => (DType::INT32, DType::INT32),
        _ if !a.is_float() => bail!("`tl.dot` takes floats or int8, not {a}"),
        _ if wanted == DType::BF16 => {
            bail!("`tl.dot` cannot give bf16"; help "convert its fp32 result with `.to(...)`")
        }
        DType::FP64 => (DType::FP64, DType::FP64),
        DType::FP32 | DType::BF16 => (DType::FP32, DType::FP32),
        _ if matches!(wanted, DType::FP16 | DType::FP32) => (DType::FP32, wanted),
        _ => bail!("`tl.dot` of {a} gives fp16 or fp32, not {wanted}"),
    })
}

fn one_batch_axis(cx: &mut Lowering, tile: Tile) -> Result<Tile> {
    match cx.shape(tile).as_slice() {
        [batch @ .., rows, columns] if batch.len() > 1 => cx.reshape(tile, &[batch.iter().product(), *rows, *columns]),
        _ => Ok(tile),
    }
}
