//! Seeded random programs on integers, whose results depend on no order of summation.
//! `SMALTI_TEST_SEEDS=500` tries more of them.

use fastrand::Rng;
use smalti_ir::BinaryOp::*;
use smalti_ir::Scalar::*;
use smalti_ir::{CastOp, CompareOp, Op, Scalar, Value};

use crate::build::Kernel;
use crate::harness::{Argument, array, check_on, int, machines};

/// Of each array. Addresses stay below it: a tile has at most 40 * 40 elements, with strides of at most 2.
const LENGTH: u32 = 4096;
const ELEMS: [Scalar; 4] = [I32, I8, I64, I16];

struct Generator<'a> {
    k: &'a Kernel,
    random: Rng,
    sizes: [u32; 2],
    arrays: [Value; 4],
    /// Run-time scalars: a stride of 1 or 2, and a limit from 1 to 40.
    stride: Value,
    limit: Value,
    /// I32 tiles whose two axes have either size.
    tiles: Vec<Value>,
}

impl Generator<'_> {
    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())]
    }

    fn shape(&self, tile: Value) -> [u32; 2] {
        self.k.ty(tile).shape[..].try_into().unwrap()
    }

    fn tile(&mut self, shape: [u32; 2]) -> Value {
        let fitting: Vec<_> = self.tiles.iter().copied().filter(|&tile| self.shape(tile) == shape).collect();
        if fitting.is_empty() { self.load(shape) } else { self.pick(&fitting[fitting.len().saturating_sub(4)..]) }
    }

    fn axes(&self, [rows, columns]: [u32; 2]) -> [Value; 2] {
        [self.k.column(self.k.iota(rows)), self.k.row(self.k.iota(columns))]
    }

    /// Indices for a load, or distinct ones for a store.
    fn indices(&mut self, shape: [u32; 2], distinct: bool) -> Value {
        let (k, minor) = (self.k, usize::from(self.random.u8(..3) > 0));
        let (axes, shift) = (self.axes(shape), k.int(self.random.u8(..20)));
        let inner = k.add(axes[minor], shift);
        let inner = match self.random.u8(..if distinct { 5 } else { 11 }) {
            0 => k.mul(axes[minor], self.stride),
            1 => k.binary(Sub, k.int(50), axes[minor]),
            5 => k.binary(SRem, inner, self.limit),
            6 => k.add(k.mul(k.binary(SDiv, inner, self.limit), k.int(3)), k.binary(URem, inner, self.limit)),
            7 => k.binary(self.pick(&[SMin, SMax]), inner, self.limit),
            8 => k.map(Op::Select, &[k.less(inner, self.limit), inner, k.int(0)]),
            9 => k.binary(And, self.tile(shape), k.int(63)),
            _ => inner,
        };
        let index = k.add(k.mul(axes[1 - minor], k.int(83)), inner);
        if self.random.bool() { k.cast(CastOp::SignExtend, index, I64) } else { index }
    }

    fn mask(&mut self, shape: [u32; 2]) -> Value {
        let (k, axes) = (self.k, self.axes(shape));
        let (axis, order) = (self.pick(&axes), self.pick(&[CompareOp::SLt, CompareOp::SLe, CompareOp::ULt]));
        match self.random.u8(..8) {
            0 | 1 => k.compare(order, axis, self.limit),
            2 => k.compare(order, k.binary(Sub, self.limit, k.int(9)), axis),
            3 => k.compare(order, axes[1], axes[0]),
            4 => k.less(self.tile(shape), k.int(0)),
            5 | 6 => k.binary(self.pick(&[And, And, Or]), self.mask(shape), self.mask(shape)),
            _ => k.always(),
        }
    }

    fn convert(&self, x: Value, to: Scalar) -> Value {
        let from = self.k.ty(x).elem;
        if from == to { x } else { self.k.cast(if to < from { CastOp::Truncate } else { CastOp::SignExtend }, x, to) }
    }

    fn load(&mut self, shape: [u32; 2]) -> Value {
        let which = self.random.usize(..4);
        let other = if self.random.u8(..4) == 0 { self.tile(shape) } else { self.k.int(-7) };
        let (index, mask) = (self.indices(shape, false), self.mask(shape));
        self.convert(self.k.load_or(self.arrays[which], index, mask, self.convert(other, ELEMS[which])), I32)
    }

    /// A tile like `like`, picked from one that may have another size along `axis`.
    fn gather(&mut self, like: Value, axis: usize) -> Value {
        let (k, shape) = (self.k, self.shape(like));
        let mut from = shape;
        from[axis] = self.pick(&[shape[axis], shape[axis], 40]);
        let source = if from == shape { like } else { self.load(from) };
        let (own, last) = (self.axes(shape)[axis], k.int(from[axis] - 1));
        let index = match self.random.u8(..7) {
            0 | 1 => k.binary(Xor, own, k.int(self.pick(&[1, 4, 7, 16]))),
            2 => k.binary(Sub, last, own),
            3 => k.binary(self.pick(&[Shl, LShr]), own, k.int(1)),
            4 => self.limit,
            5 => self.axes(shape)[1 - axis],
            _ => k.binary(And, self.tile(shape), k.int(63)),
        };
        let (index, elem) = (k.broadcast(k.binary(UMin, index, last), &shape), self.pick(&ELEMS));
        self.convert(k.value(Op::Gather { axis: axis as u8 }, &[self.convert(source, elem), index], elem, &shape), I32)
    }

    /// Some statements in a region, and then tiles like `carried`.
    fn body(&mut self, carried: &[Value], depth: u32) -> Vec<Value> {
        let outer = self.tiles.len();
        self.tiles.extend(carried);
        (0..self.random.u8(..5)).for_each(|_| self.statement(depth + 1));
        let next = carried.iter().map(|&tile| self.tile(self.shape(tile))).collect();
        self.tiles.truncate(outer);
        next
    }

    fn statement(&mut self, depth: u32) {
        let (k, [rows, columns]) = (self.k, self.sizes);
        let shape = self.pick(&[[rows, columns], [rows, columns], [columns, rows]]);
        let (x, y, axis) = (self.tile(shape), self.tile(shape), self.random.u8(..2));
        let result = match self.random.u8(..if depth < 2 { 20 } else { 17 }) {
            13..=15 => self.gather(x, axis.into()),
            16 => {
                // Joins the two, and picks from the pairs.
                let [rows, columns] = shape;
                let [x, y] = [x, y].map(|tile| k.reshape(tile, &[rows, columns, 1]));
                let is_first = k.less(k.reshape(k.iota(2), &[1, 1, 2]), k.int(1));
                let zipped = k.reshape(k.map(Op::Select, &[is_first, x, y]), &[rows * 2, columns]);
                let side = k.broadcast(k.int(axis), &[rows, columns, 1]);
                let pairs = k.reshape(k.add(zipped, k.int(1)), &[rows, columns, 2]);
                k.reshape(k.value(Op::Gather { axis: 2 }, &[pairs, side], I32, &[rows, columns, 1]), &shape)
            }
            0 | 1 => self.load(shape),
            2..=4 => k.binary(self.pick(&[Add, Xor, Mul, Sub, SMax]), x, y),
            5 => k.value(Op::Permute([1, 0].as_slice().into()), &[x], I32, &[shape[1], shape[0]]),
            6 => k.reshape(x, &[shape[1], shape[0]]),
            7 | 8 => {
                let reduced = k.reduce(self.pick(&[Add, SMin, Xor]), x, axis);
                match self.random.u8(..3) {
                    0 => k.add(y, k.reduce(Add, reduced, 0)),
                    _ => k.add(y, if axis == 0 { k.row(reduced) } else { k.column(reduced) }),
                }
            }
            9 => k.combine(Op::Scan { axis, reverse: self.random.bool() }, &[x], |p| vec![k.add(p[0], p[1])])[0],
            10 => {
                let inner = self.pick(&[rows, columns]);
                let (a, b) = (self.tile([shape[0], inner]), self.tile([inner, shape[1]]));
                if self.random.bool() {
                    k.dot(self.convert(a, I8), self.convert(b, I8), x)
                } else {
                    let small = |x| k.cast(CastOp::SignedToFloat, self.convert(x, I8), F32);
                    k.cast(CastOp::FloatToSigned, k.dot(small(a), small(b), small(x)), I32)
                }
            }
            11 | 12 => {
                let (which, index, mask) = (self.random.usize(..4), self.indices(shape, true), self.mask(shape));
                return k.store(self.arrays[which], index, mask, self.convert(x, ELEMS[which]));
            }
            17 | 18 => {
                let range = [k.int(0), k.int(self.pick(&[0, 1, 3, 6])), k.int(1)];
                let results = k.repeat(range, &[x, y], |_, carried| self.body(carried, depth));
                self.tiles.push(results[0]);
                results[1]
            }
            _ => {
                let regions = [(); 2].map(|()| k.region(&[], |_| self.body(&[x], depth)));
                k.inst(Op::If, &[k.less(self.limit, k.int(20))], &regions, &[k.ty(x)])[0]
            }
        };
        self.tiles.push(result);
    }
}

