//! Softmax and norms.

use smalti_kernels::ops as inner;

use super::Queue;
use crate::{Result, Tensor, TensorMut};

/// A layer norm or an RMS norm over the last axis.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    /// `[..., n]`.
    pub input: &'a Tensor<'a>,
    /// `[n]`.
    pub weight: Option<&'a Tensor<'a>>,
    /// `[n]`.
    pub bias: Option<&'a Tensor<'a>>,
    /// Added under the square root.
    pub eps: f64,
    centers: bool,
}

/// The outputs of [`Queue::norm_backward`].
#[derive(Debug)]
#[non_exhaustive]
pub struct NormGradients<'a> {
    /// `[m, n]`.
    pub input: TensorMut<'a>,
    /// `[n]`.
    pub weight: Option<TensorMut<'a>>,
    /// `[n]`.
    pub bias: Option<TensorMut<'a>>,
}

impl<'a> NormGradients<'a> {
    /// The input's alone.
    pub fn new(input: TensorMut<'a>) -> Self {
        Self { input, weight: None, bias: None }
    }
}

impl<'a> Norm<'a> {
    /// Subtracts the mean, and divides by the standard deviation.
    pub fn layer(input: &'a Tensor<'a>, eps: f64) -> Self {
        Self { input, weight: None, bias: None, eps, centers: true }
    }

    /// Divides by the root of the mean square.
    pub fn rms(input: &'a Tensor<'a>, eps: f64) -> Self {
        Self { centers: false, ..Self::layer(input, eps) }
    }

    fn run(
        &self,
        queue: &Queue,
        work: impl FnOnce(&inner::Queue, &inner::Norm) -> smalti_kernels::Result<()>,
    ) -> Result<()> {
        let input = queue.input("input", self.input)?;
        let (weight, bias) = (queue.optional("weight", self.weight)?, queue.optional("bias", self.bias)?);
        let mut norm =
            if self.centers { inner::Norm::layer(&input, self.eps) } else { inner::Norm::rms(&input, self.eps) };
        (norm.weight, norm.bias) = (weight.as_ref(), bias.as_ref());
        queue.run(|queue| work(queue, &norm))
    }
}

impl Queue {
    /// `out` has the input's shape.
    pub fn norm(&self, norm: &Norm, out: &mut TensorMut) -> Result<()> {
        let out = self.output("out", out)?;
        norm.run(self, |queue, norm| queue.norm(norm, &out))
    }

    /// The input is a matrix here, and `gradient` is that of the result.
    pub fn norm_backward(&self, norm: &Norm, gradient: &Tensor, out: &mut NormGradients) -> Result<()> {
        let (gradient, input) =
            (self.input("gradient", gradient)?, self.output("the input's gradient", &mut out.input)?);
        let weight = self.optional_output("the weight's gradient", out.weight.as_mut())?;
        let bias = self.optional_output("the bias's gradient", out.bias.as_mut())?;
        let out = inner::NormGradients { input: &input, weight: weight.as_ref(), bias: bias.as_ref() };
        norm.run(self, |queue, norm| queue.norm_backward(norm, &gradient, &out))
    }

    /// Softmax along one axis. `out` may have another float type.
    pub fn softmax(&self, input: &Tensor, axis: usize, out: &mut TensorMut) -> Result<()> {
        let (input, out) = (self.input("input", input)?, self.output("out", out)?);
        self.run(|queue| queue.softmax(&input, axis, &out))
    }

    /// The gradient of the input, from the `result` of [`Queue::softmax`] and its `gradient`.
    pub fn softmax_backward(&self, result: &Tensor, gradient: &Tensor, axis: usize, out: &mut TensorMut) -> Result<()> {
        let (result, gradient) = (self.input("result", result)?, self.input("gradient", gradient)?);
        let out = self.output("out", out)?;
        self.run(|queue| queue.softmax_backward(&result, &gradient, axis, &out))
    }
}
