//! Loops and branches around random statements.

use smalti_ir::{BinaryOp, CastOp, CompareOp, Op, Scalar, Type, Value};

use super::Generator;
use super::exact::{Data, SMALL};
use super::mixed::{Counter, Scope};
use super::tensor::{Guard, Span};

const DEEPEST: usize = 2;

/// A value that a loop advances by an invariant amount.
struct Induction {
    init: Value,
    op: Op,
    amount: Value,
    /// What it points at, if it is a pointer.
    pointee: Option<Scalar>,
}

impl Generator {
    /// Values from the scope, within the bound that a region must restore.
    fn carried(&self, scope: &Scope) -> Vec<Value> {
        (0..self.random.within(1..=2)).map(|_| self.settled(self.computable(self.any(scope)))).collect()
    }

    fn settled(&self, x: Data) -> Value {
        if self.elem(x.value).is_float() { self.tame(x, SMALL).value } else { x.value }
    }

    fn adopt(&self, scope: &mut Scope, values: &[Value]) {
        let data = |&value| if self.elem(value).is_float() { Data::small(value) } else { Data::unbounded(value) };
        scope.data.extend(values.iter().map(data));
    }

    /// The statements of a region, and the next value for each of `carried`.
    fn body(&self, mut scope: Scope, carried: &[Value]) -> Vec<Value> {
        scope.depth += 1;
        let first = scope.data.len();
        self.adopt(&mut scope, carried);
        self.statements(&mut scope, 0..=3);
        if self.random.percent(50) {
            self.store_new(&mut scope.clone(), self.any(&scope));
        }
        let next = |&old: &Data| match self.random.below(8) {
            0 => old.value,
            1 => self.settled(self.operand(&scope, &self.ty(old.value))),
            _ => self.settled(self.arithmetic(old, self.operand(&scope, &self.ty(old.value)))),
        };
        scope.data[first..first + carried.len()].iter().map(next).collect()
    }

    fn induction(&self, scope: &Scope, trips: u32, step: Value) -> Induction {
        let random = &self.random;
        if random.percent(50) {
            let elem = random.pick(&[Scalar::I32, Scalar::I32, Scalar::I64, Scalar::I8]);
            let init = self.convert(self.any(scope), elem).value;
            let step = self.convert(Data::unbounded(step), elem).value;
            let amount = match random.below(4) {
                0 => step,
                1 => self.mul(step, self.given(elem, 3.0)),
                2 => self.given(elem, random.pick(&[1.0, 16.0, -32.0, 6.0])),
                _ => self.tame(self.operand(scope, &self.ty(init)), SMALL).value,
            };
            let op = Op::Binary(random.pick(&[BinaryOp::Add, BinaryOp::Add, BinaryOp::Sub]));
            return Induction { init, op, amount, pointee: None };
        }
        let (elem, shape) = (self.any_elem(scope), self.any_shape());
        let axis = random.below(shape.len());
        let mut sizes = shape.clone();
        sizes[axis] *= 2 * trips + 1;
        let tensor = self.tensor(elem, &sizes, self.storage(shape.len(), random.percent(60)));
        let spans: Vec<_> = shape.iter().map(|&size| Span { origin: self.int(0), size, guard: Guard::None }).collect();
        let amount = self.mul(self.int(shape[axis]), tensor.axes[axis].stride);
        Induction {
            init: self.pointers(&tensor, &spans),
            op: Op::Offset { stride: elem.bytes() },
            amount,
            pointee: Some(elem),
        }
    }

    fn observe(&self, scope: &mut Scope, induction: &Induction, value: Value) {
        scope.data.push(match induction.pointee {
            Some(elem) => Data::small(self.load_at(value, self.constant(Scalar::I1, &[], 1.0), elem, 0.0)),
            None => Data::unbounded(value),
        });
    }

