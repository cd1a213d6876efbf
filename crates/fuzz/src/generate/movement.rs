//! Statements that move elements about: gathers with every kind of index, joins and histograms.

use smalti_ir::{BinaryOp, CompareOp, Op, Scalar, Type};

use super::Generator;
use super::exact::Data;
use super::mixed::{MOST_ELEMENTS, Scope};

impl Generator {
    pub(super) fn new_gather_along(&self, scope: &mut Scope) {
        let (random, x) = (&self.random, self.any_tile(scope));
        let mut shape = self.shape(x.value);
        let axis = random.below(shape.len());
        let size = shape[axis];
        let own = self.along(self.iota(size), axis, shape.len());
        let index = match random.below(5) {
            0 | 1 if size.is_power_of_two() => self.with_constant(BinaryOp::Xor, own, random.within(0..=size - 1)),
            0 => self.binary(BinaryOp::Sub, self.int(size - 1), own),
            1 | 2 => {
                shape[axis] = 1;
                self.int(random.within(0..=size - 1))
            }
            _ => {
                shape[axis] = random.pick(&[size, size, 1, size.div_ceil(3), 2 * size]);
                let any = self.operand(scope, &Type::tile(Scalar::I32, &shape)).value;
                self.with_constant(BinaryOp::URem, any, size)
            }
        };
        let (op, ty) = (Op::Gather { axis: axis as u8 }, Type::tile(self.elem(x.value), &shape));
        scope.data.push(Data { value: self.value(op, &[x.value, self.broadcast(index, &shape)], ty), ..x });
    }

    pub(super) fn new_join(&self, scope: &mut Scope) {
        let a = self.any_tile(scope);
        let (b, mut shape) = (self.operand(scope, &self.ty(a.value)), self.shape(a.value));
        if shape.len() < 3 && shape.iter().product::<u32>() <= MOST_ELEMENTS {
            shape.push(1);
            let is_first =
                self.compare(CompareOp::Eq, self.along(self.iota(2), shape.len() - 1, shape.len()), self.int(0));
            let value = self.select(is_first, self.reshape(a.value, &shape), self.reshape(b.value, &shape));
            scope.data.push(Data { value, bound: a.bound.max(b.bound) });
        }
    }

    pub(super) fn new_histogram(&self, scope: &mut Scope) {
        let x = self.convert(self.any_tile(scope), Scalar::I32).value;
        let values = self.reshape(x, &[self.ty(x).elements() as u32]);
        let mask = self.comparison(values, self.operand(scope, &self.ty(values)).value);
        let bins = Type::tile(Scalar::I32, &[self.random.pick(&[1, 3, 32, 300])]);
        scope.data.push(Data::unbounded(self.value(Op::Histogram, &[values, mask], bins)));
    }
}
