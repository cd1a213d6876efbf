//! Tells whether two pointers lead into different arrays.

use rustc_hash::FxHashMap;
use smalti_ir::launch::{Guard, Oracle};
use smalti_ir::{Block, Func, Op, Scalar, Value};

pub struct Aliases<'a, 'launch> {
    oracle: &'a mut Oracle<'launch>,
    /// The argument that each pointer is derived from, where there is just one.
    origins: FxHashMap<Value, usize>,
}

impl<'a, 'launch> Aliases<'a, 'launch> {
    pub fn new(func: &Func, oracle: &'a mut Oracle<'launch>) -> Self {
        let params = func[func.body].params.iter().copied().zip(0..);
        let mut origins = params.filter(|&(param, _)| func.ty(param).elem == Scalar::Ptr).collect();
        trace(func, func.body, &mut origins);
        Self { oracle, origins }
    }

    pub fn are_disjoint(&mut self, a: Value, b: Value) -> bool {
        match (self.origins.get(&a), self.origins.get(&b)) {
            (Some(&a), Some(&b)) => a != b && self.oracle.ask(Guard::Disjoint(a.min(b), a.max(b))),
            _ => false,
        }
    }
}

fn trace(func: &Func, block: Block, origins: &mut FxHashMap<Value, usize>) {
    for &inst in &func[block].insts {
        let data = &func[inst];
        if data.op == Op::For {
            let body = &func[data.regions[0]];
            for (position, (&param, &next)) in body.params[1..].iter().zip(&body.yields).enumerate() {
                if let Some(&origin) = origins.get(&data.args[3 + position])
                    && is_derived(func, next, param)
                {
                    origins.extend([(param, origin), (data.results[position], origin)]);
                }
            }
        } else if keeps_origin(&data.op)
            && let Some(&origin) = origins.get(&data.args[0])
        {
            origins.insert(data.results[0], origin);
        }
        data.regions.iter().for_each(|&region| trace(func, region, origins));
    }
}

fn keeps_origin(op: &Op) -> bool {
    op.is_rearrangement() || matches!(op, Op::Offset { .. } | Op::MultipleOf(_) | Op::Contiguous(_))
}

fn is_derived(func: &Func, pointer: Value, from: Value) -> bool {
    let parent = |&value: &Value| func.producer(value).filter(|data| keeps_origin(&data.op)).map(|data| data.args[0]);
    std::iter::successors(Some(pointer), parent).any(|ancestor| ancestor == from)
}
