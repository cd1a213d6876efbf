//! Follows the overflow of an index to the addresses that are made of it, element by element.

use std::rc::Rc;

use super::{Machine, Tile, tile};
use crate::{BinaryOp, Inst, Op, Scalar};

/// For each element, 0, or one more than the number of the instruction that overflowed. None if all would be 0.
pub type Wraps = Option<Rc<Vec<u64>>>;

impl Machine<'_> {
    /// Those of the result of a pure operation with no region.
    pub(super) fn wraps(&self, inst: Inst) -> Wraps {
        let data = &self.func[inst];
        let ty = self.func.ty(data.results[0]);
        if ty.elem != Scalar::Ptr && !self.monitor.is_index(data.results[0]) {
            return None;
        }
        let arg = |at: usize| &self.values[data.args[at]];
        let own = match data.op {
            Op::Binary(op) if ty.elem == Scalar::I32 => overflowing(inst, op, &arg(0).bits, &arg(1).bits),
            _ => None,
        };
        if (0..data.args.len()).all(|at| arg(at).wraps.is_none()) {
            return own.map(Rc::new);
        }
        let shape = &self.func.ty(data.args[0]).shape;
        Some(Rc::new(match &data.op {
            Op::Broadcast => tile::broadcast(of(arg(0)), shape, &ty.shape),
            Op::Permute(order) => tile::permute(of(arg(0)), shape, order),
            Op::Reshape | Op::MultipleOf(_) | Op::Contiguous(_) | Op::Cast(_) => return arg(0).wraps.clone(),
            Op::Select => tile::map([&arg(0).bits, of(arg(1)), of(arg(2))], |[is, a, b]| if is != 0 { a } else { b }),
            Op::Binary(_) | Op::Offset { .. } => {
                let first = |marks: [u64; 3]| marks.into_iter().find(|&mark| mark != 0).unwrap_or(0);
                tile::map([of(arg(0)), of(arg(1)), own.as_deref().unwrap_or(&[0])], first)
            }
            _ => return None,
        }))
    }
}

fn of(tile: &Tile) -> &[u64] {
    tile.wraps.as_ref().map_or(&[0], |wraps| wraps)
}

fn overflowing(inst: Inst, op: BinaryOp, a: &[u64], b: &[u64]) -> Option<Vec<u64>> {
    let wraps = |a: u64, b: u64| {
        let (a, b) = (i64::from(a as i32), i64::from(b as i32));
        let exact = match op {
            BinaryOp::Add => a + b,
            BinaryOp::Sub => a - b,
            BinaryOp::Mul => a * b,
            BinaryOp::Shl => a << b.clamp(0, 32),
            _ => 0,
        };
        i32::try_from(exact).is_err()
    };
    let mark = |[a, b]: [u64; 2]| if wraps(a, b) { u64::from(inst.as_u32()) + 1 } else { 0 };
    a.iter().zip(b).any(|(&a, &b)| wraps(a, b)).then(|| tile::map([a, b], mark))
}
