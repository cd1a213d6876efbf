//! Moves what a loop does not change to before it.
//!
//! The assembler would rather repeat cheap work than keep a register for it. That suits warps that hold tiles, but a
//! producer is one warp with nothing to hide its latency behind, and has registers to spare.

use rustc_hash::FxHashSet;
use smalti_simt::{Operand, Reg};

use super::{Code, Node};

impl Code {
    /// Hoists out of every loop of the open scope.
    pub fn hoist_invariants(&mut self) {
        let (scope, mut nodes) = self.stack.pop().expect("a scope is open");
        self.hoist_within(&mut nodes);
        self.stack.push((scope, nodes));
    }

    fn hoist_within(&self, nodes: &mut Vec<Node>) {
        for mut node in std::mem::take(nodes) {
            match &mut node {
                Node::If { then, otherwise, .. } => {
                    [then, otherwise].into_iter().for_each(|arm| self.hoist_within(arm))
                }
                Node::Loop { body, .. } => {
                    self.hoist_within(body);
                    let mut varying = FxHashSet::default();
                    collect_outputs(body, &mut varying);
                    nodes.extend(body.extract_if(.., |node| self.take_if_invariant(node, &mut varying)));
                }
                _ => {}
            }
            nodes.push(node);
        }
    }

    fn take_if_invariant(&self, node: &Node, varying: &mut FxHashSet<Reg>) -> bool {
        let Node::Inst(inst) = node else { return false };
        let is_pure = inst.outputs.first().is_some_and(|&output| self.register(output).definition.is_some());
        let is_invariant =
            is_pure && !inst.inputs.iter().any(|input| matches!(input, Operand::Reg(reg) if varying.contains(reg)));
        if is_invariant {
            inst.outputs.iter().for_each(|output| _ = varying.remove(output));
        }
        is_invariant
    }
}

fn collect_outputs(nodes: &[Node], into: &mut FxHashSet<Reg>) {
    for node in nodes {
        match node {
            Node::Inst(inst) => into.extend(&inst.outputs),
            Node::If { then, otherwise, .. } => {
                [then, otherwise].into_iter().for_each(|arm| collect_outputs(arm, into))
            }
            Node::Loop { body, .. } => collect_outputs(body, into),
            _ => {}
        }
    }
}
