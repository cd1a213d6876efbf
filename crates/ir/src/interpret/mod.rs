//! The interpreter: the reference for every back end.
//!
//! Programs run one at a time in ascending order, axis 0 fastest. Reductions combine neighbours pairwise, and dots
//! sum in F64 and round once, whatever their precision allows.

mod memory;
mod monitor;
mod overflow;
mod tile;

use std::io::Write;
use std::rc::Rc;

use cranelift_entity::SecondaryMap;

use self::memory::Memory;
use self::monitor::Watch;
pub use self::monitor::{Access, Monitor};
use self::overflow::Wraps;
use self::tile::AxisView;
use crate::launch::Launch;
use crate::print::{self, Notation};
use crate::{Block, Error, Func, Inst, InstData, Op, Scalar, Value, verify};

/// Runs every program of the launch. An access that misses the launch's allocations is an error.
///
/// # Safety
///
/// The launch's allocations must be valid to read, and to write where the kernel writes. So must every address that
/// the kernel reaches through a pointer with no known allocation: an argument without one, or a pointer that was
/// loaded or cast from an integer.
pub unsafe fn interpret(func: &Func, launch: &dyn Launch) -> Result<(), Error> {
    // SAFETY: the caller makes the same promises.
    unsafe { trace(func, launch, &mut |_, _| {}) }
}

/// Like [`interpret`], and shows `watch` the elements of each value, in row-major order, whenever it is defined.
/// Values inside the region of a reduction or a scan are not shown.
///
/// # Safety
///
/// As for [`interpret`].
pub unsafe fn trace(func: &Func, launch: &dyn Launch, watch: &mut dyn FnMut(Value, &[u64])) -> Result<(), Error> {
    verify(func)?;
    let (grid, mut watch) = (launch.grid(), Watch(watch));
    // SAFETY: the caller makes the same promises.
    let mut machine = unsafe { Machine::new(func, launch, &mut watch) };
    for z in 0..grid[2] {
        for y in 0..grid[1] {
            for x in 0..grid[0] {
                machine.program = [x, y, z];
                machine.block(func.body, Vec::new())?;
            }
        }
    }
    Ok(())
}

/// Runs one program of a function that passes [`verify`], under the eye of `monitor`.
///
/// # Safety
///
/// As for [`interpret`], for the accesses that the monitor lets happen.
pub unsafe fn interpret_program(
    func: &Func,
    launch: &dyn Launch,
    program: [u32; 3],
    monitor: &mut dyn Monitor,
) -> Result<(), Error> {
    // SAFETY: the caller makes the same promises.
    let mut machine = Machine { program, ..unsafe { Machine::new(func, launch, monitor) } };
    machine.block(func.body, Vec::new()).map(drop)
}

#[derive(Clone, Default)]
struct Tile {
    bits: Rc<Vec<u64>>,
    /// It holds pointers that need not lie in any allocation that we know.
    untracked: bool,
    wraps: Wraps,
}

impl Tile {
    fn new(bits: Vec<u64>, untracked: bool) -> Self {
        Self { bits: Rc::new(bits), untracked, wraps: None }
    }
}

impl From<Vec<u64>> for Tile {
    fn from(bits: Vec<u64>) -> Self {
        Self::new(bits, false)
    }
}

struct Machine<'a> {
    func: &'a Func,
    grid: [u32; 3],
    program: [u32; 3],
    values: SecondaryMap<Value, Tile>,
    memory: Memory,
    monitor: &'a mut dyn Monitor,
}

impl<'a> Machine<'a> {
    /// # Safety
    ///
    /// As for [`interpret`].
    unsafe fn new(func: &'a Func, launch: &dyn Launch, monitor: &'a mut dyn Monitor) -> Self {
        let mut values = SecondaryMap::<Value, Tile>::new();
        let mut allocations = Vec::new();
        for (index, &param) in func[func.body].params.iter().enumerate() {
            let elem = func.ty(param).elem;
            let allocation = if elem == Scalar::Ptr { launch.allocation(index) } else { None };
            let untracked = elem == Scalar::Ptr && allocation.is_none();
            values[param] = Tile::new(vec![elem.truncate(launch.argument(index))], untracked);
            monitor.defined(param, &values[param].bits);
            allocations.extend(allocation);
        }
        // SAFETY: the caller vouches for the allocations and for untracked pointers.
        let memory = unsafe { Memory::new(allocations) };
        Self { func, grid: launch.grid(), program: [0; 3], values, memory, monitor }
    }

    fn block(&mut self, block: Block, params: Vec<Tile>) -> Result<Vec<Tile>, Error> {
        let block = &self.func[block];
        self.define(&block.params, params);
        for &inst in &block.insts {
            self.inst(inst)?;
        }
        Ok(self.tiles(&block.yields))
    }

