//! Reductions and scans with a combining function.

use smalti_ir::{BinaryOp, Block, Builder, Func, Inst, Op, Scalar, Type};

use super::shape::{axis_of, iota_along, shape_of};
use crate::diagnostic::{Result, bail};
use crate::lower::{Args, Lowering, Operator, scalar_of};
use crate::value::{Tile, Val};
use crate::{DType, Diagnostic};

pub fn reduce(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [input, axis, function, keep_dims] = args.bind(3, ["input", "axis", "combine_fn", "keep_dims"])?;
    let mut tiles = operands(cx, &input)?;
    let mut kept = cx.shape(tiles[0]);
    let axis = if axis.is_none() {
        let elements = kept.iter().product();
        tiles = tiles.into_iter().map(|tile| cx.reshape(tile, &[elements])).collect::<Result<_>>()?;
        kept.fill(1);
        0
    } else {
        let axis = axis_of(&axis, kept.len())?;
        kept[axis] = 1;
        axis
    };
    let mut shape = cx.shape(tiles[0]);
    shape.remove(axis);
    let mut results = combine(cx, Op::Reduce { axis: axis as u8 }, &tiles, &function, &shape)?;
    if keep_dims.flag("`keep_dims`")? {
        results = results.into_iter().map(|tile| cx.reshape(tile, &kept)).collect::<Result<_>>()?;
    }
    Ok(input.like(results))
}

pub fn scan(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [input, axis, function, reverse] = args.bind(3, ["input", "axis", "combine_fn", "reverse"])?;
    let tiles = operands(cx, &input)?;
    let shape = cx.shape(tiles[0]);
    let op = Op::Scan { axis: axis_of(&axis, shape.len())? as u8, reverse: reverse.flag("`reverse`")? };
    Ok(input.like(combine(cx, op, &tiles, &function, &shape)?))
}

pub fn histogram(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [input, bins, mask] = args.bind(2, ["input", "num_bins", "mask"])?;
    let values = cx.tile(&input)?;
    let mut mask = cx.tile(if mask.is_none() { &Val::Bool(true) } else { &mask })?;
    if !values.dtype.is_int() || cx.shape(values).len() != 1 {
        bail!("`tl.histogram` takes integers along one axis, not {}", cx.describe(&input));
    } else if mask.dtype != DType::INT1 {
        bail!("a mask must be boolean, not {}", mask.dtype; help "compare with zero first");
    }
    let bins = shape_of(&Val::Int(bins.int("`num_bins`")?))?;
    let narrow = cx.cast(values, DType::INT32)?;
    if values.dtype.bits() > 32 {
        let is_whole = cx.arithmetic(Operator::Eq, &narrow.into(), &input)?;
        mask = cx.arithmetic(Operator::And, &mask.into(), &is_whole.into())?;
    }
    let mask = cx.broadcast_to(mask, &cx.shape(values))?;
    cx.emit(Op::Histogram, &[narrow, mask], DType::INT32, &bins).map(Val::Tile)
}

/// Each element's position along an axis, or in row-major order if the axis is `None`.
pub fn indices(cx: &mut Lowering, args: Args) -> Result<Val> {
    let [input, axis] = args.bind(2, ["input", "axis"])?;
    let input = cx.tile(&input)?;
    let shape = cx.shape(input);
    if axis.is_none() {
        let iota = iota_along(cx, &[shape.iter().product()], 0)?;
        return cx.reshape(iota, &shape).map(Val::Tile);
    }
    let iota = iota_along(cx, &shape, axis_of(&axis, shape.len())?)?;
    cx.broadcast_to(iota, &shape).map(Val::Tile)
}

/// At least one tile, all of one shape.
fn operands(cx: &mut Lowering, input: &Val) -> Result<Vec<Tile>> {
    let tiles = input.items().iter().map(|item| cx.tile(item)).collect::<Result<Vec<_>>>()?;
    if tiles.is_empty() || tiles.iter().any(|&tile| cx.shape(tile) != cx.shape(tiles[0])) {
        bail!("the inputs must be tiles of one shape, not {}", cx.describe(input));
    }
    Ok(tiles)
}

