//! Strided arrays, and the many ways to spell an access to a tile of one.

use smalti_ir::{BinaryOp, CastOp, CompareOp, MemoryHints, Op, Scalar, Shape, Value};

use super::Generator;
use super::exact::SMALL;
use crate::program::Array;

#[derive(Clone)]
pub struct Tensor {
    pub base: Value,
    pub elem: Scalar,
    pub axes: Vec<TensorAxis>,
    /// Whether offsets into it are computed in 64 bits.
    pub wide: bool,
}

#[derive(Clone, Copy)]
pub struct TensorAxis {
    pub size: u32,
    pub extent: Value,
    pub stride: Value,
}

/// How a tensor lies in memory.
pub struct Storage {
    /// The axes from the one whose stride is smallest.
    pub order: Vec<usize>,
    /// Its address and strides are multiples of 16 elements, and one stride is 1.
    pub tidy: bool,
    pub tolerance: f64,
}

/// How an access stays within an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// It cannot leave it.
    None,
    /// `i < n`
    Below,
    /// `i <= n - 1`
    AtMost,
    /// `arange < n - origin`
    Remaining,
    /// `0 <= i & i < n`
    Between,
    /// `i < n`, with `n` read from memory.
    Loaded,
    /// `i % n`, with no mask.
    Wrap,
    /// `min(i, n - 1)`, with no mask.
    Clamp,
    /// `n - 1 - i`, where `i < n`.
    Reversed,
}

pub const MASKS: &[Guard] = &[
    Guard::Below,
    Guard::Below,
    Guard::Below,
    Guard::Below,
    Guard::AtMost,
    Guard::Remaining,
    Guard::Between,
    Guard::Loaded,
];

/// The indices `origin + arange(size)` along one axis.
#[derive(Clone, Copy)]
pub struct Span {
    pub origin: Value,
    pub size: u32,
    pub guard: Guard,
}

impl Tensor {
    /// The tensor at one index of the first axis.
    pub fn slice(&self, generator: &Generator, index: Value) -> Self {
        let offset = generator.mul(self.widen(generator, index), self.widen(generator, self.axes[0].stride));
        Self { base: generator.offset(self.base, offset, self.elem), axes: self.axes[1..].to_vec(), ..*self }
    }

    pub fn transposed(&self) -> Self {
        Self { axes: self.axes.iter().rev().copied().collect(), ..*self }
    }

    fn widen(&self, generator: &Generator, index: Value) -> Value {
        if self.wide { generator.cast(CastOp::SignExtend, index, Scalar::I64) } else { index }
    }
}

impl Generator {
    /// Mostly row-major. The first axis is always the slowest.
    pub fn storage(&self, rank: usize, tidy: bool) -> Storage {
        let mut order: Vec<_> = (0..rank).rev().collect();
        if rank > 2 && self.random.percent(35) {
            order.swap(0, 1);
        }
        Storage { order, tidy, tolerance: 0.0 }
    }

    /// A new argument full of small integers. The gaps between its elements hold NaN, or a large integer.
    pub fn tensor(&self, elem: Scalar, sizes: &[u32], storage: Storage) -> Tensor {
        let random = &self.random;
        let mut strides = vec![0; sizes.len()];
        let mut span = if storage.tidy || random.percent(85) { 1 } else { random.within(2..=3) };
        for &axis in &storage.order {
            strides[axis] = span;
            span *= sizes[axis];
            span = if storage.tidy {
                span.next_multiple_of(16) + random.pick(&[0, 0, 16])
            } else {
                span + random.pick(&[0, 0, 1, 4])
            };
        }
        let mut offsets = vec![0];
        for (&size, &stride) in sizes.iter().zip(&strides) {
            offsets = offsets.iter().flat_map(|offset| (0..size).map(move |at| offset + at * stride)).collect();
        }
        let gap = elem.from_f64(if elem.is_float() { f64::NAN } else { 99.0 });
        let mut elements = vec![gap; offsets[offsets.len() - 1] as usize + 1];
        let values = [-SMALL, -1.0, 0.0, 1.0, SMALL].map(|value| elem.from_f64(value));
        offsets.iter().for_each(|&offset| elements[offset as usize] = random.pick(&values));
        let misalignment = if storage.tidy { 0 } else { random.pick(&[0, 0, 1, 2, 3, 4]) };
        let base = self.array(Array { elem, elements, misalignment, tolerance: storage.tolerance });
        let axis = |(&size, stride)| TensorAxis { size, extent: self.given_int(size), stride: self.given_int(stride) };
        Tensor { base, elem, axes: sizes.iter().zip(strides).map(axis).collect(), wide: random.percent(15) }
    }