#[test]
fn random_programs_agree_with_the_interpreter() {
    let machines = machines();
    let count = std::env::var("SMALTI_TEST_SEEDS").map_or(18, |count| count.parse().unwrap());
    for seed in 0..count {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let (k, [a, b, c, d, out, stride, limit]) = Kernel::new([Ptr, Ptr, Ptr, Ptr, Ptr, I32, I32]);
        let size = |random: &mut Rng| [1, 2, 3, 8, 16, 17, 32, 40][random.usize(..8)];
        let sizes = [size(&mut random), size(&mut random)];
        let mut generator =
            Generator { k: &k, random: random.fork(), sizes, arrays: [a, b, c, d], stride, limit, tiles: Vec::new() };
        (0..10).for_each(|_| generator.statement(0));
        for (position, &tile) in (0..3).zip(generator.tiles.iter().rev()) {
            let [rows, columns] = generator.axes(generator.shape(tile));
            let at = k.add(k.add(k.mul(rows, k.int(40)), columns), k.int(1600 * position));
            k.store(out, at, k.always(), tile);
        }
        let mut arrays: Vec<Argument> = ELEMS.map(|elem| array(elem, LENGTH, |_| random.i32(..).into())).into();
        arrays.push(array(I32, 4800, |_| 0.0));
        let launches = [[1, 40], [2, 5], [1, 19]].map(|scalars| [&arrays[..], &scalars.map(int)].concat());
        let mut func = k.finish();
        if seed % 2 == 1 {
            smalti_opt::optimize(&mut func);
        }
        check_on(&machines[seed as usize % machines.len()..][..1], &func, [1; 3], &launches, 0.0);
    }
}
