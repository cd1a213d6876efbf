//! Decides whether the blocks of a cluster can share one program by splitting the sum that it computes.
//!
//! Each block runs the whole program, but only every `blocks`-th trip of the loop of dots. They then exchange their
//! partial sums so that each gets the total of one part of the tile, and stores that part.

use smalti_ir::{BinaryOp, Inst, Op, Value};

use smalti_simt::LARGEST_CLUSTER;

use super::{Planner, alias};
use crate::layout::Layout;
use crate::structure::{Use, is_control_flow};

/// The registers that one remote store moves.
pub const PARCEL: usize = 4;

#[derive(Clone, Debug)]
pub struct Split {
    pub blocks: u32,
    /// The loop, whose one result is the sum.
    pub sum: Inst,
}

impl Split {
    /// How many of a thread's registers each block sums. The last blocks' may be padding.
    pub fn share(&self, layout: &Layout) -> usize {
        layout.len().div_ceil(self.blocks as usize).next_multiple_of(PARCEL)
    }
}

impl Planner<'_, '_> {
    pub fn split(&mut self, dot: Inst) -> Result<Split, &'static str> {
        let (func, structure) = (self.func, self.structure);
        let sum = structure.owner(structure.block_of(dot)).filter(|&outer| func[outer].op == Op::For);
        let sum = sum.ok_or("the dot is not in the body of a `for` loop")?;
        let is_small = |value: Value| func.constant(value).is_some_and(|bits| bits < 1 << 24);
        if !is_small(func[sum].args[0]) || !is_small(func[sum].args[2]) {
            return Err("the loop's start and step are not constants from 0 to 2^24");
        }
        if !self.only_accumulates(sum) {
            return Err("the loop does more than add to one tile");
        }
        let stores = self.stores_of(func[sum].results[0]).ok_or("the sum is used for more than elementwise work")?;
        for &inst in &structure.insts {
            let op = &func[inst].op;
            let is_repeatable = matches!(op, Op::Load(_) | Op::Barrier | Op::AwaitPriorGrid | Op::StartNextGrid);
            if !(op.is_pure() || is_control_flow(op) || is_repeatable || stores.contains(&inst)) {
                return Err("the kernel has an effect other than storing the sum");
            }
        }
        // Nothing orders one block's stores with another's accesses.
        for write in self.accesses.iter().filter(|access| access.writes) {
            let mut others = self.accesses.iter().filter(|other| other.inst != write.inst);
            if others.any(|other| alias::may_alias(self.oracle, write, other)) {
                return Err("another access may touch the memory that the sum is stored to");
            }
        }
        Ok(Split { blocks: self.options.split.min(LARGEST_CLUSTER), sum })
    }

    /// Whether the loop carries one tile of 32-bit numbers, adds terms to it, and reads it for nothing else.
    fn only_accumulates(&self, sum: Inst) -> bool {
        let (func, body) = (self.func, self.func[sum].regions[0]);
        let &[_, mut value] = func[body].params.as_slice() else { return false };
        while let &[Use::Arg(user, position)] = self.structure.uses(value)
            && self.structure.block_of(user) == body
            && matches!(
                (&func[user].op, position),
                (Op::Binary(BinaryOp::Add | BinaryOp::FAdd), _) | (Op::Fma | Op::Dot(_), 2)
            )
        {
            value = func[user].results[0];
        }
        let ty = func.ty(value);
        self.structure.uses(value) == [Use::Yield(body, 0)] && !ty.is_scalar() && ty.elem.bits() == 32
    }

    /// The stores of what is made from `tile` element by element, unless something else needs it.
    fn stores_of(&self, tile: Value) -> Option<Vec<Inst>> {
        let (mut stores, mut derived, mut next) = (Vec::new(), vec![tile], 0);
        while let Some(&value) = derived.get(next) {
            for &used in self.structure.uses(value) {
                let Use::Arg(user, position) = used else { return None };
                match &self.func[user] {
                    data if matches!(data.op, Op::Store(_)) && position == 2 => stores.push(user),
                    data if !data.op.is_elementwise() => return None,
                    data if derived.contains(&data.results[0]) => {}
                    data => derived.push(data.results[0]),
                }
            }
            next += 1;
        }
        Some(stores)
    }
}
