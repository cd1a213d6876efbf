//! Distances between all pairs of points.

use smalti_kernels::ops as inner;

use super::Queue;
use crate::{Result, Tensor, TensorMut};

/// The p-norm of the difference of each row of x and each row of y.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Distance<'a> {
    /// `[..., n1, d]`.
    pub x: &'a Tensor<'a>,
    /// `[..., n2, d]`.
    pub y: &'a Tensor<'a>,
    /// Above 0, or infinite.
    pub p: f64,
    /// Added to each difference.
    pub eps: f64,
}

impl<'a> Distance<'a> {
    /// With an `eps` of 0.
    pub fn new(x: &'a Tensor<'a>, y: &'a Tensor<'a>, p: f64) -> Self {
        Self { x, y, p, eps: 0.0 }
    }

    fn run(
        &self,
        queue: &Queue,
        work: impl FnOnce(&inner::Queue, &inner::Distance) -> smalti_kernels::Result<()>,
    ) -> Result<()> {
        let (x, y) = (queue.input("x", self.x)?, queue.input("y", self.y)?);
        let mut distance = inner::Distance::new(&x, &y, self.p);
        distance.eps = self.eps;
        queue.run(|queue| work(queue, &distance))
    }
}

impl Queue {
    /// `out` is `[..., n1, n2]`.
    pub fn cdist(&self, distance: &Distance, out: &mut TensorMut) -> Result<()> {
        let out = self.output("out", out)?;
        distance.run(self, |queue, distance| queue.cdist(distance, &out))
    }

    /// The gradients of x and y, with all batch axes, from the `result` of [`Queue::cdist`] and its `gradient`.
    pub fn cdist_backward(
        &self,
        distance: &Distance,
        result: &Tensor,
        gradient: &Tensor,
        of_x: Option<&mut TensorMut>,
        of_y: Option<&mut TensorMut>,
    ) -> Result<()> {
        let (result, gradient) = (self.input("result", result)?, self.input("gradient", gradient)?);
        let out = [self.optional_output("of_x", of_x)?, self.optional_output("of_y", of_y)?];
        let out = out.each_ref().map(Option::as_ref);
        distance.run(self, |queue, distance| queue.cdist_backward(distance, [&result, &gradient], out))
    }
}
