//! Builtins that make tiles and change their shapes.

use smalti_ir::{Op, Shape};

use crate::DType;
use crate::diagnostic::{Result, bail};
use crate::lower::{Args, Lowering, Operator, check_shape};
use crate::value::{Tile, Val};

pub fn shape_of(sizes: &Val) -> Result<Shape> {
    check_shape(sizes.items().iter().map(|size| size.int("a tile's size")).collect::<Result<Vec<_>>>()?)
}

/// An axis of a tile of this rank, where negative numbers count from the end.
pub fn axis_of(axis: &Val, rank: usize) -> Result<usize> {
    let (axis, rank) = (axis.int("an axis")?, rank as i128);
    if !(-rank..rank).contains(&axis) {
        bail!("there is no axis {axis} in a tile of {rank} axes");
    }
    Ok(axis.rem_euclid(rank) as usize)
}

/// 0, 1, 2, ... along one axis of `shape`, with size 1 on the others.
pub fn iota_along(cx: &mut Lowering, shape: &[u32], axis: usize) -> Result<Tile> {
    let iota = cx.emit(Op::Iota, &[], DType::INT32, &shape[axis..=axis])?;
    let thin: Shape = (0..shape.len()).map(|other| if other == axis { shape[axis] } else { 1 }).collect();
    cx.reshape(iota, &thin)
}

pub fn grid(cx: &mut Lowering, args: Args, op: fn(u8) -> Op) -> Result<Val> {
    let [axis] = args.bind(1, ["axis"])?;
    match axis.int("the grid's axis")? {
        axis @ 0..3 => cx.emit(op(axis as u8), &[], DType::INT32, &[]).map(Val::Tile),
        axis => bail!("the grid's axis must be 0, 1 or 2, not {axis}"),
    }
}

pub fn arange(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [start, end] = args.bind(2, ["start", "end"])?;
    let (start, end) = (start.int("the start of `tl.arange`")?, end.int("the end of `tl.arange`")?);
    if start >= end || start < i32::MIN.into() || end > 1 << 31 {
        bail!("`tl.arange` needs a start below its end, both within 32 bits, not {start} and {end}");
    }
    let iota = Val::Tile(iota_along(cx, &check_shape([end - start])?, 0)?);
    if start == 0 { Ok(iota) } else { cx.operate(Operator::Add, &iota, &Val::Int(start)) }
}

pub fn full(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [shape, value, dtype] = args.bind(3, ["shape", "value", "dtype"])?;
    let dtype = dtype.dtype("`dtype`")?;
    if matches!(value, Val::Float(float) if dtype.is_int() && !float.is_finite()) {
        bail!("{dtype} cannot hold {value}");
    }
    let value = cx.tile_of(&value, dtype)?;
    let value = cx.single(value, "the value of `tl.full`")?;
    cx.broadcast_to(value, &shape_of(&shape)?).map(Val::Tile)
}

pub fn broadcast(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [a, b] = args.bind(2, ["input", "other"])?;
    let tiles = [cx.tile(&a)?, cx.tile(&b)?];
    Ok(Val::Tuple(cx.broadcast(tiles)?.map(Val::Tile).into()))
}

pub fn broadcast_to(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [input, shape] = args.gather_from(1).bind(2, ["input", "shape"])?;
    let input = cx.tile(&input)?;
    cx.broadcast_to(input, &shape_of(&shape)?).map(Val::Tile)
}

pub fn reshape(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [input, shape, _] = args.gather_from(1).bind(2, ["input", "shape", "can_reorder"])?;
    let (input, shape) = (cx.tile(&input)?, shape_of(&shape)?);
    if cx.shape(input).iter().product::<u32>() != shape.iter().product() {
        bail!("a tile of shape {:?} cannot be reshaped to {shape:?}: their sizes differ", cx.shape(input));
    }
    cx.reshape(input, &shape).map(Val::Tile)
}

pub fn item(cx: &mut Lowering, args: Args) -> Result<Val> {
    let input = cx.tile(&args.bind(1, ["input"])?[0])?;
    cx.single(input, "the receiver of `item`").map(Val::Tile)
}

