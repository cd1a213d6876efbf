//! Programs of random statements, each of which makes new values from those in scope.

use std::ops::RangeInclusive;

use smalti_ir::{AtomicOp, BinaryOp, CompareOp, MemoryOrder, MemoryScope, Op, Scalar, Shape, Type, Value};

use super::Generator;
use super::exact::{Data, SMALL, accumulator, capacity};
use super::tensor::{Guard, MASKS, Span, Storage, Tensor};

type Statement = fn(&Generator, &mut Scope);

#[derive(Clone, Copy)]
pub struct Recipe {
    integers_only: bool,
    /// Each with its weight. The first starts the program.
    statements: &'static [(usize, Statement)],
}

pub const ANYTHING: Recipe = Recipe {
    integers_only: false,
    statements: &[
        (8, Generator::new_load),
        (2, Generator::new_indices),
        (12, Generator::new_binary),
        (5, Generator::new_unary),
        (7, Generator::new_cast),
        (5, Generator::new_select),
        (12, Generator::new_rearrangement),
        (10, Generator::new_reduction),
        (5, Generator::new_scan),
        (6, Generator::new_dot),
        (3, Generator::new_gather),
        (4, Generator::new_store),
        (6, Generator::new_read_back),
        (4, Generator::new_atomic),
        (8, Generator::new_for),
        (2, Generator::new_while),
        (4, Generator::new_if),
    ],
};

pub const INDICES: Recipe = Recipe {
    integers_only: true,
    statements: &[
        (10, Generator::new_indices),
        (12, Generator::new_binary),
        (24, Generator::new_unary),
        (4, Generator::new_cast),
        (8, Generator::new_select),
        (12, Generator::new_rearrangement),
        (4, Generator::new_gather),
        (3, Generator::new_for),
        (1, Generator::new_while),
        (2, Generator::new_if),
    ],
};

pub const MOVEMENT: Recipe = Recipe {
    integers_only: false,
    statements: &[
        (4, Generator::new_load),
        (1, Generator::new_indices),
        (3, Generator::new_binary),
        (6, Generator::new_rearrangement),
        (16, Generator::new_gather_along),
        (4, Generator::new_join),
        (2, Generator::new_histogram),
        (2, Generator::new_reduction),
        (3, Generator::new_dot),
        (2, Generator::new_for),
    ],
};

pub const MOST_ELEMENTS: u32 = 4096;

/// A scalar from zero up to `most`.
#[derive(Clone, Copy)]
pub struct Counter {
    pub value: Value,
    pub most: u32,
}

#[derive(Clone)]
pub struct Scope {
    pub recipe: Recipe,
    pub data: Vec<Data>,
    pub counters: Vec<Counter>,
    /// Tensors that only this program touches, and a bound on what they hold.
    pub written: Vec<(Tensor, f64)>,
    /// The program's place among all of the grid's.
    pub program: Counter,
    /// How many loops and branches lie around it.
    pub depth: usize,
}

impl Generator {
    pub fn mixed(&self, recipe: Recipe, statements: RangeInclusive<u32>) -> [u32; 3] {
        let grid = self.random.pick(&[[1, 1, 1], [2, 1, 1], [5, 1, 1], [3, 2, 1], [1, 3, 1], [2, 2, 2]]);
        let counters: Vec<_> =
            (0..3).map(|axis| Counter { value: self.program_id(axis), most: grid[usize::from(axis)] - 1 }).collect();
        let value = (0..2).rfold(counters[2].value, |outer, axis| {
            let size = self.value(Op::NumPrograms(axis), &[], Type::scalar(Scalar::I32));
            self.add(self.mul(outer, size), counters[usize::from(axis)].value)
        });
        let program = Counter { value, most: grid.iter().product::<u32>() - 1 };
        let mut scope = Scope { recipe, data: Vec::new(), counters, written: Vec::new(), program, depth: 0 };
        recipe.statements[0].1(self, &mut scope);
        self.statements(&mut scope, statements);
        for data in scope.data.clone().into_iter().rev().take(4) {
            self.store_new(&mut scope, data);
        }
        grid
    }

    pub fn statements(&self, scope: &mut Scope, count: RangeInclusive<u32>) {
        for _ in 0..self.random.within(count) {
            self.random.weighted(scope.recipe.statements)(self, scope);
        }
    }

    pub fn any(&self, scope: &Scope) -> Data {
        self.random.recent(&scope.data).expect("a program starts with a value")
    }