    fn define(&mut self, values: &[Value], tiles: impl IntoIterator<Item = Tile>) {
        for (&value, tile) in values.iter().zip(tiles) {
            self.monitor.defined(value, &tile.bits);
            self.values[value] = tile;
        }
    }

    fn tiles(&self, values: &[Value]) -> Vec<Tile> {
        values.iter().map(|&value| self.values[value].clone()).collect()
    }

    fn inst(&mut self, inst: Inst) -> Result<(), Error> {
        let data = &self.func[inst];
        self.monitor.executes(inst).map_err(|why| self.fault(inst, &why))?;
        let results = match data.op {
            Op::For => self.for_loop(data)?,
            Op::While => {
                let mut carried = self.tiles(&data.args);
                while self.block(data.regions[0], carried.clone())?[0].bits[0] != 0 {
                    carried = self.block(data.regions[1], carried)?;
                    self.monitor.repeats(inst).map_err(|why| self.fault(inst, &why))?;
                }
                carried
            }
            Op::If => self.block(data.regions[usize::from(self.values[data.args[0]].bits[0] == 0)], Vec::new())?,
            Op::Reduce { axis } => self.reduce(data, axis),
            Op::Scan { axis, reverse } => self.scan(data, axis, reverse),
            Op::Load(_) | Op::Store(_) | Op::Atomic { .. } => vec![self.access(inst)?],
            Op::Assembly { .. } => return Err(self.fault(inst, "cannot run inline assembly")),
            Op::Print { ref prefix, hex, signed } => {
                let operand = data.args.first().map(|&arg| {
                    let ty = self.func.ty(arg);
                    (ty, Notation::of(ty.elem, hex, signed), &self.values[arg].bits[..])
                });
                // As with `printf`, a closed output does not stop the program.
                let _ = std::io::stdout().write_all(print::lines(self.program, prefix, operand).as_bytes());
                Vec::new()
            }
            Op::Assert { ref message } if self.values[data.args[0]].bits.contains(&0) => {
                let error = self.fault(inst, &format!("failed an assertion: {message}"));
                return Err(Error { instruction: None, ..error });
            }
            Op::Assert { .. } | Op::Barrier | Op::AwaitPriorGrid | Op::StartNextGrid => Vec::new(),
            _ => vec![Tile { wraps: self.wraps(inst), ..self.compute(data) }],
        };
        self.define(&data.results, results);
        Ok(())
    }

    fn for_loop(&mut self, data: &InstData) -> Result<Vec<Tile>, Error> {
        let ty = self.func.ty(data.args[0]).elem;
        let [mut index, end, step] = [0, 1, 2].map(|at| i128::from(ty.signed(self.values[data.args[at]].bits[0])));
        let mut carried = self.tiles(&data.args[3..]);
        while step > 0 && index < end || step < 0 && index > end {
            carried.insert(0, vec![ty.truncate(index as u64)].into());
            carried = self.block(data.regions[0], carried)?;
            index += step;
        }
        Ok(carried)
    }

    fn access(&mut self, inst: Inst) -> Result<Tile, Error> {
        let data = &self.func[inst];
        let elem = self.func.ty(data.args[2]).elem;
        let mut args = self.tiles(&data.args);
        let access = Access {
            inst,
            pointers: &args[0].bits,
            mask: &args[1].bits,
            values: &args[args.len() - 1].bits,
            expected: &args[2].bits,
            wraps: args[0].wraps.as_ref().map(|wraps| &wraps[..]),
        };
        if let Some(mask) = self.monitor.accesses(&access) {
            args[1] = mask.into();
        }
        let bits = self.memory.access(&data.op, elem, &args).map_err(|fault| self.fault(inst, &fault))?;
        Ok(Tile::new(bits, elem == Scalar::Ptr))
    }

    fn fault(&self, inst: Inst, what: &str) -> Error {
        let [x, y, z] = self.program;
        Error::new(self.func, Some(inst), format!("program ({x}, {y}, {z}) {what}"))
    }