pub fn expand_dims(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [input, axes] = args.bind(2, ["input", "axis"])?;
    let input = cx.tile(&input)?;
    let mut shape = cx.shape(input);
    let rank = shape.len() + axes.items().len();
    let mut axes = axes.items().iter().map(|axis| axis_of(axis, rank)).collect::<Result<Vec<_>>>()?;
    axes.sort_unstable();
    if axes.windows(2).any(|pair| pair[0] == pair[1]) {
        bail!("an axis is named twice");
    }
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    cx.reshape(input, &check_shape(shape.into_iter().map(i128::from))?).map(Val::Tile)
}

pub fn permute(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [input, dims] = args.gather_from(1).bind(1, ["input", "dims"])?;
    let input = cx.tile(&input)?;
    let (shape, rank) = (cx.shape(input), cx.shape(input).len());
    let order: Vec<usize> = match dims {
        Val::None if rank < 2 => bail!("only a tile with at least two axes can be transposed";
            help "to make a column, index with `[:, None]`"),
        Val::None => (0..rank - 2).chain([rank - 1, rank - 2]).collect(),
        _ => dims.items().iter().map(|axis| axis_of(axis, rank)).collect::<Result<_>>()?,
    };
    if order.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) {
        bail!("{order:?} does not name each of the tile's {rank} axes once");
    } else if order.is_sorted() {
        return Ok(input.into());
    }
    let permuted: Shape = order.iter().map(|&axis| shape[axis]).collect();
    let op = Op::Permute(order.iter().map(|&axis| axis as u8).collect());
    cx.emit(op, &[input], input.dtype, &permuted).map(Val::Tile)
}

pub fn gather(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [source, index, axis] = args.bind(3, ["src", "index", "axis"])?;
    let (source, index) = (cx.tile(&source)?, cx.tile(&index)?);
    let (from, to) = (cx.shape(source), cx.shape(index));
    let axis = axis_of(&axis, from.len())?;
    if !index.dtype.is_int() {
        bail!("the indices must be integers, not {}", index.dtype);
    } else if from.len() != to.len() || (0..from.len()).any(|other| other != axis && from[other] != to[other]) {
        bail!("indices of shape {to:?} do not fit a source of shape {from:?}: only axis {axis} may differ");
    }
    let index = cx.cast(index, DType::INT32)?;
    cx.emit(Op::Gather { axis: axis as u8 }, &[source, index], source.dtype, &to).map(Val::Tile)
}

/// The axis of a tile that a `dim` argument names. `None` is the last.
pub fn axis(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [input, dim] = args.bind(2, ["input", "dim"])?;
    let input = cx.tile(&input)?;
    let axis = axis_of(if dim.is_none() { &Val::Int(-1) } else { &dim }, cx.shape(input).len())?;
    Ok(Val::Int(axis as i128))
}

/// A hint with one number for each axis. It is checked even when the IR has no use for it.
pub fn promise(cx: &mut Lowering, args: Args, op: Option<fn(Shape) -> Op>) -> Result<Val> {
    let [input, values] = args.bind(2, ["input", "values"])?;
    let Val::Tile(tile) = input else { return Ok(input) };
    let axes = cx.shape(tile).len().max(1);
    if values.items().len() != axes {
        bail!("the hint needs one value for each of {axes} axes, but has {}", values.items().len());
    }
    let values = values.items().iter().map(|value| match u32::try_from(value.int("a hint")?) {
        // Zero, as `BLOCK // 16` may be, promises nothing.
        Ok(value) => Ok(value.max(1)),
        _ => bail!("a hint must be an unsigned 32-bit integer, not {value}"),
    });
    let values = values.collect::<Result<_>>()?;
    match op {
        Some(op) if !tile.dtype.is_float() && tile.dtype != DType::INT1 => {
            cx.elementwise(op(values), &[tile], tile.dtype).map(Val::Tile)
        }
        _ => Ok(input),
    }
}
