//! Rebuilds a function in one walk, simplifying each instruction as it goes.
//!
//! Every pure instruction passes through [`Simplifier::emit`], whose operands are already as simple as they get.
//! It tries the rewrite rules, then looks for an equal instruction in scope, and only then places a new one, outside
//! as many loops as its operands allow.

mod algebra;
mod control;
mod shapes;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use smalti_ir::{Block, Func, Inst, Loc, Op, Type, Value, Values};

use crate::edit::for_each_use;
use crate::interval::{ANY_GRID, Interval};

pub fn simplify(old: &Func) -> Func {
    let mut func = Func::new(&old.name);
    func.files = old.files.clone();
    let scopes = vec![Scope { block: func.body, is_loop: false }];
    let mut simplifier = Simplifier {
        old,
        func,
        renamed: SecondaryMap::new(),
        known: SecondaryMap::new(),
        available: FxHashMap::default(),
        scopes,
        loc: Loc::default(),
    };
    for (param, &value) in old.params.iter().zip(&old[old.body].params) {
        let new = simplifier.func.add_param(param.clone(), old.ty(value).clone());
        simplifier.define(value, new, 0);
    }
    simplifier.inline(old.body);
    simplifier.func
}

/// A block of the new function that is still being filled.
struct Scope {
    block: Block,
    is_loop: bool,
}

#[derive(Clone, Copy, Default)]
struct Known {
    /// The position in `scopes` of the block that defines the value.
    depth: usize,
    interval: Interval,
}

struct Simplifier<'a> {
    old: &'a Func,
    func: Func,
    /// The new value for each old one.
    renamed: SecondaryMap<Value, Option<Value>>,
    known: SecondaryMap<Value, Known>,
    /// The pure instructions placed so far. One is in scope while its block is open.
    available: FxHashMap<(Op, Values, Type), (Value, Block)>,
    scopes: Vec<Scope>,
    loc: Loc,
}

