//! Block-scaled FP8 and bf16 GEMMs, and their quantisation.

use smalti_kernels as inner;

use super::Queue;
use crate::{Device, Error, Result, Tensor, TensorMut};

/// `a @ b.T`, summed in `f32`, as DeepGEMM computes it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gemm<'a> {
    /// `[m, k]`.
    pub a: &'a Tensor<'a>,
    /// `[n, k]`.
    pub b: &'a Tensor<'a>,
    /// With `f32` scales for a and b, those are E4M3; otherwise they are `bf16`. A scale covers 128 columns.
    pub scales: Option<[&'a Tensor<'a>; 2]>,
    /// The rows of b that share a scale: 128, the default, or 1. In a it is 1.
    pub scale_rows: usize,
    /// Added to the product.
    pub c: Option<&'a Tensor<'a>>,
    /// Whether the product is added to what the output holds, in place of `c`.
    pub accumulate: bool,
    /// Which rows of a meet which matrix of b.
    pub grouping: Grouping<'a>,
    /// The most multiprocessors to use.
    pub multiprocessors: Option<u32>,
    /// Whether several blocks may each sum a part of k, as by default. Without that, a row has the same bits for any m.
    pub split_k: bool,
    /// Whether the code is made for this n alone, as by default. It never is for m.
    pub constant_n: bool,
    /// Likewise for k.
    pub constant_k: bool,
}

/// Which rows of a [`Gemm`]'s a meet which matrix of b.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Grouping<'a> {
    /// There is one matrix.
    Dense,
    /// b is `[groups, n, k]`. Each aligned run of rows of a belongs to the group of its first. Its rows with any other
    /// mark, such as -1, are left as they are.
    Contiguous {
        /// `[m]` of `i32`: each row's group.
        groups: &'a Tensor<'a>,
        /// The rows of a run: a multiple of 64. DeepGEMM's is 128.
        alignment: usize,
    },
    /// All arrays have a first axis of groups.
    Masked {
        /// `[groups]` of `i32`: the rows of each that are computed. They are read only on the device.
        counts: &'a Tensor<'a>,
        /// A guess at their mean.
        expected: usize,
    },
}

impl<'a> Gemm<'a> {
    /// A dense `bf16` product; the fields make it any other.
    pub fn new(a: &'a Tensor<'a>, b: &'a Tensor<'a>) -> Self {
        Self {
            a,
            b,
            scales: None,
            scale_rows: 128,
            c: None,
            accumulate: false,
            grouping: Grouping::Dense,
            multiprocessors: None,
            split_k: true,
            constant_n: true,
            constant_k: true,
        }
    }

    /// A dense FP8 product.
    pub fn scaled(a: &'a Tensor<'a>, a_scales: &'a Tensor<'a>, b: &'a Tensor<'a>, b_scales: &'a Tensor<'a>) -> Self {
        Self { scales: Some([a_scales, b_scales]), ..Self::new(a, b) }
    }
}

/// Rounds to E4M3. A scale is its block's largest magnitude over 448.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Quantize<'a> {
    /// `[m, n]` or `[groups, m, n]`.
    pub x: &'a Tensor<'a>,
    /// Whether a scale covers 128 rows. Otherwise it covers one. It always covers 128 columns.
    pub per_block: bool,
    /// A row of `x` is gates and then as many values, and what is rounded is `silu(gate) * value`.
    pub swiglu: bool,
    /// Scales are rounded up to powers of two.
    pub power_of_two: bool,
    /// `[groups]` of `i32`: the rows of each group that are read and written.
    pub counts: Option<&'a Tensor<'a>>,
}

impl<'a> Quantize<'a> {
    /// With scales for each row; the fields make it any other kind.
    pub fn new(x: &'a Tensor<'a>) -> Self {
        Self { x, per_block: false, swiglu: false, power_of_two: false, counts: None }
    }
}

impl Queue {
    /// `out` is `[m, n]` of `bf16` or `f32`.
    ///
    /// ```
    /// use smalti::ops::{Gemm, Queue};
    /// use smalti::{Device, E4M3};
    ///
    /// let device = Device::best()?;
    /// let (ones, half) = (device.upload(&[E4M3::from_f32(1.0); 128])?, device.upload(&[0.5f32])?);
    /// let (row, scale, mut out) = (ones.view(&[1, 128])?, half.view(&[1, 1])?, device.zeros::<f32>(1)?);
    /// Queue::new(device).gemm(&Gemm::scaled(&row, &scale, &row, &scale), &mut out.view_mut(&[1, 1])?)?;
    /// assert_eq!(out.to_vec()?, [32.0]);
    /// # Ok::<(), smalti::Error>(())
    /// ```
    pub fn gemm(&self, gemm: &Gemm, out: &mut TensorMut) -> Result<()> {
        if gemm.accumulate && gemm.c.is_some() {
            return Err(Error::argument("a GEMM that accumulates cannot have a c"));
        }
        let (a, b) = (self.input("a", gemm.a)?, self.input("b", gemm.b)?);
        let (c, d) = (self.optional("c", gemm.c)?, self.output("out", out)?);
        let scale = |side: usize| self.optional("the scales", gemm.scales.map(|scales| scales[side]));
        let (scales, marks) = (scale(0)?.zip(scale(1)?), &mut None);

        let mut inner = inner::Gemm::new(&a, &b, &d);
        (inner.scales, inner.scale_rows) = (scales.as_ref().map(|(a, b)| [a, b]), gemm.scale_rows as u64);
        inner.c = if gemm.accumulate { Some(&d) } else { c.as_ref() };
        inner.grouping = match gemm.grouping {
            Grouping::Dense => inner::Grouping::Dense,
            Grouping::Contiguous { groups, alignment } => {
                inner.settings.alignment = alignment as u64;
                inner::Grouping::Contiguous(marks.insert(self.input("groups", groups)?))
            }
            Grouping::Masked { counts, expected } => inner::Grouping::Masked {
                counts: marks.insert(self.input("counts", counts)?),
                expected: expected as u64,
            },
        };
        (inner.settings.multiprocessors, inner.settings.split_k) = (gemm.multiprocessors, gemm.split_k);
        (inner.settings.constant_n, inner.settings.constant_k) = (gemm.constant_n, gemm.constant_k);
        let Device { target, stream } = self.device;
        // SAFETY: as in `Queue::run`.
        self.run(|_| unsafe { inner.launch(target, stream) })
    }

    /// `values` is E4M3. `scales` is `f32` in any layout; a GEMM is fastest if a's have a stride of 1 along m, and a
    /// multiple of 4 along k.
    pub fn quantize(&self, quantize: &Quantize, values: &mut TensorMut, scales: &mut TensorMut) -> Result<()> {
        let (x, counts) = (self.input("x", quantize.x)?, self.optional("counts", quantize.counts)?);
        let (values, scales) = (self.output("the values", values)?, self.output("the scales", scales)?);
        let mut inner = inner::Quantize::new(&x, &values, &scales);
        (inner.per_block, inner.swiglu) = (quantize.per_block, quantize.swiglu);
        (inner.power_of_two, inner.counts) = (quantize.power_of_two, counts.as_ref());
        let Device { target, stream } = self.device;
        // SAFETY: as in `Queue::run`.
        self.run(|_| unsafe { inner.launch(target, stream) })
    }
}
