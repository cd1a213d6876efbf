//! Reductions, and the softmaxes and norms that are made of them.

use super::shape::without;
use super::{Call, Family, Tracer, Value, list, required};
use crate::net::Reduction::{self, Max, Min, Product, Sum};
use crate::net::{Expr, Formula, Kind};
use crate::trace::movement::Along;
use crate::trace::node::{axes_of, axis_of, sizes_of};
use crate::{DType, Result};

pub const FAMILIES: &[Family] = &[
    (
        "ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp",
        reduce,
    ),
    ("ArgMax ArgMin", position),
    ("CumSum", running_sum),
    ("GlobalAveragePool GlobalMaxPool", global_pool),
    ("Softmax LogSoftmax", softmax),
    ("Log", logarithm),
    ("LayerNormalization RMSNormalization", layer_norm),
    ("InstanceNormalization GroupNormalization", group_norm),
];

/// A running sum takes time quadratic in its length.
const LONGEST_RUNNING_SUM: u64 = 1 << 16;

/// Of `x - max(x)` and its exponential. The peak's own 1 is summed apart, since it would swallow the small terms.
const PARTS_OF_TOTAL: [Formula; 2] = [Formula("tl.where({0} == 0, 0, {1})"), Formula("{0} == 0")];
const LOG_OF_PARTS: Formula = Formula("libdevice.log1p({0} + ({1} - 1))");

fn from(first: usize, rank: usize) -> Vec<bool> {
    (0..rank).map(|axis| axis >= first).collect()
}

fn only(axis: usize, rank: usize) -> Vec<bool> {
    (0..rank).map(|other| other == axis).collect()
}

fn mean(t: &mut Tracer, x: &Value, axes: &[bool]) -> Result<Value> {
    let count = x.shape.iter().zip(axes).filter(|(_, is_reduced)| **is_reduced).map(|(&size, _)| size as i64).product();
    let (total, formula) = (
        t.reduce(Sum, x, axes)?,
        if x.dtype.is_float() { "{0} / {1}.to({0}.dtype)" } else { "{0} // {1}.to({0}.dtype)" },
    );
    t.map(Formula(formula), x.dtype, &[&total, &Value::integer(count)])
}

/// Booleans go as integers.
fn extreme(t: &mut Tracer, reduction: Reduction, x: &Value, axes: &[bool]) -> Result<Value> {
    let numbers = t.cast(x, if x.dtype == DType::INT1 { DType::UINT8 } else { x.dtype })?;
    t.reduce(reduction, &numbers, axes).and_then(|result| t.cast(&result, x.dtype))
}

fn dropping_axes(t: &mut Tracer, call: &Call, result: Value, axes: &[bool]) -> Result<Vec<Value>> {
    Ok(vec![if call.flag("keepdims", true)? { result } else { t.reshape(&result, &without(&result.shape, axes))? }])
}

fn reduce(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (x, listed) = (call.input(0)?, list(t, call, "axes", 1)?.unwrap_or_default());
    let takes_all = !call.flag("noop_with_empty_axes", false)? && listed.is_empty();
    let (axes, name) =
        (&if takes_all { from(0, x.rank()) } else { axes_of(&listed, x.rank())? }, &call.operator()["Reduce".len()..]);
    ensure!(x.dtype != DType::INT1 || matches!(name, "Max" | "Min"), "it does not take bool");
    let mut sum_of =
        |formula, operands: &[&Value]| t.math(formula, operands).and_then(|terms| t.reduce(Sum, &terms, axes));
    let result = match name {
        "Sum" => t.reduce(Sum, x, axes)?,
        "Prod" => t.reduce(Product, x, axes)?,
        "Max" => extreme(t, Max, x, axes)?,
        "Min" => extreme(t, Min, x, axes)?,
        "Mean" => mean(t, x, axes)?,
        "L1" => sum_of(Formula::ABS, &[x])?,
        "SumSquare" => sum_of(Formula::MUL, &[x, x])?,
        "L2" => sum_of(Formula::MUL, &[x.expect_float()?, x]).and_then(|squares| t.math(Formula::SQRT, &[&squares]))?,
        "LogSum" => t.reduce(Sum, x.expect_float()?, axes).and_then(|total| t.math(Formula::LOG, &[&total]))?,
        _ => {
            let peak = t.reduce(Max, x.expect_float()?, axes)?;
            let peak = t.math(Formula("tl.where(tl.abs({0}) == float('inf'), 0, {0})"), &[&peak])?;
            let total =
                t.math(Formula("tl.exp({0} - {1})"), &[x, &peak]).and_then(|powers| t.reduce(Sum, &powers, axes))?;
            t.math(Formula("{0} + tl.log({1})"), &[&peak, &total])?
        }
    };
    dropping_axes(t, call, result, axes)
}

