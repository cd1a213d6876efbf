//! Building instructions, with operands broadcast as in NumPy.

use std::cell::{Cell, RefCell};

use smalti_ir::{
    BinaryOp, Block, Builder, CastOp, CompareOp, Func, Loc, Op, Param, Scalar, Shape, Type, Value, Values,
};

use crate::Program;
use crate::program::{Argument, Array};
use crate::random::Random;

/// It builds through `&self`, so that its calls nest as the expressions that they make do.
pub struct Generator {
    pub random: Random,
    func: RefCell<Func>,
    block: Cell<Block>,
    arguments: RefCell<Vec<Argument>>,
    /// Each instruction gets a line of its own, for faults to point at.
    line: Cell<u32>,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        let mut func = Func::new(format!("seed_{seed}"));
        func.files.push("generated".into());
        let block = Cell::new(func.body);
        Self { random: Random::new(seed), func: func.into(), block, arguments: RefCell::default(), line: Cell::new(0) }
    }

    pub fn finish(self, seed: u64, grid: [u32; 3]) -> Program {
        Program { seed, func: self.func.into_inner(), grid, arguments: self.arguments.into_inner() }
    }

    pub fn ty(&self, value: Value) -> Type {
        self.func.borrow().ty(value).clone()
    }

    pub fn elem(&self, value: Value) -> Scalar {
        self.ty(value).elem
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.ty(value).shape
    }

    pub fn inst(&self, op: Op, args: &[Value], regions: &[Block], results: &[Type]) -> Values {
        self.line.set(self.line.get() + 1);
        let func = &mut *self.func.borrow_mut();
        let loc = Loc { file: 0, line: self.line.get(), column: 1 };
        let inst = Builder::new(func, self.block.get(), loc).inst(op, args, regions, results);
        func[inst].results.clone()
    }

    pub fn value(&self, op: Op, args: &[Value], ty: Type) -> Value {
        self.inst(op, args, &[], &[ty])[0]
    }

    /// A block whose instructions `body` makes from its parameters, and which yields what `body` returns.
    pub fn region(&self, params: &[Type], body: impl FnOnce(&[Value]) -> Vec<Value>) -> Block {
        let block = self.func.borrow_mut().add_block();
        let params: Values =
            params.iter().map(|ty| self.func.borrow_mut().add_block_param(block, ty.clone())).collect();
        let outer = self.block.replace(block);
        let yields = body(&params);
        self.func.borrow_mut()[block].yields = yields.into();
        self.block.set(outer);
        block
    }

    pub fn types(&self, values: &[Value]) -> Vec<Type> {
        values.iter().map(|&value| self.ty(value)).collect()
    }

    pub fn for_loop(
        &self,
        bounds: [Value; 3],
        init: &[Value],
        body: impl FnOnce(Value, &[Value]) -> Vec<Value>,
    ) -> Values {
        let params = self.types(&[&bounds[..1], init].concat());
        let region = self.region(&params, |params| body(params[0], &params[1..]));
        self.inst(Op::For, &[&bounds, init].concat(), &[region], &params[1..])
    }

    fn argument(&self, prefix: &str, elem: Scalar, aligned: bool, argument: Argument) -> Value {
        let mut arguments = self.arguments.borrow_mut();
        let param = Param { name: format!("{prefix}{}", arguments.len()), divisor: if aligned { 16 } else { 1 } };
        arguments.push(argument);
        self.func.borrow_mut().add_param(param, Type::scalar(elem))
    }

    pub fn array(&self, array: Array) -> Value {
        let aligned = (array.misalignment * array.elem.bytes()).is_multiple_of(16);
        self.argument("p", Scalar::Ptr, aligned, Argument::Array(array))
    }

    /// A scalar that is known when compiling or, more often, is an argument that a launch would specialise.
    pub fn given(&self, elem: Scalar, value: f64) -> Value {
        if self.random.percent(if value == 1.0 { 95 } else { 25 }) {
            return self.constant(elem, &[], value);
        }
        self.argument("n", elem, elem.is_int() && value % 16.0 == 0.0, Argument::Scalar(elem.from_f64(value)))
    }

    pub fn given_int(&self, value: u32) -> Value {
        self.given(Scalar::I32, value.into())
    }

    pub fn constant(&self, elem: Scalar, shape: &[u32], value: f64) -> Value {
        self.value(Op::Const(elem.from_f64(value)), &[], Type::tile(elem, shape))
    }

    pub fn int(&self, value: u32) -> Value {
        self.constant(Scalar::I32, &[], value.into())
    }

    pub fn program_id(&self, axis: u8) -> Value {
        self.value(Op::ProgramId(axis), &[], Type::scalar(Scalar::I32))
    }

    pub fn iota(&self, size: u32) -> Value {
        self.value(Op::Iota, &[], Type::tile(Scalar::I32, &[size]))
    }

    fn rearrange(&self, op: Op, x: Value, shape: &[u32]) -> Value {
        if *self.shape(x) == *shape { x } else { self.value(op, &[x], Type::tile(self.elem(x), shape)) }
    }

    pub fn broadcast(&self, x: Value, shape: &[u32]) -> Value {
        self.rearrange(Op::Broadcast, x, shape)
    }

    pub fn reshape(&self, x: Value, shape: &[u32]) -> Value {
        self.rearrange(Op::Reshape, x, shape)
    }

    pub fn permute(&self, x: Value, order: &[usize]) -> Value {
        let shape: Shape = order.iter().map(|&axis| self.shape(x)[axis]).collect();
        self.value(Op::Permute(order.iter().map(|&axis| axis as u8).collect()), &[x], Type::tile(self.elem(x), &shape))
    }

    /// Lays a vector along one axis of a tile of this rank.
    pub fn along(&self, vector: Value, axis: usize, rank: usize) -> Value {
        let mut shape = vec![1; rank];
        shape[axis] = self.shape(vector)[0];
        self.reshape(vector, &shape)
    }

    /// An elementwise operation on scalars and tiles of one rank.
    pub fn elementwise(&self, op: Op, args: &[Value], elem: Scalar) -> Value {
        let mut shape = Shape::new();
        for other in args.iter().map(|&arg| self.shape(arg)) {
            shape.resize(shape.len().max(other.len()), 1);
            shape.iter_mut().zip(other).for_each(|(size, other)| *size = other.max(*size));
        }
        let args: Values = args.iter().map(|&arg| self.broadcast(arg, &shape)).collect();
        self.value(op, &args, Type { elem, shape })
    }

    pub fn binary(&self, op: BinaryOp, a: Value, b: Value) -> Value {
        self.elementwise(Op::Binary(op), &[a, b], self.elem(a))
    }

    pub fn with_constant(&self, op: BinaryOp, x: Value, constant: impl Into<f64>) -> Value {
        self.binary(op, x, self.constant(self.elem(x), &[], constant.into()))
    }

    pub fn add(&self, a: Value, b: Value) -> Value {
        self.binary(if self.elem(a).is_float() { BinaryOp::FAdd } else { BinaryOp::Add }, a, b)
    }

    pub fn mul(&self, a: Value, b: Value) -> Value {
        self.binary(if self.elem(a).is_float() { BinaryOp::FMul } else { BinaryOp::Mul }, a, b)
    }

    pub fn compare(&self, op: CompareOp, a: Value, b: Value) -> Value {
        self.elementwise(Op::Compare(op), &[a, b], Scalar::I1)
    }

    pub fn select(&self, condition: Value, a: Value, b: Value) -> Value {
        self.elementwise(Op::Select, &[condition, a, b], self.elem(a))
    }

    pub fn cast(&self, op: CastOp, x: Value, to: Scalar) -> Value {
        if self.elem(x) == to { x } else { self.elementwise(Op::Cast(op), &[x], to) }
    }

    pub fn offset(&self, pointer: Value, index: Value, elem: Scalar) -> Value {
        self.elementwise(Op::Offset { stride: elem.bytes() }, &[pointer, index], Scalar::Ptr)
    }

    /// A reduction or a scan, whose region `combine` makes from the `a`s and the `b`s.
    pub fn combine(&self, op: Op, args: &[Value], combine: impl FnOnce(&[Value], &[Value]) -> Vec<Value>) -> Values {
        let mut results = self.types(args);
        if let Op::Reduce { axis } = op {
            results.iter_mut().for_each(|ty| _ = ty.shape.remove(axis.into()));
        }
        let scalars: Vec<_> = args.iter().chain(args).map(|&arg| Type::scalar(self.elem(arg))).collect();
        let region = self.region(&scalars, |params| combine(&params[..args.len()], &params[args.len()..]));
        self.inst(op, args, &[region], &results)
    }

    pub fn reduce(&self, op: BinaryOp, x: Value, axis: u8) -> Value {
        self.combine(Op::Reduce { axis }, &[x], |a, b| vec![self.binary(op, a[0], b[0])])[0]
    }
}
