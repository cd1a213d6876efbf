//! Which of its arguments a kernel may write through.

use std::collections::HashSet;

use smalti_ir::{Def, Func, Inst, Op, Scalar, Value};

/// By argument: whether it is a pointer from which the address of a store or an atomic may be computed, or which is
/// itself stored, and so could be loaded and used again.
pub fn written_arguments(func: &Func) -> Vec<bool> {
    let insts = func.insts_within(func.body);
    let writes =
        insts.iter().map(|&inst| &func[inst]).filter(|data| matches!(data.op, Op::Store(_) | Op::Atomic { .. }));
    let mut pending: Vec<Value> = writes.flat_map(|data| data.args.iter().copied()).collect();
    let mut reached = HashSet::new();
    while let Some(value) = pending.pop() {
        // Only 64-bit integers can carry an address.
        if !matches!(func.ty(value).elem, Scalar::Ptr | Scalar::I64) || !reached.insert(value) {
            continue;
        }
        match func.def(value) {
            Def::Result(inst, position) => sources(func, inst, position, &mut pending),
            Def::Param(block, position) => {
                let Some(&owner) = insts.iter().find(|&&inst| func[inst].regions.contains(&block)) else { continue };
                match (&func[owner].op, position) {
                    (Op::For, 0) => pending.extend(&func[owner].args[..3]),
                    (Op::For, _) => sources(func, owner, position - 1, &mut pending),
                    _ => sources(func, owner, position, &mut pending),
                }
            }
        }
    }
    func[func.body].params.iter().map(|param| func.ty(*param).elem == Scalar::Ptr && reached.contains(param)).collect()
}

/// Adds the values from which result `position` of `inst` is made.
fn sources(func: &Func, inst: Inst, position: usize, into: &mut Vec<Value>) {
    let data = &func[inst];
    let yields = |region: usize| &func[data.regions[region]].yields;
    match data.op {
        Op::Load(_) => into.push(data.args[2]),
        Op::For => into.extend([data.args[3 + position], yields(0)[position]]),
        Op::While => into.extend([data.args[position], yields(1)[position]]),
        Op::If => into.extend([yields(0)[position], yields(1)[position]]),
        _ => into.extend(data.args.iter().chain(data.regions.iter().flat_map(|&region| &func[region].yields))),
    }
}
