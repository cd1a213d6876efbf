//! Finds out what a launch does, by running it on the interpreter or the simulator. It knows no driver and no Python.

mod origin;
pub mod profile;
pub mod sanitize;

pub use origin::writes_only_through_arguments;
use smalti_ir::{Func, Inst, Op};

/// A file, and a line in it.
pub type Place = (String, u32);

fn place(func: &Func, inst: Inst) -> Place {
    let loc = func[inst].loc;
    (func.files.get(loc.file as usize).cloned().unwrap_or_default(), loc.line)
}

fn accesses(func: &Func) -> impl Iterator<Item = Inst> {
    let is_access = |inst: &Inst| matches!(func[*inst].op, Op::Load(_) | Op::Store(_) | Op::Atomic { .. });
    func.insts_within(func.body).into_iter().filter(is_access)
}

fn writes(func: &Func, access: Inst) -> bool {
    !matches!(func[access].op, Op::Load(_))
}

fn element_bytes(func: &Func, access: Inst) -> u64 {
    func.ty(func[access].args[2]).elem.bytes().into()
}

fn programs(grid: [u32; 3]) -> u64 {
    grid.into_iter().fold(1, |all: u64, size| all.saturating_mul(size.into()))
}

/// The id of the program with this number. Axis 0 runs fastest.
fn program(grid: [u32; 3], number: u64) -> [u32; 3] {
    let [x, y, _] = grid.map(u64::from);
    [number % x, number / x % y, number / x / y].map(|id| id as u32)
}
