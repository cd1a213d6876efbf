//! Scaled dot-product attention.

use smalti_kernels::ops as inner;

use super::Queue;
use crate::{Result, Tensor, TensorMut};

/// `softmax(scale * query @ key.T + mask) @ value`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attention<'a> {
    /// `[..., heads, queries, depth]`.
    pub query: &'a Tensor<'a>,
    /// `[..., key heads, keys, depth]`. Each key head serves a run of `heads / key heads` query heads.
    pub key: &'a Tensor<'a>,
    /// `[..., key heads, keys, value depth]`.
    pub value: &'a Tensor<'a>,
    /// It broadcasts to `[..., heads, queries, keys]`. Floats are added, and booleans say which keys are seen.
    pub mask: Option<&'a Tensor<'a>>,
    /// Whether query `i` sees only the keys up to `i`.
    pub is_causal: bool,
    /// `1 / sqrt(depth)` if it is `None`.
    pub scale: Option<f64>,
    /// The share of weights that are dropped, and an `i64` seed for each of `[..., heads]`.
    pub dropout: Option<(f64, &'a Tensor<'a>)>,
    /// Whether a GPU may drop the low 13 bits of `f32` operands.
    pub allow_tf32: bool,
}

/// The outputs of [`Queue::attention_backward`].
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionGradients<'a> {
    /// Like the query.
    pub query: TensorMut<'a>,
    /// Like the key.
    pub key: TensorMut<'a>,
    /// Like the value.
    pub value: TensorMut<'a>,
    /// `[..., heads, queries, keys]`. If attention is causal, it must come filled with zeros.
    pub mask: Option<TensorMut<'a>>,
}

impl<'a> AttentionGradients<'a> {
    /// Without the mask's.
    pub fn new(query: TensorMut<'a>, key: TensorMut<'a>, value: TensorMut<'a>) -> Self {
        Self { query, key, value, mask: None }
    }
}

impl<'a> Attention<'a> {
    /// Every query sees every key.
    pub fn new(query: &'a Tensor<'a>, key: &'a Tensor<'a>, value: &'a Tensor<'a>) -> Self {
        Self { query, key, value, mask: None, is_causal: false, scale: None, dropout: None, allow_tf32: false }
    }

    fn run(
        &self,
        queue: &Queue,
        work: impl FnOnce(&inner::Queue, &inner::Attention) -> smalti_kernels::Result<()>,
    ) -> Result<()> {
        let (query, key) = (queue.input("query", self.query)?, queue.input("key", self.key)?);
        let (value, mask) = (queue.input("value", self.value)?, queue.optional("mask", self.mask)?);
        let (share, seeds) = self.dropout.unzip();
        let seeds = queue.optional("the seeds", seeds)?;
        let mut attention = inner::Attention::new(&query, &key, &value);
        (attention.mask, attention.dropout) = (mask.as_ref(), share.zip(seeds.as_ref()));
        (attention.is_causal, attention.scale, attention.allow_tf32) = (self.is_causal, self.scale, self.allow_tf32);
        queue.run(|queue| work(queue, &attention))
    }
}

impl Queue {
    /// `out` is `[..., heads, queries, value depth]`. `statistics` are what [`Queue::attention_backward`] needs:
    /// `[..., heads, 1, queries]`, with 2 in place of 1 under a mask of floats, in `f32` or for `f64` in that.
    pub fn attention(
        &self,
        attention: &Attention,
        out: &mut TensorMut,
        statistics: Option<&mut TensorMut>,
    ) -> Result<()> {
        let (out, statistics) = (self.output("out", out)?, self.optional_output("statistics", statistics)?);
        attention.run(self, |queue, attention| queue.attention(attention, &out, statistics.as_ref()))
    }

    /// `result` and `statistics` are those of [`Queue::attention`], and `gradient` is the result's.
    pub fn attention_backward(
        &self,
        attention: &Attention,
        result: &Tensor,
        statistics: &Tensor,
        gradient: &Tensor,
        out: &mut AttentionGradients,
    ) -> Result<()> {
        let given =
            [self.input("result", result)?, self.input("statistics", statistics)?, self.input("gradient", gradient)?];
        let mask = self.optional_output("the mask's gradient", out.mask.as_mut())?;
        let out = inner::AttentionGradients {
            query: &self.output("the query's gradient", &mut out.query)?,
            key: &self.output("the key's gradient", &mut out.key)?,
            value: &self.output("the value's gradient", &mut out.value)?,
            mask: mask.as_ref(),
        };
        attention.run(self, |queue, attention| queue.attention_backward(attention, given.each_ref(), &out))
    }
}
