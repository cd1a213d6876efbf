//! Tiled matrix products, in the spellings that people write them in.

use smalti_ir::{BinaryOp, Op, Scalar, Type, Value};

use super::Generator;
use super::exact::{Data, SMALL, accumulator};
use super::tensor::{Guard, MASKS, Span, Tensor};

/// One axis of the problem, cut into tiles.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub size: u32,
    pub tile: u32,
}

impl Tiling {
    pub fn count(self) -> u32 {
        self.size.div_ceil(self.tile)
    }
}

/// A matrix of which a loop loads one tile each trip.
pub struct Stream {
    tensor: Tensor,
    spans: [Span; 2],
    /// The axis that the loop moves along.
    moving: usize,
    /// The tile is loaded the other way round, and then transposed.
    flipped: bool,
    /// The loop carries the pointers, and does not work them out from its index.
    advanced: bool,
}

impl Generator {
    pub fn tiling(&self, tiles: &[u32], counts: &[u32], tidy: bool) -> Tiling {
        let tile = self.random.pick(tiles);
        let whole = tile * self.random.pick(counts);
        let cut = whole - self.random.within(0..=tile - 1);
        let size = if self.random.percent(40) {
            whole
        } else if tidy {
            cut.next_multiple_of(16).min(whole)
        } else {
            cut
        };
        Tiling { size, tile }
    }

    /// The tile at `origin`, under one of `guards`, or under none if it needs none.
    pub fn span(&self, tiling: Tiling, origin: Value, guards: &[Guard]) -> Span {
        let unguarded = tiling.size.is_multiple_of(tiling.tile) && self.random.percent(50);
        Span { origin, size: tiling.tile, guard: if unguarded { Guard::None } else { self.random.pick(guards) } }
    }

    /// `spans` are those of the first trip.
    pub fn stream(&self, tensor: Tensor, mut spans: [Span; 2], moving: usize) -> Stream {
        let (flipped, advanced) = (self.random.percent(25), self.random.percent(45));
        if flipped {
            spans.reverse();
            return Stream { tensor: tensor.transposed(), spans, moving: 1 - moving, flipped, advanced };
        }
        Stream { tensor, spans, moving, flipped, advanced }
    }

    /// What the loop carries for a stream; it is dead if the stream is not advanced.
    pub fn first_pointers(&self, stream: &Stream) -> Value {
        self.pointers(&stream.tensor, &stream.spans)
    }

    /// The tile at `origin`, and the pointers for the next trip.
    pub fn next_tile(&self, stream: &Stream, carried: Value, origin: Value, other: f64) -> (Value, Value) {
        let (tensor, mut spans) = (&stream.tensor, stream.spans);
        spans[stream.moving].origin = origin;
        let pointers = if stream.advanced { carried } else { self.pointers(tensor, &spans) };
        let tile = self.load_at(pointers, self.mask(tensor, &spans), tensor.elem, other);
        let amount = self.mul(self.int(spans[stream.moving].size), tensor.axes[stream.moving].stride);
        (if stream.flipped { self.permute(tile, &[1, 0]) } else { tile }, self.offset(carried, amount, tensor.elem))
    }

    fn ceil_div(&self, x: Value, divisor: u32) -> Value {
        self.with_constant(BinaryOp::SDiv, self.with_constant(BinaryOp::Add, x, divisor - 1), divisor)
    }

    pub fn matmul(&self) -> [u32; 3] {
        use BinaryOp::*;
        let random = &self.random;
        let tidy = random.percent(75);
        let m = self.tiling(&[64, 64, 64, 128, 128, 128, 16, 32, 192, 256, 48], &[1, 2, 2, 3], tidy);
        let widths: &[_] = if m.tile > 128 { &[32, 64, 128] } else { &[16, 32, 64, 64, 128, 128, 256, 8, 48, 112] };
        let n = self.tiling(widths, &[1, 2, 3], tidy);
        let k = self.tiling(&[16, 32, 32, 64, 64, 64, 128, 24], &[1, 2, 3, 4, 5, 6], tidy);
        let batches = random.pick(&[1, 1, 1, 2]);
        let elems = self.dot_types();
        let tensor = |elem, sizes: [u32; 2]| {
            self.tensor(elem, &[batches, sizes[0], sizes[1]], self.storage(3, tidy || random.percent(40)))
        };
        let result = random.pick(&[accumulator(elems[0]), accumulator(elems[0]), Scalar::F16, Scalar::BF16]);
        let mut right = self.storage(3, tidy || random.percent(40));
        right.order = random.pick(&[vec![1, 2, 0], vec![2, 1, 0]]);
        let b = self.tensor(elems[1], &[batches, k.size, n.size], right);
        let matrices = [tensor(elems[0], [m.size, k.size]), b, tensor(result, [m.size, n.size])];
        let tile = |batch, row, column| {
            let matrices = matrices.each_ref().map(|matrix| matrix.slice(self, batch));
            self.output_tile(matrices, [m, n, k], [row, column], tidy);
        };
        let counts = [(1, m), (2, n)].map(|(axis, tiling)| self.ceil_div(matrices[2].axes[axis].extent, tiling.tile));
        let batch = |axis| if batches > 1 { self.program_id(axis) } else { self.int(0) };
        let in_rows = |index| tile(batch(1), self.binary(SDiv, index, counts[1]), self.binary(SRem, index, counts[1]));
        let (pid, tiles) = (self.program_id(0), m.count() * n.count());
        match random.below(4) {
            0 => {
                tile(batch(2), pid, self.program_id(1));
                return [m.count(), n.count(), batches];
            }
            1 => {
                let programs = self.value(Op::NumPrograms(0), &[], Type::scalar(Scalar::I32));
                self.for_loop([pid, self.mul(counts[0], counts[1]), programs], &[], |index, _| {
                    in_rows(index);
                    Vec::new()
                });
                return [random.within(1..=3), batches, 1];
            }
            2 => in_rows(pid),
            _ => {
                let per_band = self.with_constant(Mul, counts[1], 2);
                let (top, within) =
                    (self.with_constant(Mul, self.binary(SDiv, pid, per_band), 2), self.binary(SRem, pid, per_band));
                let height = self.with_constant(SMin, self.binary(Sub, counts[0], top), 2);
                tile(batch(1), self.add(top, self.binary(SRem, within, height)), self.binary(SDiv, within, height));
            }
        }
        [tiles, batches, 1]
    }