/// As in NumPy, a NaN wins.
fn position(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let axis = axis_of(call.int("axis", 0)?, x.rank())?;
    ensure!(x.shape[axis] > 0, "its axis is empty");
    let (axes, takes_last) = (&only(axis, x.rank()), call.flag("select_last_index", false)?);
    let best = extreme(t, if call.operator() == "ArgMax" { Max } else { Min }, x, axes)?;
    // The rank of a candidate is higher the better its place, and higher still for a NaN.
    let formula = match takes_last {
        true => "tl.where({0} != {0}, {2} + 2**30, tl.where({0} == {1}, {2}, -1))",
        false => "tl.where({0} != {0}, 2**31 - 1 - {2}, tl.where({0} == {1}, 2**30 - 1 - {2}, -1))",
    };
    let ranks = t.map(Formula(formula), DType::INT32, &[x, &best, &Value::coordinate(&x.shape, axis, 0)?])?;
    let highest = t.reduce(Max, &ranks, axes)?;
    let found =
        t.map(Formula(if takes_last { "{0} & (2**30 - 1)" } else { "~{0} & (2**30 - 1)" }), DType::INT64, &[&highest])?;
    dropping_axes(t, call, found, axes)
}

fn running_sum(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (x, axis) = (call.input(0)?, t.known_integers(call.input(1)?)?);
    let axis = axis_of(*required(axis.first(), "an axis")?, x.rank())?;
    ensure!(
        x.shape[axis] <= LONGEST_RUNNING_SUM && x.dtype != DType::INT1,
        "it takes up to {LONGEST_RUNNING_SUM} numbers along its axis"
    );
    let mut axes = Along::all_of(&x.shape);
    axes.push(axes[axis]);
    axes[axis].source = None;
    let terms = t.view(x, &[], &axes)?;
    let [place, source] = [axis, x.rank()].map(|axis| Value::coordinate(&terms.shape, axis, 0));
    let formula = match (call.flag("reverse", false)?, call.flag("exclusive", false)?) {
        (false, false) => "tl.where({2} <= {1}, {0}, 0)",
        (false, true) => "tl.where({2} < {1}, {0}, 0)",
        (true, false) => "tl.where({2} >= {1}, {0}, 0)",
        (true, true) => "tl.where({2} > {1}, {0}, 0)",
    };
    let terms = t.map(Formula(formula), x.dtype, &[&terms, &place?, &source?])?;
    let sums = t.reduce(Sum, &terms, &only(x.rank(), terms.rank()))?;
    Ok(vec![t.reshape(&sums, &x.shape)?])
}

fn global_pool(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?.expect_float()?;
    Ok(vec![if call.operator() == "GlobalMaxPool" {
        t.reduce(Max, x, &from(2, x.rank()))?
    } else {
        mean(t, x, &from(2, x.rank()))?
    }])
}

fn softmax(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?.expect_float()?;
    let axes = &match call.opset {
        13.. => only(axis_of(call.int("axis", -1)?, x.rank())?, x.rank()),
        _ => from(axis_of(call.int("axis", 1)?, x.rank())?, x.rank()),
    };
    let is_logarithm = call.operator() == "LogSoftmax";
    let x = &if is_logarithm { x.clone() } else { as_declared(t, x.clone())? };
    let peak = t.reduce(Max, x, axes)?;
    let shifted = t.math(Formula::SUB, &[x, &peak])?;
    let powers = t.math(Formula::EXP, &[&shifted])?;
    if !is_logarithm {
        let powers = as_declared(t, powers)?;
        let total = t.reduce(Sum, &powers, axes).and_then(|total| as_declared(t, total))?;
        return Ok(vec![t.math(Formula::DIV, &[&powers, &total])?]);
    }
    let [lesser, peaks] =
        PARTS_OF_TOTAL.map(|part| t.math(part, &[&shifted, &powers]).and_then(|terms| t.reduce(Sum, &terms, axes)));
    let logarithm = t.math(LOG_OF_PARTS, &[&lesser?, &peaks?])?;
    Ok(vec![t.math(Formula::SUB, &[&shifted, &logarithm])?])
}

