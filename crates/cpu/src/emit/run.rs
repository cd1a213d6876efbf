//! Finds out whether a row of pointers is a run of consecutive addresses, and which part of it the mask keeps.
//!
//! The step from lane to lane is derived here, at compile time. What that derivation takes for granted (no index wraps,
//! a run-time stride is 1, `offs % M` stays below `M`) is tested by the program, once for each row or vector.

use smalti_ir::{BinaryOp, CastOp, CompareOp, Op, Scalar, Value};

use super::Emitter;
use super::window::Access;
use crate::index::{Coord, Index};

pub type Element = (Value, Index);

/// Larger steps are of no use, and this bound keeps their products with row lengths within 64 bits.
const MAX_STEP: i64 = 1 << 20;

#[derive(Clone)]
enum Premise {
    /// The signed integer, which has this step, does not wrap.
    NoWrap(Element, i64),
    IsOne(Element),
    /// The first, which counts up by one, is not negative and passes no multiple of the second.
    OnePeriod(Element, Element),
    /// The comparison is true in every lane.
    Holds(Bound),
}

/// A comparison of something that counts up by one with something uniform.
#[derive(Clone)]
struct Bound {
    counter: Element,
    limit: Element,
    /// Whether it is true below the limit, or above.
    is_upper: bool,
    inclusive: bool,
}

/// The conjuncts of a mask.
#[derive(Default)]
pub struct Mask {
    uniform: Vec<Element>,
    bounds: Vec<Bound>,
    premises: Vec<Premise>,
    pub irregular: Vec<Element>,
}

/// The C names that describe an access to consecutive addresses.
pub struct Run {
    /// Whether the premises hold. If not, `end` is zero and the rest mean nothing.
    pub valid: String,
    /// The address of the current vector.
    pub address: String,
    /// The current vector's place in the run, and the places that the mask's bounds keep.
    pub position: String,
    pub start: Option<String>,
    pub end: String,
    /// The rest of the mask.
    pub irregular: Vec<Element>,
}

