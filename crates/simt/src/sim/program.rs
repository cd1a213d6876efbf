//! A kernel's body as a flat list, so that a warp's place in it is a number.

use crate::{Inst, Reg, Stmt};

#[derive(Clone, Copy)]
pub enum Step<'a> {
    Inst(&'a Inst),
    Jump(usize),
    /// Jumps if `condition` has the value `when`.
    Branch {
        condition: Reg,
        when: bool,
        target: usize,
    },
}

impl<'a> Step<'a> {
    pub fn inst(&self) -> Option<&'a Inst> {
        if let Self::Inst(inst) = self { Some(inst) } else { None }
    }
}

pub fn flatten(body: &[Stmt]) -> Vec<Step<'_>> {
    let mut steps = Vec::new();
    append(body, &mut steps);
    steps
}

fn append<'a>(body: &'a [Stmt], steps: &mut Vec<Step<'a>>) {
    // Leaves room for a jump over the part, and returns where.
    let skippable = |part, steps: &mut Vec<Step<'a>>| {
        let jump = steps.len();
        steps.push(Step::Jump(jump));
        append(part, steps);
        jump
    };
    for stmt in body {
        match stmt {
            Stmt::Inst(inst) => steps.push(Step::Inst(inst)),
            Stmt::If { condition, then, otherwise } => {
                let (over_then, over_otherwise) = (skippable(then, steps), skippable(otherwise, steps));
                steps[over_then] = Step::Branch { condition: *condition, when: false, target: over_otherwise + 1 };
                steps[over_otherwise] = Step::Jump(steps.len());
            }
            Stmt::Loop { body, repeat } => {
                let target = steps.len();
                append(body, steps);
                steps.push(Step::Branch { condition: *repeat, when: true, target });
            }
        }
    }
}
