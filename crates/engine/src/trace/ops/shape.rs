//! Operators that make constants, or give the same elements another shape.

use super::{Call, Family, Tracer, Value, list, required, scalar};
use crate::net::{Formula, Origin};
use crate::trace::movement::Along;
use crate::trace::node::{axes_of, axis_of, sizes_of};
use crate::trace::value::broadcast_shape;
use crate::{Array, DType, Result};

pub const FAMILIES: &[Family] = &[
    ("Constant", constant),
    ("ConstantOfShape", constant_of_shape),
    ("Shape", shape),
    ("Size", |t, call| Ok(vec![t.integers(&[], [call.input(0)?.elements() as i64])?])),
    ("Range", range),
    ("Reshape", reshape),
    ("Flatten", flatten),
    ("Squeeze", squeeze),
    ("Unsqueeze", unsqueeze),
    ("Transpose", transpose),
    ("Expand", expand),
    ("Tile", tile),
    ("DepthToSpace SpaceToDepth", blocks),
];

fn constant(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let value = if let Some(array) = call.tensor("value")? {
        t.data(array, Origin::Weight(array.bytes.clone()))
    } else if let Some(number) = call.optional_float("value_float")? {
        Value::number(number, DType::FP32)
    } else if let Some(floats) = call.floats("value_floats")? {
        t.literal(&Array::of_bits(
            DType::FP32,
            &[floats.len() as u64],
            floats.iter().map(|&x| (x as f32).to_bits().into()),
        )?)
    } else if let Some(ints) = call.ints("value_ints")? {
        t.integers(&[ints.len() as u64], ints)?
    } else {
        t.integers(&[], [required(call.optional_int("value_int")?, "a value that is a dense tensor of numbers")?])?
    };
    Ok(vec![value])
}

fn constant_of_shape(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let shape = sizes_of(&t.known_integers(call.input(0)?)?)?;
    let value = call.tensor("value")?.map_or(Value::number(0.0, DType::FP32), |array| t.literal(array));
    let value = scalar(t, &value)?;
    Ok(vec![t.expand(&value, &shape)?])
}

fn shape(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let shape = &call.input(0)?.shape;
    let rank = shape.len() as i64;
    let [start, end] = [call.int("start", 0)?, call.int("end", rank)?]
        .map(|at| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize);
    let sizes = &shape[start..end.max(start)];
    Ok(vec![t.integers(&[sizes.len() as u64], sizes.iter().map(|&size| size as i64))?])
}

fn range(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    call.ignore(&["stash_type"]);
    let [start, limit, delta] = [0, 1, 2].map(|at| scalar(t, call.input(at)?.expect_like(call.input(0)?)?));
    let (start, limit, delta) = (start?, limit?, delta?);
    let known = [t.known(&start)?, t.known(&limit)?, t.known(&delta)?];
    let count = if start.dtype.is_float() {
        let [start, limit, delta] = known.map(|it| it.floats()[0]);
        ((limit - start) / delta).ceil()
    } else {
        let [start, limit, delta] =
            [known[0].integers()?[0], known[1].integers()?[0], known[2].integers()?[0]].map(i128::from);
        (limit - start + delta - delta.signum()).checked_div(delta).map_or(f64::NAN, |count| count as f64)
    };
    ensure!(count.is_finite(), "it has no end");
    let steps = t.cast(
        &Value::coordinate(&[count.max(0.0) as u64], 0, 0)?,
        if start.dtype.is_float() { start.expr.ty } else { start.dtype },
    )?;
    Ok(vec![t.map(Formula("{0} + {1} * {2}"), start.dtype, &[&start, &steps, &delta])?])
}

fn reshape(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (x, mut sizes) = (call.input(0)?, t.known_integers(call.input(1)?)?);
    let keeps_zeros = call.flag("allowzero", false)?;
    for (axis, size) in sizes.iter_mut().enumerate().filter(|(_, size)| **size == 0 && !keeps_zeros) {
        *size = *required(x.shape.get(axis), "an axis to copy for each 0")? as i64;
    }
    if let Some(free) = sizes.iter().position(|&size| size == -1) {
        sizes[free] = 1;
        let others = crate::array::count(&sizes_of(&sizes)?)?;
        sizes[free] = required(x.elements().checked_div(others), "no 0 beside its -1")? as i64;
    }
    Ok(vec![t.reshape(x, &sizes_of(&sizes)?)?])
}

