//! `tl.map_elementwise`: a function of scalars, applied to each element.

use rustc_hash::FxHashMap;
use smalti_ir::{Block, Op, Type, Value, Values};

use super::shape::iota_along;
use crate::DType;
use crate::diagnostic::{Result, bail};
use crate::lower::{Args, Lowering, Operator, scalar_of};
use crate::value::{Tile, Val};

pub fn map_elementwise(cx: &mut Lowering, mut args: Args) -> Result<Val> {
    let operands = args.positional.split_off(args.positional.len().min(1));
    let [function, pack] = args.bind(1, ["scalar_fn", "pack"])?;
    let pack = if pack.is_none() { 1 } else { pack.int("`pack`")? };
    let operands = cx.broadcast_all(&operands)?;
    let Some(&first) = operands.first() else { bail!("at least one tile is needed") };
    let shape = cx.shape(first);
    let elements: u32 = shape.iter().product();
    if !(1..=64).contains(&pack) || i128::from(elements) % pack != 0 {
        bail!("`pack` must be from 1 to 64 and divide the tile's {elements} elements, not {pack}");
    }
    let pack = pack as u32;
    if pack == 1 && !shape.is_empty() {
        let (form, results) = apply(cx, &function, &operands)?;
        return Ok(form.like(results));
    }

    let iota = Val::Tile(iota_along(cx, &[elements / pack], 0)?);
    let starts = cx.operate(Operator::Mul, &iota, &Val::Int(pack.into()))?;
    let mut slices = Vec::new();
    for operand in operands {
        let flat = cx.reshape(operand, &[elements])?;
        for place in 0..pack {
            let index = cx.arithmetic(Operator::Add, &starts, &Val::Int(place.into()))?;
            slices.push(pick(cx, flat, index)?);
        }
    }
    let (form, results) = apply(cx, &function, &slices)?;
    if !results.len().is_multiple_of(pack as usize) {
        bail!("the function must return {pack} values for each result, not {} in all", results.len());
    }
    let results = results.chunks(pack as usize).map(|slices| zip(cx, slices, &shape));
    Ok(form.like(results.collect::<Result<_>>()?))
}

fn pick(cx: &mut Lowering, flat: Tile, index: Tile) -> Result<Tile> {
    cx.emit(Op::Gather { axis: 0 }, &[flat, index], flat.dtype, &cx.shape(index))
}

/// The tile that takes its elements from each of `slices` in turn.
fn zip(cx: &mut Lowering, slices: &[Tile], shape: &[u32]) -> Result<Tile> {
    let places = Val::Tile(iota_along(cx, &[1, slices.len() as u32], 1)?);
    let column = [cx.shape(slices[0])[0], 1];
    let mut zipped = cx.reshape(slices[0], &column)?;
    for (place, &slice) in slices.iter().enumerate().skip(1) {
        if slice.dtype != zipped.dtype {
            bail!("the packed values of a result must have one type, but are {} and {}", zipped.dtype, slice.dtype);
        }
        let (is_here, slice) =
            (cx.arithmetic(Operator::Eq, &places, &Val::Int(place as i128))?, cx.reshape(slice, &column)?);
        zipped = cx.select(is_here, slice, zipped)?;
    }
    cx.reshape(zipped, shape)
}

/// What the function returns for scalars, and its results for the tiles, which have one shape.
fn apply(cx: &mut Lowering, function: &Val, tiles: &[Tile]) -> Result<(Val, Vec<Tile>)> {
    let (body, shape) = (cx.func.add_block(), cx.shape(tiles[0]));
    let mut params = Vec::new();
    for &tile in tiles {
        params.push(Tile { value: cx.func.add_block_param(body, Type::scalar(scalar_of(tile.dtype)?)), ..tile });
    }
    let (form, results) = cx.speculate(body, |cx| call(cx, function, &params))?;
    let is_plain = cx.func[body].insts.iter().map(|&inst| &cx.func[inst]).all(|inst| {
        let op = &inst.op;
        let is_promise = matches!(op, Op::MultipleOf(_) | Op::Contiguous(_));
        let by_element = op.is_elementwise()
            || matches!(op, Op::Const(_) | Op::Assembly { pure: true, pack: 1, .. } | Op::Assert { .. });
        by_element && !is_promise && inst.args.iter().chain(&inst.results).all(|&value| cx.func.ty(value).is_scalar())
    });
    if !is_plain {
        return Ok((form, one_at_a_time(cx, function, tiles, &results)?));
    }
    let mut lifted = params.iter().zip(tiles).map(|(param, tile)| (param.value, tile.value)).collect();
    lift(cx, body, &shape, &mut lifted);
    let tile = |result: &Tile| Tile { value: lifted_value(cx, result.value, &shape, &lifted), ..*result };
    Ok((form, results.iter().map(tile).collect()))
}

