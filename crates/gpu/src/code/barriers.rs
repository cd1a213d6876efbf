//! Derives the barriers: one goes before each access that conflicts with an access made since the last barrier.

use std::ops::Range;

use smalti_simt::Inst;

use super::Node;

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    /// These bytes of shared memory.
    Scratch(Range<u32>),
    /// Global memory, through this pointer argument if that is known.
    Global(Option<usize>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Touch {
    pub place: Place,
    pub writes: bool,
    /// Accesses with the same number reach each address from one and the same thread, so they need no barrier.
    pub stripe: Option<usize>,
}

/// Whether two pointer arguments may reach the same memory, given whether the barrier would stand in a loop.
pub type MayAlias<'a> = &'a mut dyn FnMut(usize, usize, bool) -> bool;

struct Placer<'a> {
    barrier: &'a Inst,
    may_alias: MayAlias<'a>,
    loops: usize,
    holds_turn: bool,
    barrier_in_turn: bool,
}

/// Returns whether a barrier fell inside a turn.
pub(super) fn place(nodes: &mut Vec<Node>, barrier: &Inst, may_alias: MayAlias) -> bool {
    let mut placer = Placer { barrier, may_alias, loops: 0, holds_turn: false, barrier_in_turn: false };
    placer.visit(nodes, &mut Vec::new());
    placer.barrier_in_turn
}

impl Placer<'_> {
    fn visit(&mut self, nodes: &mut Vec<Node>, pending: &mut Vec<Touch>) {
        for mut node in std::mem::take(nodes) {
            match &mut node {
                Node::Touch(touch) => {
                    if pending.iter().any(|earlier| self.conflict(earlier, touch)) {
                        // Reads that are announced together all happen after the barrier that any of them needs.
                        let together = nodes.iter().rev().map_while(|node| match node {
                            Node::Touch(other) if !other.writes && !touch.writes => Some(other.clone()),
                            _ => None,
                        });
                        *pending = together.collect();
                        nodes.insert(nodes.len() - pending.len(), Node::Inst(self.barrier.clone()));
                        self.barrier_in_turn |= self.holds_turn;
                    }
                    merge(pending, [touch.clone()]);
                }
                Node::Inst(inst) if inst == self.barrier => pending.clear(),
                Node::Inst(_) => {}
                Node::If { then, otherwise, .. } => {
                    let mut other = pending.clone();
                    self.visit(then, pending);
                    self.visit(otherwise, &mut other);
                    merge(pending, other);
                }
                Node::Loop { body, .. } => {
                    // The second trip starts with what the first left, which can only shrink as barriers are added.
                    let mut entry = pending.clone();
                    self.loops += 1;
                    self.visit(body, pending);
                    if merge(&mut entry, pending.iter().cloned()) {
                        self.visit(body, &mut entry);
                        *pending = entry;
                    }
                    self.loops -= 1;
                }
                Node::NextProgram => pending.retain(|touch| matches!(touch.place, Place::Scratch(_))),
                Node::Turn(holds) => self.holds_turn = *holds,
            }
            nodes.push(node);
        }
    }

    fn conflict(&mut self, a: &Touch, b: &Touch) -> bool {
        (a.writes || b.writes)
            && (a.stripe.is_none() || a.stripe != b.stripe)
            && match (&a.place, &b.place) {
                (Place::Scratch(a), Place::Scratch(b)) => a.start < b.end && b.start < a.end,
                (Place::Global(Some(a)), Place::Global(Some(b))) => (self.may_alias)(*a, *b, self.loops > 0),
                (Place::Global(_), Place::Global(_)) => true,
                _ => false,
            }
    }
}

/// Returns whether any was new.
fn merge(pending: &mut Vec<Touch>, more: impl IntoIterator<Item = Touch>) -> bool {
    let before = pending.len();
    for touch in more {
        if !pending.contains(&touch) {
            pending.push(touch);
        }
    }
    pending.len() > before
}
