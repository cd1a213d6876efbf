//! Decides whether blocks stay and run one program after another.

use cranelift_entity::SecondaryMap;
use smalti_ir::{BinaryOp, Op, Value};

use crate::structure::Structure;

/// How a scalar, or the length of a program, varies over the grid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Variation {
    Even,
    /// It rises or falls with the program id on this axis, as causal attention's length does.
    Ramp(u8),
    #[default]
    Irregular,
}

impl Variation {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Even, either) | (either, Self::Even) => either,
            _ if self == other => self,
            _ => Self::Irregular,
        }
    }
}

/// How the programs' lengths vary, or why blocks must not stay.
pub fn persistence(structure: &Structure) -> Result<Variation, &'static str> {
    let func = structure.func;
    let mut variation: SecondaryMap<Value, Variation> = SecondaryMap::new();
    func[func.body].params.iter().for_each(|&param| variation[param] = Variation::Even);
    let mut length = Variation::Even;
    for &inst in &structure.insts {
        let data = &func[inst];
        let of = |count: usize| data.args.iter().take(count).fold(Variation::Even, |all, &arg| all.and(variation[arg]));
        let has_dot =
            || structure.insts[structure.span(inst)].iter().any(|&inner| matches!(func[inner].op, Op::Dot(_)));
        let result = match data.op {
            Op::Load(hints) if hints.volatile => return Err("a volatile load may wait for another program"),
            Op::Atomic { .. } if !structure.uses(data.results[0]).is_empty() => {
                return Err("an atomic's result may make a program wait for another");
            }
            Op::Assembly { pure: false, .. } => return Err("inline assembly may wait for another program"),
            Op::While => return Err("a `while` loop may wait for another program"),
            Op::For | Op::If => {
                let control = of(if data.op == Op::For { 3 } else { 1 });
                length = if has_dot() { length.and(control) } else { length };
                func[data.regions[0]].params.iter().take(1).for_each(|&index| variation[index] = control);
                continue;
            }
            Op::ProgramId(axis) => Variation::Ramp(axis),
            Op::Load(_) | Op::Binary(BinaryOp::SRem | BinaryOp::URem | BinaryOp::And | BinaryOp::Xor)
                if of(3) != Variation::Even =>
            {
                Variation::Irregular
            }
            _ => of(data.args.len()),
        };
        data.results.iter().for_each(|&value| variation[value] = result);
    }
    match length {
        Variation::Irregular => Err("the programs differ in length, which the hardware's scheduler balances best"),
        length => Ok(length),
    }
}
