//! Passes inline PTX through, a pack of each thread's registers at a time.

use smalti_ir::{Inst, Scalar};
use smalti_simt::{self as simt, Operand, Reg, RegClass};

use super::Lower;
use crate::assembly::{self, Constraint, elements_in_word};
use crate::code::{TRUE, imm};

/// The type of a register that holds `count` elements.
fn word_of(elem: Scalar, count: usize) -> Scalar {
    match elem.bits() * count as u32 {
        _ if count == 1 => elem,
        16 => Scalar::I16,
        _ => Scalar::I32,
    }
}

impl Lower<'_> {
    pub(super) fn assembly(&mut self, inst: Inst, text: &str, constraints: &str, is_pure: bool, pack: u32) {
        let (func, data) = (self.func, &self.func[inst]);
        let constraints = assembly::constraints(func, inst, constraints, pack).expect("they were checked first");
        let class = |constraint: Constraint| match constraint {
            Constraint::Tied(output) => constraints[output],
            own => own,
        };
        let classes: Vec<RegClass> = (constraints.iter())
            .filter_map(|&one| if let Constraint::Register(class) = class(one) { Some(class) } else { None })
            .collect();
        let (layout, op) = (self.home(data.results[0]), simt::Op::Assembly { text: self.code.text(text), is_pure });
        let padded = layout.len().next_multiple_of(pack as usize);
        let mut args: Vec<Vec<Operand>> = data.args.iter().map(|&arg| self.registers(arg, &layout).to_vec()).collect();
        args.iter_mut().for_each(|regs| regs.resize(padded, imm(0)));
        if self.plan.accesses.iter().any(|access| access.inst == inst) {
            self.touch_global(inst);
        }

        let mut results = vec![Vec::new(); data.results.len()];
        for first in (0..padded).step_by(pack as usize) {
            let mut words = Vec::new();
            for (&arg, regs) in data.args.iter().zip(&args) {
                let elem = func.ty(arg).elem;
                for elements in regs[first..][..pack as usize].chunks(elements_in_word(elem, pack)) {
                    let word = if let &[only] = elements { only } else { self.code.pack(elem, elements)[0] };
                    words.push((word_of(elem, elements.len()), word));
                }
            }
            let count = classes.len() - words.len();
            let outputs: Vec<Reg> = classes[..count].iter().map(|&class| self.code.variable(class)).collect();
            let mut inputs = Vec::new();
            for (position, (ty, word)) in (count..).zip(words) {
                let word = self.code.resize(false, ty, classes[position], word);
                inputs.push(match constraints[position] {
                    Constraint::Register(class) => self.code.in_register(class, word),
                    Constraint::Tied(output) => {
                        self.code.assign(outputs[output], word);
                        Operand::Reg(outputs[output])
                    }
                });
            }
            self.code.emit(TRUE, op, &outputs, &inputs);

            let mut outputs = outputs.into_iter().zip(&classes);
            for (&result, regs) in data.results.iter().zip(&mut results) {
                let elem = func.ty(result).elem;
                let each = elements_in_word(elem, pack);
                for (output, &class) in outputs.by_ref().take(pack as usize / each) {
                    let word = self.code.reinterpret(class, word_of(elem, each), Operand::Reg(output));
                    match each {
                        1 => regs.push(word),
                        _ => regs.extend(self.code.unpack(elem, elem.bytes() * each as u32, &[word])),
                    }
                }
            }
        }
        for (&result, mut regs) in data.results.iter().zip(results) {
            regs.truncate(layout.len());
            self.bind_in(result, regs, &layout, false);
        }
    }
}
