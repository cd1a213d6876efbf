//! The model: from a step's tokens to its logits.

use smalti_kernels::Tensor;

use crate::Result;
use crate::config::Config;
use crate::inputs::{Shape, Tensors};
use crate::kernels::{Biased, Ending, Groups, Kernels, Paged, Scaled};
use crate::scratch::{Mlp, Routing, Scratch};
use crate::weights::{Layer, Projection, Weights};

/// All that a step reads and writes.
pub struct Network {
    pub config: Config,
    pub weights: Weights,
    pub frequencies: Tensor,
    /// `[layer, keys or values, page, head, token of the page, depth]`
    pub cache: Tensor,
    pub scratch: Scratch,
    pub inputs: Tensors,
}

struct Step<'a> {
    kernels: &'a Kernels<'a>,
    network: &'a Network,
    scratch: &'a Scratch,
    shape: Shape,
    /// What the residual stream has yet to take in.
    delta: Option<Biased>,
}

pub fn forward(kernels: &Kernels, network: &Network, shape: Shape) -> Result<()> {
    let Network { config, weights, scratch, inputs, .. } = network;
    let mut step = Step { kernels, network, scratch, shape, delta: None };
    let (table, residual) = (weights.embedding.matrices.values.at(0, 0), step.rows(&scratch.residual));
    kernels.embed(inputs, &table, &network.frequencies, config.rope.magnitude, &residual, &scratch.angles)?;
    for (index, layer) in (0..).zip(&weights.layers) {
        step.attention(layer, &network.cache.at(0, index))?;
        match (&layer.router, &scratch.routing, &scratch.mlp) {
            (Some(router), Some(routing), _) => step.experts(layer, router, routing)?,
            (None, _, Some(mlp)) => step.mlp(layer, mlp)?,
            _ => unreachable!("the scratch has room for each kind of layer"),
        }
    }
    step.head()
}

/// Each linear layer's columns of a projection's output.
fn parts<const N: usize>(projection: &Projection, out: &Tensor) -> [Biased; N] {
    std::array::from_fn(|index| {
        let part = &projection.parts[index];
        Biased { values: out.narrowed(1, part.start, part.rows), bias: part.bias.clone() }
    })
}

