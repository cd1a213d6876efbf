//! The facts about an operation's result, from those about its operands.

use cranelift_entity::SecondaryMap;
use smalti_ir::{BinaryOp, CastOp, CompareOp, Func, InstData, Op, Scalar, Type, Value};

use super::lattice::{Axis, Facts, MAX_DIVISOR, at_most, longest_runs, power_in, times};
use crate::interval::Interval;

pub fn result_facts(func: &Func, data: &InstData, known: &SecondaryMap<Value, Facts>, grid: [u32; 3]) -> Facts {
    let ty = func.ty(data.results[0]);
    let interval = Interval::of(func, &data.op, &data.args, ty, grid, |value| known[value].interval);
    let arg = |at: usize| &known[data.args[at]];
    let arg_ty = |at: usize| func.ty(data.args[at]);
    // An elementwise operation is constant wherever all its operands are.
    let constancy = |axis| data.args.iter().map(|&arg| known[arg].axis(axis).constancy).min().unwrap_or(1);
    let each_axis = |rule: &dyn Fn(usize) -> Axis| {
        let with_constancy = |axis| {
            let facts = rule(axis);
            Axis { constancy: facts.constancy.max(constancy(axis)), ..facts }
        };
        Facts { axes: (0..ty.rank().max(1)).map(with_constancy).collect(), ..Facts::unknown(ty) }
    };
    let mut facts = match &data.op {
        Op::Const(bits) => Facts::uniform(ty, if ty.elem.is_float() { 1 } else { power_in(*bits) }, interval),
        Op::Iota => iota(ty),
        Op::Broadcast => broadcast(arg(0), arg_ty(0), ty),
        Op::Reshape => reshape(arg(0), arg_ty(0), ty),
        Op::Permute(order) if !order.is_empty() => {
            Facts { axes: order.iter().map(|&from| arg(0).axes[usize::from(from)]).collect(), ..arg(0).clone() }
        }
        Op::Binary(op) if ty.elem.is_int() && ty.elem != Scalar::I1 => {
            let hides_runs = *op == BinaryOp::SRem && !arg(0).interval.is_non_negative();
            Facts { hides_runs, ..each_axis(&|axis| binary(*op, arg(0), arg(1), axis)) }
        }
        Op::Compare(op) if arg_ty(0).elem.is_int() => {
            each_axis(&|axis| Axis::flat(compare(*op, arg(0), arg(1), axis), 1))
        }
        Op::Cast(op) => each_axis(&|axis| cast(*op, arg(0), arg_ty(0).elem, ty.elem, axis)),
        Op::Select => {
            let either = arg(1).meet(arg(2));
            let rule = |axis| Axis { constancy: 1, ..either.shortened(axis, arg(0).axes[axis].constancy) };
            Facts { stride: either.stride, ..each_axis(&rule) }
        }
        Op::Offset { stride } => offset(arg(0), arg(1), *stride),
        Op::MultipleOf(divisors) => multiple_of(arg(0).clone(), ty, divisors),
        Op::Contiguous(lengths) => match func.producer(data.args[0]) {
            // The usual spelling puts `MultipleOf` inside, although it speaks of the runs promised outside.
            Some(InstData { op: Op::MultipleOf(divisors), args, .. }) => {
                multiple_of(contiguous(known[args[0]].clone(), ty, lengths), ty, divisors)
            }
            _ => contiguous(arg(0).clone(), ty, lengths),
        },
        Op::Load(hints) if !hints.volatile => each_axis(&|_| Axis::UNKNOWN),
        op if op.is_elementwise() => each_axis(&|_| Axis::UNKNOWN),
        _ => Facts::unknown(ty),
    };
    if let Some(value) = interval.single() {
        return Facts::uniform(ty, power_in(value as u64), interval);
    }
    if data.op.is_pure() && !matches!(data.op, Op::Contiguous(_)) {
        facts.hides_runs |= data.args.iter().any(|&arg| known[arg].hides_runs);
    }
    facts.hides_runs &= ty.elements() > 1;
    Facts { interval, ..facts }.tightened()
}

