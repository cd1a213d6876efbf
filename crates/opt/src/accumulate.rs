//! Turns `acc + dot(a, b, 0)` into `dot(a, b, acc)`, which changes only the order of the sum.

use smalti_ir::{BinaryOp, Block, Def, Func, Op, Value};

use crate::edit::use_counts;

/// Says whether it changed anything. The old dot is left for dead-code removal.
pub fn accumulate_in_dots(func: &mut Func) -> bool {
    let uses = use_counts(func);
    visit(func, func.body, &|value| uses[value] == 1)
}

fn visit(func: &mut Func, block: Block, used_once: &impl Fn(Value) -> bool) -> bool {
    let mut changed = false;
    // Only a dot of the same block will do: any other would move into a loop or a branch.
    let mut dots = Vec::new();
    for position in 0..func[block].insts.len() {
        let inst = func[block].insts[position];
        for region in func[inst].regions.clone() {
            changed |= visit(func, region, used_once);
        }
        let data = &func[inst];
        match data.op {
            // Tensor cores sum FP8 products in fewer bits than an F32 has, so there the separate addition matters.
            Op::Dot(_)
                if !func.ty(data.args[0]).elem.is_fp8()
                    && is_zero(func, data.args[2])
                    && used_once(data.results[0]) =>
            {
                dots.push(inst);
            }
            Op::Binary(BinaryOp::Add | BinaryOp::FAdd) => {
                let dot_at = |at: usize| match func.def(data.args[at]) {
                    Def::Result(dot, _) if dots.contains(&dot) => Some((dot, data.args[1 - at])),
                    _ => None,
                };
                if let Some((dot, acc)) = dot_at(1).or(dot_at(0)) {
                    let (mut fused, results) = (func[dot].clone(), data.results.clone());
                    (fused.args[2], fused.results) = (acc, results);
                    func[inst] = fused;
                    changed = true;
                }
            }
            _ => {}
        }
    }
    changed
}

fn is_zero(func: &Func, value: Value) -> bool {
    func.constant(value).is_some_and(|bits| func.ty(value).elem.to_f64(bits) == 0.0)
}
