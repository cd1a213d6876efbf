//! Which integers are indices, whose true value is meant, and not their low 32 bits.
//!
//! Sums and products that feed an address are: no array is at an address that wrapped. Below a division, a remainder
//! or a clamp, a wrapped value may be meant, as in a hash. There, and away from addresses, only *counters* are indices.

use cranelift_entity::{EntitySet, SecondaryMap};
use smalti_ir::{BinaryOp, Block, CastOp, CompareOp, Def, Func, Inst, Op, Scalar, Value, Values};

pub struct Indices {
    members: EntitySet<Value>,
    pub(super) counters: EntitySet<Value>,
    pub(super) owners: Owners,
}

/// The instruction that has each region.
pub type Owners = SecondaryMap<Block, Option<Inst>>;

/// Whether the result, even in its low bits, tells an operand that wrapped from one that did not.
pub fn reads_high_bits(op: &Op) -> bool {
    use BinaryOp::*;
    matches!(
        op,
        Op::Compare(CompareOp::SLt | CompareOp::SLe | CompareOp::Eq | CompareOp::Ne)
            | Op::Binary(SDiv | SRem | SMin | SMax | AShr)
            | Op::Cast(CastOp::SignExtend | CastOp::SignedToFloat)
    )
}

fn is_word(func: &Func, value: Value) -> bool {
    matches!(func.ty(value).elem, Scalar::I32 | Scalar::I64)
}

impl Indices {
    pub fn of(func: &Func) -> Self {
        let (insts, mut owners) = (func.insts_within(func.body), Owners::new());
        for &inst in &insts {
            func[inst].regions.iter().for_each(|&region| owners[region] = Some(inst));
        }
        let counters = counters(func, &insts, &owners);
        let mut pending = Vec::new();
        for data in insts.iter().map(|&inst| &func[inst]) {
            match data.op {
                Op::Offset { .. } => pending.push(data.args[1]),
                Op::For => pending.extend(data.args[..3].iter().filter(|&&arg| counters.contains(arg))),
                ref op if reads_high_bits(op) => {
                    pending.extend(data.args.iter().filter(|&&arg| counters.contains(arg)));
                }
                _ => {}
            }
        }
        let mut members = EntitySet::new();
        while let Some(value) = pending.pop() {
            if let Some(sources) = sources(func, &owners, value)
                && (counters.contains(value) || !hides_wrapping(func, value))
                && members.insert(value)
            {
                pending.extend(sources);
            }
        }
        Self { members, counters, owners }
    }

    pub fn contains(&self, value: Value) -> bool {
        self.members.contains(value)
    }

    pub(super) fn remove(&mut self, value: Value) {
        self.members.remove(value);
    }
}

fn hides_wrapping(func: &Func, value: Value) -> bool {
    func.producer(value).is_some_and(|data| matches!(data.op, Op::Binary(_)) && reads_high_bits(&data.op))
}

/// What a value is computed from, if that can be done again in I64.
pub fn sources(func: &Func, owners: &Owners, value: Value) -> Option<Values> {
    use BinaryOp::*;
    if !is_word(func, value) {
        return None;
    }
    let (inst, slot) = match func.def(value) {
        Def::Result(inst, slot) => (inst, slot),
        Def::Param(block, position) => match (owners[block]?, position) {
            (owner, 0) if func[owner].op == Op::For => return Some(func[owner].args[..3].into()),
            // The result stands for all of a carried value's names.
            (owner, _) if func[owner].op == Op::For => {
                return Some(Values::from_elem(func[owner].results[position - 1], 1));
            }
            (owner, _) if func[owner].op == Op::While => {
                return Some(Values::from_elem(func[owner].results[position], 1));
            }
            _ => return None,
        },
    };
    let data = &func[inst];
    let yielded = |region: usize| func[data.regions[region]].yields[slot];
    Some(match &data.op {
        Op::For => Values::from_slice(&[data.args[3 + slot], yielded(0)]),
        Op::While => Values::from_slice(&[data.args[slot], yielded(1)]),
        Op::If => Values::from_slice(&[yielded(0), yielded(1)]),
        Op::Select => data.args[1..].into(),
        Op::Cast(CastOp::SignExtend) if is_word(func, data.args[0]) => data.args.clone(),
        Op::Binary(Add | Sub | Mul | Shl | SDiv | SRem | SMin | SMax | AShr) => data.args.clone(),
        Op::MultipleOf(_) | Op::Contiguous(_) => data.args.clone(),
        op if op.is_rearrangement() => data.args.clone(),
        _ => return None,
    })
}

/// The values that count elements, as `pid * BLOCK + arange(0, BLOCK)` and `M * N` do: they come from the grid and the
/// arguments, and no tile in them is scaled, nor anything by a large odd constant or time and again.
fn counters(func: &Func, insts: &[Inst], owners: &Owners) -> EntitySet<Value> {
    let regions = insts.iter().flat_map(|&inst| &func[inst].regions).chain([&func.body]);
    let params = regions.flat_map(|&block| &func[block].params);
    let values =
        params.chain(insts.iter().flat_map(|&inst| &func[inst].results)).filter(|&&value| is_word(func, value));

    let (mut counters, mut users, mut others) = (EntitySet::new(), SecondaryMap::<Value, Values>::new(), Vec::new());
    for &value in values {
        counters.insert(value);
        let sources = sources(func, owners, value);
        sources.iter().flatten().for_each(|&source| users[source].push(value));
        let may_count = match func.producer(value).map(|data| (&data.op, &data.args)) {
            Some((Op::Binary(BinaryOp::Mul), factors)) => {
                let is_size = |&factor: &Value| {
                    func.constant(factor)
                        .is_none_or(|bits| bits % 2 == 0 || func.ty(factor).elem.signed(bits).unsigned_abs() < 1 << 10)
                };
                func.ty(value).is_scalar()
                    && factors.iter().all(is_size)
                    && !factors.iter().any(|&factor| is_rescaled(func, owners, factor))
            }
            Some((Op::Binary(BinaryOp::Shl), _)) => false,
            Some((Op::Const(_) | Op::ProgramId(_) | Op::NumPrograms(_) | Op::Iota, _)) => true,
            _ => sources.is_some() || func.param_index(value).is_some(),
        };
        if !may_count {
            others.push(value);
        }
    }
    while let Some(value) = others.pop() {
        if counters.remove(value) {
            others.extend(&users[value]);
        }
    }
    counters
}

/// Whether a factor is a sum with a product in it, or is carried by a loop: scaling those is a step of a hash.
fn is_rescaled(func: &Func, owners: &Owners, factor: Value) -> bool {
    match func.def(factor) {
        Def::Param(block, position) => owners[block].is_some_and(|owner| (&func[owner].op, position) != (&Op::For, 0)),
        Def::Result(inst, _) => {
            let is_product =
                |&term: &Value| func.producer(term).is_some_and(|data| data.op == Op::Binary(BinaryOp::Mul));
            func[inst].op == Op::Binary(BinaryOp::Add) && func[inst].args.iter().any(is_product)
        }
    }
}
