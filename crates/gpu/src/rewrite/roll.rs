//! Turns the work on tiles that no block could hold in registers into loops over slices of them.
//!
//! Each store or reduction of a huge tile gets a loop of its own, which computes one slice of its operands afresh in
//! each trip, loads included. So code stays short, and what would be spilled is read again from the cache.

use rustc_hash::FxHashMap;
use smalti_ir::launch::Oracle;
use smalti_ir::{BinaryOp, Block, Builder, Func, Inst, Op, Scalar, Type, Value, Values};
use smalti_opt::edit::{clone_block, remove_dead_code};
use smalti_opt::facts::AxisFacts;

use crate::plan::alias::{self, Access};
use crate::structure::Structure;

/// Half of a multiprocessor's registers.
const LARGEST_WHOLE_TILE: usize = 32 * 1024;
const SLICE_ELEMENTS: u32 = 8 * 1024;
/// The warps that a slice is meant for.
pub const SLICE_WARPS: u32 = 16;

/// Slices of `size` along `axis` of a root's operands.
#[derive(Clone, Copy)]
struct Cut {
    root: Inst,
    axis: usize,
    size: u32,
}

/// `None` if nothing was rolled.
pub fn roll_huge_tiles(func: &Func, oracle: &mut Oracle) -> Option<Func> {
    let cuts: Vec<Cut> = func.insts_within(func.body).into_iter().filter_map(|root| cut(func, root)).collect();
    cuts.first()?;
    let (structure, facts) = (Structure::of(func), AxisFacts::of(func));
    let (accesses, mut rolled, mut has_changed) = (alias::accesses(&structure), func.clone(), false);
    // The last go first, so that they can still slice the reductions that they use.
    for cut in cuts.into_iter().rev() {
        let mut loads = Vec::new();
        let Some(insts) = roll(&mut rolled, cut, &mut loads) else { continue };
        if loads.iter().all(|&load| reads_the_same(&structure, &facts, &accesses, oracle, load, cut.root)) {
            let list = &mut rolled[structure.block_of(cut.root)].insts;
            let position = list.iter().position(|&inst| inst == cut.root).expect("it is in its block");
            list.splice(position..=position, insts.iter().copied());
            rolled.set_results(insts[insts.len() - 1], func[cut.root].results.clone());
            has_changed = true;
        }
    }
    remove_dead_code(&mut rolled);
    has_changed.then_some(rolled)
}

fn cut(func: &Func, root: Inst) -> Option<Cut> {
    let data = &func[root];
    let is_huge = |value: Value| func.ty(value).elements() > LARGEST_WHOLE_TILE;
    let ty = func.ty(*data.args.first().filter(|&&arg| is_huge(arg))?);
    let axis = match data.op {
        Op::Store(hints) if !hints.volatile => (0..ty.rank()).rev().max_by_key(|&axis| ty.shape[axis])?,
        Op::Reduce { axis } if !is_huge(data.results[0]) => axis.into(),
        _ => return None,
    };
    let (length, others) = (ty.shape[axis], ty.elements() as u32 / ty.shape[axis]);
    let most = (SLICE_ELEMENTS / others).max(1);
    let size = (most.div_ceil(8)..=most).rev().find(|&size| length.is_multiple_of(size))?;
    Some(Cut { root, axis, size })
}

/// Whether a load gives the same if it is repeated, a slice at a time, where `root` stands.
fn reads_the_same(
    structure: &Structure,
    facts: &AxisFacts,
    accesses: &[Access],
    oracle: &mut Oracle,
    load: Inst,
    root: Inst,
) -> bool {
    let (func, pointer) = (structure.func, structure.func[load].args[0]);
    let Some(read) = accesses.iter().find(|access| access.inst == load) else { return false };
    let ty = func.ty(pointer);
    let is_one_row = (0..ty.rank()).any(|axis| facts.contiguity(pointer, axis) as usize == ty.elements());
    accesses.iter().filter(|write| write.writes).all(|write| {
        let is_between = structure.may_precede(load, write.inst) && structure.may_precede(write.inst, root);
        let is_in_place =
            is_one_row && func[root].args[0] == pointer && structure.block_of(load) == structure.block_of(root);
        let matters = if write.inst == root { !is_in_place } else { is_between };
        !matters || !alias::may_alias(oracle, read, write)
    })
}

