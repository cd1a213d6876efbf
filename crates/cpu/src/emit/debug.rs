//! Printing and assertions.

use smalti_ir::print::{self, Notation};
use smalti_ir::{Error, Inst, InstData, Scalar};

use super::Emitter;
use super::nest::Nest;
use crate::c::{self, Lanes, Type};
use crate::index;

impl Emitter<'_> {
    pub(super) fn print(&mut self, data: &InstData, prefix: &str, hex: bool, signed: bool) {
        self.functions.insert("printf".into(), "int printf(const char *, ...), fflush(void *);\n".into());
        let operand =
            data.args.first().map(|&arg| self.func.ty(arg)).map(|ty| (ty, Notation::of(ty.elem, hex, signed)));
        let call = format!("printf({}, id0, id1, id2", c::string(&print::format(prefix, operand)));
        if let Some((ty, notation)) = operand {
            let nest =
                Nest { shape: ty.shape.clone(), axis: index::last_long_axis(&ty.shape), lanes: 1, ..Nest::default() };
            self.each_element(nest, &[], |this, index| {
                let indices: String = index.0.iter().map(|coord| format!(", (u32){coord}")).collect();
                let element = widened(ty.elem, notation, &this.element(data.args[0], index));
                this.code.line(format_args!("{call}{indices}, {element});"));
            });
        } else {
            self.code.line(format_args!("{call});"));
        }
        self.code.line("fflush(0);");
    }

    pub(super) fn assert(&mut self, inst: Inst, message: &str) {
        let condition = self.func[inst].args[0];
        let nest = self.choose_nest(&[condition], None);
        let mask = Type::mask(nest.lanes);
        let failed = self.code.define(mask, "{0}");
        self.each_element(nest, &[], |this, index| {
            let mut fails = format!("~{}", this.element(condition, index));
            if this.nest.is_ragged() {
                fails += &format!(" & span_{mask}(0, {} - i{})", this.nest.row_length(), this.nest.axis);
            }
            this.code.line(format_args!("{failed} |= {fails};"));
        });
        self.assertions.push(Error::at(self.func, inst, message.into()));
        let number = self.assertions.len();
        self.code.line(format_args!("if (any_{mask}({failed})) return fail_u32(failure, {number}, id0, id1, id2);"));
    }
}

/// An element as `printf` takes it.
fn widened(elem: Scalar, notation: Notation, element: &str) -> String {
    let bits = Type::holding(elem, 1).to_bits(element);
    let unused = 64 - elem.bits();
    match notation {
        Notation::Float => format!("(f64){}", Lanes { elem, lanes: 1 }.decode(element)),
        Notation::Signed => format!("(i64)((u64){bits} << {unused}) >> {unused}"),
        Notation::Unsigned | Notation::Hex(_) => format!("(u64){bits} << {unused} >> {unused}"),
    }
}
