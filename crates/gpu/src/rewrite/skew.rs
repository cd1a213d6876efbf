//! Skews a loop of two dependent dots, so that the work between them runs under the tensor cores.
//!
//! ```text
//! for i:                          s = first(0); p = work(s)
//!     s = first(i)                for i from 1:
//!     p = work(s)          =>         s = first(i)
//!     acc = last(p, i, acc)           acc = last(p, i - 1, acc)
//!                                     p = work(s)
//!                                 acc = last(p, n - 1, acc)
//! ```

use rustc_hash::FxHashSet;
use smalti_ir::{BinaryOp, Block, Builder, CompareOp, Func, Inst, Op, Scalar, Value};
use smalti_opt::edit::{ValueMap, clone_inst};
use smalti_opt::view::Views;
use smalti_simt::Architecture;

use crate::plan::mma::{self, GROUP_THREADS};
use crate::plan::tensor_core_dots;
use crate::structure::{Structure, Use};
use crate::{Options, Remark};

/// The dots that a skewed loop issues together. Warpgroups take turns at that.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub first: Inst,
    pub last: Inst,
}

/// A loop's body, cut in two.
struct Cut {
    parent: Block,
    dots: Turn,
    front: Vec<Inst>,
    /// What is delayed by a trip. It repeats the front's address arithmetic.
    back: Vec<Inst>,
    /// The carried value that the last dot accumulates into.
    accumulator: usize,
    /// What the back needs from the front.
    crossing: Vec<Value>,
}

pub fn skew_loops(func: &mut Func, options: &Options, remarks: &mut Vec<Remark>) -> Vec<Turn> {
    let (structure, views) = (Structure::of(func), Views::of(func));
    let shapes = tensor_core_dots(func, Architecture::Sm90, options);
    let (dots, groups): (Vec<Inst>, u32) =
        (shapes.iter().map(|&(dot, _)| dot).collect(), mma::warpgroups(func, &shapes, options));
    let loops = structure.insts.iter().copied().filter(|&inst| func[inst].op == Op::For && is_long(func, &views, inst));
    let mut cuts = Vec::new();
    for inst in loops {
        let body = &func[func[inst].regions[0]].insts;
        let own_dots: Vec<Inst> = body.iter().copied().filter(|inst| dots.contains(inst)).collect();
        let &[first, last] = own_dots.as_slice() else { continue };
        let only_reads =
            |&inst: &Inst| func[inst].op.is_pure() || matches!(func[inst].op, Op::Load(hints) if !hints.volatile);
        let outcome = match body.iter().all(only_reads).then(|| cut(&structure, inst, Turn { first, last })) {
            None => Err("the loop stores, branches or holds another loop"),
            Some(None) => Err("the second dot does not take the first's result and only accumulate"),
            Some(Some(cut)) if !fits_in_registers(func, &cut, groups) => {
                Err("both dots' results do not fit in registers")
            }
            Some(Some(cut)) => Ok(cut),
        };
        // Two dots of loaded operands overlap as they stand.
        let is_loaded = func.producer(mma::source(func, last, 0).value).is_some_and(|of| matches!(of.op, Op::Load(_)));
        match outcome {
            Ok(cut) => cuts.push((inst, cut)),
            Err(why) if !is_loaded => remarks.push(Remark::on(func, last, format!("not skewed: {why}"))),
            Err(_) => {}
        }
    }
    cuts.iter().map(|(inst, cut)| skew(func, *inst, cut)).collect()
}

/// Whether a loop counts up and may make more than two trips.
fn is_long(func: &Func, views: &Views, inst: Inst) -> bool {
    let [start, end, step] =
        [0, 1, 2].map(|position| views.linear(func[inst].args[position]).map(|linear| linear.poly));
    let length = end.zip(start).and_then(|(end, start)| (end - start).as_constant());
    let step = step.and_then(|step| step.as_constant());
    step.is_some_and(|step| step > 0 && length.is_none_or(|length| length / 2 > step))
}

/// Both dots' results and what crosses are all alive at once.
fn fits_in_registers(func: &Func, cut: &Cut, groups: u32) -> bool {
    let results = [cut.dots.first, cut.dots.last].map(|dot| func[dot].results[0]);
    let bytes = |value: &Value| func.ty(*value).elements() as u32 * func.ty(*value).elem.bytes();
    let registers = results.iter().chain(&cut.crossing).map(bytes).sum::<u32>() / 4 / (groups * GROUP_THREADS);
    registers <= if groups > 2 { 116 } else { 184 }
}

