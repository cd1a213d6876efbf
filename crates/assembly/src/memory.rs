//! Plain loads and stores of global memory.

use smalti_ir::{MemoryHints, Op, Scalar};

use crate::Result;
use crate::machine::{Machine, exactly};
use crate::opcode::{DataType, Opcode};
use crate::read::Operand;
use crate::term::integer_of;

const HINTS: &[&str] = &["global", "weak", "nc", "ca", "cg", "cs", "lu", "wb", "wt"];

pub fn access(machine: &mut Machine, opcode: &mut Opcode, operands: &[Operand]) -> Result<()> {
    let is_hint = |word: &str| HINTS.contains(&word) || word.starts_with("L1::") || word.starts_with("L2::");
    while opcode.take_with(|word| is_hint(word).then_some(())).is_some() {}
    let hints = MemoryHints { volatile: opcode.take_any(&["volatile", "cv"]).is_some(), ..MemoryHints::default() };
    let count = opcode.take_with(|word| word.strip_prefix('v')?.parse().ok()).unwrap_or(1);
    let ty = opcode.take_type()?;
    let word = DataType::plain(integer_of(ty.bits()));

    let [first, second] = exactly(operands)?;
    let (address, data) = if opcode.name == "st" { (first, second) } else { (second, first) };
    let Operand::Address(base, offset) = address else { bail!("the address must be in brackets") };
    let items = if let Operand::Vector(items) = data { items } else { std::slice::from_ref(data) };
    if items.len() != count || ty.elem == Scalar::I1 {
        bail!("the operands do not suit the type");
    }
    let base = machine.read_register(base, Scalar::Ptr)?;
    for (index, item) in (0..).zip(items) {
        let offset = base.constant(Scalar::I64, offset.wrapping_add(index * u64::from(word.elem.bytes())));
        let pointer = base.emit(Op::Offset { stride: 1 }, &[base, offset], Scalar::Ptr);
        if opcode.name == "st" {
            let value = machine.read(item, ty)?;
            machine.effect(Op::Store(hints), &[pointer, machine.active, value.fit(word.elem)]);
        } else {
            let value = base.emit(Op::Load(hints), &[pointer, machine.active, base.constant(word.elem, 0)], word.elem);
            machine.write(item, value, ty.signed)?;
        }
    }
    Ok(())
}
