//! A terse way to write IR, with implicit broadcasting.

use std::cell::{Cell, RefCell};

use smalti_ir::BinaryOp::*;
use smalti_ir::Scalar::*;
use smalti_ir::{
    BinaryOp, Block, Builder, CastOp, CompareOp, DotPrecision, Func, Loc, MemoryHints, Op, Param, Scalar, Type, Value,
};

pub struct Kernel {
    func: RefCell<Func>,
    block: Cell<Block>,
}

impl Kernel {
    pub fn new<const N: usize>(params: [Scalar; N]) -> (Self, [Value; N]) {
        let func = Func::new("test");
        let kernel = Self { block: Cell::new(func.body), func: RefCell::new(func) };
        let params = params.map(|elem| kernel.param(elem));
        (kernel, params)
    }

    pub fn param(&self, elem: Scalar) -> Value {
        let mut func = self.func.borrow_mut();
        let name = format!("p{}", func.params.len());
        func.add_param(Param { name, divisor: 1 }, Type::scalar(elem))
    }

    pub fn finish(self) -> Func {
        self.func.into_inner()
    }

    pub fn ty(&self, value: Value) -> Type {
        self.func.borrow().ty(value).clone()
    }

    pub fn inst(&self, op: Op, args: &[Value], regions: &[Block], results: &[Type]) -> Vec<Value> {
        let mut func = self.func.borrow_mut();
        let inst = Builder::new(&mut func, self.block.get(), Loc::default()).inst(op, args, regions, results);
        func[inst].results.to_vec()
    }

    pub fn value(&self, op: Op, args: &[Value], elem: Scalar, shape: &[u32]) -> Value {
        self.inst(op, args, &[], &[Type::tile(elem, shape)])[0]
    }

    pub fn constant(&self, elem: Scalar, value: f64) -> Value {
        self.value(Op::Const(elem.from_f64(value)), &[], elem, &[])
    }

    pub fn int(&self, value: impl Into<f64>) -> Value {
        self.constant(I32, value.into())
    }

    pub fn id(&self, axis: u8) -> Value {
        self.value(Op::ProgramId(axis), &[], I32, &[])
    }

    pub fn iota(&self, size: u32) -> Value {
        self.value(Op::Iota, &[], I32, &[size])
    }

    pub fn reshape(&self, x: Value, shape: &[u32]) -> Value {
        self.value(Op::Reshape, &[x], self.ty(x).elem, shape)
    }

    pub fn column(&self, x: Value) -> Value {
        self.reshape(x, &[self.ty(x).shape[0], 1])
    }

    pub fn row(&self, x: Value) -> Value {
        self.reshape(x, &[1, self.ty(x).shape[0]])
    }

    pub fn broadcast(&self, x: Value, shape: &[u32]) -> Value {
        let ty = self.ty(x);
        let constant = self.func.borrow().constant(x);
        match constant {
            _ if *ty.shape == *shape => x,
            Some(bits) => self.value(Op::Const(bits), &[], ty.elem, shape),
            None => self.value(Op::Broadcast, &[x], ty.elem, shape),
        }
    }

    /// An operation on operands broadcast to one shape, with a result of that shape if `elem` is given.
    pub fn spread(&self, op: Op, args: &[Value], elem: Option<Scalar>) -> Vec<Value> {
        let shapes: Vec<_> = args.iter().map(|&arg| self.ty(arg).shape).collect();
        let size = |axis| shapes.iter().filter_map(|shape| shape.get(axis).copied()).max();
        let shape: Vec<_> = (0..).map_while(size).collect();
        let args: Vec<_> = args.iter().map(|&arg| self.broadcast(arg, &shape)).collect();
        self.inst(op, &args, &[], elem.map(|elem| Type::tile(elem, &shape)).as_slice())
    }

    pub fn map(&self, op: Op, args: &[Value]) -> Value {
        self.spread(op, args, Some(self.ty(args[args.len() - 1]).elem))[0]
    }

    pub fn binary(&self, op: BinaryOp, a: Value, b: Value) -> Value {
        self.map(Op::Binary(op), &[a, b])
    }

    pub fn add(&self, a: Value, b: Value) -> Value {
        self.binary(if self.ty(a).elem.is_float() { FAdd } else { Add }, a, b)
    }

    pub fn mul(&self, a: Value, b: Value) -> Value {
        self.binary(if self.ty(a).elem.is_float() { FMul } else { Mul }, a, b)
    }

    pub fn compare(&self, op: CompareOp, a: Value, b: Value) -> Value {
        self.spread(Op::Compare(op), &[a, b], Some(I1))[0]
    }

    pub fn less(&self, a: Value, b: Value) -> Value {
        self.compare(CompareOp::SLt, a, b)
    }

    pub fn cast(&self, op: CastOp, x: Value, to: Scalar) -> Value {
        self.spread(Op::Cast(op), &[x], Some(to))[0]
    }

    pub fn offset(&self, base: Value, elem: Scalar, index: Value) -> Value {
        self.spread(Op::Offset { stride: elem.bytes() }, &[base, index], Some(Ptr))[0]
    }

    pub fn always(&self) -> Value {
        self.constant(I1, 1.0)
    }

    pub fn load_or(&self, base: Value, index: Value, mask: Value, other: Value) -> Value {
        self.map(Op::Load(MemoryHints::default()), &[self.offset(base, self.ty(other).elem, index), mask, other])
    }

    pub fn load(&self, elem: Scalar, base: Value, index: Value, mask: Value) -> Value {
        self.load_or(base, index, mask, self.constant(elem, 0.0))
    }

    pub fn store(&self, base: Value, index: Value, mask: Value, value: Value) {
        let pointer = self.offset(base, self.ty(value).elem, index);
        self.spread(Op::Store(MemoryHints::default()), &[pointer, mask, value], None);
    }

    pub fn dot(&self, a: Value, b: Value, acc: Value) -> Value {
        self.inst(Op::Dot(DotPrecision::Ieee), &[a, b, acc], &[], &[self.ty(acc)])[0]
    }

    pub fn region(&self, params: &[Type], body: impl FnOnce(&[Value]) -> Vec<Value>) -> Block {
        let block = self.func.borrow_mut().add_block();
        let params: Vec<_> =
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

    /// A reduction or a scan.
    pub fn combine(&self, op: Op, args: &[Value], body: impl FnOnce(&[Value]) -> Vec<Value>) -> Vec<Value> {
        let mut results = self.types(args);
        let params: Vec<_> = results.iter().chain(&results).map(|ty| Type::scalar(ty.elem)).collect();
        if let Op::Reduce { axis } = op {
            results.iter_mut().for_each(|ty| _ = ty.shape.remove(axis.into()));
        }
        self.inst(op, args, &[self.region(&params, body)], &results)
    }

    pub fn reduce(&self, op: BinaryOp, x: Value, axis: u8) -> Value {
        self.combine(Op::Reduce { axis }, &[x], |p| vec![self.binary(op, p[0], p[1])])[0]
    }

    pub fn repeat(
        &self,
        range: [Value; 3],
        init: &[Value],
        body: impl FnOnce(Value, &[Value]) -> Vec<Value>,
    ) -> Vec<Value> {
        let region = self.region(&self.types(&[&range[..1], init].concat()), |params| body(params[0], &params[1..]));
        self.inst(Op::For, &[&range, init].concat(), &[region], &self.types(init))
    }
}