    pub fn new_for(&self, scope: &mut Scope) {
        if scope.depth == DEEPEST {
            return;
        }
        let random = &self.random;
        let most = random.pick(&[0, 1, 1, 2, 3, 4, 5]);
        let elem = random.pick(&[Scalar::I32, Scalar::I32, Scalar::I32, Scalar::I64]);
        let widened = |value| self.cast(CastOp::SignExtend, value, elem);
        let stride: f64 = random.pick(&[1.0, 1.0, 1.0, 2.0, 3.0, 16.0, 32.0, -1.0, -16.0]);
        let step = if random.percent(70) { self.constant(elem, &[], stride) } else { self.given(elem, stride) };
        let start = match random.below(4) {
            0 => self.given(elem, random.pick(&[-7.0, 3.0, 32.0])),
            1 => self.with_constant(BinaryOp::Mul, widened(random.pick(&scope.counters).value), 16),
            _ => self.constant(elem, &[], 0.0),
        };
        let short = f64::from(random.within(0..=stride.abs() as u32 - 1)).copysign(stride);
        let distance = match random.below(4) {
            0 => self.mul(widened(self.with_constant(BinaryOp::SRem, scope.program.value, most + 1)), step),
            1 => self.constant(elem, &[], f64::from(most) * stride - short),
            _ => self.given(elem, f64::from(most) * stride - short),
        };
        let carried = self.carried(scope);
        let inductions: Vec<_> = (0..random.below(3)).map(|_| self.induction(scope, most, step)).collect();
        let init: Vec<_> = carried.iter().copied().chain(inductions.iter().map(|induction| induction.init)).collect();
        let results = self.for_loop([start, self.add(start, distance), step], &init, |index, params| {
            let mut inner = scope.clone();
            let trip = self.binary(BinaryOp::SDiv, self.binary(BinaryOp::Sub, index, start), step);
            inner
                .counters
                .push(Counter { value: self.cast(CastOp::Truncate, trip, Scalar::I32), most: most.max(1) - 1 });
            let mut advanced = Vec::new();
            for (induction, &param) in inductions.iter().zip(&params[carried.len()..]) {
                let advance =
                    |value| self.elementwise(induction.op.clone(), &[value, induction.amount], self.elem(value));
                let once = advance(param);
                self.observe(&mut inner, induction, random.pick(&[param, param, once]));
                advanced.push(if random.percent(20) { advance(once) } else { once });
            }
            [self.body(inner, &params[..carried.len()]), advanced].concat()
        });
        for (induction, &result) in inductions.iter().zip(&results[carried.len()..]) {
            self.observe(scope, induction, result);
        }
        self.adopt(scope, &results[..carried.len()]);
    }

    pub fn new_while(&self, scope: &mut Scope) {
        if scope.depth == DEEPEST {
            return;
        }
        let most = self.random.within(0..=3);
        let end = self.with_constant(BinaryOp::SRem, self.add(scope.program.value, self.given_int(most)), most + 1);
        let init = [vec![self.int(0)], self.carried(scope)].concat();
        let types = self.types(&init);
        let condition = self.region(&types, |params| vec![self.compare(CompareOp::SLt, params[0], end)]);
        let body = self.region(&types, |params| {
            let mut inner = scope.clone();
            inner.counters.push(Counter { value: params[0], most });
            [vec![self.with_constant(BinaryOp::Add, params[0], 1)], self.body(inner, &params[1..])].concat()
        });
        self.adopt(scope, &self.inst(Op::While, &init, &[condition, body], &types));
    }

    pub fn new_if(&self, scope: &mut Scope) {
        if scope.depth == DEEPEST {
            return;
        }
        let tested = match self.random.below(3) {
            0 => self.operand(scope, &Type::scalar(Scalar::I32)).value,
            _ => self.random.pick(&scope.counters).value,
        };
        let condition = self.comparison(tested, self.given_int(self.random.within(0..=2)));
        let carried = self.carried(scope);
        let regions = [100, 50].map(|chance| {
            self.region(&[], |_| {
                if self.random.percent(chance) { self.body(scope.clone(), &carried) } else { carried.clone() }
            })
        });
        self.adopt(scope, &self.inst(Op::If, &[condition], &regions, &self.types(&carried)));
    }
}
