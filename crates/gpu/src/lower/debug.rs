//! Printing and assertions.

use smalti_ir::print::{self, Notation};
use smalti_ir::{BinaryOp, Inst, Scalar};
use smalti_simt::{self as simt, Operand, RegClass};

use super::Lower;
use crate::code::FALSE;

impl Lower<'_> {
    pub(super) fn print(&mut self, inst: Inst, prefix: &str, hex: bool, signed: bool) {
        let Some(&value) = self.func[inst].args.first() else {
            let is_first = self.code.equals(self.thread, 0);
            return self.print_line(is_first, &print::format(prefix, None), &[], None);
        };
        let (ty, layout) = (self.func.ty(value), self.home(value));
        let notation = Notation::of(ty.elem, hex, signed);
        let format = print::format(prefix, Some((ty, notation)));
        let (regs, owner) = (self.registers(value, &layout), self.is_owner(&layout));
        for (at, &element) in self.coordinates(&layout).iter().zip(regs.iter()) {
            let wide = match notation {
                Notation::Float => self.code.float_cast(ty.elem, Scalar::F64, element),
                _ => self.code.resize(notation == Notation::Signed, ty.elem, RegClass::B64, element),
            };
            let inside = self.is_inside(&layout, at);
            let guard = self.code.both(owner, inside);
            self.print_line(guard, &format, at, Some(wide));
        }
    }

    fn print_line(&mut self, guard: Operand, format: &str, at: &[Operand], element: Option<Operand>) {
        let words = self.program_id.iter().chain(at).map(|&word| (RegClass::B32, word));
        let arguments: Vec<_> = words.chain(element.map(|wide| (RegClass::B64, wide))).collect();
        let inputs: Vec<Operand> =
            arguments.into_iter().map(|(class, bits)| self.code.in_register(class, bits)).collect();
        let format = self.code.text(format);
        self.code.emit(guard, simt::Op::Print(format), &[], &inputs);
    }

    pub(super) fn assert(&mut self, inst: Inst, message: &str) {
        let condition = self.func[inst].args[0];
        let layout = self.home(condition);
        let (regs, mut any_fails) = (self.registers(condition, &layout), FALSE);
        for (at, &holds) in self.coordinates(&layout).iter().zip(regs.iter()) {
            let (is_false, inside) = (self.code.not(holds), self.is_inside(&layout, at));
            let fails = self.code.both(is_false, inside);
            any_fails = self.code.logic(BinaryOp::Or, any_fails, fails);
        }
        let (owner, message) = (self.is_owner(&layout), self.code.text(message));
        let reports = self.code.both(any_fails, owner);
        self.code.emit(reports, simt::Op::Fail(message), &[], &[]);
    }
}