fn cut(structure: &Structure, inst: Inst, Turn { first, last }: Turn) -> Option<Cut> {
    let (func, body) = (structure.func, structure.func[inst].regions[0]);
    let insts = &func[body].insts;
    let &[Use::Yield(_, accumulator)] = structure.uses(func[last].results[0]) else { return None };

    // Everything in the body that a value feeds.
    let fed_by = |value: Value| {
        let (mut fed, mut work) = (FxHashSet::default(), vec![value]);
        while let Some(value) = work.pop() {
            for &used in structure.uses(value) {
                match used {
                    Use::Arg(user, _) if fed.insert(user) => work.extend(&func[user].results),
                    Use::Arg(..) => {}
                    Use::Yield(..) => _ = fed.insert(inst),
                }
            }
        }
        fed
    };
    let carried = func[body].params[accumulator + 1];
    let mut delayed = fed_by(carried);
    let feeds_only_the_dot = |value: Value| structure.uses(value).iter().all(|used| matches!(used, Use::Arg(..)));
    let is_private = |&other: &Inst| {
        other == inst || other == last || func[other].op.is_elementwise() && feeds_only_the_dot(func[other].results[0])
    };
    let is_chained = fed_by(func[first].results[0]).contains(&last);
    (is_chained && delayed.contains(&last) && feeds_only_the_dot(carried) && delayed.iter().all(is_private))
        .then_some(())?;
    delayed.remove(&inst);

    let operand = mma::source(func, last, 1).value;
    let is_index = |value: Value| {
        let ty = func.ty(value);
        !ty.is_scalar()
            && structure.is_addressable(value)
            && matches!(ty.elem, Scalar::I1 | Scalar::I32 | Scalar::I64 | Scalar::Ptr)
    };
    let (mut back, mut crossing) = (Vec::new(), Vec::new());
    let mut needed: FxHashSet<Value> = FxHashSet::default();
    for &inst in insts.iter().rev() {
        let data = &func[inst];
        let is_repeated = data.results.iter().all(|&result| match data.op {
            // Indices that are carried could not be worked out by the producer.
            _ if is_index(result) => true,
            Op::Load(_) => result == operand && structure.uses(result).len() == 1,
            _ => data.regions.is_empty() && !structure.is_placed(result),
        });
        if delayed.contains(&inst) || is_repeated && data.results.iter().any(|result| needed.contains(result)) {
            back.push(inst);
            needed.extend(&data.args);
        } else {
            crossing.extend(data.results.iter().filter(|result| needed.contains(result)));
        }
    }
    back.reverse();
    crossing.extend(func[body].params.iter().filter(|&param| *param != carried && needed.contains(param)));
    let front = insts.iter().copied().filter(|inst| !delayed.contains(inst)).collect();
    Some(Cut { parent: structure.block_of(inst), dots: Turn { first, last }, front, back, accumulator, crossing })
}

/// Appends copies of `insts` to a block, and gives the last.
fn append(func: &mut Func, block: Block, insts: &[Inst], map: &mut ValueMap) -> Option<Inst> {
    let copies: Vec<Inst> = insts.iter().map(|&inst| clone_inst(func, inst, map)).collect();
    func[block].insts.extend(&copies);
    copies.last().copied()
}

/// Turns the loop into a branch that holds the skewed one.
fn skew(func: &mut Func, inst: Inst, cut: &Cut) -> Turn {
    let (data, body) = (func[inst].clone(), func[func[inst].regions[0]].clone());
    let (&[start, end, step], initial) = data.args.split_first_chunk().expect("a loop has bounds");
    let count = initial.len();
    let through_last = cut.back.iter().position(|&inst| inst == cut.dots.last).expect("the last dot is delayed") + 1;
    let back = &cut.back[..through_last];
    let (head, tail) =
        cut.front.split_at(cut.front.iter().position(|&inst| inst == cut.dots.first).expect("it is in front") + 1);
    // A state is the loop's own carried values and then those that cross.
    let front_map = |index: Value, state: &[Value]| -> ValueMap {
        body.params.iter().copied().zip([&[index], state].concat()).collect()
    };
    let back_map = |state: &[Value]| -> ValueMap {
        let crossed = cut.crossing.iter().copied().zip(state[count..].iter().copied());
        crossed.chain([(body.params[cut.accumulator + 1], state[cut.accumulator])]).collect()
    };
    let next_state = |map: &ValueMap, accumulator: Value| {
        let mut state: Vec<Value> =
            body.yields.iter().chain(&cut.crossing).map(|value| *map.get(value).unwrap_or(value)).collect();
        state[cut.accumulator] = accumulator;
        state
    };
    let [entered, skipped, steady] = [(); 3].map(|()| func.add_block());

    let mut map = front_map(start, initial);
    append(func, entered, &cut.front, &mut map);
    let first_state = next_state(&map, initial[cut.accumulator]);
    let types: Vec<_> = first_state.iter().map(|&value| func.ty(value).clone()).collect();

    let index_type = func.ty(start).clone();
    let index = func.add_block_param(steady, index_type.clone());
    let state: Vec<Value> = types.iter().map(|ty| func.add_block_param(steady, ty.clone())).collect();
    let mut map = front_map(index, &state[..count]);
    let first = append(func, steady, head, &mut map).expect("the head ends with the first dot");
    let last = append(func, steady, back, &mut back_map(&state)).expect("the back ends with the last dot");
    append(func, steady, tail, &mut map);
    func[steady].yields = next_state(&map, func[last].results[0]).into();

    // The second index may overflow if there is no second trip; an end below everything then keeps the loop empty.
    let mut builder = Builder::new(func, entered, data.loc);
    let (second, length) = (builder.binary(BinaryOp::Add, start, step), builder.binary(BinaryOp::Sub, end, start));
    let has_second = builder.compare(CompareOp::ULt, step, length);
    let lowest = builder.constant(index_type.clone(), 1 << (index_type.elem.bits() - 1));
    let stop = builder.select(has_second, end, lowest);
    let skewed = builder.inst(Op::For, &[&[second, stop, step], first_state.as_slice()].concat(), &[steady], &types);

    let mut results = func[skewed].results.clone();
    let closing = append(func, entered, back, &mut back_map(&results)).expect("the back ends with the last dot");
    results[cut.accumulator] = func[closing].results[0];
    func[entered].yields = results[..count].into();
    func[skipped].yields = initial.into();

    let position = func[cut.parent].insts.iter().position(|&other| other == inst).expect("it is in its block");
    let rest = func[cut.parent].insts.split_off(position);
    let enters = Builder::new(func, cut.parent, data.loc).compare(CompareOp::SLt, start, end);
    func[cut.parent].insts.extend(rest);
    let branch = &mut func[inst];
    (branch.op, branch.args, branch.regions) = (Op::If, [enters].into_iter().collect(), [entered, skipped].into());
    Turn { first, last }
}
