//! Block pointers and tensor descriptors, which become ordinary pointer tiles and masks at each access.

use std::rc::Rc;

use smalti_ir::MemoryHints;

use super::memory::{Access, pointer_of};
use super::shape::{iota_along, shape_of};
use crate::diagnostic::{Result, bail};
use crate::lower::{Args, Lowering, Operator};
use crate::value::{Tile, Val, Window};
use crate::{DType, Diagnostic};

/// A window with no offsets, from a base, a shape, strides and a block shape.
pub fn make_window(cx: &mut Lowering, [base, shape, strides, block]: [&Val; 4], pads_with_nan: bool) -> Result<Window> {
    let base = cx.single(pointer_of(base)?.0, "the base pointer")?;
    let block_shape = shape_of(block)?;
    if block_shape.is_empty() {
        bail!("`block_shape` must have at least one axis");
    }
    let shape = integers(cx, shape, block_shape.len(), "`shape`")?;
    let strides = integers(cx, strides, block_shape.len(), "`strides`")?;
    Ok(Window { base, shape, strides, offsets: Vec::new(), block_shape, pads_with_nan })
}

/// One I64 scalar for each axis.
fn integers(cx: &mut Lowering, values: &Val, rank: usize, what: &str) -> Result<Vec<Tile>> {
    if values.items().len() != rank {
        bail!("{what} has {} entries, but the block has {rank} axes", values.items().len());
    }
    let integer = |value| {
        let tile = cx.tile(value)?;
        if !tile.dtype.is_int() || !cx.shape(tile).is_empty() {
            bail!("{what} must hold integer scalars, not {}", cx.describe(value));
        }
        cx.cast(tile, DType::INT64)
    };
    values.items().iter().map(integer).collect()
}

pub fn make_block_ptr(cx: &mut Lowering, args: Args) -> Result<Val> {
    let names = ["base", "shape", "strides", "offsets", "block_shape", "order"];
    let [base, shape, strides, offsets, block_shape, order] = args.bind(6, names)?;
    let mut window = make_window(cx, [&base, &shape, &strides, &block_shape], false)?;
    let rank = window.block_shape.len();
    // The strides say all that `order` does, so it is only checked.
    if order.items().len() != rank || !(0..rank).all(|axis| order.items().contains(&Val::Int(axis as i128))) {
        bail!("`order` must name each of the block's {rank} axes once");
    }
    window.offsets = integers(cx, &offsets, rank, "`offsets`")?;
    Ok(Val::Window(Rc::new(window)))
}

pub fn advance(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [base, steps] = args.bind(2, ["base", "offsets"])?;
    let mut window = match &base {
        Val::Window(window) if !window.is_descriptor() => Window::clone(window),
        _ => bail!("`tl.advance` takes a block pointer, not {}", base.kind()),
    };
    let steps = integers(cx, &steps, window.offsets.len(), "`offsets`")?;
    for (offset, step) in window.offsets.iter_mut().zip(steps) {
        // An offset that stays the same value is not carried by the loop around it.
        if cx.func.constant(step.value) != Some(0) {
            *offset = cx.arithmetic(Operator::Add, &Val::Tile(*offset), &step.into())?;
        }
    }
    Ok(Val::Window(Rc::new(window)))
}

pub fn make_tensor_descriptor(cx: &mut Lowering, args: Args) -> Result<Val> {
    let names = ["base", "shape", "strides", "block_shape", "padding_option"];
    let [base, shape, strides, block_shape, padding] = args.bind(4, names)?;
    let nan = pads_with_nan(&padding, pointer_of(&base)?.1)?.unwrap_or(false);
    Ok(Val::Window(Rc::new(make_window(cx, [&base, &shape, &strides, &block_shape], nan)?)))
}