/// The instructions that stand for a root; the last has its results. No block lists them yet.
fn roll(func: &mut Func, cut: Cut, loads: &mut Vec<Inst>) -> Option<Vec<Inst>> {
    let data = func[cut.root].clone();
    let [outside, body] = [(); 2].map(|()| func.add_block());
    let (length, index) = (func.ty(data.args[0]).shape[cut.axis], Type::scalar(Scalar::I32));
    let mut builder = Builder::new(func, outside, data.loc);
    let [zero, step, end] = [0, cut.size, length].map(|bound| builder.constant(index.clone(), bound.into()));
    let start = func.add_block_param(body, index);
    let mut slices = |func: &mut Func, block: Block, start: Value| -> Option<Values> {
        let builder = Builder::new(func, block, data.loc);
        let mut slicer = Slicer { builder, start, size: cut.size, slices: FxHashMap::default(), loads };
        data.args.iter().map(|&arg| slicer.slice(arg, cut.axis)).collect()
    };
    let each = slices(func, body, start)?;
    if let Op::Store(_) = data.op {
        Builder::new(func, body, data.loc).inst(data.op.clone(), &each, &[], &[]);
        Builder::new(func, outside, data.loc).inst(Op::For, &[zero, end, step], &[body], &[]);
    } else {
        // Slices are combined element by element, so threads meet only once, at the end.
        let first = slices(func, outside, zero)?;
        let types: Vec<Type> = first.iter().map(|&slice| func.ty(slice).clone()).collect();
        let mut pair: Values = types.iter().map(|ty| func.add_block_param(body, ty.clone())).collect();
        pair.extend(each);
        func[body].yields = combine_tiles(Builder::new(func, body, data.loc), data.regions[0], &pair);
        let region = clone_block(func, data.regions[0], &mut FxHashMap::default());
        let mut builder = Builder::new(func, outside, data.loc);
        let partial = builder.inst(Op::For, &[&[step, end, step], first.as_slice()].concat(), &[body], &types);
        let partial = builder.func[partial].results.clone();
        builder.inst(data.op.clone(), &partial, &[region], &[]);
    }
    Some(std::mem::take(&mut func[outside].insts))
}

/// Applies a reduction's region to whole tiles.
fn combine_tiles(mut builder: Builder, region: Block, tiles: &[Value]) -> Values {
    let (region, shape) = (builder.func[region].clone(), builder.func.ty(tiles[0]).shape.clone());
    let mut map: FxHashMap<Value, Value> = region.params.iter().copied().zip(tiles.iter().copied()).collect();
    let tiles_of = |builder: &mut Builder, map: &FxHashMap<Value, Value>, scalars: &[Value]| -> Values {
        scalars
            .iter()
            .map(|scalar| map.get(scalar).copied().unwrap_or_else(|| builder.broadcast(*scalar, &shape)))
            .collect()
    };
    for &inst in &region.insts {
        let data = builder.func[inst].clone();
        let (args, ty) =
            (tiles_of(&mut builder, &map, &data.args), Type::tile(builder.func.ty(data.results[0]).elem, &shape));
        let is_hint = matches!(data.op, Op::MultipleOf(_) | Op::Contiguous(_));
        map.insert(data.results[0], if is_hint { args[0] } else { builder.value(data.op, &args, ty) });
    }
    tiles_of(&mut builder, &map, &region.yields)
}

struct Slicer<'a, 'b> {
    builder: Builder<'a>,
    start: Value,
    size: u32,
    slices: FxHashMap<(Value, usize), Value>,
    /// The loads that were repeated.
    loads: &'b mut Vec<Inst>,
}

impl Slicer<'_, '_> {
    fn slice(&mut self, value: Value, axis: usize) -> Option<Value> {
        if let Some(&known) = self.slices.get(&(value, axis)) {
            return Some(known);
        }
        let func = &*self.builder.func;
        let smalti_ir::Def::Result(inst, position) = func.def(value) else { return None };
        let (data, whole) = (func[inst].clone(), func.ty(value).clone());
        let from = data.args.first().map(|&arg| func.ty(arg).shape.clone()).unwrap_or_default();
        let inside = |shape: &[u32], axis: usize| shape[axis + 1..].iter().product::<u32>();
        // The operands' axis that becomes this one, if they have it.
        let source = match &data.op {
            Op::Const(_) | Op::Iota => None,
            Op::Broadcast => from.get(axis).is_some_and(|&size| size > 1).then_some(axis),
            Op::Permute(order) => Some(order[axis].into()),
            Op::Reshape => Some(
                (0..from.len())
                    .find(|&a| (from[a], inside(&from, a)) == (whole.shape[axis], inside(&whole.shape, axis)))?,
            ),
            &Op::Reduce { axis: gone } => Some(axis + usize::from(axis >= gone.into())),
            Op::Load(hints) if !hints.volatile => {
                self.loads.push(inst);
                Some(axis)
            }
            op => Some(op.is_elementwise().then_some(axis)?),
        };
        let mut args = data.args.clone();
        for arg in args.iter_mut().filter(|_| source.is_some()) {
            *arg = stacker::maybe_grow(64 << 10, 1 << 20, || self.slice(*arg, source?))?;
        }
        let mut ty = whole;
        ty.shape[axis] = self.size;
        self.builder.loc = data.loc;
        let slice = match data.op {
            Op::Iota => {
                let (within, start) =
                    (self.builder.value(Op::Iota, &[], ty), self.builder.broadcast(self.start, &[self.size]));
                self.builder.binary(BinaryOp::Add, start, within)
            }
            // A promise about runs need not hold for the part of one that a slice starts with.
            Op::MultipleOf(_) | Op::Contiguous(_) => args[0],
            op => {
                let func = &mut *self.builder.func;
                let regions: Vec<Block> =
                    data.regions.iter().map(|&region| clone_block(func, region, &mut FxHashMap::default())).collect();
                let types: Vec<Type> = data.results.iter().map(|&result| ty.with_elem(func.ty(result).elem)).collect();
                let copy = self.builder.inst(op, &args, &regions, &types);
                self.builder.func[copy].results[position]
            }
        };
        self.slices.insert((value, axis), slice);
        Some(slice)
    }
}
