//! Many dots on tiles of one size, in nested loops and branches. Their loads share rings, and their order varies.

use smalti_ir::{BinaryOp, CompareOp, Op, Value};

use super::Generator;
use super::exact::{Data, SMALL, accumulator};
use super::matmul::Tiling;
use super::tensor::{Guard, MASKS, Span, Tensor};

const DEEPEST: usize = 2;
const MOST_PROGRAMS: u32 = 6;
/// The tiles that each array holds along its rows.
const TILES: u32 = 3;

/// Every dot multiplies a tile of `rows` by `width` with a square one.
struct Network {
    rows: Tiling,
    width: u32,
    inputs: [Tensor; 2],
    tidy: bool,
}

/// What the statements of a block may use.
#[derive(Clone)]
struct Scope {
    sums: Vec<Value>,
    operands: [Vec<Value>; 2],
    /// Small scalars, none of them negative.
    indices: Vec<Value>,
    /// Those of the loops around it.
    trips: Vec<Value>,
    depth: usize,
}

impl Generator {
    pub fn network(&self) -> [u32; 3] {
        let random = &self.random;
        let (tidy, elem, programs) =
            (random.percent(90), self.dot_types()[0], random.pick(&[1, 2, 4, 4, MOST_PROGRAMS]));
        let width = random.pick(&[32, 32, 64]);
        let rows = self.tiling(&[width, 64, 64, 128, 192, 256], &[1], tidy);
        let inputs = [rows.tile, width].map(|height| {
            self.tensor(elem, &[1, TILES * height, width], self.storage(3, tidy)).slice(self, self.int(0))
        });
        let network = Network { rows, width, inputs, tidy };
        let zeros = self.constant(accumulator(elem), &[rows.tile, width], 0.0);
        let mut scope = Scope {
            sums: vec![zeros; random.below(3) + 1],
            operands: Default::default(),
            indices: vec![self.program_id(0), self.int(0), self.given_int(1)],
            trips: Vec::new(),
            depth: 0,
        };
        self.layers(&network, &mut scope);
        scope.sums.iter().for_each(|&sum| self.store_sum(&network, &scope, sum));
        [programs, 1, 1]
    }

    fn layers(&self, network: &Network, scope: &mut Scope) {
        let random = &self.random;
        for _ in 0..random.within(1..=4) {
            let (at, other) = (random.below(scope.sums.len()), random.below(scope.sums.len()));
            let product = |scope: &mut Scope, sum| {
                let [a, b] = [0, 1].map(|side| self.factor(network, scope, side));
                self.dot(a, b, sum)
            };
            match random.below(14) {
                0..=2 if scope.depth < DEEPEST => self.repeat_layers(network, scope),
                3 if scope.depth < DEEPEST => self.choose_layers(network, scope),
                4 => scope.sums.swap(at, other),
                5 if scope.trips.len() < 2 => self.store_sum(network, scope, scope.sums[at]),
                6 => scope.sums[at] = self.tame(Data::unbounded(product(scope, None)), SMALL).value,
                7 => _ = self.factor(network, scope, random.below(2)),
                _ => scope.sums[at] = product(scope, Some(scope.sums[at])),
            }
        }
    }

    fn repeat_layers(&self, network: &Network, scope: &mut Scope) {
        let random = &self.random;
        let most = if scope.depth == 0 { 4 } else { 9 };
        let end = match random.percent(20) {
            true => self.with_constant(BinaryOp::SMin, random.pick(&scope.indices), most),
            false => self.given_int(random.within(0..=most)),
        };
        let results = self.for_loop([self.int(0), end, self.int(1)], &scope.sums, |index, carried| {
            let mut inner = Scope { sums: carried.into(), depth: scope.depth + 1, ..scope.clone() };
            inner.indices.push(index);
            inner.trips.push(index);
            self.layers(network, &mut inner);
            inner.sums
        });
        scope.sums = results.to_vec();
    }

    /// A branch, which also chooses an index.
    fn choose_layers(&self, network: &Network, scope: &mut Scope) {
        let parity = self.with_constant(BinaryOp::And, self.random.pick(&scope.indices), 1);
        let condition = self.compare(CompareOp::Eq, parity, self.int(0));
        let arms = [0, 2].map(|index| {
            self.region(&[], |_| {
                let mut inner = Scope { depth: scope.depth + 1, ..scope.clone() };
                match self.random.below(4) {
                    0 => {}
                    1 if scope.trips.len() < 2 => self.store_sum(network, scope, scope.sums[0]),
                    _ => self.layers(network, &mut inner),
                }
                [inner.sums, vec![self.int(index)]].concat()
            })
        });
        let types = self.types(&[&scope.sums[..], &[parity]].concat());
        scope.sums = self.inst(Op::If, &[condition], &arms, &types).to_vec();
        scope.indices.extend(scope.sums.pop());
    }

    /// An operand that was used before, one that is made from a sum, or a new load.
    fn factor(&self, network: &Network, scope: &mut Scope, side: usize) -> Value {
        let (random, input) = (&self.random, &network.inputs[side]);
        let height = [network.rows.tile, network.width][side];
        let is_square = height == network.width;
        let mut tile = match (random.below(10), random.recent(&scope.operands[side])) {
            (0..=2, Some(known)) => known,
            (3, _) if height == network.rows.tile => {
                self.convert(self.tame(Data::unbounded(random.pick(&scope.sums)), SMALL), input.elem).value
            }
            _ => {
                let index = random.recent(&scope.indices).expect("there is the program id");
                let top = self.mul(self.with_constant(BinaryOp::SRem, index, TILES), self.int(height));
                // A halo, as a convolution's, hangs over either end of an axis.
                let spans =
                    [(top, height), (self.int(0), network.width)].map(|(origin, size)| match random.below(10) {
                        0 => {
                            let origin =
                                self.with_constant(BinaryOp::Add, origin, random.pick(&[-300, -16, -16, -1, 3, 16]));
                            Span { origin, size, guard: Guard::Between }
                        }
                        1..=3 => Span { origin, size, guard: random.pick(MASKS) },
                        _ => Span { origin, size, guard: Guard::None },
                    });
                self.load(input, &spans, 0.0)
            }
        };
        if is_square && random.percent(30) {
            tile = self.permute(tile, &[1, 0]);
        }
        scope.operands[side].push(tile);
        tile
    }

    /// Stores a sum to a place of this program's own, which every second trip of a loop overwrites.
    fn store_sum(&self, network: &Network, scope: &Scope, sum: Value) {
        let mut slot = self.with_constant(BinaryOp::Mul, self.program_id(0), 2);
        if let Some(&trip) = scope.trips.last() {
            slot = self.add(slot, self.with_constant(BinaryOp::And, trip, 1));
        }
        let sizes = [2 * MOST_PROGRAMS, network.rows.size, network.width];
        let out = self.tensor(self.elem(sum), &sizes, self.storage(3, network.tidy)).slice(self, slot);
        let columns = Tiling { size: network.width, tile: network.width };
        self.store(&out, &[network.rows, columns].map(|tiling| self.span(tiling, self.int(0), MASKS)), sum);
    }
}