    /// A value with at least one axis.
    pub fn any_tile(&self, scope: &Scope) -> Data {
        let x = self.any(scope);
        if self.ty(x.value).is_scalar() {
            self.operand(scope, &Type::tile(self.elem(x.value), &self.any_shape()))
        } else {
            x
        }
    }

    fn any_size(&self) -> u32 {
        self.random
            .pick(&[1, 2, 4, 8, 8, 16, 16, 16, 32, 32, 32, 64, 64, 128, 256, 1024, 3, 5, 12, 24, 48, 96, 100, 112])
    }

    pub fn any_shape(&self) -> Shape {
        let rank = self.random.pick(&[1, 1, 2, 2, 2, 3]);
        let shapes = std::iter::repeat_with(|| (0..rank).map(|_| self.any_size()).collect::<Shape>());
        shapes.into_iter().find(|shape| shape.iter().product::<u32>() <= MOST_ELEMENTS).expect("the draws never end")
    }

    pub fn any_elem(&self, scope: &Scope) -> Scalar {
        use Scalar::*;
        let all =
            [(2, I8), (1, I16), (5, I32), (2, I64), (1, F8E4M3), (1, F8E5M2), (4, F16), (3, BF16), (8, F32), (1, F64)];
        self.random.weighted(if scope.recipe.integers_only { &all[..4] } else { &all })
    }

    /// A value of this type: one from the scope, a broadcast, or something new.
    pub fn operand(&self, scope: &Scope, ty: &Type) -> Data {
        let fits = |data: &&Data| {
            let shape = self.shape(data.value);
            shape.is_empty() || shape.len() == ty.rank() && shape.iter().zip(&ty.shape).all(|(a, b)| *a == 1 || a == b)
        };
        let x = match self.random.recent(&Vec::from_iter(scope.data.iter().filter(fits).copied())) {
            Some(x) if self.random.percent(60) => x,
            _ if self.random.percent(10) => {
                Data::small(self.given(Scalar::I32, self.random.pick(&[-2.0, 0.0, 1.0, 2.0])))
            }
            _ => {
                let shape: Shape =
                    ty.shape.iter().map(|&size| if self.random.percent(25) { 1 } else { size }).collect();
                match ty.elem {
                    _ if scope.recipe.integers_only => self.index_tile(scope, &shape),
                    Scalar::I1 => self.input(scope, Scalar::I8, &shape),
                    elem => self.input(scope, elem, &shape),
                }
            }
        };
        let x = self.convert(x, ty.elem);
        Data { value: self.broadcast(x.value, &ty.shape), ..x }
    }

    /// Spans for a tile of this shape, and sizes for a tensor that they stay within.
    fn any_window(&self, scope: &Scope, shape: &[u32], unmasked: &[Guard]) -> (Vec<Span>, Vec<u32>) {
        let random = &self.random;
        let moving = random.below(shape.len().max(1));
        let window = shape.iter().enumerate().map(|(axis, &size)| {
            let (mut origin, mut reach) = (self.int(0), size);
            if axis == moving || random.percent(15) {
                let counter = random.recent(&scope.counters).expect("there are program ids");
                (origin, reach) = (self.with_constant(BinaryOp::Mul, counter.value, size), (counter.most + 1) * size);
            }
            let guard = random.pick(random.pick(&[&[Guard::None], MASKS, MASKS, unmasked]));
            if guard == Guard::Between {
                origin = self.with_constant(BinaryOp::Sub, origin, random.pick(&[1, 3, 16]));
            }
            let cut = reach - random.within(0..=size - 1);
            let extent = random.pick(&[reach, cut, cut.next_multiple_of(16)]);
            (Span { origin, size, guard }, if guard == Guard::None { reach } else { extent })
        });
        window.unzip()
    }

    pub fn input(&self, scope: &Scope, elem: Scalar, shape: &[u32]) -> Data {
        let (spans, sizes) = self.any_window(scope, shape, &[Guard::Wrap, Guard::Wrap, Guard::Clamp, Guard::Reversed]);
        let mut storage = self.storage(shape.len(), self.random.percent(60));
        if self.random.percent(30) {
            storage.order = self.random.permutation(shape.len());
        }
        Data::small(self.load(&self.tensor(elem, &sizes, storage), &spans, self.random.pick(&[0.0, 0.0, 1.0, -SMALL])))
    }

