//! `max(x * s)` becomes `max(x) * s` for a positive scalar `s`, which rounds the same.
//!
//! A softmax then needs `x * s` only to subtract the maximum from it, and the two fuse into one instruction.

use smalti_ir::launch::{Guard, Oracle};
use smalti_ir::{BinaryOp, Builder, Func, Inst, Op, Scalar, Value};

use crate::structure::Structure;

pub fn scale_after_maximum(func: &mut Func, oracle: &mut Oracle) {
    let structure = Structure::of(func);
    let found =
        structure.insts.iter().filter_map(|&inst| Some((structure.block_of(inst), inst, factors(func, inst, oracle)?)));
    for (block, reduce, [tile, scale]) in found.collect::<Vec<_>>() {
        let (result, loc) = (func[reduce].results[0], func[reduce].loc);
        let ty = func.ty(result).clone();
        func[reduce].args[0] = tile;
        func[reduce].results.clear();
        let maximum = func.add_result(reduce, ty.clone());

        let position = func[block].insts.iter().position(|&inst| inst == reduce).expect("it is in its block");
        let rest = func[block].insts.split_off(position + 1);
        let mut builder = Builder::new(func, block, loc);
        let scale = match builder.func.constant(scale) {
            Some(bits) => builder.constant(ty, bits),
            None => builder.broadcast(scale, &ty.shape),
        };
        let product = builder.inst(Op::Binary(BinaryOp::FMul), &[maximum, scale], &[], &[]);
        func.set_results(product, [result].into_iter().collect());
        func[block].insts.extend(rest);
    }
}

/// The tile and the positive scale whose product `inst` takes the maximum of.
fn factors(func: &Func, inst: Inst, oracle: &mut Oracle) -> Option<[Value; 2]> {
    let data = &func[inst];
    let (Op::Reduce { .. }, &[reduced]) = (&data.op, data.args.as_slice()) else { return None };
    let region = &func[data.regions[0]];
    let combiner = func.producer(region.yields[0]).filter(|combiner| combiner.op == Op::Binary(BinaryOp::FMax))?;
    region.params.iter().all(|param| combiner.args.contains(param)).then_some(())?;
    let product = func.producer(reduced).filter(|product| product.op == Op::Binary(BinaryOp::FMul))?;
    [0, 1].into_iter().find_map(|side| {
        let spread = func.producer(product.args[side]).filter(|spread| spread.op == Op::Broadcast);
        let scale = spread.map_or(product.args[side], |spread| spread.args[0]);
        is_positive(func, scale, oracle, 3).then_some([product.args[1 - side], scale])
    })
}

fn is_positive(func: &Func, value: Value, oracle: &mut Oracle, depth: u32) -> bool {
    let ty = func.ty(value);
    match (func.constant(value), func.param_index(value), func.producer(value)) {
        _ if ty.elem != Scalar::F32 => false,
        (Some(bits), ..) => (f32::MIN_POSITIVE..f32::INFINITY).contains(&f32::from_bits(bits as u32)),
        (_, Some(index), _) => oracle.ask(Guard::Positive(index)),
        (.., Some(inst)) if ty.is_scalar() && depth > 0 && inst.op == Op::Binary(BinaryOp::FMul) => {
            inst.args.iter().all(|&factor| is_positive(func, factor, oracle, depth - 1))
        }
        _ => false,
    }
}