fn iota(ty: &Type) -> Facts {
    let whole = ty.shape[0].is_power_of_two();
    let axis =
        |run: u32| Axis { contiguity: run, divisibility: if whole { MAX_DIVISOR } else { run.into() }, constancy: 1 };
    Facts { axes: longest_runs(ty).map(axis).collect(), hides_runs: !whole, ..Facts::unknown(ty) }
}

fn broadcast(x: &Facts, from: &Type, to: &Type) -> Facts {
    let axes = longest_runs(to).enumerate().map(|(axis, run)| {
        if from.shape.get(axis).is_some_and(|&size| size > 1) {
            x.axes[axis]
        } else {
            Axis::flat(run, x.divisor_of_all())
        }
    });
    Facts { axes: axes.collect(), ..x.clone() }
}

/// A new axis inherits from the old one that its neighbours lie along.
fn reshape(x: &Facts, from: &Type, to: &Type) -> Facts {
    let spacing = |ty: &Type, axis: usize| ty.shape.iter().skip(axis + 1).product::<u32>();
    let axes = longest_runs(to).enumerate().map(|(axis, run)| {
        let new = spacing(to, axis);
        match (0..from.rank()).find(|&old| from.shape[old] > 1 && spacing(from, old) <= new) {
            Some(old) if spacing(from, old) == new => {
                Axis { constancy: x.axes[old].constancy.min(run), ..x.shortened(old, run) }
            }
            Some(old) if new % spacing(from, old) == 0 && (new / spacing(from, old)).is_power_of_two() => {
                let skip = new / spacing(from, old);
                Axis::flat((x.axes[old].constancy / skip).clamp(1, run), x.divisor_of_all())
            }
            _ => Axis::flat(1, x.divisor_of_all()),
        }
    });
    Facts { axes: axes.collect(), ..x.clone() }
}

/// The runs along which `counter` is contiguous and aligned, while `step` is one multiple of their length.
/// No multiple of `step` falls inside such a run, except at its start.
fn runs_between_multiples(counter: &Facts, step: &Facts, axis: usize) -> u32 {
    at_most(counter.aligned_run(axis).min(step.axes[axis].constancy), step.divisor_of_all())
}

/// The runs along which `counter` is contiguous and `other` is constant.
fn shifted_run(counter: &Facts, other: &Facts, axis: usize) -> u32 {
    counter.axes[axis].contiguity.min(other.axes[axis].constancy)
}

/// An axis of a result whose low bits are zero wherever both operands' are.
fn combined(a: &Facts, b: &Facts, axis: usize, contiguity: u32) -> Axis {
    let divisibility = a.divisor_of_runs(axis, contiguity).min(b.divisor_of_runs(axis, contiguity));
    Axis { contiguity, divisibility, constancy: a.axes[axis].constancy.min(b.axes[axis].constancy) }
}

fn binary(op: BinaryOp, a: &Facts, b: &Facts, axis: usize) -> Axis {
    use BinaryOp::*;
    let between = runs_between_multiples(a, b, axis);
    let between_either = between.max(runs_between_multiples(b, a, axis));
    // A signed quotient rounds toward zero, so below zero it changes just after each multiple and not at it.
    let floors = matches!(op, UDiv | URem) || a.interval.is_non_negative();
    let count = b.interval.single().and_then(|count| u32::try_from(count).ok()).filter(|&count| count < 62);
    let quotient = |divisor: u64| (a.divisor_of_all() / divisor).max(1);
    match op {
        Add => combined(a, b, axis, shifted_run(a, b, axis).max(shifted_run(b, a, axis))),
        Sub => combined(a, b, axis, shifted_run(a, b, axis)),
        Mul if b.interval.single() == Some(1) => a.axes[axis],
        Mul => Axis::flat(1, times(a.divisor_of_all(), b.divisor_of_all())),
        SDiv | UDiv => {
            let divisor = b.interval.single().filter(|&divisor| divisor > 0);
            let exact = divisor.map(|divisor| divisor as u64).filter(|divisor| divisor.is_power_of_two());
            Axis::flat(if floors { between } else { 1 }, exact.map_or(1, quotient))
        }
        SRem | URem => combined(a, b, axis, if floors { between } else { 1 }),
        SMin | UMin | SMax | UMax => combined(a, b, axis, 1),
        Or | Xor => combined(a, b, axis, between_either),
        And => {
            let low_ones = b.interval.single().map_or(1, |mask| power_in(!mask as u64));
            let contiguity = at_most(a.aligned_run(axis), low_ones);
            Axis {
                contiguity,
                divisibility: a.divisor_of_runs(axis, contiguity).max(b.divisor_of_all()),
                constancy: between_either,
            }
        }
        Shl => Axis::flat(1, times(a.divisor_of_all(), 1 << count.unwrap_or(0))),
        LShr | AShr => count
            .map_or(Axis::UNKNOWN, |count| Axis::flat(at_most(a.aligned_run(axis), 1 << count), quotient(1 << count))),
        _ => Axis::UNKNOWN,
    }
}

