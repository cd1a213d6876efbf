//! Gives each placed tile one layout, from the anchors outward: dots first, then the largest accesses.
//!
//! A layout spreads through everything that works on registers in place. Where two meet, the user converts.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use cranelift_entity::SecondaryMap;
use smalti_ir::{Def, Inst, Op, Value};

use crate::layout::{Layout, Team};
use crate::structure::{Structure, Use, is_control_flow};

pub struct Layouts(SecondaryMap<Value, Option<Layout>>);

impl Layouts {
    /// The layout of a placed tile, or the one in which a rearrangement of one is free, if it has such a one.
    pub fn of(&self, value: Value) -> Option<&Layout> {
        self.0[value].as_ref()
    }
}

struct Spreader<'a> {
    structure: &'a Structure<'a>,
    layouts: SecondaryMap<Value, Option<Layout>>,
    /// Larger tiles go first: they cost the most to convert.
    work: BinaryHeap<(usize, Reverse<Value>)>,
}

/// `fixed` are the layouts that instructions dictate. `wishes` come next, in their order among tiles of one size.
pub fn assign(
    structure: &Structure,
    team: Team,
    fixed: Vec<(Value, Layout)>,
    mut wishes: Vec<(Value, Layout)>,
) -> Layouts {
    let func = structure.func;
    let mut spreader = Spreader { structure, layouts: SecondaryMap::new(), work: BinaryHeap::new() };
    fixed.into_iter().for_each(|(value, layout)| spreader.offer(value, layout));
    spreader.spread();
    let results = structure.insts.iter().flat_map(|&inst| func[inst].results.iter().copied());
    wishes.extend(results.filter(|&v| structure.is_placed(v)).map(|v| (v, Layout::plain(&func.ty(v).shape, team))));
    wishes.sort_by_key(|(value, _)| Reverse(func.ty(*value).elements()));
    for (value, layout) in wishes {
        spreader.offer(value, layout);
        spreader.spread();
    }
    Layouts(spreader.layouts)
}

impl Spreader<'_> {
    fn offer(&mut self, value: Value, layout: Layout) {
        let ty = self.structure.func.ty(value);
        if !ty.is_scalar() && !self.structure.is_formula(value) && self.layouts[value].is_none() {
            self.layouts[value] = Some(layout.clone());
            self.work.push((ty.elements(), Reverse(value)));
            // A result and its parameters share their variables, so no other layout may reach one of them first.
            let structure = self.structure;
            if let Some(slot @ (inst, index)) = structure.carrier(value) {
                let tied = structure.tied(inst, index).into_iter();
                self.offer_all(tied.filter(|&other| structure.carrier(other) == Some(slot)), &layout);
            }
        }
    }

    fn offer_all(&mut self, values: impl IntoIterator<Item = Value>, layout: &Layout) {
        values.into_iter().for_each(|value| self.offer(value, layout.clone()));
    }

    fn spread(&mut self) {
        let (structure, func) = (self.structure, self.structure.func);
        while let Some((_, Reverse(value))) = self.work.pop() {
            let layout = self.layouts[value].clone().expect("work has a layout");
            if let Some((inst, index)) = structure.carrier(value) {
                self.offer_all(structure.tied(inst, index), &layout);
            } else if let Def::Result(inst, _) = func.def(value) {
                self.spread_to_operands(inst, &layout);
            }
            for &used in structure.uses(value) {
                match used {
                    Use::Arg(inst, position) if is_control_flow(&func[inst].op) => {
                        let index = position - if func[inst].op == Op::For { 3 } else { 0 };
                        self.offer(func[inst].results[index], layout.clone());
                    }
                    Use::Arg(inst, _) => self.spread_to_results(inst, &layout),
                    Use::Yield(block, index) => {
                        self.offer_all(structure.owner(block).map(|inst| func[inst].results[index]), &layout);
                    }
                }
            }
        }
    }

    fn spread_around_gather(&mut self, inst: Inst, layout: &Layout) {
        let func = self.structure.func;
        for &value in func[inst].results.iter().chain(&func[inst].args) {
            if let Some(layout) = layout.resized(&func.ty(value).shape, 4) {
                self.offer(value, layout);
            }
        }
    }

    fn spread_to_operands(&mut self, inst: Inst, layout: &Layout) {
        let func = self.structure.func;
        let data = &func[inst];
        match &data.op {
            Op::Reduce { .. } | Op::Histogram => {}
            Op::Gather { .. } => self.spread_around_gather(inst, layout),
            Op::Dot(_) => self.offer(data.args[2], layout.clone()),
            op if op.is_rearrangement() => {
                if let Some(source) = layout.before(op, &func.ty(data.args[0]).shape) {
                    self.offer(data.args[0], source);
                }
            }
            _ => self.offer_all(data.args.iter().chain(&data.results).copied(), layout),
        }
    }

    fn spread_to_results(&mut self, inst: Inst, layout: &Layout) {
        let func = self.structure.func;
        let data = &func[inst];
        match &data.op {
            Op::Dot(_) => {}
            Op::Histogram => self.offer_all(data.args.iter().copied(), layout),
            Op::Gather { .. } => self.spread_around_gather(inst, layout),
            Op::Reduce { axis } => {
                self.offer_all(data.args.iter().copied(), layout);
                self.offer_all(data.results.iter().copied(), &layout.without_axis((*axis).into()));
            }
            op if op.is_rearrangement() => {
                if let Some(result) = layout.after(op, &func.ty(data.results[0]).shape) {
                    self.offer(data.results[0], result);
                }
            }
            _ => self.offer_all(data.results.iter().chain(&data.args).copied(), layout),
        }
    }
}
