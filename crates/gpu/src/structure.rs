//! Who uses each value, what encloses each instruction, and which parts of a kernel a set of instructions needs.

use std::ops::Range;

use cranelift_entity::{EntitySet, SecondaryMap};
use smalti_ir::{BinaryOp, Block, Def, Func, Inst, Op, Value};

/// Longer chains get registers, which bounds both the recomputation and the recursion.
const DEEPEST_FORMULA: u8 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Arg(Inst, usize),
    Yield(Block, usize),
}

pub struct Structure<'a> {
    pub func: &'a Func,
    /// In program order, each before its regions.
    pub insts: Vec<Inst>,
    uses: SecondaryMap<Value, Vec<Use>>,
    block_of: SecondaryMap<Inst, Option<Block>>,
    owner: SecondaryMap<Block, Option<Inst>>,
    span: SecondaryMap<Inst, Range<usize>>,
    /// How deep a tile's expression is, and whether it holds a load, if it is an expression of the coordinates.
    formula: SecondaryMap<Value, Option<(u8, bool)>>,
}

impl<'a> Structure<'a> {
    pub fn of(func: &'a Func) -> Self {
        let mut structure = Self {
            func,
            insts: Vec::new(),
            uses: SecondaryMap::new(),
            block_of: SecondaryMap::new(),
            owner: SecondaryMap::new(),
            span: SecondaryMap::new(),
            formula: SecondaryMap::new(),
        };
        structure.visit(func.body);
        structure
    }

    fn visit(&mut self, block: Block) {
        let func = self.func;
        for &inst in &func[block].insts {
            let (data, start) = (&func[inst], self.insts.len());
            self.insts.push(inst);
            self.block_of[inst] = Some(block);
            data.args.iter().enumerate().for_each(|(position, &arg)| self.uses[arg].push(Use::Arg(inst, position)));
            for &region in &data.regions {
                self.owner[region] = Some(inst);
                self.visit(region);
            }
            self.span[inst] = start..self.insts.len();
            let loads = matches!(data.op, Op::Load(hints) if !hints.volatile);
            if loads
                || data.op.is_elementwise()
                || data.op.is_rearrangement()
                || matches!(data.op, Op::Const(_) | Op::Iota)
            {
                let mut tiles = data.args.iter().filter(|&&arg| !func.ty(arg).is_scalar());
                let formula = tiles.try_fold((0, loads), |(depth, loads), &arg| {
                    self.formula[arg].map(|(below, also)| ((below + 1).max(depth), loads || also))
                });
                self.formula[data.results[0]] = formula.filter(|&(depth, _)| depth <= DEEPEST_FORMULA);
            }
        }
        for (position, &value) in func[block].yields.iter().enumerate() {
            self.uses[value].push(Use::Yield(block, position));
        }
    }

    pub fn uses(&self, value: Value) -> &[Use] {
        &self.uses[value]
    }

    pub fn block_of(&self, inst: Inst) -> Block {
        self.block_of[inst].expect("the instruction is listed")
    }

    /// The instruction whose region `block` is.
    pub fn owner(&self, block: Block) -> Option<Inst> {
        self.owner[block]
    }

