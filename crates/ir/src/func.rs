//! A kernel: its values, instructions and blocks, and the handles that name them.

use std::ops::{Index, IndexMut};

use cranelift_entity::{PrimaryMap, entity_impl};
use smallvec::SmallVec;

use crate::{Op, Type};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);
entity_impl!(Value, "%");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Inst(u32);
entity_impl!(Inst, "inst");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Block(u32);
entity_impl!(Block, "block");

pub type Values = SmallVec<[Value; 4]>;

/// A place in the user's source. Lines and columns count from 1; line 0 means unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Loc {
    /// An index into [`Func::files`].
    pub file: u32,
    pub line: u32,
    pub column: u32,
}

/// Where a value comes from, and its position among that instruction's results or that block's parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Def {
    Result(Inst, usize),
    Param(Block, usize),
}

#[derive(Clone, Debug)]
pub struct InstData {
    pub op: Op,
    pub args: Values,
    pub results: Values,
    pub regions: SmallVec<[Block; 2]>,
    pub loc: Loc,
}

#[derive(Clone, Debug, Default)]
pub struct BlockData {
    pub params: Values,
    pub insts: Vec<Inst>,
    pub yields: Values,
}

/// What is known about a run-time argument, which is always a scalar.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Param {
    pub name: String,
    /// A power of two that divides the integer, or the pointer's address.
    pub divisor: u32,
}

/// A kernel, with every call inlined.
///
/// Instructions that no block lists are garbage: passes drop an instruction by unlisting it.
#[derive(Clone, Debug)]
pub struct Func {
    pub name: String,
    /// One for each parameter of [`Func::body`].
    pub params: Vec<Param>,
    pub files: Vec<String>,
    pub body: Block,
    values: PrimaryMap<Value, (Type, Def)>,
    insts: PrimaryMap<Inst, InstData>,
    blocks: PrimaryMap<Block, BlockData>,
}

impl Func {
    pub fn new(name: impl Into<String>) -> Self {
        let mut blocks = PrimaryMap::new();
        let body = blocks.push(BlockData::default());
        let (values, insts) = (PrimaryMap::new(), PrimaryMap::new());
        Self { name: name.into(), params: Vec::new(), files: Vec::new(), body, values, insts, blocks }
    }

    pub fn add_param(&mut self, param: Param, ty: Type) -> Value {
        self.params.push(param);
        self.add_block_param(self.body, ty)
    }

    pub fn add_block(&mut self) -> Block {
        self.blocks.push(BlockData::default())
    }

    pub fn add_block_param(&mut self, block: Block, ty: Type) -> Value {
        let value = self.values.push((ty, Def::Param(block, self[block].params.len())));
        self[block].params.push(value);
        value
    }

    /// Makes an instruction with no results, which no block lists yet.
    pub fn add_inst(&mut self, op: Op, args: &[Value], regions: &[Block], loc: Loc) -> Inst {
        self.insts.push(InstData { op, args: args.into(), results: Values::new(), regions: regions.into(), loc })
    }

    pub fn add_result(&mut self, inst: Inst, ty: Type) -> Value {
        let value = self.values.push((ty, Def::Result(inst, self[inst].results.len())));
        self[inst].results.push(value);
        value
    }

    /// Makes `results` the results of `inst`, wherever they were defined before.
    pub fn set_results(&mut self, inst: Inst, results: Values) {
        for (position, &value) in results.iter().enumerate() {
            self.values[value].1 = Def::Result(inst, position);
        }
        self[inst].results = results;
    }

    /// Makes `params` the parameters of `block`, wherever they were defined before.
    pub fn set_params(&mut self, block: Block, params: Values) {
        for (position, &value) in params.iter().enumerate() {
            self.values[value].1 = Def::Param(block, position);
        }
        self[block].params = params;
    }

    pub fn ty(&self, value: Value) -> &Type {
        &self.values[value].0
    }

    pub fn def(&self, value: Value) -> Def {
        self.values[value].1
    }

    /// The instruction that computes `value`, unless it is a block's parameter.
    pub fn producer(&self, value: Value) -> Option<&InstData> {
        match self.def(value) {
            Def::Result(inst, _) => Some(&self[inst]),
            Def::Param(..) => None,
        }
    }

    /// The bit pattern of every element of `value`, if it is a constant.
    pub fn constant(&self, value: Value) -> Option<u64> {
        match self.producer(value)?.op {
            Op::Const(bits) => Some(bits),
            _ => None,
        }
    }

    /// The position of `value` among the kernel's run-time arguments, if it is one.
    pub fn param_index(&self, value: Value) -> Option<usize> {
        match self.def(value) {
            Def::Param(block, index) if block == self.body => Some(index),
            _ => None,
        }
    }

    /// The instructions of `block` and of all regions inside it, each before its own regions.
    pub fn insts_within(&self, block: Block) -> Vec<Inst> {
        fn collect(func: &Func, block: Block, into: &mut Vec<Inst>) {
            for &inst in &func[block].insts {
                into.push(inst);
                for &region in &func[inst].regions {
                    collect(func, region, into);
                }
            }
        }
        let mut insts = Vec::new();
        collect(self, block, &mut insts);
        insts
    }
}

impl Index<Inst> for Func {
    type Output = InstData;
    fn index(&self, inst: Inst) -> &InstData {
        &self.insts[inst]
    }
}

impl IndexMut<Inst> for Func {
    fn index_mut(&mut self, inst: Inst) -> &mut InstData {
        &mut self.insts[inst]
    }
}

impl Index<Block> for Func {
    type Output = BlockData;
    fn index(&self, block: Block) -> &BlockData {
        &self.blocks[block]
    }
}

impl IndexMut<Block> for Func {
    fn index_mut(&mut self, block: Block) -> &mut BlockData {
        &mut self.blocks[block]
    }
}