/// In ONNX's definition of Softmax, the input, the exponentials and their total are tensors of the model's type, and in
/// float16 their rounding shows. They keep the range of float32, which a masked score or a long row's total needs.
fn as_declared(t: &mut Tracer, part: Value) -> Result<Value> {
    if part.dtype == DType::FP16 { t.math(Formula::FP16_DIGITS, &[&part]) } else { Ok(part) }
}

/// A log-softmax in primitives gets the accuracy of the operator.
fn logarithm(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let mut result = t.math(Formula::LOG, &[call.input(0)?.expect_float()?])?;
    if let Some([_, terms @ ..]) = result.expr.as_apply(Formula::LOG).and_then(|[total]| total.as_softmax_total()) {
        let ty = result.expr.ty;
        let sums = PARTS_OF_TOTAL.map(|part| Expr::new(Kind::Reduce(Sum, Expr::apply(part, ty, &terms)), ty));
        result.expr = Expr::apply(LOG_OF_PARTS, ty, &sums.each_ref());
    }
    Ok(vec![result])
}

/// The normalised tensor, the mean and the reciprocal of the deviation.
fn normalise(t: &mut Tracer, call: &Call, x: &Value, axes: &[bool], centers: bool) -> Result<[Value; 3]> {
    // Sums are kept in float32 or better anyway.
    call.ignore(&["stash_type"]);
    let center = if centers { mean(t, x.expect_float()?, axes)? } else { Value::number(0.0, x.expect_float()?.dtype) };
    let centered = if centers { t.math(Formula::SUB, &[x, &center])? } else { x.clone() };
    let variance = t.math(Formula("{0} * {0}"), &[&centered]).and_then(|squares| mean(t, &squares, axes))?;
    let scale =
        t.math(Formula("1 / tl.sqrt({0} + {1})"), &[&variance, &Value::number(call.float("epsilon", 1e-5)?, x.dtype)])?;
    Ok([t.math(Formula::MUL, &[&centered, &scale])?, center, scale])
}

fn layer_norm(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (x, weight) = (call.input(0)?, call.input(1)?.expect_float()?);
    let axes = from(axis_of(call.int("axis", -1)?, x.rank())?, x.rank());
    let [normal, center, scale] = normalise(t, call, x, &axes, call.operator() == "LayerNormalization")?;
    let scaled = t.map(Formula::MUL, weight.dtype, &[&normal, weight])?;
    let y = call.optional(2).map_or(Ok(scaled.clone()), |bias| t.math(Formula::ADD, &[&scaled, bias]))?;
    Ok(vec![y, t.cast(&center, DType::FP32)?, t.cast(&scale, DType::FP32)?])
}

fn group_norm(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let [batch, channels, ref space @ ..] = x.shape[..] else { bail!("it needs two axes or more") };
    let groups =
        if call.operator() == "GroupNormalization" { sizes_of(&[call.int("num_groups", 0)?])?[0] } else { channels };
    ensure!(groups > 0 && channels.is_multiple_of(groups), "{groups} groups do not divide {channels} channels");
    let grouped = t.reshape(x, &[&[batch, groups, channels / groups], space].concat())?;
    let [normal, ..] = normalise(t, call, &grouped, &from(2, grouped.rank()), true)?;
    // Before opset 21, the scale and the bias were for each group.
    let each = if call.opset < 21 { 1 } else { channels / groups };
    let [weight, bias] =
        [1, 2].map(|at| t.reshape(call.input(at)?, &[vec![groups, each], vec![1; space.len()]].concat()));
    let y = t.math(Formula("{0} * {1} + {2}"), &[&normal, &weight?, &bias?])?;
    Ok(vec![t.reshape(&y, &x.shape)?])
}