impl Step<'_> {
    fn rows(&self, tensor: &Tensor) -> Tensor {
        tensor.narrowed(0, 0, self.shape.rows)
    }

    fn norm(&mut self, weight: &Tensor, picks: Option<&Tensor>, out: &Scaled) -> Result<()> {
        let (delta, epsilon) = (self.delta.take(), self.network.config.epsilon);
        self.kernels.norm(&self.scratch.residual, delta.as_ref(), picks, weight, epsilon, out)
    }

    /// Projects a norm of the residual stream in one kernel if it can, and says whether it did.
    fn fused(&self, weight: &Tensor, projection: &Projection, ending: Ending, out: &Tensor) -> Result<bool> {
        let can = self.delta.is_none() && self.kernels.is_single(self.shape.rows, projection);
        if can {
            let norm = Some((weight, self.network.config.epsilon));
            self.kernels.project_single(&self.scratch.residual, norm, projection, ending, out)?;
        }
        Ok(can)
    }

    /// Adds a projection to the residual stream.
    fn add(&mut self, x: &Scaled, projection: &Projection) -> Result<()> {
        if x.scales.is_none() && self.kernels.is_single(self.shape.rows, projection) {
            return self.kernels.project_single(&x.values, None, projection, Ending::Added, &self.scratch.residual);
        }
        let delta = self.rows(&self.scratch.delta);
        [self.delta] = parts(projection, &delta).map(Some);
        self.kernels.project(x, projection, None, &delta)
    }

    fn attention(&mut self, layer: &Layer, cache: &Tensor) -> Result<()> {
        let (kernels, scratch, Network { config, inputs, .. }) = (self.kernels, self.scratch, self.network);
        let (x, qkv) = (scratch.operand.top(self.shape.rows), self.rows(&scratch.qkv));
        if !self.fused(&layer.attention_norm, &layer.qkv, Ending::Plain, &qkv)? {
            self.norm(&layer.attention_norm, None, &x)?;
            kernels.project(&x, &layer.qkv, None, &qkv)?;
        }

        let attended = self.rows(&scratch.attended);
        let paged = Paged {
            config,
            inputs,
            queries: self.rows(&scratch.queries).unmerged(1, config.heads),
            keys: cache.at(0, 0),
            values: cache.at(0, 1),
            window: layer.window,
        };
        kernels.rope(&paged, &parts(&layer.qkv, &qkv), &layer.head_norms, &scratch.angles)?;
        kernels.attend(&paged, self.shape, &scratch.parts, &attended.unmerged(1, config.heads))?;
        let rounded = scratch.rounded_attended.as_ref().filter(|_| !kernels.is_single(self.shape.rows, &layer.output));
        let Some(rounded) = rounded.map(|all| all.top(self.shape.rows)) else {
            return self.add(&attended.into(), &layer.output);
        };
        kernels.gather(&attended, None, &rounded)?;
        self.add(&rounded, &layer.output)
    }

    /// The first half of an MLP.
    fn gated(&self, x: &Scaled, layer: &Layer, groups: Option<&Groups>, mlp: &Mlp) -> Result<Scaled> {
        let rows = x.values.shape()[0];
        let (gate_up, gated) = (mlp.gate_up.narrowed(0, 0, rows), mlp.gated.top(rows));
        self.kernels.project(x, &layer.gate_up, groups, &gate_up)?;
        self.kernels.swiglu(&parts(&layer.gate_up, &gate_up), &gated)?;
        Ok(gated)
    }

    fn mlp(&mut self, layer: &Layer, mlp: &Mlp) -> Result<()> {
        let (x, gated) =
            (self.scratch.operand.top(self.shape.rows), self.rows(&mlp.gate_up).narrowed(1, 0, layer.down.inputs));
        if self.kernels.is_single(self.shape.rows, &layer.down)
            && self.fused(&layer.mlp_norm, &layer.gate_up, Ending::Gated, &gated)?
        {
            return self.add(&gated.into(), &layer.down);
        }
        self.norm(&layer.mlp_norm, None, &x)?;
        self.add(&self.gated(&x, layer, None, mlp)?, &layer.down)
    }

    fn experts(&mut self, layer: &Layer, router: &Projection, routing: &Routing) -> Result<()> {
        let (kernels, experts) = (self.kernels, self.network.config.experts.expect("a router has experts"));
        let (normed, logits) = (Scaled::from(self.rows(&self.scratch.normed)), self.rows(&routing.logits));
        self.norm(&layer.mlp_norm, None, &normed)?;
        kernels.project(&normed, router, None, &logits)?;
        let groups = kernels.route(experts, &logits, routing)?;

        let rows = groups.owners.shape()[0];
        let (x, results) = (routing.operand.top(rows), routing.results.narrowed(0, 0, rows));
        kernels.gather(&normed.values, Some(&routing.sources), &x)?;
        kernels.project(&self.gated(&x, layer, Some(&groups), &routing.mlp)?, &layer.down, Some(&groups), &results)?;
        let delta = self.rows(&self.scratch.delta);
        kernels.mix(&results, &routing.places, &routing.shares, experts.chosen, &delta)?;
        self.delta = Some(Biased { values: delta, bias: None });
        Ok(())
    }

    fn head(&mut self) -> Result<()> {
        let (Network { weights, inputs, .. }, picks) = (self.network, self.shape.picks);
        let logits = self.scratch.logits.narrowed(0, 0, picks);
        if picks == 0 || self.fused(&weights.norm, &weights.head, Ending::Plain, &logits)? {
            return Ok(());
        }
        let x = Scaled::from(self.scratch.normed.narrowed(0, 0, picks));
        self.norm(&weights.norm, Some(&inputs.picks), &x)?;
        self.kernels.project(&x, &weights.head, None, &logits)
    }
}
