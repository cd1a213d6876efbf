//! Takes carried values out of loops where they have a closed form.
//!
//! A value that never changes is its initial value. An integer or pointer that advances by the same amount on each
//! trip of a `For` is `init + trip * amount`. The carried value is left in place, unused, for dead-code removal.

use cranelift_entity::EntitySet;
use smalti_ir::{BinaryOp, Block, Builder, CastOp, CompareOp, Func, Inst, Op, Scalar, Type, Value};

use crate::edit::{ValueMap, replace_uses, use_counts};

/// Says whether it changed anything. Invariant work must have been hoisted already.
pub fn close_carried_values(func: &mut Func) -> bool {
    let mut replacements = ValueMap::default();
    visit(func, func.body, &mut replacements);
    let uses = use_counts(func);
    let changed = replacements.keys().any(|&value| uses[value] > 0);
    // A stand-in may have a stand-in of its own; the next round sees to that.
    replace_uses(func, func.body, &replacements);
    changed
}

fn visit(func: &mut Func, block: Block, replacements: &mut ValueMap) {
    for inst in std::mem::take(&mut func[block].insts) {
        func[block].insts.push(inst);
        for region in func[inst].regions.clone() {
            visit(func, region, replacements);
        }
        if matches!(func[inst].op, Op::For | Op::While) {
            close_loop(func, block, inst, replacements);
        }
    }
}

/// `inst` is the last instruction that `outer` lists so far.
fn close_loop(func: &mut Func, outer: Block, inst: Inst, replacements: &mut ValueMap) {
    let data = func[inst].clone();
    let body = data.regions[data.regions.len() - 1];
    let (first_init, first_param) = if data.op == Op::For { (3, 1) } else { (0, 0) };
    let mut inside = EntitySet::new();
    inside
        .extend(func[body].params.iter().chain(func[body].insts.iter().flat_map(|&inst| &func[inst].results)).copied());
    let written = std::mem::take(&mut func[body].insts);
    for (slot, &result) in data.results.iter().enumerate() {
        let init = data.args[first_init + slot];
        let (param, next) = (func[body].params[first_param + slot], func[body].yields[slot]);
        if next == param || next == init {
            replacements.extend(data.regions.iter().map(|&region| (func[region].params[first_param + slot], init)));
            replacements.insert(result, init);
        } else if data.op == Op::For
            && let Some(advances) = advances(func, param, next, &inside)
        {
            let (start, end, step, index) = (data.args[0], data.args[1], data.args[2], func[body].params[0]);
            let mut builder = Builder::new(func, body, data.loc);
            let current = advance(&mut builder, init, &advances, |builder, amount| {
                Progress { start, step, index }.times(builder, amount)
            });
            replacements.insert(param, current);
            builder.block = outer;
            if let Some(trips) = trip_count(&mut builder, start, end, step) {
                let last = advance(&mut builder, init, &advances, |builder, amount| {
                    let trips = resize(builder, trips, amount.width, CastOp::ZeroExtend);
                    scale(builder, amount.value, trips)
                });
                replacements.insert(result, last);
            }
        }
    }
    func[body].insts.extend(written);
}

/// One invariant step of a carried value: an `Add`, a `Sub` or an `Offset`, and its second operand.
struct Advance {
    op: Op,
    amount: Value,
}

/// An amount to multiply, and the type of the product.
#[derive(Clone, Copy)]
struct Amount {
    value: Value,
    width: Scalar,
}

/// The steps that lead from a carried value to the next, if that is all that happens to it.
fn advances(func: &Func, param: Value, next: Value, inside: &EntitySet<Value>) -> Option<Vec<Advance>> {
    if func.ty(param).elem == Scalar::I1 {
        return None;
    }
    let (mut steps, mut value) = (Vec::new(), next);
    while value != param {
        let data = func.producer(value).filter(|_| inside.contains(value))?;
        let (rest, amount) = match (&data.op, &data.args[..]) {
            (Op::Binary(BinaryOp::Add), &[a, b]) if inside.contains(b) => (b, a),
            (Op::Binary(BinaryOp::Add | BinaryOp::Sub) | Op::Offset { .. }, &[a, b]) => (a, b),
            _ => return None,
        };
        if inside.contains(amount) {
            return None;
        }
        steps.push(Advance { op: data.op.clone(), amount });
        value = rest;
    }
    steps.reverse();
    Some(steps)
}

/// Applies each step to `init`, with its amount multiplied by `repeat`.
fn advance(
    builder: &mut Builder,
    init: Value,
    steps: &[Advance],
    repeat: impl Fn(&mut Builder, Amount) -> Value,
) -> Value {
    let ty = builder.func.ty(init).clone();
    // The sum of many offsets needs more bits than one does.
    let width = if ty.elem == Scalar::Ptr { Scalar::I64 } else { ty.elem };
    steps.iter().fold(init, |value, step| {
        let amount = unbroadcast(builder, step.amount);
        let total = repeat(builder, Amount { value: amount, width });
        let total = builder.broadcast(total, &ty.shape);
        builder.value(step.op.clone(), &[value, total], ty.clone())
    })
}