fn call(cx: &mut Lowering, function: &Val, scalars: &[Tile]) -> Result<(Val, Vec<Tile>)> {
    let form = cx.call(function, Vec::from_iter(scalars.iter().map(|&scalar| Val::Tile(scalar))).into())?;
    let results =
        form.items().iter().map(|item| cx.tile(item).and_then(|tile| cx.single(tile, "the function's result")));
    let results = results.collect::<Result<_>>()?;
    Ok((form, results))
}

/// Emits the instructions of `body`, which are on scalars, again on tiles.
fn lift(cx: &mut Lowering, body: Block, shape: &[u32], lifted: &mut FxHashMap<Value, Value>) {
    for inst in cx.func[body].insts.clone() {
        let data = cx.func[inst].clone();
        let args: Values = data.args.iter().map(|&arg| lifted_value(cx, arg, shape, lifted)).collect();
        let types: Vec<_> = data.results.iter().map(|&result| Type::tile(cx.func.ty(result).elem, shape)).collect();
        let copy = cx.builder().inst(data.op, &args, &[], &types);
        cx.func[copy].loc = data.loc;
        lifted.extend(data.results.into_iter().zip(cx.func[copy].results.clone()));
    }
}

fn lifted_value(cx: &mut Lowering, scalar: Value, shape: &[u32], lifted: &FxHashMap<Value, Value>) -> Value {
    lifted.get(&scalar).copied().unwrap_or_else(|| cx.builder().broadcast(scalar, shape))
}

/// A loop over the elements, for a function with loops or effects of its own. Its results are like `samples`.
fn one_at_a_time(cx: &mut Lowering, function: &Val, tiles: &[Tile], samples: &[Tile]) -> Result<Vec<Tile>> {
    let shape = cx.shape(tiles[0]);
    let elements: u32 = shape.iter().product();
    let flat = tiles.iter().map(|&tile| cx.reshape(tile, &[elements])).collect::<Result<Vec<_>>>()?;
    let (positions, body) = (iota_along(cx, &[elements], 0)?, cx.func.add_block());
    let index =
        Tile { value: cx.func.add_block_param(body, Type::scalar(scalar_of(DType::INT32)?)), dtype: DType::INT32 };
    let (mut args, mut types, mut carried) = (Values::new(), Vec::new(), Vec::new());
    for bound in [0, elements, 1] {
        args.push(cx.tile(&Val::Int(bound.into()))?.value);
    }
    for &sample in samples {
        let ty = Type::tile(scalar_of(sample.dtype)?, &[elements]);
        args.push(cx.builder().constant(ty.clone(), 0));
        carried.push(Tile { value: cx.func.add_block_param(body, ty.clone()), ..sample });
        types.push(ty);
    }
    cx.func[body].yields = cx.within(body, |cx| {
        let at = cx.reshape(index, &[1])?;
        let scalars = flat.iter().map(|&tile| pick(cx, tile, at).and_then(|element| cx.reshape(element, &[])));
        let scalars = scalars.collect::<Result<Vec<_>>>()?;
        let (_, results) = call(cx, function, &scalars)?;
        let is_here = cx.arithmetic(Operator::Eq, &positions.into(), &index.into())?;
        results.into_iter().zip(carried).map(|(result, old)| Ok(cx.select(is_here, result, old)?.value)).collect()
    })?;
    let inst = cx.builder().inst(Op::For, &args, &[body], &types);
    let results = cx.func[inst].results.clone().into_iter().zip(samples);
    results.map(|(value, &sample)| cx.reshape(Tile { value, ..sample }, &shape)).collect()
}