fn flatten(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (x, axis) = (call.input(0)?, call.int("axis", 1)?);
    let (rows, columns) = x.shape.split_at(if axis == x.rank() as i64 { x.rank() } else { axis_of(axis, x.rank())? });
    Ok(vec![t.reshape(x, &[rows.iter().product(), columns.iter().product()])?])
}

fn squeeze(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let is_gone = match list(t, call, "axes", 1)? {
        Some(axes) => axes_of(&axes, x.rank())?,
        None => x.shape.iter().map(|&size| size == 1).collect(),
    };
    ensure!(
        x.shape.iter().zip(&is_gone).all(|(&size, &is_gone)| size == 1 || !is_gone),
        "an axis of {:?} is not of size 1",
        x.shape
    );
    Ok(vec![t.reshape(x, &without(&x.shape, &is_gone))?])
}

pub fn without(shape: &[u64], is_gone: &[bool]) -> Vec<u64> {
    shape.iter().zip(is_gone).filter(|(_, is_gone)| !**is_gone).map(|(&size, _)| size).collect()
}

fn unsqueeze(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (x, axes) = (call.input(0)?, required(list(t, call, "axes", 1)?, "axes")?);
    let mut sizes = x.shape.iter().copied();
    let shape = axes_of(&axes, x.rank() + axes.len())?
        .into_iter()
        .filter_map(|is_new| if is_new { Some(1) } else { sizes.next() });
    Ok(vec![t.reshape(x, &shape.collect::<Vec<_>>())?])
}

fn transpose(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let x = call.input(0)?;
    let order = call.ints("perm")?.unwrap_or_else(|| (0..x.rank() as i64).rev().collect());
    ensure!(!axes_of(&order, x.rank())?.contains(&false), "{order:?} is no order of {} axes", x.rank());
    Ok(vec![t.permute(x, &order.iter().map(|&axis| axis_of(axis, x.rank())).collect::<Result<Vec<_>>>()?)?])
}

fn expand(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (x, shape) = (call.input(0)?, sizes_of(&t.known_integers(call.input(1)?)?)?);
    Ok(vec![t.expand(x, &broadcast_shape([&x.shape[..], &shape])?)?])
}

fn tile(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (mut x, repeats) = (call.input(0)?.clone(), sizes_of(&t.known_integers(call.input(1)?)?)?);
    ensure!(repeats.len() == x.rank(), "it needs {} repeats, not {}", x.rank(), repeats.len());
    for (axis, count) in repeats.into_iter().enumerate().filter(|(_, count)| *count != 1) {
        let (mut axes, mut shape) = (Along::all_of(&x.shape), x.shape.clone());
        axes.insert(axis, Along::repeating(count));
        shape[axis] *= count;
        x = t.view(&x, &[], &axes).and_then(|repeated| t.reshape(&repeated, &shape))?;
    }
    Ok(vec![x])
}

fn blocks(t: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let (x, side) = (call.input(0)?, sizes_of(&[call.int("blocksize", 0)?])?[0]);
    let (&[n, c, h, w], 1..0x8000) = (&x.shape[..], side) else {
        bail!("it needs four axes, and a blocksize from 1 to 32767")
    };
    let (area, depth_first) = (side * side, call.choice("mode", &["DCR", "CRD"])? == "CRD");
    let (split, order, shape) = match (call.operator(), depth_first) {
        ("SpaceToDepth", false) => {
            ([n, c, h / side, side, w / side, side], [0, 3, 5, 1, 2, 4], [n, c * area, h / side, w / side])
        }
        ("SpaceToDepth", true) => {
            ([n, c, h / side, side, w / side, side], [0, 1, 3, 5, 2, 4], [n, c * area, h / side, w / side])
        }
        (_, false) => ([n, side, side, c / area, h, w], [0, 3, 4, 1, 5, 2], [n, c / area, h * side, w * side]),
        (_, true) => ([n, c / area, side, side, h, w], [0, 1, 4, 2, 5, 3], [n, c / area, h * side, w * side]),
    };
    let moved = t.reshape(x, &split).and_then(|split| t.permute(&split, &order))?;
    Ok(vec![t.reshape(&moved, &shape)?])
}