/// Where a loop has got to.
struct Progress {
    start: Value,
    step: Value,
    index: Value,
}

impl Progress {
    /// `amount * (index - start) / step`, with no division where the step is a factor of the amount.
    fn times(&self, builder: &mut Builder, amount: Amount) -> Value {
        let index_type = builder.func.ty(self.index).elem;
        let distance = |builder: &mut Builder, width| {
            let [index, start] =
                [self.index, self.start].map(|value| resize(builder, value, width, CastOp::SignExtend));
            builder.binary(BinaryOp::Sub, index, start)
        };
        if let Some(per_unit) = self.divide_by_step(builder, amount) {
            let distance = distance(builder, amount.width);
            return scale(builder, per_unit, distance);
        }
        // From zero the distance is the index, which fits its type. Otherwise it may not.
        let width = if builder.func.constant(self.start) == Some(0) { index_type } else { Scalar::I64 };
        let (distance, step) = (distance(builder, width), resize(builder, self.step, width, CastOp::SignExtend));
        let trip = builder.binary(BinaryOp::SDiv, distance, step);
        let trip = resize(builder, trip, amount.width, CastOp::SignExtend);
        scale(builder, amount.value, trip)
    }

    fn divide_by_step(&self, builder: &mut Builder, amount: Amount) -> Option<Value> {
        let func = &*builder.func;
        let signed = |value| func.constant(value).map(|bits| func.ty(value).elem.signed(bits));
        let quotient = |factor: Value| match (signed(factor), signed(self.step)) {
            (Some(factor), Some(step)) => (factor.checked_rem(step)? == 0).then(|| factor / step),
            _ => (factor == self.step).then_some(1),
        };
        if signed(self.step) == Some(1) {
            return Some(amount.value);
        }
        let product = match func.producer(amount.value) {
            Some(data) if data.op == Op::Cast(CastOp::SignExtend) && func.ty(data.args[0]).elem == Scalar::I32 => {
                data.args[0]
            }
            _ => amount.value,
        };
        let (rest, quotient) = match (quotient(product), func.producer(product)) {
            (Some(quotient), _) => (None, quotient),
            (None, Some(data)) if data.op == Op::Binary(BinaryOp::Mul) => {
                (0..2).find_map(|at| Some((Some(data.args[1 - at]), quotient(data.args[at])?)))?
            }
            _ => return None,
        };
        let quotient = builder.constant(Type::scalar(amount.width), quotient as u64);
        Some(rest.map_or(quotient, |rest| scale(builder, rest, quotient)))
    }
}

/// How many trips a loop with a constant step makes, as an unsigned integer.
fn trip_count(builder: &mut Builder, start: Value, end: Value, step: Value) -> Option<Value> {
    let ty = builder.func.ty(step).clone();
    let step = ty.elem.signed(builder.func.constant(step).filter(|&step| step != 0)?);
    let (low, high) = if step > 0 { (start, end) } else { (end, start) };
    let [zero, one, stride] = [0, 1, step.unsigned_abs()].map(|bits| builder.constant(ty.clone(), bits));
    let span = builder.binary(BinaryOp::Sub, high, low);
    let last = builder.binary(BinaryOp::Sub, span, one);
    let last = builder.binary(BinaryOp::UDiv, last, stride);
    let trips = builder.binary(BinaryOp::Add, last, one);
    let runs = builder.compare(CompareOp::SLt, low, high);
    Some(builder.select(runs, trips, zero))
}

/// The smallest value that broadcasts to `value`.
fn unbroadcast(builder: &mut Builder, value: Value) -> Value {
    match builder.func.producer(value).map(|data| (&data.op, &data.args)) {
        Some((Op::Broadcast, args)) => args[0],
        Some((&Op::Const(bits), _)) => builder.constant(Type::scalar(builder.func.ty(value).elem), bits),
        _ => value,
    }
}

/// `value * factor`, in the type of the scalar `factor`.
fn scale(builder: &mut Builder, value: Value, factor: Value) -> Value {
    let value = resize(builder, value, builder.func.ty(factor).elem, CastOp::SignExtend);
    let factor = builder.broadcast(factor, &builder.func.ty(value).shape.clone());
    builder.binary(BinaryOp::Mul, factor, value)
}

fn resize(builder: &mut Builder, value: Value, to: Scalar, extend: CastOp) -> Value {
    match builder.func.ty(value).elem {
        from if from == to => value,
        from => builder.cast(if from.bits() < to.bits() { extend } else { CastOp::Truncate }, value, to),
    }
}