/// The constancy that a comparison gains from contiguous operands.
fn compare(op: CompareOp, a: &Facts, b: &Facts, axis: usize) -> u32 {
    let in_step = a.aligned_run(axis).min(b.aligned_run(axis));
    match op {
        CompareOp::SLt | CompareOp::ULt => in_step.max(runs_between_multiples(a, b, axis)),
        CompareOp::SLe | CompareOp::ULe => in_step.max(runs_between_multiples(b, a, axis)),
        _ => in_step,
    }
}

fn cast(op: CastOp, x: &Facts, from: Scalar, to: Scalar, axis: usize) -> Axis {
    let longest = match op {
        _ if from.is_float() || to.is_float() => return Axis::UNKNOWN,
        // Longer runs would straddle the change of sign even when aligned.
        CastOp::Truncate => at_most(u32::MAX, 1 << (to.bits() - 1)),
        CastOp::SignExtend if from == Scalar::I32 => u32::MAX,
        CastOp::SignExtend | CastOp::ZeroExtend if x.interval.is_non_negative() => u32::MAX,
        CastOp::SignExtend | CastOp::ZeroExtend => x.aligned_run(axis),
        _ => 1,
    };
    x.shortened(axis, longest)
}

fn offset(base: &Facts, index: &Facts, stride: u32) -> Facts {
    let axes = 0..base.axes.len();
    let from_index = |axis| if stride == 0 { 1 } else { shifted_run(index, base, axis) };
    let from_base = |axis| shifted_run(base, index, axis);
    // A value has one stride, so where the two differ the longer runs win.
    let keeps_base_stride = axes.clone().map(from_base).max() > axes.clone().map(from_index).max();
    let result_stride = if keeps_base_stride { base.stride } else { stride };
    let axes = axes.map(|axis| {
        let runs = [(base.stride, from_base(axis)), (stride, from_index(axis))];
        let contiguity = runs.iter().filter(|run| run.0 == result_stride).map(|run| run.1).max().unwrap_or(1);
        let bytes = times(index.divisor_of_runs(axis, contiguity), power_in(stride.into()));
        Axis {
            divisibility: base.divisor_of_runs(axis, contiguity).min(bytes),
            ..combined(base, index, axis, contiguity)
        }
    });
    Facts { axes: axes.collect(), stride: result_stride, ..base.clone() }
}

/// The promise is about the runs that the user sees, which may be longer than ours.
fn multiple_of(mut x: Facts, ty: &Type, divisors: &[u32]) -> Facts {
    let has_runs = x.hides_runs || x.axes.iter().any(|axis| axis.contiguity > 1);
    let stride = if x.stride == 0 { 1 } else { power_in(x.stride.into()) };
    for (axis, (facts, &divisor)) in x.axes.iter_mut().zip(divisors).enumerate() {
        let is_whole = facts.contiguity > 1 && facts.contiguity == ty.shape[axis];
        let limit = if is_whole || !has_runs { MAX_DIVISOR } else { u64::from(facts.contiguity) * stride };
        facts.divisibility = facts.divisibility.max(power_in(divisor.into()).min(limit));
    }
    x
}

fn contiguous(mut x: Facts, ty: &Type, lengths: &[u32]) -> Facts {
    if x.stride != 0 {
        for ((facts, &length), longest) in x.axes.iter_mut().zip(lengths).zip(longest_runs(ty)) {
            facts.contiguity = facts.contiguity.max(at_most(longest, power_in(length.into())));
        }
    }
    x.hides_runs |= lengths.iter().any(|&length| length > 1);
    x
}