fn combine(cx: &mut Lowering, op: Op, tiles: &[Tile], function: &Val, shape: &[u32]) -> Result<Vec<Tile>> {
    let region = cx.func.add_block();
    let mut params = Vec::new();
    for tile in tiles.iter().chain(tiles) {
        let value = cx.func.add_block_param(region, Type::scalar(scalar_of(tile.dtype)?));
        params.push(Val::Tile(Tile { value, ..*tile }));
    }
    let combined = cx.speculate(region, |cx| {
        let result = cx.call(function, params.into())?;
        if result.items().len() != tiles.len() {
            bail!("the combining function must return {} values, not {}", tiles.len(), cx.describe(&result));
        }
        let checked = result.items().iter().zip(tiles).map(|(item, input)| {
            let tile = cx.tile(item)?;
            // `tl.maximum` and others widen 16-bit floats, and so does any function that uses them.
            if tile.dtype != input.dtype && !(tile.dtype.is_float() && input.dtype.is_float()) {
                bail!("the combining function takes {} but returns {}", input.dtype, tile.dtype);
            }
            let tile = cx.single(tile, "the result of a combining function")?;
            Ok(cx.cast(tile, input.dtype)?.value)
        });
        checked.collect::<Result<_>>()
    })?;
    cx.func[region].yields = combined;
    drop_unused(&mut cx.func, region);
    let assertions = carry_assertions(cx, region);
    // No target passes inline PTX through from here.
    smalti_assembly::expand_in(&mut cx.func, region)
        .map_err(|error| Diagnostic::invalid(format!("inline PTX in a combining function: {}", error.reason)))?;
    let is_plain = cx.func[region].insts.iter().map(|&inst| &cx.func[inst]).all(|inst| {
        (inst.op.is_elementwise() || matches!(inst.op, Op::Const(_))) && cx.func.ty(inst.results[0]).is_scalar()
    });
    if !is_plain {
        return Err(Diagnostic::unsupported("a combining function with loops, memory accesses or tiles"));
    }
    let mut args: Vec<_> = tiles.iter().map(|tile| tile.value).collect();
    let flags = cx.func.ty(args[0]).with_elem(Scalar::I1);
    args.extend(assertions.iter().map(|_| cx.builder().constant(flags.clone(), 1)));
    let types: Vec<_> = args.iter().map(|&arg| Type::tile(cx.func.ty(arg).elem, shape)).collect();
    let inst = cx.builder().inst(op, &args, &[region], &types);
    for (assertion, slot) in assertions.into_iter().zip(tiles.len()..) {
        let (data, held) = (cx.func[assertion].clone(), cx.func[inst].results[slot]);
        let mut builder = cx.builder();
        builder.loc = data.loc;
        builder.inst(data.op, &[held], &[], &[]);
    }
    Ok(cx.func[inst].results.iter().zip(tiles).map(|(&value, tile)| Tile { value, ..*tile }).collect())
}

/// Takes the assertions out of a combining region. In place of each, it combines one more value: whether all held.
fn carry_assertions(cx: &mut Lowering, region: Block) -> Vec<Inst> {
    let func = &mut cx.func;
    let is_assertion =
        |&inst: &Inst| matches!(func[inst].op, Op::Assert { .. }) && func.ty(func[inst].args[0]).is_scalar();
    let (assertions, rest): (Vec<_>, _) = func[region].insts.iter().copied().partition(is_assertion);
    func[region].insts = rest;
    for &assertion in &assertions {
        let (mut params, condition) = (func[region].params.clone(), func[assertion].args[0]);
        let [a, b] = [(); 2].map(|()| func.add_block_param(region, Type::scalar(Scalar::I1)));
        params.insert(params.len() / 2, a);
        params.push(b);
        func.set_params(region, params);
        let loc = func[assertion].loc;
        let mut builder = Builder::new(func, region, loc);
        let earlier = builder.binary(BinaryOp::And, a, b);
        let all = builder.binary(BinaryOp::And, earlier, condition);
        func[region].yields.push(all);
    }
    assertions
}

/// Inductor's combining functions make a tile only to ask for its type.
fn drop_unused(func: &mut Func, region: Block) {
    let (mut used, mut kept) = (func[region].yields.to_vec(), func[region].insts.clone());
    kept.reverse();
    kept.retain(|&inst| {
        let data = &func[inst];
        let is_needed = !data.op.is_pure() || data.results.iter().any(|result| used.contains(result));
        used.extend(data.args.iter().filter(|_| is_needed));
        is_needed
    });
    kept.reverse();
    func[region].insts = kept;
}
