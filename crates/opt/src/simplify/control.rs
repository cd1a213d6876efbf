//! Control flow and memory accesses whose outcome is known when compiling.

use smallvec::smallvec;
use smalti_ir::{BinaryOp, InstData, Op, Value, Values};

use super::Simplifier;

/// `base * scale + offset`
struct Linear {
    base: Option<Value>,
    scale: i128,
    offset: i128,
}

impl Simplifier<'_> {
    /// The results of an old instruction, if it need not be kept. `args` are its new operands.
    pub(super) fn resolve(&mut self, data: &InstData, args: &[Value]) -> Option<Values> {
        match data.op {
            Op::If => Some(self.inline(data.regions[usize::from(self.func.constant(args[0])? == 0)])),
            Op::For => match self.trips(args[0], args[1], args[2])? {
                0 => Some(args[3..].into()),
                1 => {
                    let params = &self.old[data.regions[0]].params;
                    self.bind(&params[..1], &args[..1]);
                    self.bind(&params[1..], &args[3..]);
                    Some(self.inline(data.regions[0]))
                }
                _ => None,
            },
            Op::While => (self.old.constant(self.old[data.regions[0]].yields[0]) == Some(0)
                && self.old[data.regions[0]].insts.iter().all(|&inst| self.old[inst].op.is_pure()))
            .then(|| args.into()),
            Op::Load(_) if self.func.constant(args[1]) == Some(0) => Some(smallvec![args[2]]),
            Op::Assert { .. } if self.func.constant(args[0]) == Some(1) => Some(Values::new()),
            Op::Store(_) if self.func.constant(args[1]) == Some(0) => Some(Values::new()),
            _ => None,
        }
    }

    fn trips(&self, start: Value, end: Value, step: Value) -> Option<i128> {
        let step = i128::from(self.known[step].interval.single()?);
        let (from, to) = (self.known[start].interval, self.known[end].interval);
        if step == 0 || step > 0 && from.low >= to.high || step < 0 && from.high <= to.low {
            return Some(0);
        }
        let (from, to) = (self.linear(start), self.linear(end));
        let distance = to.offset - from.offset;
        // Bounds that wrapped alike differ by a distance that looks huge.
        let is_plain = from.base.is_none() || distance.abs() < 1 << 30;
        let trips = (distance + step - step.signum()) / step;
        ((from.base, from.scale) == (to.base, to.scale) && is_plain).then_some(trips.max(0))
    }

    /// Reads a bound as the user means it, in integers that do not wrap.
    fn linear(&self, value: Value) -> Linear {
        const DEEPEST: usize = 3;
        let constant = |value| self.known[value].interval.single().map(i128::from);
        let small = |value| constant(value).filter(|constant| constant.abs() < 1 << 30);
        let (mut base, mut scale, mut offset) = (value, 1, 0);
        if let Some(offset) = constant(value) {
            return Linear { base: None, scale: 0, offset };
        }
        for _ in 0..DEEPEST {
            let Some(data) = self.func.producer(base) else { break };
            match (&data.op, data.args.get(1).and_then(|&operand| small(operand))) {
                (Op::Binary(BinaryOp::Add), Some(term)) => offset += scale * term,
                (Op::Binary(BinaryOp::Mul), Some(factor)) => scale *= factor,
                (Op::MultipleOf(_), _) => {}
                _ => break,
            }
            base = data.args[0];
        }
        Linear { base: Some(base), scale, offset }
    }
}
