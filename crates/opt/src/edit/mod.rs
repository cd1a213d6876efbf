//! Tools for changing a function in place.

mod dead;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use smalti_ir::{Block, Func, Inst, Value, Values};

pub use dead::remove_dead_code;

/// Stand-ins for values. A value with no entry stands for itself.
pub type ValueMap = FxHashMap<Value, Value>;

fn mapped(values: &[Value], map: &ValueMap) -> Values {
    values.iter().map(|value| *map.get(value).unwrap_or(value)).collect()
}

/// Copies an instruction and its regions, reading operands through `map` and adding every new value to it.
/// No block lists the copy yet.
pub fn clone_inst(func: &mut Func, inst: Inst, map: &mut ValueMap) -> Inst {
    let data = func[inst].clone();
    let args = mapped(&data.args, map);
    let regions: SmallVec<[Block; 2]> = data.regions.iter().map(|&region| clone_block(func, region, map)).collect();
    let copy = func.add_inst(data.op, &args, &regions, data.loc);
    for result in data.results {
        map.insert(result, func.add_result(copy, func.ty(result).clone()));
    }
    copy
}

/// Copies a block with its parameters, as [`clone_inst`] does.
pub fn clone_block(func: &mut Func, block: Block, map: &mut ValueMap) -> Block {
    let copy = func.add_block();
    for param in func[block].params.clone() {
        map.insert(param, func.add_block_param(copy, func.ty(param).clone()));
    }
    func[copy].yields = append_copy(func, block, copy, map);
    copy
}

/// Appends copies of the instructions of `from` to `to`, and gives what the copy yields.
/// `map` should hold stand-ins for the parameters of `from`.
pub fn append_copy(func: &mut Func, from: Block, to: Block, map: &mut ValueMap) -> Values {
    for inst in func[from].insts.clone() {
        let copy = clone_inst(func, inst, map);
        func[to].insts.push(copy);
    }
    mapped(&func[from].yields, map)
}

/// Reads every operand and yield in `block`, and in the regions inside it, through `map`, once.
pub fn replace_uses(func: &mut Func, block: Block, map: &ValueMap) {
    for position in 0..func[block].insts.len() {
        let inst = func[block].insts[position];
        func[inst].args = mapped(&func[inst].args, map);
        for region in func[inst].regions.clone() {
            replace_uses(func, region, map);
        }
    }
    func[block].yields = mapped(&func[block].yields, map);
}

/// Calls `visit` with every operand and yield in `block` and in the regions inside it.
pub fn for_each_use(func: &Func, block: Block, visit: &mut impl FnMut(Value)) {
    for &inst in &func[block].insts {
        func[inst].args.iter().for_each(|&arg| visit(arg));
        func[inst].regions.iter().for_each(|&region| for_each_use(func, region, visit));
    }
    func[block].yields.iter().for_each(|&value| visit(value));
}

/// How often each value is an operand or is yielded.
pub fn use_counts(func: &Func) -> SecondaryMap<Value, u32> {
    let mut counts = SecondaryMap::new();
    for_each_use(func, func.body, &mut |value| counts[value] += 1);
    counts
}
