//! Each vendor's matrix instructions take its own FP8 formats alone. The others go as F16, which holds them exactly.

use smalti_ir::{Builder, CastOp, Func, Inst, Op, Scalar};
use smalti_simt::Architecture;

use crate::structure::Structure;

/// `None` if there is nothing to widen.
pub fn widen_foreign_operands(func: &Func, architecture: Architecture) -> Option<Func> {
    let is_foreign = |&dot: &Inst| {
        let [a, b] = [0, 1].map(|side| func.ty(func[dot].args[side]).elem);
        let is_native = match architecture.is_amd() {
            true => architecture.has(smalti_simt::Op::Mfma { a, b }),
            false => !a.is_fnuz() && !b.is_fnuz(),
        };
        !is_native
    };
    let dots = func.insts_within(func.body).into_iter().filter(|&inst| matches!(func[inst].op, Op::Dot(_)));
    let dots: Vec<Inst> = dots.filter(is_foreign).collect();
    let (mut widened, structure) = (!dots.is_empty()).then(|| (func.clone(), Structure::of(func)))?;
    for dot in dots {
        let block = structure.block_of(dot);
        let position = widened[block].insts.iter().position(|&inst| inst == dot).expect("it is in its block");
        let rest = widened[block].insts.split_off(position);
        for side in 0..2 {
            let mut builder = Builder::new(&mut widened, block, func[dot].loc);
            widened[dot].args[side] = builder.cast(CastOp::Float, func[dot].args[side], Scalar::F16);
        }
        widened[block].insts.extend(rest);
    }
    Some(widened)
}