    /// A sum of ranges along some of the axes.
    fn index_tile(&self, scope: &Scope, shape: &[u32]) -> Data {
        let random = &self.random;
        let counter = random.pick(&scope.counters).value;
        let mut sum = match random.below(4) {
            0 => self.int(0),
            1 => self.with_constant(BinaryOp::Mul, counter, random.pick(&[1, 4, 16, 64, -32])),
            _ => self.given(Scalar::I32, random.pick(&[0.0, 1.0, 5.0, 16.0, 32.0, 48.0, 96.0, -16.0, -64.0, -3.0])),
        };
        for (axis, &size) in shape.iter().enumerate().filter(|_| random.percent(75)) {
            let range = self.along(self.iota(size), axis, shape.len());
            sum = self.add(
                sum,
                if random.percent(60) { range } else { self.mul(range, self.given_int(random.pick(&[2, 16, 48]))) },
            );
        }
        Data::unbounded(self.broadcast(sum, shape))
    }

    fn new_load(&self, scope: &mut Scope) {
        scope.data.push(self.input(scope, self.any_elem(scope), &self.any_shape()));
    }

    fn new_indices(&self, scope: &mut Scope) {
        scope.data.push(self.index_tile(scope, &self.any_shape()));
    }

    fn new_binary(&self, scope: &mut Scope) {
        let a = self.computable(self.any(scope));
        let b = self.operand(scope, &self.ty(a.value));
        scope.data.push(if self.random.percent(50) { self.arithmetic(a, b) } else { self.arithmetic(b, a) });
    }

    fn new_unary(&self, scope: &mut Scope) {
        scope.data.push(self.unary(self.computable(self.any(scope))));
    }

    fn new_cast(&self, scope: &mut Scope) {
        let to = if self.random.percent(8) { Scalar::I1 } else { self.any_elem(scope) };
        scope.data.push(self.convert(self.any(scope), to));
    }

    fn new_select(&self, scope: &mut Scope) {
        let a = self.any(scope);
        let (b, tested) = (self.operand(scope, &self.ty(a.value)), self.computable(a).value);
        let test = || self.comparison(tested, self.operand(scope, &self.ty(tested)).value);
        let mut condition = test();
        if self.random.percent(30) {
            condition = self.binary(self.random.pick(&[BinaryOp::And, BinaryOp::Or, BinaryOp::Xor]), condition, test());
        }
        scope.data.push(Data::small(condition));
        scope.data.push(Data { value: self.select(condition, a.value, b.value), bound: a.bound.max(b.bound) });
    }

    fn new_rearrangement(&self, scope: &mut Scope) {
        let (random, x) = (&self.random, self.any(scope));
        let mut shape = self.shape(x.value);
        let elements: u32 = shape.iter().product();
        let value = match random.below(3) {
            0 if shape.len() > 1 => self.permute(x.value, &random.permutation(shape.len())),
            1 if shape.len() < 3 => {
                let axis = random.below(shape.len() + 1);
                shape.insert(axis, 1);
                let expanded = self.reshape(x.value, &shape);
                shape[axis] = Some(self.any_size()).filter(|size| size * elements <= MOST_ELEMENTS).unwrap_or(1);
                self.broadcast(expanded, &shape)
            }
            _ => {
                let mut shape = Shape::from_slice(&[elements]);
                for _ in 0..random.below(3) {
                    let divisors: Vec<_> = (1..=shape[0]).filter(|&divisor| shape[0].is_multiple_of(divisor)).collect();
                    let size = random.pick(&divisors);
                    shape[0] /= size;
                    shape.push(size);
                }
                self.reshape(x.value, &shape)
            }
        };
        scope.data.push(Data { value, ..x });
    }

    /// A sum, a maximum or the like along `axis`, as the reduction or scan `op`.
    fn simple_combination(&self, op: Op, x: Data, axis: usize) -> Data {
        use BinaryOp::*;
        let size = f64::from(self.shape(x.value)[axis]);
        let is_float = self.elem(x.value).is_float();
        let binary =
            self.random.pick(if is_float { &[FAdd, FAdd, FMax, FMin] } else { &[Add, Add, Mul, SMax, UMin, Xor] });
        let mut x = if is_float { x } else { Data::unbounded(x.value) };
        if binary == FAdd {
            if size * SMALL > capacity(self.elem(x.value)) {
                x = self.convert(x, Scalar::F32);
            }
            x = self.tame(x, capacity(self.elem(x.value)) / size);
            x.bound *= size;
        }
        Data { value: self.combine(op, &[x.value], |a, b| vec![self.binary(binary, a[0], b[0])])[0], ..x }
    }

