//! The arrays that a step works in. All layers use the same ones.

use smalti_kernels::{DType, Tensor};

use crate::Result;
use crate::arena::Arena;
use crate::config::{Config, Experts};
use crate::kernels::{self, BLOCK, Scaled, Tuning};
use crate::plan::Sizes;
use crate::weights::{Layer, Weights};

/// Each array has a row for each token of the largest step, unless it says otherwise.
pub struct Scratch {
    pub residual: Tensor,
    /// What the last projection adds to the residual stream. The next norm adds it.
    pub delta: Tensor,
    /// Cosines, and then sines.
    pub angles: Tensor,
    /// An unrounded norm, for a router or the head.
    pub normed: Tensor,
    /// A norm as the layers' weights take it.
    pub operand: Scaled,
    pub qkv: Tensor,
    pub queries: Tensor,
    pub attended: Tensor,
    /// The same in FP8.
    pub rounded_attended: Option<Scaled>,
    /// Room for the parts of a split attention, and for their weights.
    pub parts: [Tensor; 2],
    pub mlp: Option<Mlp>,
    pub routing: Option<Routing>,
    /// With a row for each pick.
    pub logits: Tensor,
}

pub struct Mlp {
    pub gate_up: Tensor,
    pub gated: Scaled,
}

pub struct Routing {
    pub logits: Tensor,
    /// These three have an element for each pair of a token and one of its experts.
    pub choices: Tensor,
    pub shares: Tensor,
    pub places: Tensor,
    /// These and the rest have the rows of the grouped products.
    pub sources: Tensor,
    pub owners: Tensor,
    pub operand: Scaled,
    pub mlp: Mlp,
    pub results: Tensor,
}

struct Layout<'a> {
    sizes: &'a Sizes,
    arena: &'a mut Arena,
}

impl Scratch {
    pub fn lay_out(config: &Config, weights: &Weights, sizes: &Sizes, arena: &mut Arena) -> Result<Self> {
        let (rows, activations, mut layout) = (sizes.step_tokens, sizes.activations, Layout { sizes, arena });
        let (hidden, attended) = (config.hidden, config.heads * config.depth);
        let tuning = Tuning::new(sizes)?;
        let parts = (1..=sizes.max_batch).map(|rows| rows * kernels::splits(&tuning, config, rows)).max().unwrap_or(0);
        let layer = |has_experts| weights.layers.iter().find(|layer| layer.router.is_some() == has_experts);
        Ok(Self {
            residual: layout.matrix(DType::FP32, rows, hidden),
            delta: layout.matrix(activations, rows, hidden),
            angles: layout.matrix(DType::FP32, rows, config.depth),
            normed: layout.matrix(activations, rows, hidden),
            operand: layout.operand(rows, hidden),
            qkv: layout.matrix(activations, rows, weights.layers[0].qkv.outputs()),
            queries: layout.matrix(activations, rows, attended),
            attended: layout.matrix(activations, rows, attended),
            rounded_attended: sizes.fp8_activations.then(|| layout.operand(rows, attended)),
            parts: [attended, config.heads].map(|width| layout.arena.take(DType::FP32, &[parts * width])),
            mlp: layer(false).map(|layer| layout.mlp(layer, rows)),
            routing: layer(true).zip(config.experts).map(|(layer, experts)| layout.routing(layer, experts)),
            logits: layout.matrix(DType::FP32, sizes.logit_rows, config.vocabulary),
        })
    }
}

impl Layout<'_> {
    /// Its rows start on multiples of 16 bytes.
    fn matrix(&mut self, element: DType, rows: u64, columns: u64) -> Tensor {
        self.arena.take(element, &[rows, columns.next_multiple_of(16)]).narrowed(1, 0, columns)
    }

    fn operand(&mut self, rows: u64, columns: u64) -> Scaled {
        if !self.sizes.fp8_activations {
            return self.matrix(self.sizes.activations, rows, columns).into();
        }
        // A GEMM is fastest if the scales of neighbouring rows are neighbours.
        let scales = self.matrix(DType::FP32, columns.div_ceil(BLOCK), rows).transposed();
        Scaled { values: self.matrix(DType::FP8E4NV, rows, columns), scales: Some(scales) }
    }

    fn mlp(&mut self, layer: &Layer, rows: u64) -> Mlp {
        let gate_up = self.matrix(self.sizes.activations, rows, layer.gate_up.outputs());
        Mlp { gate_up, gated: self.operand(rows, layer.down.inputs) }
    }

    fn routing(&mut self, layer: &Layer, experts: Experts) -> Routing {
        let (tokens, hidden) = (self.sizes.step_tokens, layer.gate_up.inputs);
        let (pairs, rows) =
            (tokens * experts.chosen, kernels::grouped_rows(experts, tokens, kernels::WIDEST_ALIGNMENT));
        Routing {
            logits: self.matrix(DType::FP32, tokens, experts.count),
            choices: self.arena.take(DType::INT32, &[pairs]),
            shares: self.arena.take(DType::FP32, &[pairs]),
            places: self.arena.take(DType::INT32, &[pairs]),
            sources: self.arena.take(DType::INT32, &[rows]),
            owners: self.arena.take(DType::INT32, &[rows]),
            operand: self.operand(rows, hidden),
            mlp: self.mlp(layer, rows),
            results: self.matrix(self.sizes.activations, rows, hidden),
        }
    }
}
