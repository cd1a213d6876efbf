//! Unrolls loops that update a large tile from small ones.
//!
//! Such a loop spends its time reading and writing the tile that it carries. The updates of an unrolled body fuse into
//! one nest, in which an element stays in a register for several trips. No operation is reordered.

use smalti_ir::{BinaryOp, Block, Builder, CompareOp, Func, Inst, Op, Value};
use smalti_opt::edit::{self, ValueMap};

const FACTOR: u64 = 4;
/// A smaller tile gains nothing from fewer passes over it.
const MIN_ELEMENTS: usize = 256;
/// A longer body hides the pass over the tile, and would take long to compile.
const MAX_INSTS: usize = 48;
/// So that the longer step fits in an I32.
const MAX_STEP: u64 = 1 << 28;

pub fn unroll_accumulations(func: &mut Func, block: Block) {
    for inst in std::mem::take(&mut func[block].insts) {
        if is_accumulation(func, inst) {
            take_whole_groups(func, block, inst);
        } else {
            func[inst].regions.clone().into_iter().for_each(|region| unroll_accumulations(func, region));
        }
        func[block].insts.push(inst);
    }
}

fn is_accumulation(func: &Func, inst: Inst) -> bool {
    let data = &func[inst];
    if data.op != Op::For || !func.constant(data.args[2]).is_some_and(|step| (1..=MAX_STEP).contains(&step)) {
        return false;
    }
    let body = &func[data.regions[0]].insts;
    let largest = data.results.iter().map(|&result| func.ty(result).elements()).max().unwrap_or(0);
    let is_light = |&inst: &Inst| match &func[inst].op {
        Op::Load(_) => func.ty(func[inst].results[0]).elements() < largest,
        op => op.is_elementwise() || op.is_rearrangement() || matches!(op, Op::Const(_) | Op::Iota),
    };
    largest >= MIN_ELEMENTS && body.len() <= MAX_INSTS && body.iter().all(is_light)
}

/// Appends to `block` a loop that makes `FACTOR` trips at a time, and leaves to `inst` the trips that remain.
fn take_whole_groups(func: &mut Func, block: Block, inst: Inst) {
    let data = func[inst].clone();
    let (start, end, step, body) = (data.args[0], data.args[1], data.args[2], data.regions[0]);
    let mut outside = Builder::new(func, block, data.loc);
    let factor = outside.constant(outside.func.ty(step).clone(), FACTOR);
    let long_step = outside.binary(BinaryOp::Mul, step, factor);
    let distance = outside.binary(BinaryOp::Sub, end, start);
    let excess = outside.binary(BinaryOp::URem, distance, long_step);
    let middle = outside.binary(BinaryOp::Sub, end, excess);
    let has_trips = outside.compare(CompareOp::SLt, start, end);
    let middle = outside.select(has_trips, middle, start);

    let (group, originals) = (func.add_block(), func[body].params.clone());
    let types: Vec<_> = originals.iter().map(|&param| func.ty(param).clone()).collect();
    let mut current: Vec<Value> = types.iter().map(|ty| func.add_block_param(group, ty.clone())).collect();
    for _ in 0..FACTOR {
        let mut map: ValueMap = originals.iter().copied().zip(current.iter().copied()).collect();
        func[group].yields = edit::append_copy(func, body, group, &mut map);
        current[0] = Builder::new(func, group, data.loc).binary(BinaryOp::Add, current[0], step);
        current[1..].copy_from_slice(&func[group].yields);
    }
    let args = [&[start, middle, long_step], &data.args[3..]].concat();
    let groups = Builder::new(func, block, data.loc).inst(Op::For, &args, &[group], &types[1..]);
    func[inst].args = [middle, end, step].into_iter().chain(func[groups].results.clone()).collect();
}