    fn new_reduction(&self, scope: &mut Scope) {
        let x = self.computable(self.any_tile(scope));
        let mut shape = self.shape(x.value);
        let axis = self.random.below(shape.len());
        let op = Op::Reduce { axis: axis as u8 };
        if self.random.percent(20) {
            let x = self.convert(x, Scalar::F32);
            let positions = self.broadcast(self.along(self.iota(shape[axis]), axis, shape.len()), &shape);
            let best = self.combine(op, &[x.value, positions], |a, b| {
                let (tie, earlier) =
                    (self.compare(CompareOp::FEq, a[0], b[0]), self.compare(CompareOp::SLt, a[1], b[1]));
                let wins = self.binary(
                    BinaryOp::Or,
                    self.compare(CompareOp::FLt, b[0], a[0]),
                    self.binary(BinaryOp::And, tie, earlier),
                );
                vec![self.select(wins, a[0], b[0]), self.select(wins, a[1], b[1])]
            });
            return scope.data.extend([Data { value: best[0], ..x }, Data::unbounded(best[1])]);
        }
        let reduced = self.simple_combination(op, x, axis);
        scope.data.push(reduced);
        if self.random.percent(40) {
            shape[axis] = 1;
            let spread = Data { value: self.reshape(reduced.value, &shape), ..reduced };
            scope.data.push(self.arithmetic(self.convert(x, self.elem(spread.value)), spread));
        }
    }

    fn new_scan(&self, scope: &mut Scope) {
        let x = self.computable(self.any_tile(scope));
        let axis = self.random.below(self.ty(x.value).rank());
        let op = Op::Scan { axis: axis as u8, reverse: self.random.percent(30) };
        if self.random.percent(65) {
            return scope.data.push(self.simple_combination(op, x, axis));
        }
        // Composing the maps `x * factor + term` does not commute. Odd factors never multiply to zero.
        let terms = self.convert(x, Scalar::I32).value;
        let factors = self.with_constant(BinaryOp::Or, self.operand(scope, &self.ty(terms)).value, 1);
        let maps = self
            .combine(op, &[factors, terms], |a, b| vec![self.mul(a[0], b[0]), self.add(self.mul(a[1], b[0]), b[1])]);
        scope.data.push(Data::unbounded(maps[1]));
    }

    fn new_dot(&self, scope: &mut Scope) {
        let random = &self.random;
        let elems = self.dot_types();
        let size = || random.pick(&[16, 16, 32, 32, 64, 64, 64, 128, 1, 8, 24, 48, 7]);
        let batch = if random.percent(12) { vec![random.within(1..=3)] } else { Vec::new() };
        let [mut m, mut n, mut k] = [size(), size(), size()];
        match self.shape(self.any(scope).value)[..] {
            [rows, columns] if rows.max(columns) <= 128 && random.percent(60) => (m, k) = (rows, columns),
            [rows, columns] if rows.max(columns) <= 128 => (k, n) = (rows, columns),
            _ => {}
        }
        // Tensor cores keep only a dozen bits of a sum of FP8 products.
        let limit = if elems[0].is_fp8() { SMALL } else { 64.0 };
        let operand = |elem, shape: [u32; 2]| {
            self.tame(self.operand(scope, &Type::tile(elem, &[&batch, &shape[..]].concat())), limit)
        };
        let (a, b) = (operand(elems[0], [m, k]), operand(elems[1], [k, n]));
        let acc = random.percent(50).then(|| operand(accumulator(elems[0]), [m, n]).value);
        scope
            .data
            .push(Data { value: self.dot(a.value, b.value, acc), bound: a.bound * b.bound * f64::from(k) + limit });
    }

    /// Pointers into a new vector, at indices taken from a value.
    fn scattered(&self, scope: &Scope, elem: Scalar) -> Value {
        let index = self.convert(self.any(scope), self.random.pick(&[Scalar::I32, Scalar::I32, Scalar::I64])).value;
        let size = self.random.pick(&[5, 16, 48, 256]);
        let tensor = self.tensor(elem, &[2 * size], Storage { order: vec![0], tidy: true, tolerance: 0.0 });
        let op = self.random.pick(&[BinaryOp::SRem, BinaryOp::URem]);
        let middle = self.offset(tensor.base, self.int(size), elem);
        self.offset(middle, self.binary(op, index, self.given(self.elem(index), size.into())), elem)
    }

