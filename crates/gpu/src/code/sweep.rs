//! Removes the instructions whose results nothing reads, and numbers the remaining registers densely.

use smalti_simt::{Inst, Op, Operand, Reg, RegClass, Stmt};

use super::Node;

fn has_effect(inst: &Inst) -> bool {
    match inst.op {
        Op::Load(access) => access.volatile,
        Op::Assembly { is_pure, .. } => !is_pure,
        Op::Atomic { .. } | Op::BarrierVote | Op::Wgmma(_) => true,
        _ => inst.outputs.is_empty(),
    }
}

fn reads(inst: &Inst) -> impl Iterator<Item = Reg> + '_ {
    let inputs = inst.inputs.iter().filter_map(|input| if let Operand::Reg(reg) = input { Some(*reg) } else { None });
    let accumulators = if matches!(inst.op, Op::Wgmma(_)) { inst.outputs.as_slice() } else { &[] };
    inputs.chain(inst.guard).chain(accumulators.iter().copied())
}

/// Marks backward, so that one visit is enough but for what loops carry. Returns whether it marked anything.
fn mark(nodes: &[Node], live: &mut [bool]) -> bool {
    let mut grew = false;
    let keep = |reg: Reg, live: &mut [bool]| !std::mem::replace(&mut live[reg.0 as usize], true);
    for node in nodes.iter().rev() {
        match node {
            Node::Inst(inst) if is_live(inst, live) => reads(inst).for_each(|reg| grew |= keep(reg, live)),
            Node::If { condition, then, otherwise } => {
                grew |= keep(*condition, live) | mark(then, live) | mark(otherwise, live);
            }
            Node::Loop { body, repeat } => grew |= keep(*repeat, live) | mark(body, live),
            _ => {}
        }
    }
    grew
}

fn is_live(inst: &Inst, live: &[bool]) -> bool {
    has_effect(inst) || inst.outputs.iter().any(|output| live[output.0 as usize])
}

struct Sweeper<'a> {
    live: Vec<bool>,
    classes: &'a [RegClass],
    numbers: Vec<Option<Reg>>,
    kept: Vec<RegClass>,
}

pub(super) fn live_statements(nodes: Vec<Node>, classes: &[RegClass]) -> (Vec<Stmt>, Vec<RegClass>) {
    let mut live = vec![false; classes.len()];
    while mark(&nodes, &mut live) {}
    let mut sweeper = Sweeper { live, classes, numbers: vec![None; classes.len()], kept: Vec::new() };
    (sweeper.sweep(nodes), sweeper.kept)
}

impl Sweeper<'_> {
    fn sweep(&mut self, nodes: Vec<Node>) -> Vec<Stmt> {
        nodes.into_iter().filter_map(|node| self.statement(node)).collect()
    }

    fn statement(&mut self, node: Node) -> Option<Stmt> {
        Some(match node {
            Node::Inst(mut inst) if is_live(&inst, &self.live) => {
                for input in &mut inst.inputs {
                    if let Operand::Reg(reg) = input {
                        *reg = self.number(*reg);
                    }
                }
                inst.guard.iter_mut().chain(&mut inst.outputs).for_each(|reg| *reg = self.number(*reg));
                Stmt::Inst(inst)
            }
            Node::If { condition, then, otherwise } => {
                Stmt::If { condition: self.number(condition), then: self.sweep(then), otherwise: self.sweep(otherwise) }
            }
            Node::Loop { body, repeat } => Stmt::Loop { body: self.sweep(body), repeat: self.number(repeat) },
            _ => return None,
        })
    }

    fn number(&mut self, reg: Reg) -> Reg {
        *self.numbers[reg.0 as usize].get_or_insert_with(|| {
            self.kept.push(self.classes[reg.0 as usize]);
            Reg(self.kept.len() as u32 - 1)
        })
    }
}
