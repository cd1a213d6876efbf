//! The coordinates of TMA copies.

use smalti_ir::{BinaryOp, CompareOp, Scalar};
use smalti_opt::poly::Poly;
use smalti_simt::{self as simt, Operand, RegClass};

use super::Lower;
use crate::code::{TRUE, imm};
use crate::launch::OFFSET_BITS;
use crate::plan::tma::{FAR, Transfer, Window};
use BinaryOp::*;
use Scalar::I64;

/// Where one tile lies in its tensor map.
pub struct Placement {
    map: Operand,
    /// Along the contiguous axis, and then along the rows if the map has any.
    starts: Vec<Operand>,
    offset: [Operand; 2],
    /// Whether the copy is the access that the kernel asked for.
    pub is_valid: Operand,
}

impl Lower<'_> {
    pub(super) fn tensor_map(&mut self, map: usize) -> Operand {
        self.code.pure(simt::Op::Param((self.func.params.len() + map) as u32), &[], RegClass::B64)
    }

    fn none_negative(&mut self, polys: &[Poly]) -> Operand {
        polys.iter().fold(TRUE, |all, poly| {
            let value = self.evaluate(poly);
            let holds = self.code.test(CompareOp::SLe, I64, imm(0), value);
            self.code.both(all, holds)
        })
    }

    fn window_start(&mut self, window: &Window, element_bytes: u32) -> Operand {
        let start = match window {
            Window::Fixed { start, may_be_negative: false } => self.evaluate(start),
            Window::Fixed { start, may_be_negative: true } => {
                let start = self.evaluate(start);
                self.code.int(SMax, I64, start, Operand::Imm(-FAR as u64))
            }
            Window::Sliding { size, excess, below } => {
                let excess = self.evaluate(excess);
                let excess = self.code.int(And, I64, excess, imm(16 / element_bytes - 1));
                let extent = self.code.int(Add, I64, excess, imm(*size));
                below.iter().fold(imm(0), |start, below| {
                    let below = self.evaluate(below);
                    let shortfall = self.code.int(Sub, I64, extent, below);
                    self.code.int(SMax, I64, start, shortfall)
                })
            }
        };
        self.code.int(SMin, I64, start, Operand::Imm(FAR as u64))
    }

    pub(super) fn place(&mut self, transfer: &Transfer) -> Placement {
        let element_bytes = self.plan.maps[transfer.map].element_bytes;
        let base = self.scalar(self.func[self.func.body].params[transfer.base]);
        let base = self.code.int(And, I64, base, Operand::Imm(!15));
        let mut offset = self.terms(&transfer.origin);
        offset.push(self.code.int(Sub, I64, imm(0), base));
        let mut starts = Vec::new();
        for (window, stride) in &transfer.windows {
            let start = self.window_start(window, element_bytes);
            if matches!(window, Window::Sliding { .. }) {
                let backward = self.evaluate(&-stride.clone());
                offset.push(self.code.int(Mul, I64, start, backward));
            }
            starts.push(self.code.narrow(start));
        }
        let offset = self.code.combine(Add, offset);
        let mut is_valid = self.none_negative(&transfer.tests);
        if transfer.may_be_unaligned {
            let (start, low) = (self.code.scale_add(starts[0], element_bytes, imm(0)), self.code.narrow(offset));
            let either = self.code.int(Or, Scalar::I32, start, low);
            let misalignment = self.code.remainder(either, 16);
            let is_aligned = self.code.equals(misalignment, 0);
            is_valid = self.code.both(is_valid, is_aligned);
        }
        let is_open = self.none_negative(&transfer.gates);
        starts[0] = self.code.select(RegClass::B32, is_open, starts[0], imm(FAR as u32));
        let offset = [4, 4 + OFFSET_BITS].map(|shift| {
            let part = self.code.int(LShr, I64, offset, imm(shift));
            let part = self.code.narrow(part);
            self.code.remainder(part, 1 << OFFSET_BITS)
        });
        Placement { map: self.tensor_map(transfer.map), starts, offset, is_valid }
    }

    /// Whether the other block of the cluster loads the same tile here.
    pub(super) fn partner_agrees(&mut self, transfer: &Transfer, own: &Placement) -> Operand {
        self.is_partner = true;
        let other = self.place(transfer);
        self.is_partner = false;
        let pairs = own.starts.iter().zip(&other.starts).chain(own.offset.iter().zip(&other.offset));
        pairs.filter(|(a, b)| a != b).fold(TRUE, |all, (&a, &b)| {
            let same = self.code.test(CompareOp::Eq, Scalar::I32, a, b);
            self.code.both(all, same)
        })
    }

    /// The map and the coordinates of the box that starts at this row and column of the tile.
    pub(super) fn box_operands(&mut self, placement: &Placement, row: Operand, column: Operand) -> Vec<Operand> {
        let starts = placement.starts.iter().zip([column, row]).map(|(&start, by)| self.code.add(start, by));
        std::iter::once(placement.map).chain(starts).chain(placement.offset).collect()
    }
}
