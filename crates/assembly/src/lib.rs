//! Expands inline PTX into ordinary operations of the tile IR, for the targets that cannot run it as it is.
//!
//! The text is straight-line code, so it is run once, on registers that each hold a tile. `docs/libdevice.md` lists
//! the instructions.

/// Refuses the text, with a message.
macro_rules! bail {
    ($($message:tt)*) => { return Err(format!($($message)*)) };
}

mod approximate;
mod compare;
mod convert;
mod float;
mod integer;
mod machine;
mod memory;
mod opcode;
mod packing;
mod read;
mod rounding;
mod term;

use smalti_ir::{Block, Builder, CastOp, Func, Inst, Loc, Op, Scalar, Type, Values};

use crate::machine::Machine;
use crate::packing::Packing;
use crate::term::Terms;

type Result<T, E = String> = std::result::Result<T, E>;

/// Why some inline PTX was refused, and where it stands in the user's source.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file}:{}:{}: inline PTX: {reason}", loc.line, loc.column)]
#[non_exhaustive]
pub struct Error {
    pub reason: String,
    pub file: String,
    pub loc: Loc,
}

/// Replaces each [`Op::Assembly`] of a valid function. The error names the first instruction that is not understood.
pub fn expand(func: &mut Func) -> Result<(), Error> {
    expand_in(func, func.body)
}

/// As [`expand`], for one block and the regions inside it.
pub fn expand_in(func: &mut Func, block: Block) -> Result<(), Error> {
    for inst in std::mem::take(&mut func[block].insts) {
        if matches!(func[inst].op, Op::Assembly { .. }) {
            replace(func, block, inst).map_err(|reason| {
                let loc = func[inst].loc;
                Error { reason, file: func.files.get(loc.file as usize).cloned().unwrap_or_default(), loc }
            })?;
        } else {
            func[inst].regions.clone().into_iter().try_for_each(|region| expand_in(func, region))?;
            func[block].insts.push(inst);
        }
    }
    Ok(())
}

/// Appends to `block` what `inst` does.
fn replace(func: &mut Func, block: Block, inst: Inst) -> Result<()> {
    let data = func[inst].clone();
    let Op::Assembly { text, constraints, pack, .. } = &data.op else { unreachable!("the caller checked") };
    let statements = read::statements(text)?;
    let types: Vec<Type> = data.results.iter().map(|&result| func.ty(result).clone()).collect();
    let elements: Vec<Scalar> = types.iter().map(|ty| ty.elem).collect();

    let terms = Terms::new(Builder::new(func, block, data.loc));
    let packing = Packing::new(&terms, &types[0], *pack);
    let inputs: Vec<_> = data.args.iter().flat_map(|&arg| packing.pack(terms.of(arg))).collect();
    let outputs: Vec<u32> = elements.iter().flat_map(|&elem| packing.register_widths(elem)).collect();
    let mut machine = Machine::new(packing.groups(), constraints, &outputs, &inputs)?;
    statements.iter().try_for_each(|statement| machine.run(statement))?;
    let mut registers = machine.outputs(outputs.len()).into_iter();
    let values: Values = elements.iter().map(|&elem| packing.unpack(elem, &mut registers).value).collect();

    // A cast that does nothing takes over each result, so that its users need no change.
    for (result, value) in data.results.into_iter().zip(values) {
        let copy = func.add_inst(Op::Cast(CastOp::Bitcast), &[value], &[], data.loc);
        func.set_results(copy, Values::from_elem(result, 1));
        func[block].insts.push(copy);
    }
    Ok(())
}