impl Simplifier<'_> {
    /// Rebuilds the instructions of an old block in the current scope, and gives what it yields.
    fn inline(&mut self, block: Block) -> Values {
        for &inst in &self.old[block].insts {
            self.inst(inst);
        }
        self.rename(&self.old[block].yields)
    }

    fn rename(&self, old: &[Value]) -> Values {
        old.iter().map(|&value| self.renamed[value].expect("values are defined before their uses")).collect()
    }

    fn bind(&mut self, old: &[Value], new: &[Value]) {
        for (&old, &new) in old.iter().zip(new) {
            self.renamed[old] = Some(new);
        }
    }

    /// Introduces a new value about which nothing is known.
    fn define(&mut self, old: Value, new: Value, depth: usize) {
        self.renamed[old] = Some(new);
        self.known[new] = Known { depth, interval: Interval::full(self.func.ty(new).elem) };
    }

    fn inst(&mut self, inst: Inst) {
        let data = &self.old[inst];
        let args = self.rename(&data.args);
        self.loc = data.loc;
        if data.op.is_pure() && data.regions.is_empty() {
            let value = self.emit(data.op.clone(), &args, self.old.ty(data.results[0]).clone());
            self.bind(&data.results, &[value]);
        } else if let Some(results) = self.resolve(data, &args) {
            self.bind(&data.results, &results);
        } else {
            self.keep(inst, &args);
        }
    }

    /// Rebuilds an instruction that has an effect or regions.
    fn keep(&mut self, inst: Inst, args: &[Value]) {
        let data = &self.old[inst];
        let regions: Vec<Block> = data.regions.iter().map(|&region| self.region(&data.op, args, region)).collect();
        let mut depth = self.scopes.len() - 1;
        if data.op.is_pure() {
            let mut inputs = Values::from(args);
            for_each_use(&self.func, regions[0], &mut |value| inputs.push(value));
            inputs.retain(|input| self.known[*input].depth <= depth);
            depth = self.outermost_home(&inputs);
        }
        let new = self.func.add_inst(data.op.clone(), args, &regions, data.loc);
        self.func[self.scopes[depth].block].insts.push(new);
        for (slot, &result) in data.results.iter().enumerate() {
            let value = self.func.add_result(new, self.old.ty(result).clone());
            self.define(result, value, depth);
            if data.op == Op::If && self.func[regions[0]].yields[slot] == self.func[regions[1]].yields[slot] {
                self.renamed[result] = Some(self.func[regions[0]].yields[slot]);
            }
        }
    }

    fn region(&mut self, op: &Op, args: &[Value], old: Block) -> Block {
        let block = self.func.add_block();
        for &param in &self.old[old].params {
            let new = self.func.add_block_param(block, self.old.ty(param).clone());
            self.define(param, new, self.scopes.len());
        }
        if *op == Op::For {
            let [start, end, step] = [0, 1, 2].map(|at| self.known[args[at]].interval);
            self.known[self.func[block].params[0]].interval = Interval::of_index(start, end, step);
        }
        self.scopes.push(Scope { block, is_loop: matches!(op, Op::For | Op::While) });
        self.func[block].yields = self.inline(old);
        self.scopes.pop();
        block
    }

    /// The simplest value equal to a pure operation with no region.
    fn emit(&mut self, op: Op, args: &[Value], ty: Type) -> Value {
        let rewritten = if op.is_rearrangement() {
            self.rearrange(&op, args[0], &ty)
        } else if let Op::Gather { axis } = op {
            self.gather(axis.into(), args[0], &ty)
        } else if op.is_elementwise() {
            self.fold(&op, args, &ty).or_else(|| self.before_broadcast(&op, args, &ty))
        } else {
            None
        };
        if let Some(value) = rewritten {
            return value;
        }
        let interval = Interval::of(&self.func, &op, args, &ty, ANY_GRID, |value| self.known[value].interval);
        match interval.single() {
            Some(value) if !matches!(op, Op::Const(_)) => self.constant(&ty, value as u64),
            _ => self.place(op, args, ty, interval),
        }
    }

    fn constant(&mut self, ty: &Type, bits: u64) -> Value {
        self.emit(Op::Const(ty.elem.truncate(bits)), &[], ty.clone())
    }

    fn place(&mut self, op: Op, args: &[Value], ty: Type, interval: Interval) -> Value {
        let mut key = (op, Values::from(args), ty);
        if matches!(key.0, Op::Binary(op) if op.is_commutative()) {
            key.1.sort_unstable();
        }
        if let Some(&(value, block)) = self.available.get(&key)
            && self.scopes.get(self.known[value].depth).is_some_and(|scope| scope.block == block)
        {
            return value;
        }
        // A dot stays where it is written: the back ends schedule loops around theirs.
        let depth = if matches!(key.0, Op::Dot(_)) { self.scopes.len() - 1 } else { self.outermost_home(args) };
        let block = self.scopes[depth].block;
        let inst = self.func.add_inst(key.0.clone(), args, &[], self.loc);
        let value = self.func.add_result(inst, key.2.clone());
        self.func[block].insts.push(inst);
        self.known[value] = Known { depth, interval };
        self.available.insert(key, (value, block));
        value
    }

    /// The depth that work on `inputs` can rise to. It leaves loops, and never a branch.
    fn outermost_home(&self, inputs: &[Value]) -> usize {
        let needed = inputs.iter().map(|&input| self.known[input].depth).max().unwrap_or(0);
        (needed..self.scopes.len()).rfind(|&depth| !self.scopes[depth].is_loop).unwrap_or(needed)
    }

    /// The operation and operands that make a new value, unless it is a parameter.
    fn made_by(&self, value: Value) -> Option<(Op, Values)> {
        self.func.producer(value).map(|data| (data.op.clone(), data.args.clone()))
    }
}