impl Emitter<'_> {
    /// Whether an access is contiguous unless it is at some edge, whatever the strides passed to the kernel.
    pub(super) fn is_surely_contiguous(&self, pointer: Value, index: &Index, elem: Scalar) -> bool {
        let mut premises = Vec::new();
        self.step(pointer, index, &mut premises) == Some(elem.bytes().into())
            && !premises.iter().any(|premise| matches!(premise, Premise::IsOne(_)))
    }

    /// Whether [`Self::whole_row`] can tell.
    pub(super) fn can_be_whole(&self, Access { pointer, mask, elem, index }: &Access) -> bool {
        self.step(*pointer, index, &mut Vec::new()) == Some(elem.bytes().into())
            && self.split_mask(*mask, index).irregular.is_empty()
    }

    /// A test of whether the current row is one run of which nothing is masked off, and its address.
    pub(super) fn whole_row(&mut self, Access { pointer, mask, index, .. }: &Access) -> (String, String) {
        let (mut mask, length) = (self.split_mask(*mask, index), self.nest.row_length().to_string());
        self.step(*pointer, index, &mut mask.premises);
        let Run { address, start, end, .. } = self.test_run(*pointer, mask, index, Coord::Zero, &length);
        (format!("{}{end} == {length}", start.map(|start| format!("{start} == 0 && ")).unwrap_or_default()), address)
    }

    /// Writes the tests for an access, unless it cannot be contiguous.
    pub(super) fn run(&mut self, pointer: Value, mask: Value, index: &Index, elem: Scalar) -> Option<Run> {
        let mut mask = self.split_mask(mask, index);
        if self.step(pointer, index, &mut mask.premises)? != i64::from(elem.bytes()) {
            return None;
        }
        let (axis, length) = (self.nest.axis, self.nest.row_length());
        // A row may well span several periods or cross a clamp, while few of its vectors do.
        if mask.premises.iter().any(|premise| matches!(premise, Premise::OnePeriod(..) | Premise::Holds(_))) {
            let lanes = self.nest.lanes;
            let length =
                if self.nest.is_ragged() { format!("min_i64({lanes}, {length} - i{axis})") } else { lanes.to_string() };
            return Some(self.test_run(pointer, mask, index, Coord::Counter(axis), &length));
        }
        let run = self.before_row(|this| this.test_run(pointer, mask, index, Coord::Zero, &length.to_string()));
        Some(Run {
            address: format!("{} + i{axis} * {}", run.address, elem.bytes()),
            position: format!("i{axis}"),
            ..run
        })
    }

    fn test_run(&mut self, pointer: Value, mask: Mask, index: &Index, first: Coord, length: &str) -> Run {
        let address = format!("(char *){}", self.element(pointer, &index.at(first)));
        let mut tests = Vec::new();
        for premise in &mask.premises {
            let test = self.test(premise, first, length);
            if !tests.contains(&test) {
                tests.push(test);
            }
        }
        let valid = if tests.is_empty() { "1".to_owned() } else { self.code.define("int", &tests.join(" & ")) };
        let (mut start, mut end) = (None, length.to_owned());
        for bound in &mask.bounds {
            let edge = self.edge(bound, first, length);
            match start {
                _ if bound.is_upper => end = if end == length { edge } else { format!("min_i64({end}, {edge})") },
                Some(other) => start = Some(format!("max_i64({other}, {edge})")),
                None => start = Some(edge),
            }
        }
        let uniform = mask.uniform.iter().map(|(value, index)| self.element(*value, &index.at(first)));
        let live = uniform.fold(valid.clone(), |all, one| format!("{all} & {one}"));
        let start = start.map(|start| self.code.define("i64", &start));
        let end = self.code.define("i64", &format!("{live} ? {end} : 0"));
        Run { valid, address, position: "0".to_owned(), start, end, irregular: mask.irregular }
    }

    /// An integer's signed C type, and its first lane in that type.
    fn first_lane(&mut self, (value, index): &Element, first: Coord) -> (String, String) {
        let signed = self.held(*value, 1).signed();
        (signed.to_string(), format!("({signed}){}", self.element(*value, &index.at(first))))
    }

    fn test(&mut self, premise: &Premise, first: Coord, length: &str) -> String {
        match premise {
            Premise::NoWrap(element, step) => {
                let (ty, start) = self.first_lane(element, first);
                format!("reaches_{ty}({start}, {step}ll * ({length} - 1))")
            }
            Premise::IsOne(element) => format!("({} == 1)", self.first_lane(element, first).1),
            Premise::OnePeriod(counter, period) => {
                let ((ty, start), (_, period)) = (self.first_lane(counter, first), self.first_lane(period, first));
                format!("({start} >= 0 && {period} > 0 && rem_{ty}({start}, {period}) <= {period} - {length})")
            }
            Premise::Holds(bound) => {
                format!("({} == {})", self.edge(bound, first, length), if bound.is_upper { length } else { "0" })
            }
        }
    }

    /// The place in the run where a comparison changes its answer.
    fn edge(&mut self, bound: &Bound, first: Coord, length: &str) -> String {
        let ((ty, start), (_, limit)) = (self.first_lane(&bound.counter, first), self.first_lane(&bound.limit, first));
        format!("count_below_{ty}({start}, {limit}, {}, {length})", u8::from(bound.inclusive == bound.is_upper))
    }

    pub(super) fn split_mask(&self, mask: Value, index: &Index) -> Mask {
        let mut parts = Mask::default();
        self.add_conjuncts(mask, index, &mut parts);
        parts
    }

    fn add_conjuncts(&self, mask: Value, index: &Index, parts: &mut Mask) {
        let index = self.simplify(mask, index);
        match self.fused_producer(mask) {
            _ if self.func.constant(mask) == Some(1) => {}
            _ if index.vector_axis().is_none() => parts.uniform.push((mask, index)),
            Some(data) if data.op.is_rearrangement() || data.op == Op::Binary(BinaryOp::And) => {
                data.args.iter().for_each(|&arg| self.add_conjuncts(arg, &index.of_operands(self.func, data), parts));
            }
            Some(data) if matches!(data.op, Op::Compare(CompareOp::SLt | CompareOp::SLe)) => {
                let (mut premises, inclusive) = (Vec::new(), data.op == Op::Compare(CompareOp::SLe));
                let bound = self.bound(data.args[0], data.args[1], inclusive, &index, &mut premises);
                // A guess about a stride is worth making only where the address depends on it.
                match bound.filter(|_| !premises.iter().any(|premise| matches!(premise, Premise::IsOne(_)))) {
                    Some(bound) => {
                        parts.bounds.push(bound);
                        parts.premises.extend(premises);
                    }
                    None => parts.irregular.push((mask, index)),
                }
            }
            _ => parts.irregular.push((mask, index)),
        }
    }

    /// `low < high`, or `low <= high`, as a bound.
    fn bound(
        &self,
        low: Value,
        high: Value,
        inclusive: bool,
        index: &Index,
        premises: &mut Vec<Premise>,
    ) -> Option<Bound> {
        let (counter, limit, is_upper) = match (self.step(low, index, premises)?, self.step(high, index, premises)?) {
            (1, 0) => (low, high, true),
            (0, 1) => (high, low, false),
            _ => return None,
        };
        premises.push(Premise::NoWrap((counter, index.clone()), 1));
        Some(Bound { counter: (counter, index.clone()), limit: (limit, index.clone()), is_upper, inclusive })
    }

    /// What an integer or pointer gains from each lane to the next, modulo its width, if `premises` hold.
    fn step(&self, value: Value, index: &Index, premises: &mut Vec<Premise>) -> Option<i64> {
        let index = self.simplify(value, index);
        if index.vector_axis().is_none() {
            return Some(0);
        }
        let (func, data) = (self.func, self.fused_producer(value)?);
        if !matches!(func.ty(value).elem, Scalar::I32 | Scalar::I64 | Scalar::Ptr) {
            return None;
        }
        let index = index.of_operands(func, data);
        let operand = |position: usize| (data.args[position], index.clone());
        let step = |position: usize, premises: &mut _| self.step(data.args[position], &index, premises);
        let widened = |position: usize, premises: &mut Vec<Premise>| {
            let step = step(position, premises)?;
            if step != 0 && func.ty(data.args[position]).elem == Scalar::I32 {
                premises.push(Premise::NoWrap(operand(position), step));
            }
            Some(step)
        };
        let step = match data.op {
            Op::Iota => 1,
            Op::Broadcast | Op::Reshape | Op::Permute(_) | Op::MultipleOf(_) | Op::Contiguous(_) => step(0, premises)?,
            Op::Cast(CastOp::Truncate | CastOp::Bitcast) => step(0, premises)?,
            Op::Cast(CastOp::SignExtend) => widened(0, premises)?,
            Op::Offset { stride } => step(0, premises)? + widened(1, premises)? * i64::from(stride),
            Op::Binary(BinaryOp::Add) => step(0, premises)? + step(1, premises)?,
            Op::Binary(BinaryOp::Sub) => step(0, premises)? - step(1, premises)?,
            Op::Binary(BinaryOp::Shl) => {
                step(0, premises)? << self.uniform_constant(data.args[1]).filter(|n| (0..20).contains(n))?
            }
            Op::Binary(BinaryOp::Mul) => {
                let (step, factor) = match (step(0, premises)?, step(1, premises)?) {
                    (0, 0) => return Some(0),
                    (step, 0) => (step, 1),
                    (0, step) => (step, 0),
                    _ => return None,
                };
                step.checked_mul(self.uniform_constant(data.args[factor]).unwrap_or_else(|| {
                    premises.push(Premise::IsOne(operand(factor)));
                    1
                }))?
            }
            Op::Binary(op @ (BinaryOp::SRem | BinaryOp::URem | BinaryOp::SDiv | BinaryOp::UDiv)) => {
                match (step(0, premises)?, step(1, premises)?) {
                    (0, 0) => return Some(0),
                    (1, 0) => {
                        premises.extend([Premise::NoWrap(operand(0), 1), Premise::OnePeriod(operand(0), operand(1))])
                    }
                    _ => return None,
                }
                matches!(op, BinaryOp::SRem | BinaryOp::URem).into()
            }
            Op::Binary(op @ (BinaryOp::SMin | BinaryOp::SMax)) => {
                let bound = self.bound(data.args[0], data.args[1], true, &index, premises)?;
                premises.push(Premise::Holds(Bound { is_upper: op == BinaryOp::SMin, ..bound }));
                1
            }
            Op::Select => {
                let condition = self.split_mask(data.args[0], &index);
                if !condition.uniform.is_empty() || !condition.irregular.is_empty() {
                    return None;
                }
                premises.extend(condition.premises.into_iter().chain(condition.bounds.into_iter().map(Premise::Holds)));
                step(1, premises)?
            }
            _ => return None,
        };
        (-MAX_STEP..=MAX_STEP).contains(&step).then_some(step)
    }

    fn uniform_constant(&self, value: Value) -> Option<i64> {
        let data = self.func.producer(value)?;
        match data.op {
            Op::Const(bits) => Some(self.func.ty(value).elem.signed(bits)),
            Op::Broadcast => self.uniform_constant(data.args[0]),
            _ => None,
        }
    }
}
