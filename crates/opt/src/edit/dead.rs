//! Dead-code removal.
//!
//! An instruction with regions has one *slot* for each result: that result, with the operand, parameters and yields
//! that feed it. A slot lives or dies whole, so a carried value that only feeds itself dies.

use cranelift_entity::{EntitySet, SecondaryMap};
use smalti_ir::{Block, Def, Func, Inst, InstData, Op, Value, Values};

/// Removes whatever no effect depends on: instructions, carried values, and results of branches and reductions.
/// A load has an effect only if it is volatile.
pub fn remove_dead_code(func: &mut Func) {
    let mut liveness = Liveness {
        func,
        insts: EntitySet::new(),
        values: EntitySet::new(),
        pending: Vec::new(),
        owners: SecondaryMap::new(),
    };
    liveness.mark_effects(func.body);
    while let Some(value) = liveness.pending.pop() {
        liveness.mark_definition(value);
    }
    let Liveness { insts, values, .. } = liveness;
    sweep(func, func.body, &insts, &values);
}

fn has_effect(op: &Op) -> bool {
    match op {
        Op::Load(hints) => hints.volatile,
        Op::Assembly { pure, .. } => !pure,
        Op::For | Op::While | Op::If => false,
        _ => !op.is_pure(),
    }
}

/// How many operands come before those of the slots.
fn control_operands(data: &InstData) -> usize {
    match data.op {
        Op::For => 3,
        Op::While | Op::Reduce { .. } | Op::Scan { .. } => 0,
        _ => data.args.len(),
    }
}

/// The regions whose yields feed the slots: all but the condition of a `While`.
fn yielding_regions(data: &InstData) -> &[Block] {
    &data.regions[usize::from(data.op == Op::While)..]
}

/// The slot that a region's parameter belongs to. The index of a `For` has none.
fn slot_of_param(data: &InstData, position: usize) -> Option<usize> {
    if data.op == Op::For { position.checked_sub(1) } else { Some(position % data.results.len()) }
}

struct Liveness<'a> {
    func: &'a Func,
    insts: EntitySet<Inst>,
    values: EntitySet<Value>,
    pending: Vec<Value>,
    owners: SecondaryMap<Block, Option<Inst>>,
}

impl Liveness<'_> {
    /// Marks the instructions that have or hold an effect, and says whether there is one.
    fn mark_effects(&mut self, block: Block) -> bool {
        let mut any = false;
        for &inst in &self.func[block].insts {
            let mut effect = has_effect(&self.func[inst].op);
            for &region in &self.func[inst].regions {
                self.owners[region] = Some(inst);
                effect |= self.mark_effects(region);
            }
            if effect {
                self.mark_inst(inst);
            }
            any |= effect;
        }
        any
    }

    fn mark_value(&mut self, value: Value) {
        if self.values.insert(value) {
            self.pending.push(value);
        }
    }

    fn mark_inst(&mut self, inst: Inst) {
        let data = &self.func[inst];
        if self.insts.insert(inst) {
            data.args[..control_operands(data)].iter().for_each(|&arg| self.mark_value(arg));
            if data.op == Op::While {
                self.mark_value(self.func[data.regions[0]].yields[0]);
            }
        }
    }

    fn mark_definition(&mut self, value: Value) {
        let func = self.func;
        match func.def(value) {
            Def::Result(inst, slot) => {
                self.mark_inst(inst);
                let data = &func[inst];
                if let Some(&operand) = data.args.get(control_operands(data) + slot) {
                    self.mark_value(operand);
                }
                yielding_regions(data).iter().for_each(|&region| self.mark_value(func[region].yields[slot]));
            }
            Def::Param(block, position) => {
                if let Some(owner) = self.owners[block]
                    && let Some(slot) = slot_of_param(&func[owner], position)
                {
                    self.mark_value(func[owner].results[slot]);
                }
            }
        }
    }
}

fn sweep(func: &mut Func, block: Block, insts: &EntitySet<Inst>, values: &EntitySet<Value>) {
    func[block].insts.retain(|&inst| insts.contains(inst));
    for position in 0..func[block].insts.len() {
        let inst = func[block].insts[position];
        if !func[inst].regions.is_empty() {
            retain_slots(func, inst, |result| values.contains(result));
            for region in func[inst].regions.clone() {
                sweep(func, region, insts, values);
            }
        }
    }
}

fn retain_slots(func: &mut Func, inst: Inst, keep: impl Fn(Value) -> bool) {
    let data = func[inst].clone();
    let retain = |values: &[Value], slot_of: &dyn Fn(usize) -> Option<usize>| -> Values {
        let kept = |position: &usize| slot_of(*position).is_none_or(|slot| keep(data.results[slot]));
        (0..values.len()).filter(kept).map(|position| values[position]).collect()
    };
    func[inst].args = retain(&data.args, &|position| position.checked_sub(control_operands(&data)));
    func.set_results(inst, retain(&data.results, &Some));
    for &region in &data.regions {
        func.set_params(region, retain(&func[region].params, &|position| slot_of_param(&data, position)));
    }
    for &region in yielding_regions(&data) {
        func[region].yields = retain(&func[region].yields, &Some);
    }
}
