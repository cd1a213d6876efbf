//! Whether a launch needs 64-bit indices: one may overflow, and the array that it indexes is huge.
//!
//! Every launch asks, and an allocation is slow to find. So first come bounds on the indices, from the grid and the
//! integer arguments. They settle nearly every launch of a kernel that scales no index loaded from memory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use smalti_ir::launch::Launch;
use smalti_ir::{BinaryOp, CastOp, Def, Func, Op, Scalar, Value};

use super::indices::{self, Indices};

/// Past this many, finding the allocations is quicker.
const MOST_STEPS: usize = 256;
const MOST_DEPTH: u32 = 64;
/// From here on, the masked end of a last tile may overflow.
const HUGE: u64 = (1 << 31) - (1 << 20);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Bounds {
    low: i64,
    high: i64,
    /// Whether it or anything that it is made of may overflow I32.
    overflows: bool,
}

const UNKNOWN: Bounds = Bounds { low: i64::MIN, high: i64::MAX, overflows: true };

impl Bounds {
    fn between(low: i64, high: i64) -> Self {
        Self { low, high, overflows: false }
    }

    fn size(self) -> i64 {
        self.high.max(self.low.saturating_neg())
    }

    fn combine(self, how: Combine, b: Self) -> Self {
        let a = self;
        let corners = |apply: fn(i64, i64) -> i64, low, high| {
            let [w, x, y, z] = [apply(a.low, low), apply(a.low, high), apply(a.high, low), apply(a.high, high)];
            Self::between(w.min(x).min(y.min(z)), w.max(x).max(y.max(z)))
        };
        match how {
            Combine::Sum => Self::between(a.low.saturating_add(b.low), a.high.saturating_add(b.high)),
            Combine::Difference => Self::between(a.low.saturating_sub(b.high), a.high.saturating_sub(b.low)),
            Combine::Product => corners(i64::saturating_mul, b.low, b.high),
            Combine::Quotient if a.low >= 0 && b.low > 0 => Self::between(a.low / b.high, a.high / b.low),
            Combine::Quotient => Self::between(-a.size(), a.size()),
            Combine::Remainder => Self::between(a.low.clamp(-b.size(), 0), a.high.clamp(0, b.size())),
            Combine::Least => Self::between(a.low.min(b.low), a.high.min(b.high)),
            Combine::Greatest => Self::between(a.low.max(b.low), a.high.max(b.high)),
            Combine::Shifted => corners(|x, count| x >> count.clamp(0, 63), b.low, b.high),
            Combine::Either => Self::between(a.low.min(b.low), a.high.max(b.high)),
            Combine::Trips => Self::between(0, a.size() / b.low.max(b.high.saturating_neg()).max(1)),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Combine {
    Sum,
    Difference,
    Product,
    Quotient,
    Remainder,
    Least,
    Greatest,
    /// To the right.
    Shifted,
    Either,
    /// How many whole steps fit in a distance.
    Trips,
}

/// How to find some bounds. It names earlier steps by position.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Step {
    Fixed(Bounds),
    Argument(usize, Scalar),
    ProgramId(u8),
    NumPrograms(u8),
    Combined { how: Combine, of: [usize; 2], is_narrow: bool },
}

/// A pointer argument that indices are added to.
struct Array {
    argument: usize,
    /// The fewest bytes that an index counts.
    stride: u32,
    /// The steps that bound its indices.
    indices: Vec<usize>,
}

pub struct Hazard {
    steps: Vec<Step>,
    arrays: Vec<Array>,
    /// The steps that bound what is compared, which may mask any array.
    compared: Vec<usize>,
    /// The arguments that the steps read.
    arguments: Vec<usize>,
    /// The fingerprints of recent launches in which nothing can overflow. A program has few shapes, and repeats them.
    cleared: [AtomicU64; 16],
}

impl Hazard {
    /// None if widening would change nothing.
    pub fn of(func: &Func) -> Option<Self> {
        let indices = Indices::of(func);
        let mut plan = Plan {
            func,
            indices: &indices,
            steps: Vec::new(),
            shared: FxHashMap::default(),
            known: FxHashMap::default(),
        };
        let pointers =
            func[func.body].params.iter().enumerate().filter(|(_, param)| func.ty(**param).elem == Scalar::Ptr);
        let mut arrays: Vec<_> =
            pointers.map(|(argument, _)| Array { argument, stride: u32::MAX, indices: Vec::new() }).collect();
        let (mut compared, mut bases) = (Vec::new(), FxHashMap::default());
        for inst in func.insts_within(func.body) {
            let data = &func[inst];
            let operands = match &data.op {
                Op::For => {
                    let carried = func[data.regions[0]].params[1..].iter().zip(&data.args[3..]);
                    let kept = carried
                        .zip(&func[data.regions[0]].yields)
                        .filter(|((param, _), next)| is_offset_from(func, **next, **param));
                    for ((&param, &init), _) in kept {
                        bases.insert(param, *bases.get(&init).unwrap_or(&init));
                    }
                    &data.args[..3]
                }
                Op::Compare(_) => &data.args[..],
                _ => &[],
            };
            compared
                .extend(operands.iter().filter(|&&arg| indices.counters.contains(arg)).map(|&arg| plan.bound(arg, 0)));
            if data.op.is_rearrangement() || matches!(data.op, Op::Offset { .. } | Op::MultipleOf(_)) {
                bases.insert(data.results[0], *bases.get(&data.args[0]).unwrap_or(&data.args[0]));
            }
            if let Op::Offset { stride } = data.op {
                let (step, base) = (plan.bound(data.args[1], 0), func.param_index(bases[&data.results[0]]));
                let candidates =
                    match base.and_then(|base| arrays.binary_search_by_key(&base, |array| array.argument).ok()) {
                        Some(at) => &mut arrays[at..=at],
                        None => &mut arrays[..],
                    };
                for array in candidates {
                    array.stride = array.stride.min(stride.max(1));
                    array.indices.push(step);
                }
            }
        }
        let steps = plan.steps;
        let mut may_overflow = false;
        for roots in arrays.iter_mut().map(|array| &mut array.indices).chain([&mut compared]) {
            roots.retain(|&root| matches!(steps[root], Step::Combined { .. } | Step::Fixed(UNKNOWN)));
            roots.sort_unstable();
            roots.dedup();
            may_overflow |= !roots.is_empty();
        }
        arrays.retain(|array| array.stride != u32::MAX);
        let arguments =
            steps.iter().filter_map(|step| if let Step::Argument(index, _) = step { Some(*index) } else { None });
        let arguments = arguments.collect();
        may_overflow.then(|| Self { steps, arrays, compared, arguments, cleared: Default::default() })
    }

    pub fn arises(&self, launch: &dyn Launch) -> bool {
        let fingerprint = self.fingerprint(launch);
        let slot = &self.cleared[(fingerprint >> 32) as usize % self.cleared.len()];
        if slot.load(Relaxed) == fingerprint {
            return false;
        }
        let bounds = self.bounds(launch);
        let overflow = |roots: &[usize]| roots.iter().any(|&root| bounds[root].overflows);
        let in_a_mask = overflow(&self.compared);
        let mut suspects = self.arrays.iter().filter(|array| in_a_mask || overflow(&array.indices)).peekable();
        if suspects.peek().is_none() {
            slot.store(fingerprint, Relaxed);
        }
        suspects.any(|array| array.is_huge(launch))
    }

    /// Each pointer argument that is indexed, and the bytes from which its array counts as huge.
    pub fn huge_sizes(&self) -> impl Iterator<Item = (usize, u64)> {
        self.arrays.iter().map(|array| (array.argument, HUGE * u64::from(array.stride)))
    }

    /// 63 well-mixed bits of all that the bounds depend on. It is never zero, which an empty slot is.
    fn fingerprint(&self, launch: &dyn Launch) -> u64 {
        let words =
            launch.grid().map(u64::from).into_iter().chain(self.arguments.iter().map(|&at| launch.argument(at)));
        let mix = |state: u64, word: u64| {
            let product = u128::from(state ^ word) * 0x9e37_79b9_7f4a_7c15;
            product as u64 ^ (product >> 64) as u64
        };
        words.fold(0x243f_6a88_85a3_08d3, mix) | 1
    }

    fn bounds(&self, launch: &dyn Launch) -> SmallVec<[Bounds; 96]> {
        let (grid, mut bounds) = (launch.grid(), SmallVec::<[Bounds; 96]>::new());
        for step in &self.steps {
            let next = match *step {
                Step::Fixed(fixed) => fixed,
                Step::Argument(index, ty) => {
                    let value = ty.signed(launch.argument(index));
                    Bounds::between(value, value)
                }
                Step::ProgramId(axis) => Bounds::between(0, grid[usize::from(axis)].saturating_sub(1).into()),
                Step::NumPrograms(axis) => {
                    Bounds::between(grid[usize::from(axis)].into(), grid[usize::from(axis)].into())
                }
                Step::Combined { how, of: [a, b], is_narrow } => combined(how, bounds[a], bounds[b], is_narrow),
            };
            bounds.push(next);
        }
        bounds
    }
}

fn combined(how: Combine, a: Bounds, b: Bounds, is_narrow: bool) -> Bounds {
    let bounds = a.combine(how, b);
    let leaves = is_narrow && (bounds.low < i32::MIN.into() || bounds.high > i32::MAX.into());
    Bounds { overflows: a.overflows || b.overflows || leaves, ..bounds }
}

impl Array {
    fn is_huge(&self, launch: &dyn Launch) -> bool {
        launch
            .allocation(self.argument)
            .is_some_and(|all| all.end.saturating_sub(all.start) / u64::from(self.stride) >= HUGE)
    }
}

fn is_offset_from(func: &Func, pointer: Value, base: Value) -> bool {
    let earlier = |&pointer: &Value| {
        func.producer(pointer).filter(|data| matches!(data.op, Op::Offset { .. })).map(|data| data.args[0])
    };
    std::iter::successors(Some(pointer), earlier).any(|pointer| pointer == base)
}

/// Gathers the steps.
struct Plan<'a> {
    func: &'a Func,
    indices: &'a Indices,
    steps: Vec<Step>,
    shared: FxHashMap<Step, usize>,
    /// None while a value is being worked out, for a loop that leads back to it.
    known: FxHashMap<Value, Option<usize>>,
}

impl Plan<'_> {
    fn step(&mut self, step: Step) -> usize {
        let step = if self.steps.len() < MOST_STEPS { step } else { Step::Fixed(UNKNOWN) };
        *self.shared.entry(step).or_insert_with(|| {
            self.steps.push(step);
            self.steps.len() - 1
        })
    }

