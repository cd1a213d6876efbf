//! Which memory accesses may meet.

use rustc_hash::FxHashSet;
use smalti_ir::launch::{Guard, Oracle};
use smalti_ir::{Def, Inst, MemoryOrder, Op, Value};

use smalti_opt::poly::{Atom, Monomial, Poly};

use super::Planner;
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

impl Planner<'_, '_> {
    /// For an access to one dense row, its address modulo the row's bytes, if that is the same throughout a program.
    ///
    /// Accesses that agree in this, and in their layout, reach each address from one and the same thread.
    pub fn phase(&self, access: &Access) -> Option<Poly> {
        let (func, data) = (self.func, &self.func[access.inst]);
        (access.root.is_some() && matches!(data.op, Op::Load(_) | Op::Store(_))).then_some(())?;
        let (ty, view) = (func.ty(data.args[2]), self.views.view(data.args[0], data.args[1]).ok()?);
        let row = &view.axes[ty.shape.iter().position(|&size| size as usize == ty.elements())?];
        let is_dense = row.stride.as_constant() == Some(ty.elem.bytes().into());
        (is_dense && view.tests.is_empty() && row.wraps.is_empty()).then_some(())?;

        let row_bytes = ty.elements() as i64 * i64::from(ty.elem.bytes());
        let is_whole_rows = |count: i64, bytes: i64| count.checked_mul(bytes).is_some_and(|all| all % row_bytes == 0);
        let counts_rows = |atom: &Atom, bytes: i64| {
            let &Atom::First(value) = atom else { return false };
            let Def::Param(body, 0) = func.def(value) else { return false };
            let Some(outer) = self.structure.owner(body).filter(|&outer| func[outer].op == Op::For) else {
                return false;
            };
            let [start, step] =
                [0, 2].map(|at| func.constant(func[outer].args[at]).map(|bits| func.ty(value).elem.signed(bits)));
            [start, step].into_iter().all(|count| count.is_some_and(|count| is_whole_rows(count, bytes)))
        };
        let matters = |(monomial, bytes): &(&Monomial, i64)| {
            !is_whole_rows(1, *bytes) && !monomial.iter().any(|atom| counts_rows(atom, *bytes))
        };
        let phase: Poly =
            view.origin.terms().filter(matters).map(|(monomial, bytes)| (monomial.clone(), bytes)).collect();
        let varies = |atom: &Atom| {
            let &Atom::First(value) = atom else { return true };
            let is_loop = |inst: Inst| matches!(func[inst].op, Op::For | Op::While);
            self.structure
                .definer(value)
                .is_some_and(|inst| is_loop(inst) || self.structure.ancestors(inst).any(is_loop))
        };
        let is_fixed = !phase.terms().flat_map(|(monomial, _)| monomial).any(varies);
        is_fixed.then_some(phase)
    }
}