    /// Evaluates a pure operation with no region.
    fn compute(&self, data: &InstData) -> Tile {
        let ty = self.func.ty(data.results[0]);
        let arg = |at: usize| &self.values[data.args[at]].bits[..];
        let arg_ty = |at: usize| self.func.ty(data.args[at]);
        let bits = match &data.op {
            Op::Const(bits) => vec![*bits; ty.elements()],
            Op::ProgramId(axis) => vec![self.program[usize::from(*axis)].into()],
            Op::NumPrograms(axis) => vec![self.grid[usize::from(*axis)].into()],
            Op::Iota => (0..ty.elements() as u64).collect(),
            Op::Reshape | Op::MultipleOf(_) | Op::Contiguous(_) => return self.values[data.args[0]].clone(),
            Op::Broadcast => tile::broadcast(arg(0), &arg_ty(0).shape, &ty.shape),
            Op::Permute(order) => tile::permute(arg(0), &arg_ty(0).shape, order),
            Op::Gather { axis } => AxisView::new(&arg_ty(0).shape, *axis).pick(arg(0), arg(1)),
            Op::Histogram => tile::histogram(arg(0), arg(1), ty.elements()),
            Op::Unary(op) => tile::map([arg(0)], |[x]| op.apply(ty.elem, x)),
            Op::Binary(op) => tile::map([arg(0), arg(1)], |[a, b]| op.apply(ty.elem, a, b)),
            Op::Compare(op) => {
                let elem = arg_ty(0).elem;
                tile::map([arg(0), arg(1)], |[a, b]| op.apply(elem, a, b).into())
            }
            Op::Cast(op) => {
                let from = arg_ty(0).elem;
                tile::map([arg(0)], |[x]| op.apply(from, ty.elem, x))
            }
            Op::Select => tile::map([arg(0), arg(1), arg(2)], |[condition, a, b]| if condition != 0 { a } else { b }),
            Op::Fma => tile::map([arg(0), arg(1), arg(2)], |[a, b, c]| smalti_num::fma(ty.elem, a, b, c)),
            Op::Offset { stride } => {
                let elem = arg_ty(1).elem;
                let bytes = |index| elem.signed(index).wrapping_mul((*stride).into());
                tile::map([arg(0), arg(1)], |[pointer, index]| pointer.wrapping_add_signed(bytes(index)))
            }
            Op::Dot(_) => tile::dot([0, 1, 2].map(|at| (arg(at), arg_ty(at)))),
            op => unreachable!("{op:?} has an effect or a region"),
        };
        let untracked = ty.elem == Scalar::Ptr
            && (matches!(data.op, Op::Cast(_)) || data.args.iter().any(|&arg| self.values[arg].untracked));
        Tile::new(bits, untracked)
    }

    /// Runs the region of a reduction or a scan on many lanes at once: each of its scalars holds one element a lane.
    fn combine(&mut self, region: Block, params: impl Iterator<Item = Vec<u64>>) -> Vec<Vec<u64>> {
        let region = &self.func[region];
        for (&param, lanes) in region.params.iter().zip(params) {
            self.values[param] = lanes.into();
        }
        for &inst in &region.insts {
            let data = &self.func[inst];
            self.values[data.results[0]] = self.compute(data);
        }
        let lanes = &self.values[region.params[0]].bits;
        region.yields.iter().map(|&value| tile::map([&self.values[value].bits, lanes], |[x, _]| x)).collect()
    }

    /// Combined pointers may come from any operand, or from outside the region.
    fn combined(&self, data: &InstData, results: Vec<Vec<u64>>) -> Vec<Tile> {
        let tile = |(bits, &value)| Tile::new(bits, self.func.ty(value).elem == Scalar::Ptr);
        results.into_iter().zip(&data.results).map(tile).collect()
    }

    fn reduce(&mut self, data: &InstData, axis: u8) -> Vec<Tile> {
        let view = AxisView::new(&self.func.ty(data.args[0]).shape, axis);
        let mut tiles: Vec<_> = data.args.iter().map(|&arg| view.axis_first(&self.values[arg].bits)).collect();
        let lanes = view.lanes();
        while tiles[0].len() > lanes {
            let half = |tile: &[u64], side: usize| -> Vec<u64> {
                tile.chunks_exact(2 * lanes).flat_map(|pair| &pair[side * lanes..][..lanes]).copied().collect()
            };
            let halves = [0, 1].into_iter().flat_map(|side| tiles.iter().map(move |tile| half(tile, side)));
            let mut next = self.combine(data.regions[0], halves);
            for (next, tile) in next.iter_mut().zip(&tiles) {
                next.extend(tile.chunks_exact(2 * lanes).remainder());
            }
            tiles = next;
        }
        self.combined(data, tiles)
    }

    fn scan(&mut self, data: &InstData, axis: u8, reverse: bool) -> Vec<Tile> {
        let view = AxisView::new(&self.func.ty(data.args[0]).shape, axis);
        let mut tiles: Vec<_> = data.args.iter().map(|&arg| view.axis_first(&self.values[arg].bits)).collect();
        let slice = |step: usize| {
            let position = if reverse { view.size - 1 - step } else { step };
            position * view.lanes()..(position + 1) * view.lanes()
        };
        for step in 1..view.size {
            let params =
                [step - 1, step].into_iter().flat_map(|at| tiles.iter().map(move |tile| tile[slice(at)].to_vec()));
            let next = self.combine(data.regions[0], params);
            for (tile, next) in tiles.iter_mut().zip(next) {
                tile[slice(step)].copy_from_slice(&next);
            }
        }
        self.combined(data, tiles.iter().map(|tile| view.axis_back(tile)).collect())
    }
}
