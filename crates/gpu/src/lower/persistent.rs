//! The loop in which a block that stays runs one program after another.

use smalti_ir::{BinaryOp, CompareOp, Scalar};
use smalti_simt::{self as simt, Operand, RegClass};

use super::Lower;
use crate::code::{FALSE, imm};
use crate::launch::Persistence;

impl Lower<'_> {
    pub(super) fn stay(&mut self, persistence: &Persistence, slots: u32) {
        let (block, blocks) = (self.program_id[0], self.num_programs[0]);
        let first_param = (self.func.params.len() + self.plan.maps.len()) as u32;
        self.num_programs = [imm(1); 3];
        let mut total = imm(1);
        for &axis in &persistence.axes {
            let size = self.code.pure(simt::Op::Param(first_param + u32::from(axis)), &[], RegClass::B32);
            self.num_programs[usize::from(axis)] = self.code.within(size, i32::MAX as u64);
            total = self.code.int(BinaryOp::Mul, Scalar::I32, total, size);
        }
        let takes_two =
            if persistence.folds { self.code.test(CompareOp::ULt, Scalar::I32, imm(slots), total) } else { FALSE };
        let twice = self.code.add(block, block);
        let first = self.code.select(RegClass::B32, takes_two, twice, block);
        let counter = self.code.copy(RegClass::B32, first);

        self.code.open();
        let number = self.code.within(Operand::Reg(counter), i32::MAX as u64);
        self.program_id = self.ids_of(persistence, number);
        let neighbour = self.code.int(BinaryOp::Xor, Scalar::I32, number, imm(1));
        self.partner_id = self.ids_of(persistence, neighbour);
        self.code.next_program();
        self.program();
        let mut step = blocks;
        if persistence.folds {
            let side = self.code.remainder(number, 2);
            let is_even = self.code.equals(side, 0);
            let (has_second, leap) =
                (self.code.both(takes_two, is_even), self.code.scale_add(blocks, 2, imm(u32::MAX)));
            step = self.code.select(RegClass::B32, has_second, imm(1), leap);
        }
        let next = self.code.add(number, step);
        let repeats = self.code.test(CompareOp::ULt, Scalar::I32, next, total);
        self.code.assign(counter, next);
        self.code.close_loop(repeats);
    }

    /// The place in the user's grid of the program with this number.
    fn ids_of(&mut self, persistence: &Persistence, number: Operand) -> [Operand; 3] {
        let (mut ids, mut rest) = ([imm(0); 3], number);
        for (place, &axis) in persistence.axes.iter().enumerate() {
            let size = self.num_programs[usize::from(axis)];
            let is_last = place + 1 == persistence.axes.len();
            let mut id = if is_last { rest } else { self.code.int(BinaryOp::URem, Scalar::I32, rest, size) };
            if place == 0 && persistence.folds {
                let (half, side) = (self.code.quotient(id, 2), self.code.remainder(id, 2));
                let from_end = self.code.int(BinaryOp::Sub, Scalar::I32, size, half);
                let (from_end, is_even) = (self.code.add(from_end, imm(u32::MAX)), self.code.equals(side, 0));
                id = self.code.select(RegClass::B32, is_even, from_end, half);
            }
            ids[usize::from(axis)] = self.code.within(id, i32::MAX as u64);
            rest = self.code.int(BinaryOp::UDiv, Scalar::I32, rest, size);
        }
        ids
    }
}