    fn combine(&mut self, how: Combine, a: usize, b: usize, is_narrow: bool) -> usize {
        self.step(match (self.steps[a], self.steps[b]) {
            (Step::Fixed(a), Step::Fixed(b)) => {
                let bounds = combined(how, a, b, is_narrow);
                Step::Fixed(if bounds.overflows { UNKNOWN } else { bounds })
            }
            (Step::Fixed(UNKNOWN), _) | (_, Step::Fixed(UNKNOWN)) => Step::Fixed(UNKNOWN),
            _ => Step::Combined { how, of: [a, b], is_narrow },
        })
    }

    fn bound(&mut self, value: Value, depth: u32) -> usize {
        if let Some(&known) = self.known.get(&value) {
            return known.unwrap_or_else(|| self.step(Step::Fixed(UNKNOWN)));
        }
        if !self.indices.contains(value) {
            return self.step(leaf(self.func, value));
        }
        self.known.insert(value, None);
        let step = if depth < MOST_DEPTH { self.derive(value, depth + 1) } else { None };
        self.known.insert(value, step);
        step.unwrap_or_else(|| self.step(Step::Fixed(UNKNOWN)))
    }

    fn derive(&mut self, value: Value, depth: u32) -> Option<usize> {
        let (func, is_narrow) = (self.func, self.func.ty(value).elem == Scalar::I32);
        let sources = indices::sources(func, &self.indices.owners, value)?;
        let how = match (func.def(value), func.producer(value).map(|data| &data.op)) {
            _ if sources.len() == 1 => return Some(self.bound(sources[0], depth)),
            (Def::Result(inst, slot), Some(Op::For)) => {
                let [start, end, step] = [0, 1, 2].map(|position| self.bound(func[inst].args[position], depth));
                let (span, one) = (
                    self.combine(Combine::Difference, end, start, false),
                    self.step(Step::Fixed(Bounds::between(0, 1))),
                );
                let trips = self.combine(Combine::Trips, span, step, false);
                let trips = self.combine(Combine::Sum, trips, one, false);
                let (param, next) = (func[func[inst].regions[0]].params[1 + slot], func.producer(sources[1])?);
                let how = match next.op {
                    Op::Binary(BinaryOp::Add) if next.args[0] == param => Combine::Sum,
                    Op::Binary(BinaryOp::Sub) if next.args[0] == param => Combine::Difference,
                    _ => return None,
                };
                let (init, amount) = (self.bound(sources[0], depth), self.bound(next.args[1], depth));
                let total = self.combine(Combine::Product, amount, trips, false);
                return Some(self.combine(how, init, total, is_narrow));
            }
            (_, Some(Op::Binary(BinaryOp::Shl))) => {
                let factor = 1 << func.constant(sources[1]).filter(|&count| count < 63)?;
                let (shifted, factor) =
                    (self.bound(sources[0], depth), self.step(Step::Fixed(Bounds::between(factor, factor))));
                return Some(self.combine(Combine::Product, shifted, factor, is_narrow));
            }
            (_, Some(Op::Binary(BinaryOp::Add))) => Combine::Sum,
            (_, Some(Op::Binary(BinaryOp::Sub))) => Combine::Difference,
            (_, Some(Op::Binary(BinaryOp::Mul))) => Combine::Product,
            (_, Some(Op::Binary(BinaryOp::SDiv))) => Combine::Quotient,
            (_, Some(Op::Binary(BinaryOp::SRem))) => Combine::Remainder,
            (_, Some(Op::Binary(BinaryOp::SMin))) => Combine::Least,
            (_, Some(Op::Binary(BinaryOp::SMax))) => Combine::Greatest,
            (_, Some(Op::Binary(BinaryOp::AShr))) => Combine::Shifted,
            (_, Some(Op::While)) => return None,
            // A choice, or a loop's index, which lies between its start and its end.
            _ => Combine::Either,
        };
        let [a, b] = [0, 1].map(|position| self.bound(sources[position], depth));
        Some(self.combine(how, a, b, is_narrow))
    }
}

