//! An estimate of a kernel's registers, for when no assembler is at hand.

use smalti_simt::{Kernel, Operand, RegClass, Stmt};

/// The most 32-bit registers that are live at once, in the order of the thread IR. An assembler reorders, and so needs
/// more or fewer.
pub fn live_registers(kernel: &Kernel) -> u32 {
    let (mut lives, mut end) = (vec![None; kernel.registers.len()], 0);
    walk(&kernel.body, &mut end, &mut lives);
    let mut changes = vec![0i64; end + 2];
    for (life, class) in lives.into_iter().zip(&kernel.registers) {
        let Some([first, last]) = life else { continue };
        let words = match class {
            RegClass::Pred => 0,
            RegClass::B16 | RegClass::B32 => 1,
            RegClass::B64 => 2,
        };
        changes[first] += words;
        changes[last] -= words;
    }
    changes.into_iter().fold((0, 0), |(live, most), change| (live + change, most.max(live + change))).1 as u32
}

/// Notes where each register is first and last named.
fn walk(body: &[Stmt], now: &mut usize, lives: &mut [Option<[usize; 2]>]) {
    for stmt in body {
        match stmt {
            Stmt::Inst(inst) => {
                *now += 1;
                let inputs =
                    inst.inputs.iter().filter_map(|input| if let Operand::Reg(reg) = input { Some(reg) } else { None });
                for reg in inputs.chain(&inst.outputs) {
                    lives[reg.0 as usize].get_or_insert([*now; 2])[1] = *now;
                }
            }
            Stmt::If { then, otherwise, .. } => [then, otherwise].into_iter().for_each(|arm| walk(arm, now, lives)),
            Stmt::Loop { body, .. } => {
                let start = *now;
                walk(body, now, lives);
                // What a trip takes from outside, the next needs too.
                for [_, last] in lives.iter_mut().flatten().filter(|life| life[0] <= start && start < life[1]) {
                    *last = *now;
                }
            }
        }
    }
}