pub fn descriptor_method(cx: &mut Lowering, descriptor: &Window, name: &str, args: Args) -> Result<Val> {
    let locate = |cx: &mut Lowering, offsets: &Val| {
        let offsets = integers(cx, offsets, descriptor.block_shape.len(), "`offsets`")?;
        access(cx, descriptor, &offsets, |_| true)
    };
    match (name, name.strip_prefix("atomic_")) {
        ("load", _) => {
            let [offsets] = args.bind(1, ["offsets"])?;
            locate(cx, &offsets)?.load(cx, &padding(descriptor.pads_with_nan), MemoryHints::default())
        }
        ("store", _) => {
            let [offsets, value] = args.bind(2, ["offsets", "value"])?;
            locate(cx, &offsets)?.store(cx, &value, MemoryHints::default())
        }
        ("gather", _) => {
            let [rows, column] = args.bind(2, ["x_offsets", "y_offset"])?;
            scattered_rows(cx, descriptor, &rows, &column)?.load(
                cx,
                &padding(descriptor.pads_with_nan),
                MemoryHints::default(),
            )
        }
        ("scatter", _) => {
            let [value, rows, column] = args.bind(3, ["value", "x_offsets", "y_offset"])?;
            scattered_rows(cx, descriptor, &rows, &column)?.store(cx, &value, MemoryHints::default())
        }
        (_, Some(update @ ("add" | "min" | "max" | "and" | "or" | "xor"))) => {
            let [offsets, value] = args.bind(2, ["offsets", "value"])?;
            locate(cx, &offsets)?.update(cx, update, &value, &Val::Str("relaxed".into()), &Val::None).map(|_| Val::None)
        }
        _ => Err(Diagnostic::unsupported(format_args!("a descriptor's `{name}`"))),
    }
}

/// One block from each of the given rows.
fn scattered_rows(cx: &mut Lowering, descriptor: &Window, rows: &Val, column: &Val) -> Result<Access> {
    let [1, _] = descriptor.block_shape[..] else {
        bail!("the descriptor's block must be one row of a matrix, not {:?}", descriptor.block_shape);
    };
    let indices = cx.tile(rows)?;
    let (&[count], true) = (&cx.shape(indices)[..], indices.dtype.is_int()) else {
        bail!("`x_offsets` must be integers along one axis, not {}", cx.describe(rows));
    };
    let indices = cx.cast(indices, DType::INT64)?;
    let offsets = [cx.reshape(indices, &[count, 1])?, integers(cx, column, 1, "`y_offset`")?[0]];
    access(cx, descriptor, &offsets, |_| true)
}

/// Reads a `padding_option`, if one is given.
pub fn pads_with_nan(option: &Val, element: DType) -> Result<Option<bool>> {
    let nan = option.choice("padding_option", &[("zero", false), ("nan", true)])?;
    if nan == Some(true) && !element.is_float() {
        bail!("{element} cannot be padded with NaN");
    }
    Ok(nan)
}

pub fn padding(nan: bool) -> Val {
    if nan { Val::Float(f64::NAN) } else { Val::Int(0) }
}

/// `base + sum((offset + iota) * stride)`, masked to the tensor's shape on the checked axes.
pub fn access(cx: &mut Lowering, window: &Window, offsets: &[Tile], checks: impl Fn(usize) -> bool) -> Result<Access> {
    let (mut index, mut mask) = (None, None);
    let accumulate = |cx: &mut Lowering, total: &mut Option<Val>, op, term: Val| {
        *total = Some(total.take().map_or(Ok(term.clone()), |total| cx.operate(op, &total, &term))?);
        Ok::<_, Diagnostic>(())
    };
    for (axis, &offset) in offsets.iter().enumerate() {
        let iota = iota_along(cx, &window.block_shape, axis)?;
        let position = cx.operate(Operator::Add, &offset.into(), &iota.into())?;
        let distance = cx.operate(Operator::Mul, &position, &window.strides[axis].into())?;
        accumulate(cx, &mut index, Operator::Add, distance)?;
        if checks(axis) {
            let above = cx.operate(Operator::Le, &Val::Int(0), &position)?;
            let below = cx.operate(Operator::Lt, &position, &window.shape[axis].into())?;
            let inside = cx.operate(Operator::And, &above, &below)?;
            accumulate(cx, &mut mask, Operator::And, inside)?;
        }
    }
    let (index, mask) = (cx.tile(&index.unwrap_or(Val::Int(0)))?, cx.tile(&mask.unwrap_or(Val::Bool(true)))?);
    let element = pointer_of(&window.base.into())?.1;
    Ok(Access { pointer: cx.offset(window.base, index, false)?, mask, element })
}
