//! Which memory accesses may meet.

use rustc_hash::FxHashSet;
use smalti_ir::launch::{Guard, Oracle};
use smalti_ir::{Def, Inst, MemoryOrder, Op, Value};

use crate::structure::Structure;

#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub inst: Inst,
    /// The pointer argument that it goes through. `None` if that is unknown, or if it orders all other accesses.
    pub root: Option<usize>,
    pub writes: bool,
}

impl Access {
    /// An atomic whose result is unused tells its program nothing, so it can change only reads of its own array.
    pub fn as_seen_by_reads(self, structure: &Structure) -> Self {
        let data = &structure.func[self.inst];
        let is_blind = matches!(data.op, Op::Atomic { .. }) && structure.uses(data.results[0]).is_empty();
        if is_blind { Self { root: root(structure, data.args[0]), ..self } } else { self }
    }
}

/// Every access to global memory, in program order. One that may synchronise with another program counts as a write
/// to everything.
pub fn accesses(structure: &Structure) -> Vec<Access> {
    let access = |&inst: &Inst| {
        let data = &structure.func[inst];
        let (writes, synchronises) = match data.op {
            Op::Load(hints) => (hints.volatile, hints.volatile),
            Op::Store(hints) => (true, hints.volatile),
            Op::Atomic { order, .. } => {
                (true, order != MemoryOrder::Relaxed || !structure.uses(data.results[0]).is_empty())
            }
            Op::Assembly { pure: false, .. }
                if data.args.iter().any(|&arg| structure.func.ty(arg).elem.bits() == 64) =>
            {
                // It may be given an address.
                return Some(Access { inst, root: None, writes: true });
            }
            _ => return None,
        };
        Some(Access { inst, root: root(structure, data.args[0]).filter(|_| !synchronises), writes })
    };
    structure.insts.iter().filter_map(access).collect()
}

/// The one pointer argument that `pointer` derives from.
pub fn root(structure: &Structure, pointer: Value) -> Option<usize> {
    let func = structure.func;
    let (mut root, mut seen, mut work) = (None, FxHashSet::default(), vec![pointer]);
    while let Some(value) = work.pop() {
        if !seen.insert(value) {
            continue;
        }
        if let Some((inst, index)) = structure.carrier(value) {
            work.extend(structure.tied(inst, index));
        } else if let Def::Result(inst, _) = func.def(value) {
            match &func[inst].op {
                Op::Select => work.extend(&func[inst].args[1..]),
                Op::Offset { .. } | Op::MultipleOf(_) | Op::Contiguous(_) => work.push(func[inst].args[0]),
                op if op.is_rearrangement() => work.push(func[inst].args[0]),
                _ => return None,
            }
        } else if root.replace(func.param_index(value)?).is_some() {
            return None;
        }
    }
    root
}

/// Whether two pointer arguments may reach the same memory. "No" costs a guard.
pub fn roots_may_alias(oracle: &mut Oracle, a: usize, b: usize) -> bool {
    a == b || !oracle.ask(Guard::Disjoint(a.min(b), a.max(b)))
}

pub fn may_alias(oracle: &mut Oracle, a: &Access, b: &Access) -> bool {
    a.root.zip(b.root).is_none_or(|(a, b)| roots_may_alias(oracle, a, b))
}
