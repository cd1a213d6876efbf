//! Operators that pick, join or pad elements.

use super::{Call, Family, Tracer, Value, list, required, scalar};
use crate::net::Formula;
use crate::trace::movement::Along;
use crate::trace::node::{axes_of, axis_of, sizes_of};
use crate::{DType, Result};

pub const FAMILIES: &[Family] = &[
    ("Slice", slice),
    ("Split", split),
    ("Concat", concat),
    ("Pad", pad),
    ("Trilu", triangle),
    ("Gather", gather),
    ("GatherElements", gather_elements),
    ("GatherND", gather_nd),
];

fn slice(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let mut x = call.input(0)?.clone();
    let (starts, ends) =
        (required(list(t, call, "starts", 1)?, "starts")?, required(list(t, call, "ends", 2)?, "ends")?);
    let axes = list(t, call, "axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = list(t, call, "steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    ensure!(
        [&ends, &axes, &steps].iter().all(|it| it.len() == starts.len()),
        "its starts, ends, axes and steps differ in length"
    );
    axes_of(&axes, x.rank())?;
    for (((start, end), axis), step) in starts.into_iter().zip(ends).zip(axes).zip(steps) {
        ensure!(step != 0, "a step is 0");
        let axis = axis_of(axis, x.rank())?;
        let length = x.shape[axis] as i64;
        let [start, end] = [start, end].map(|at| if at < 0 { at + length } else { at });
        let (start, end) = if step > 0 {
            (start.clamp(0, length), end.clamp(0, length))
        } else {
            (start.max(0).min(length - 1), end.clamp(-1, length - 1))
        };
        let size = (((end - start) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs());
        x = t.slice(&x, axis, start, size, step)?;
    }
    Ok(vec![x])
}

fn split(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let (axis, parts) = (axis_of(call.int("axis", 0)?, x.rank())?, call.outputs().max(1) as u64);
    ensure!(call.int("num_outputs", parts as i64)? == parts as i64, "num_outputs is not the number of its outputs");
    let (length, each) = (x.shape[axis], x.shape[axis].div_ceil(parts));
    let sizes = match list(t, call, "split", 1)? {
        Some(sizes) => sizes_of(&sizes)?,
        None => (0..parts).map(|part| each.min(length.saturating_sub(part * each))).collect(),
    };
    ensure!(sizes.iter().sum::<u64>() == length, "the parts {sizes:?} do not add up to {length}");
    let (x, mut end) = (t.plain(x)?, 0);
    let part = |size: u64| {
        end += size;
        t.slice(&x, axis, (end - size) as i64, size, 1)
    };
    sizes.into_iter().map(part).collect()
}

fn concat(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let parts = call.inputs()?;
    ensure!(parts.iter().all(|part| part.rank() == parts[0].rank()), "its inputs differ in rank");
    Ok(vec![t.concat(&parts, axis_of(required(call.optional_int("axis")?, "an axis")?, parts[0].rank())?)?])
}

fn pad(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (mut x, mode) = (call.input(0)?.clone(), call.choice("mode", &["constant", "reflect", "edge", "wrap"])?);
    let pads = required(list(t, call, "pads", 1)?, "pads")?;
    let fill = match call.optional(2) {
        Some(fill) => scalar(t, fill.expect_like(&x)?)?,
        None => Value::number(call.float("value", 0.0)?, x.dtype),
    };
    let axes = list(t, call, "axes", 3)?.unwrap_or_else(|| (0..x.rank() as i64).collect());
    ensure!(pads.len() == 2 * axes.len(), "it needs {} pads, not {}", 2 * axes.len(), pads.len());
    for (position, &axis) in axes.iter().enumerate() {
        let (axis, [before, after]) = (axis_of(axis, x.rank())?, [pads[position], pads[position + axes.len()]]);
        if mode == "constant" || before <= 0 && after <= 0 {
            x = t.pad(&x, axis, [before, after], &fill)?;
            continue;
        }
        x = t.pad(&x, axis, [before.min(0), after.min(0)], &fill)?;
        let (length, [before, after]) = (x.shape[axis] as i64, [before.max(0), after.max(0)]);
        ensure!(length > 0 && before.max(after) < 1 << 20, "it cannot pad {length} by {before} and {after}");
        let source = |at: i64| match mode {
            "edge" => at.clamp(0, length - 1),
            "wrap" => at.rem_euclid(length),
            _ => length - 1 - (at.rem_euclid((2 * length - 2).max(1)) - (length - 1)).abs(),
        };
        let indices = t.integers(&[(before + length + after) as u64], (-before..length + after).map(source))?;
        x = t.take(&x, axis, &indices)?;
    }
    Ok(vec![x])
}

fn triangle(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    ensure!(x.rank() >= 2, "it needs two axes or more");
    let diagonal = call.optional(1).map_or(Ok(Value::integer(0)), |diagonal| scalar(t, diagonal))?;
    let [row, column] = [0, 1].map(|axis| Value::coordinate(&x.shape[x.rank() - 2..], axis, 0));
    let formula = Formula(if call.flag("upper", true)? { "{1} - {0} >= {2}" } else { "{1} - {0} <= {2}" });
    let is_kept = t.map(formula, DType::INT1, &[&row?, &column?, diagonal.expect_like(&Value::integer(0))?])?;
    Ok(vec![t.map(Formula::WHERE, x.dtype, &[&is_kept, x, &Value::number(0.0, x.dtype)])?])
}

fn gather(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (data, indices) = (call.input(0)?, call.input(1)?);
    let axis = axis_of(call.int("axis", 0)?, data.rank())?;
    if indices.elements() != 1 || !indices.expr.is_constant {
        return Ok(vec![t.take(data, axis, indices)?]);
    }
    let (index, length) = (t.known_integers(indices)?[0], data.shape[axis] as i64);
    ensure!((-length..length).contains(&index), "the index {index} is out of range for {length}");
    let picked = t.slice(data, axis, index.rem_euclid(length), 1, 1)?;
    Ok(vec![t.reshape(&picked, &[&data.shape[..axis], &indices.shape, &data.shape[axis + 1..]].concat())?])
}

fn gather_elements(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (data, indices) = (call.input(0)?, call.input(1)?);
    let (axis, mut axes) = (axis_of(call.int("axis", 0)?, data.rank())?, Along::all_of(&indices.shape));
    let fits =
        indices.rank() == data.rank() && (0..data.rank()).all(|at| at == axis || indices.shape[at] <= data.shape[at]);
    ensure!(fits, "indices of the shape {:?} do not fit data of the shape {:?}", indices.shape, data.shape);
    axes[axis].source = None;
    Ok(vec![t.lookup(data, &axes, &[(axis, indices.clone())])?])
}

fn gather_nd(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (data, indices, batch) = (call.input(0)?, call.input(1)?, sizes_of(&[call.int("batch_dims", 0)?])?[0] as usize);
    let Some((&depth, places)) = indices.shape.split_last() else { bail!("its indices need an axis") };
    let rest = batch + depth as usize;
    let fits = batch <= places.len() && rest <= data.rank() && places[..batch] == data.shape[..batch];
    ensure!(fits, "indices of the shape {:?} do not fit data of the shape {:?}", indices.shape, data.shape);
    let (of_data, repeating) =
        (Along::all_of(&data.shape), |sizes: &[u64]| Vec::from_iter(sizes.iter().copied().map(Along::repeating)));
    let spread = [Along::all_of(places), repeating(&data.shape[rest..])].concat();
    let coordinate =
        |at: usize| Ok((batch + at, t.view(indices, &[vec![0; places.len()], vec![at as i64]].concat(), &spread)?));
    let coordinates = (0..depth as usize).map(coordinate).collect::<Result<Vec<_>>>()?;
    Ok(vec![t.lookup(
        data,
        &[&of_data[..batch], &repeating(&places[batch..]), &of_data[rest..]].concat(),
        &coordinates,
    )?])
}