/// The bounds of a value that widening leaves as it is.
fn leaf(func: &Func, value: Value) -> Step {
    let ty = func.ty(value);
    let whole = |elem: Scalar| Bounds::between(i64::MIN >> (64 - elem.bits()), i64::MAX >> (64 - elem.bits()));
    if let Some(index) = func.param_index(value) {
        return Step::Argument(index, ty.elem);
    }
    Step::Fixed(match func.producer(value).map(|data| (&data.op, &data.args)) {
        Some((&Op::ProgramId(axis), _)) => return Step::ProgramId(axis),
        Some((&Op::NumPrograms(axis), _)) => return Step::NumPrograms(axis),
        Some((&Op::Const(bits), _)) => Bounds::between(ty.elem.signed(bits), ty.elem.signed(bits)),
        Some((Op::Iota, _)) => Bounds::between(0, ty.elements() as i64 - 1),
        Some((Op::Cast(CastOp::SignExtend), args)) => whole(func.ty(args[0]).elem),
        Some((Op::Cast(CastOp::ZeroExtend), args)) => {
            Bounds::between(0, func.ty(args[0]).elem.truncate(u64::MAX) as i64)
        }
        Some((Op::Binary(BinaryOp::And), args))
            if let Some(mask @ 0..) = func.constant(args[1]).map(|bits| ty.elem.signed(bits)) =>
        {
            Bounds::between(0, mask)
        }
        _ => whole(ty.elem),
    })
}