    /// A number that the kernel reads from memory.
    pub fn loaded_int(&self, value: u32) -> Value {
        let pointer =
            self.array(Array { elem: Scalar::I32, elements: vec![value.into()], misalignment: 0, tolerance: 0.0 });
        self.load_at(pointer, self.constant(Scalar::I1, &[], 1.0), Scalar::I32, 0.0)
    }

    pub fn indices(&self, span: Span) -> Value {
        self.add(span.origin, self.iota(span.size))
    }

    pub fn pointers(&self, tensor: &Tensor, spans: &[Span]) -> Value {
        let offsets = tensor.axes.iter().zip(spans).enumerate().map(|(at, (axis, &span))| {
            let (indices, last) = (self.indices(span), || self.with_constant(BinaryOp::Sub, axis.extent, 1));
            let indices = match span.guard {
                Guard::Wrap => self.binary(BinaryOp::SRem, indices, axis.extent),
                Guard::Clamp => self.binary(BinaryOp::SMin, indices, last()),
                Guard::Reversed => self.binary(BinaryOp::Sub, last(), indices),
                _ => indices,
            };
            self.mul(tensor.widen(self, self.along(indices, at, spans.len())), tensor.widen(self, axis.stride))
        });
        let mut offsets: Vec<_> = offsets.collect();
        if self.random.percent(50) {
            offsets = offsets.into_iter().reduce(|a, b| self.add(a, b)).into_iter().collect();
        }
        offsets.into_iter().fold(tensor.base, |pointer, offset| self.offset(pointer, offset, tensor.elem))
    }

    pub fn mask(&self, tensor: &Tensor, spans: &[Span]) -> Value {
        let conditions = tensor.axes.iter().zip(spans).enumerate().filter_map(|(at, (axis, &span))| {
            let along = |vector| self.along(vector, at, spans.len());
            let indices = || along(self.indices(span));
            let below = |indices, extent| self.compare(CompareOp::SLt, indices, extent);
            Some(match span.guard {
                Guard::None | Guard::Wrap | Guard::Clamp => return None,
                Guard::Below | Guard::Reversed => below(indices(), axis.extent),
                Guard::Loaded => below(indices(), self.loaded_int(axis.size)),
                Guard::Remaining => {
                    below(along(self.iota(span.size)), self.binary(BinaryOp::Sub, axis.extent, span.origin))
                }
                Guard::AtMost => {
                    self.compare(CompareOp::SLe, indices(), self.with_constant(BinaryOp::Sub, axis.extent, 1))
                }
                Guard::Between => {
                    let started = self.compare(CompareOp::SLe, self.int(0), indices());
                    self.binary(BinaryOp::And, started, below(indices(), axis.extent))
                }
            })
        });
        let shape: Shape = spans.iter().map(|span| span.size).collect();
        let mask = conditions.reduce(|a, b| self.binary(BinaryOp::And, a, b));
        mask.map_or_else(|| self.constant(Scalar::I1, &shape, 1.0), |mask| self.broadcast(mask, &shape))
    }

    pub fn load_at(&self, pointers: Value, mask: Value, elem: Scalar, other: f64) -> Value {
        let other = self.constant(elem, &self.shape(pointers), other);
        self.elementwise(Op::Load(MemoryHints::default()), &[pointers, mask, other], elem)
    }

    pub fn load(&self, tensor: &Tensor, spans: &[Span], other: f64) -> Value {
        self.load_at(self.pointers(tensor, spans), self.mask(tensor, spans), tensor.elem, other)
    }

    pub fn store(&self, tensor: &Tensor, spans: &[Span], value: Value) {
        let args = [self.pointers(tensor, spans), self.mask(tensor, spans), value];
        self.inst(Op::Store(MemoryHints::default()), &args, &[], &[]);
    }
}