    /// The instructions around `inst`, innermost first.
    pub fn ancestors(&self, inst: Inst) -> impl Iterator<Item = Inst> + '_ {
        std::iter::successors(Some(inst), |&inner| self.owner(self.block_of(inner))).skip(1)
    }

    pub fn loops_around(&self, inst: Inst) -> impl Iterator<Item = Inst> + '_ {
        self.ancestors(inst).filter(|&outer| matches!(self.func[outer].op, Op::For | Op::While))
    }

    /// Where `inst` and its regions lie in [`Structure::insts`].
    pub fn span(&self, inst: Inst) -> Range<usize> {
        self.span[inst].clone()
    }

    /// The instruction that has `value` as a result, or as a parameter of one of its regions.
    pub fn definer(&self, value: Value) -> Option<Inst> {
        match self.func.def(value) {
            Def::Result(inst, _) => Some(inst),
            Def::Param(block, _) => self.owner(block),
        }
    }

    pub fn is_defined_inside(&self, value: Value, outer: Inst) -> bool {
        self.definer(value).is_some_and(|inst| self.span(outer).contains(&self.span(inst).start))
    }

    /// Whether one program can run `first` and later `second`.
    pub fn may_precede(&self, first: Inst, second: Inst) -> bool {
        let at = self.span(first).start;
        at < self.span(second).start || self.loops_around(second).any(|outer| self.span(outer).contains(&at))
    }

    /// Whether a tile is a cheap function of its coordinates and of scalars. It then has no layout and no registers:
    /// each user computes the elements that it needs.
    pub fn is_formula(&self, value: Value) -> bool {
        !self.func.ty(value).is_scalar() && matches!(self.formula[value], Some((_, false)))
    }

    /// Whether a thread can compute any element of a tile alone, if need be by loading.
    pub fn is_addressable(&self, value: Value) -> bool {
        self.formula[value].is_some()
    }

    /// Whether a value lives in registers of its own, under a layout.
    pub fn is_placed(&self, value: Value) -> bool {
        let rearranged = self.func.producer(value).is_some_and(|inst| inst.op.is_rearrangement());
        !self.func.ty(value).is_scalar() && !self.is_formula(value) && !rearranged
    }

    /// The factors of a store's mask, if it is the `and` of a formula and a tile in registers, and has no other use.
    pub fn mask_factors(&self, store: Inst) -> Option<MaskFactors> {
        let (func, mask) = (self.func, self.func[store].args[1]);
        let inst = self.definer(mask).filter(|&inst| func[inst].op == Op::Binary(BinaryOp::And))?;
        (matches!(func[store].op, Op::Store(_)) && self.is_placed(mask) && self.uses(mask).len() == 1).then_some(())?;
        let side = func[inst].args.iter().position(|&arg| self.is_formula(arg))?;
        Some(MaskFactors { inst, bounds: func[inst].args[side], data: func[inst].args[1 - side] })
    }

    /// The values that hold carried value number `index` of a loop, or result `index` of an `If`.
    pub fn tied(&self, inst: Inst, index: usize) -> Vec<Value> {
        let (func, data) = (self.func, &self.func[inst]);
        let (first, last) = (&func[data.regions[0]], &func[data.regions[data.regions.len() - 1]]);
        let mut tied = vec![data.results[index], last.yields[index]];
        match data.op {
            Op::For => tied.extend([data.args[index + 3], first.params[index + 1]]),
            Op::While => tied.extend([data.args[index], first.params[index], last.params[index]]),
            _ => tied.push(first.yields[index]),
        }
        tied
    }

    /// The control flow that defines `value`, and the number of that carried value or result.
    pub fn carrier(&self, value: Value) -> Option<(Inst, usize)> {
        let (inst, index) = match self.func.def(value) {
            Def::Result(inst, index) => (inst, index),
            Def::Param(block, index) => {
                let owner = self.owner(block)?;
                (owner, index.checked_sub(usize::from(self.func[owner].op == Op::For))?)
            }
        };
        is_control_flow(&self.func[inst].op).then_some((inst, index))
    }

    /// Everything that `roots` need in order to run. Of a load or store, only the operands that `wanted` gives count.
    pub fn slice(&self, roots: impl IntoIterator<Item = Inst>, wanted: impl Fn(Inst) -> Range<usize>) -> Slice {
        let func = self.func;
        let mut slice = Slice { insts: EntitySet::new(), values: EntitySet::new() };
        let (mut insts, mut values): (Vec<Inst>, Vec<Value>) = (roots.into_iter().collect(), Vec::new());
        loop {
            if let Some(value) = values.pop() {
                if slice.values.insert(value) {
                    values.extend(self.carrier(value).into_iter().flat_map(|(inst, index)| self.tied(inst, index)));
                    insts.extend(self.definer(value));
                }
            } else if let Some(inst) = insts.pop() {
                if slice.insts.insert(inst) {
                    let data = &func[inst];
                    insts.extend(self.owner(self.block_of(inst)));
                    match data.op {
                        Op::Load(_) | Op::Store(_) => values.extend(&data.args[wanted(inst)]),
                        Op::For => values.extend(&data.args[..3]),
                        Op::While => values.extend(&func[data.regions[0]].yields),
                        Op::Reduce { .. } | Op::Scan { .. } => {
                            values.extend(data.args.iter().chain(&func[data.regions[0]].yields))
                        }
                        _ => values.extend(&data.args),
                    }
                }
            } else {
                return slice;
            }
        }
    }
}

pub fn is_control_flow(op: &Op) -> bool {
    matches!(op, Op::For | Op::While | Op::If)
}

#[derive(Clone, Copy, Debug)]
pub struct MaskFactors {
    /// The `and`.
    pub inst: Inst,
    pub bounds: Value,
    pub data: Value,
}

pub struct Slice {
    pub insts: EntitySet<Inst>,
    pub values: EntitySet<Value>,
}