    fn new_gather(&self, scope: &mut Scope) {
        let elem = self.any_elem(scope);
        let pointers = self.scattered(scope, elem);
        let mask = match self.random.percent(50) {
            true => self.constant(Scalar::I1, &[], 1.0),
            false => self.operand(scope, &self.ty(pointers).with_elem(Scalar::I1)).value,
        };
        let other = self.operand(scope, &self.ty(pointers).with_elem(elem));
        let value = self.elementwise(Op::Load(Default::default()), &[pointers, mask, other.value], elem);
        scope.data.push(Data { value, bound: other.bound.max(SMALL) });
    }

    /// A window on a new tensor of which this program has a slice to itself.
    fn private_window(&self, scope: &Scope, ty: &Type) -> (Tensor, Vec<Span>) {
        let (spans, mut sizes) = self.any_window(scope, &ty.shape, &[Guard::Below, Guard::None, Guard::Reversed]);
        sizes.insert(0, scope.program.most + 1);
        let tensor = self.tensor(ty.elem, &sizes, self.storage(sizes.len(), self.random.percent(60)));
        (tensor.slice(self, scope.program.value), spans)
    }

    pub fn store_new(&self, scope: &mut Scope, x: Data) {
        let x = if self.elem(x.value) == Scalar::I1 { self.convert(x, Scalar::I8) } else { x };
        let (tensor, spans) = self.private_window(scope, &self.ty(x.value));
        self.store(&tensor, &spans, x.value);
        scope.written.push((tensor, x.bound.max(SMALL)));
    }

    fn new_store(&self, scope: &mut Scope) {
        self.store_new(scope, self.any(scope));
    }

    /// Reads what the program stored, through another window, and perhaps writes there again.
    fn new_read_back(&self, scope: &mut Scope) {
        let random = &self.random;
        if scope.written.is_empty() {
            self.new_store(scope);
        }
        let (tensor, bound) = random.pick(&scope.written);
        let tensor = if random.percent(30) { tensor.transposed() } else { tensor };
        let mut room = MOST_ELEMENTS;
        let sizes: Shape = tensor
            .axes
            .iter()
            .map(|axis| {
                let size = random.pick(&[axis.size, axis.size.next_power_of_two()]).min(room);
                room /= size;
                size
            })
            .collect();
        let spans = || {
            let span = |&size| Span {
                origin: self.int(random.pick(&[0, 0, 1])),
                size,
                guard: random.pick(&[Guard::Below, Guard::Reversed]),
            };
            sizes.iter().map(span).collect::<Vec<_>>()
        };
        let loaded = Data { value: self.load(&tensor, &spans(), 0.0), bound };
        scope.data.push(loaded);
        if random.percent(50) {
            let changed = self.convert(self.unary(self.computable(loaded)), tensor.elem);
            self.store(&tensor, &spans(), self.tame(changed, bound).value);
        }
    }

    fn new_atomic(&self, scope: &mut Scope) {
        use AtomicOp::*;
        let random = &self.random;
        let shared = random.percent(50);
        let op = random.pick(
            &[Add, Add, FAdd, FAdd, SMin, UMin, SMax, UMax, And, Or, Xor, Exchange, CompareExchange]
                [..if shared { 11 } else { 13 }],
        );
        let elem = random.pick(match op {
            FAdd if shared || scope.depth > 0 => &[Scalar::F32, Scalar::F64],
            FAdd => &[Scalar::F16, Scalar::BF16, Scalar::F32],
            _ => &[Scalar::I32, Scalar::I32, Scalar::I64],
        });
        let (pointers, mask) = if shared {
            let pointers = self.scattered(scope, elem);
            (pointers, self.operand(scope, &self.ty(pointers).with_elem(Scalar::I1)).value)
        } else {
            let (tensor, spans) = self.private_window(scope, &self.ty(self.any(scope).value).with_elem(elem));
            (self.pointers(&tensor, &spans), self.mask(&tensor, &spans))
        };
        let ty = self.ty(pointers).with_elem(elem);
        let mut args = vec![pointers, mask];
        args.extend((0..=usize::from(op == CompareExchange)).map(|_| self.tame(self.operand(scope, &ty), SMALL).value));
        let order = random.pick(&[MemoryOrder::Relaxed, MemoryOrder::AcquireRelease]);
        let old = self.value(Op::Atomic { op, order, scope: MemoryScope::Device }, &args, ty);
        if !shared {
            scope.data.push(Data { value: old, bound: if op == FAdd { 4096.0 } else { f64::INFINITY } });
        }
    }
}
