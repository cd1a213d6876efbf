//! Loops with two dots: real attention, and an exact likeness of it with no exponential.

use smalti_ir::{BinaryOp, CastOp, CompareOp, Op, Scalar, UnaryOp, Value};

use super::Generator;
use super::exact::{Data, SMALL};
use super::tensor::{Guard, MASKS, Span};

/// An approximate exponential can round a weight to the next BF16, which moves a mean of values of magnitude
/// [`SMALL`] by at most 2^-7 of that.
const TOLERANCE: f64 = SMALL / 128.0;

impl Generator {
    pub fn attention(&self) -> [u32; 3] {
        use BinaryOp::*;
        let random = &self.random;
        let (tidy, softmax, causal) = (random.percent(85), random.percent(60), random.percent(40));
        let queries = self.tiling(&[64, 64, 128, 128, 16, 32, 192], &[1, 2, 3], tidy);
        let keys = self.tiling(&[16, 32, 64, 64, 128, 48], &[1, 2, 3, 4, 5], tidy);
        let (heads, depth) = (random.within(1..=2), random.pick(&[16, 32, 64, 64, 128, 96]));
        let elem = random.pick(&[
            Scalar::F16,
            Scalar::F16,
            Scalar::BF16,
            Scalar::BF16,
            if softmax { Scalar::F32 } else { Scalar::F8E4M3 },
        ]);
        let matrix = |elem, rows, tolerance| {
            let mut storage = self.storage(3, tidy);
            storage.tolerance = tolerance;
            if random.percent(70) {
                storage.order = vec![2, 1, 0];
            }
            self.tensor(elem, &[heads, rows, depth], storage).slice(self, self.program_id(1))
        };
        let [q, k, v] = [queries, keys, keys].map(|tiling| matrix(elem, tiling.size, 0.0));
        let out = matrix(Scalar::F32, queries.size, if softmax { TOLERANCE } else { 0.0 });
        let top = self.mul(self.program_id(0), self.int(queries.tile));
        let (rows, features) =
            (self.span(queries, top, MASKS), Span { origin: self.int(0), size: depth, guard: Guard::None });
        let query = self.load(&q, &[rows, features], 0.0);
        let (length, columns) = (k.axes[0].extent, self.span(keys, self.int(0), MASKS));
        let streams = [self.stream(k.transposed(), [features, columns], 1), self.stream(v, [columns, features], 0)];
        let scale = self.given(Scalar::F32, random.pick(&[0.09, 0.25, -0.125]));

        let column = |vector| self.along(vector, 0, 2);
        let exp2 = |x| self.elementwise(Op::Unary(UnaryOp::Exp2), &[x], Scalar::F32);
        let trip = |start: Value, carried: &[Value], diagonal: bool| {
            let [acc, peak, total] = [carried[0], carried[1], carried[2]];
            let (key, next_k) = self.next_tile(&streams[0], carried[3], start, 0.0);
            let mut score = self.dot(query, key, None);
            if softmax {
                score = self.mul(score, scale);
            }
            let positions = self.along(self.indices(Span { origin: start, ..columns }), 1, 2);
            let hide = |score, keep| {
                self.select(keep, score, self.constant(Scalar::F32, &[], if softmax { f64::NEG_INFINITY } else { 0.0 }))
            };
            if diagonal {
                score = hide(score, self.compare(CompareOp::SLe, positions, column(self.indices(rows))));
            }
            if columns.guard != Guard::None && random.percent(50) {
                score = hide(score, self.compare(CompareOp::SLt, positions, length));
            }
            let new_peak = self.binary(FMax, peak, self.reduce(FMax, score, 1));
            let shifted = self.binary(FSub, score, column(new_peak));
            let (weight, fade) = match softmax {
                true => (exp2(shifted), exp2(self.binary(FSub, peak, new_peak))),
                false => {
                    let [stays, flips] = [1.0, -1.0].map(|sign| self.constant(Scalar::F32, &[], sign));
                    let fade = self.select(self.compare(CompareOp::FEq, peak, new_peak), stays, flips);
                    (self.tame(Data { value: shifted, bound: 4096.0 }, SMALL).value, fade)
                }
            };
            let (values, next_v) = self.next_tile(&streams[1], carried[4], start, 0.0);
            let acc = self.dot(self.cast(CastOp::Float, weight, elem), values, Some(self.mul(acc, column(fade))));
            vec![acc, new_peak, self.add(self.mul(total, fade), self.reduce(FAdd, weight, 1)), next_k, next_v]
        };

        let full = |shape: &[u32], value| self.constant(Scalar::F32, shape, value);
        let mut state = vec![
            full(&[queries.tile, depth], 0.0),
            full(&[queries.tile], f64::NEG_INFINITY),
            full(&[queries.tile], 0.0),
        ];
        state.extend(streams.iter().map(|stream| self.first_pointers(stream)));
        let (mut start, step) = (self.int(0), self.int(keys.tile));
        if causal && queries.tile.is_multiple_of(keys.tile) && random.percent(70) {
            let end = self.binary(SMin, top, length);
            state = self.for_loop([start, end, step], &state, |index, carried| trip(index, carried, false)).to_vec();
            start = top;
        }
        let end = if causal { self.binary(SMin, self.with_constant(Add, top, queries.tile), length) } else { length };
        let state = self.for_loop([start, end, step], &state, |index, carried| trip(index, carried, causal));
        self.store(&out, &[rows, features], self.binary(if softmax { FDiv } else { FAdd }, state[0], column(state[2])));
        [queries.count(), heads, 1]
    }
}
