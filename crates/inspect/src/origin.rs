//! The arguments that an address is made of.

use rustc_hash::{FxHashMap, FxHashSet};
use smalti_ir::{Block, Def, Func, Inst, Op, Scalar, Value};

#[derive(Clone, Default)]
pub struct Origin {
    /// In ascending order.
    pub arguments: Vec<usize>,
    /// It may also be a pointer that was loaded, or cast from an integer.
    pub is_open: bool,
}

pub struct Origins<'a> {
    func: &'a Func,
    owners: FxHashMap<Block, Inst>,
}

impl<'a> Origins<'a> {
    pub fn of(func: &'a Func) -> Self {
        let regions = |inst: Inst| func[inst].regions.iter().map(move |&region| (region, inst));
        Self { func, owners: func.insts_within(func.body).into_iter().flat_map(regions).collect() }
    }

    /// The pointers that an access starts from.
    pub fn pointers(&self, access: Inst) -> Origin {
        self.walk(&self.func[access].args[..1], |elem| elem == Scalar::Ptr)
    }

    /// The pointers and integers that its addresses and its mask are computed from.
    pub fn operands(&self, access: Inst) -> Vec<usize> {
        self.walk(&self.func[access].args[..2], |elem| !elem.is_float()).arguments
    }

    fn walk(&self, from: &[Value], follows: impl Fn(Scalar) -> bool) -> Origin {
        let (func, mut origin) = (self.func, Origin::default());
        let (mut pending, mut seen) = (from.to_vec(), FxHashSet::default());
        while let Some(value) = pending.pop() {
            if !follows(func.ty(value).elem) || !seen.insert(value) {
                continue;
            }
            let (inst, slot) = match func.def(value) {
                Def::Result(inst, slot) => (inst, slot),
                Def::Param(block, position) => match self.owners.get(&block) {
                    None => {
                        origin.arguments.push(position);
                        continue;
                    }
                    Some(&owner) if func[owner].op != Op::For => (owner, position),
                    Some(&owner) if position > 0 => (owner, position - 1),
                    Some(&owner) => {
                        pending.extend([func[owner].args[0], func[owner].args[2]]);
                        continue;
                    }
                },
            };
            let data = &func[inst];
            let yielded = |region: usize| func[data.regions[region]].yields[slot];
            match data.op {
                Op::For => pending.extend([data.args[3 + slot], yielded(0)]),
                Op::While => pending.extend([data.args[slot], yielded(1)]),
                Op::If => pending.extend([yielded(0), yielded(1)]),
                Op::Load(_) | Op::Atomic { .. } | Op::Assembly { .. } | Op::Reduce { .. } | Op::Scan { .. } => {
                    origin.is_open = true;
                }
                _ => {
                    origin.is_open |= matches!(data.op, Op::Cast(_));
                    pending.extend(&data.args);
                }
            }
        }
        origin.arguments.sort_unstable();
        origin
    }
}

/// If so, running it on copies of its arguments has no effect on anything else, and prints nothing.
pub fn writes_only_through_arguments(func: &Func) -> bool {
    let origins = Origins::of(func);
    func.insts_within(func.body).into_iter().all(|inst| match func[inst].op {
        Op::Store(_) | Op::Atomic { .. } => !origins.pointers(inst).is_open,
        Op::Print { .. } | Op::Assembly { pure: false, .. } => false,
        _ => true,
    })
}