    fn output_tile(&self, [a, b, c]: [Tensor; 3], [m, n, k]: [Tiling; 3], [row, column]: [Value; 2], tidy: bool) {
        let random = &self.random;
        let (top, left) = (self.mul(row, self.int(m.tile)), self.mul(column, self.int(n.tile)));
        // What these read past the edge only reaches results that are not stored.
        let edges = random.pick(&[MASKS, MASKS, &[Guard::Wrap], &[Guard::Wrap, Guard::Clamp, Guard::Below]]);
        let depth = || self.span(k, self.int(0), MASKS);
        let sum = accumulator(a.elem);
        // Some programs make fewer trips than others, or none.
        let end = match random.below(8) {
            0 => self.binary(BinaryOp::SMin, a.axes[1].extent, self.mul(self.add(row, column), self.int(k.tile))),
            1 => self.loaded_int(k.size),
            _ => a.axes[1].extent,
        };
        let streams = [
            self.stream(a, [self.span(m, top, edges), depth()], 1),
            self.stream(b, [depth(), self.span(n, left, edges)], 0),
        ];
        let vector = |tiling: Tiling, origin, index, count| {
            let mut storage = self.storage(2, tidy);
            storage.order = random.permutation(2);
            let tensor = self.tensor(Scalar::F32, &[count, tiling.size], storage).slice(self, index);
            self.load(&tensor, &[self.span(tiling, origin, MASKS)], 0.0)
        };
        let scaled = sum != Scalar::F64 && random.percent(30);
        let counts_tiles = random.percent(50);
        let bounds = if counts_tiles { [self.ceil_div(end, k.tile), self.int(1)] } else { [end, self.int(k.tile)] };
        let zeros = self.constant(
            if scaled { Scalar::F32 } else { sum },
            &[m.tile, n.tile],
            random.pick(&[0.0, 0.0, 0.0, 1.0]),
        );
        let init = [zeros, self.first_pointers(&streams[0]), self.first_pointers(&streams[1])];
        let acc = self.for_loop([self.int(0), bounds[0], bounds[1]], &init, |index, carried| {
            let (trip, origin) = match counts_tiles {
                true => (index, self.mul(index, self.int(k.tile))),
                false => (self.with_constant(BinaryOp::SDiv, index, k.tile), index),
            };
            let [(mut lhs, next_a), (rhs, next_b)] = [0, 1].map(|at| {
                self.next_tile(&streams[at], carried[at + 1], origin, if random.percent(8) { 1.0 } else { 0.0 })
            });
            if random.percent(10) {
                lhs =
                    self.convert(self.tame(self.unary(self.computable(Data::small(lhs))), SMALL), self.elem(lhs)).value;
            }
            if !scaled {
                return vec![self.dot(lhs, rhs, Some(carried[0])), next_a, next_b];
            }
            let mut product = self.convert(Data::small(self.dot(lhs, rhs, None)), Scalar::F32).value;
            let by_row = vector(m, top, trip, k.count());
            let by_tile = self.tensor(Scalar::F32, &[k.count(), n.count()], self.storage(2, false));
            let by_tile = self.load(&by_tile.slice(self, trip).slice(self, column), &[], 0.0);
            product = match random.below(4) {
                0 => self.mul(product, by_tile),
                1 => self.mul(
                    self.mul(product, self.along(by_row, 0, 2)),
                    self.along(vector(n, left, trip, k.count()), 1, 2),
                ),
                _ => self.mul(product, self.along(self.mul(by_row, by_tile), 0, 2)),
            };
            vec![self.add(carried[0], product), next_a, next_b]
        });
        let mut acc = Data { value: acc[0], bound: SMALL.powi(4) * f64::from(k.count() * k.tile) + 1.0 };
        let spans = [self.span(m, top, MASKS), self.span(n, left, MASKS)];
        let mut add = |term: Value| {
            let term = self.convert(Data::small(term), self.elem(acc.value)).value;
            acc = Data { value: self.add(acc.value, term), bound: acc.bound + SMALL };
        };
        if random.percent(25) {
            add(self.along(vector(n, left, self.int(0), 1), 1, 2));
        }
        if random.percent(15) {
            add(self.load(&c, &spans, 0.0));
        }
        if random.percent(20) && self.elem(acc.value).is_float() {
            acc.value = self.with_constant(BinaryOp::FMax, acc.value, 0);
        }
        self.store(&c, &spans, self.convert(acc, c.elem).value);
    }
}
