//! Where each of a model's weights lies on a device, and which tensor of the checkpoint it comes from.

use std::collections::BTreeSet;

use smalti_kernels::{DType, Tensor};

use crate::arena::Arena;
use crate::checkpoint::{Checkpoint, Stored};
use crate::config::{Config, Experts, LayerConfig};
use crate::kernels::{BLOCK, Scaled};
use crate::{Error, Precision, Result};

pub struct Weights {
    pub embedding: Projection,
    pub layers: Vec<Layer>,
    pub norm: Tensor,
    pub head: Projection,
}

pub struct Layer {
    pub window: Option<u64>,
    pub attention_norm: Tensor,
    pub qkv: Projection,
    /// Of queries and of keys.
    pub head_norms: [Option<Tensor>; 2],
    pub output: Projection,
    pub mlp_norm: Tensor,
    /// With one, the two projections below have a matrix for each expert.
    pub router: Option<Projection>,
    pub gate_up: Projection,
    pub down: Projection,
}

/// Linear layers with one input, one below another, so that they take one product.
#[derive(Clone)]
pub struct Projection {
    /// In one of the formats of `linear.py`.
    pub matrices: Scaled,
    pub inputs: u64,
    pub parts: Vec<Part>,
}

#[derive(Clone)]
pub struct Part {
    pub start: u64,
    pub rows: u64,
    pub bias: Option<Tensor>,
}

impl Projection {
    pub fn outputs(&self) -> u64 {
        self.matrices.values.shape()[1]
    }
}

/// One matrix of the checkpoint, and its place. That may have further rows, which become zeros.
pub struct Transfer {
    pub source: Source,
    pub place: Scaled,
}

#[derive(Clone)]
pub struct Source {
    pub values: Stored,
    /// Of FP8.
    pub scales: Option<Stored>,
}

impl Source {
    /// `start` is a multiple of the block if there are scales.
    pub fn rows(&self, start: u64, count: u64) -> Self {
        let scales = self.scales.as_ref().map(|scales| scales.rows(start / BLOCK, count.div_ceil(BLOCK)));
        Self { values: self.values.rows(start, count), scales }
    }
}

struct Layout<'a> {
    config: &'a Config,
    checkpoint: &'a Checkpoint,
    precision: Precision,
    arena: &'a mut Arena,
    transfers: Vec<Transfer>,
    used: BTreeSet<String>,
}

pub fn lay_out(
    config: &Config,
    checkpoint: &Checkpoint,
    precision: Precision,
    arena: &mut Arena,
) -> Result<(Weights, Vec<Transfer>)> {
    let mut layout = Layout { config, checkpoint, precision, arena, transfers: Vec::new(), used: BTreeSet::new() };
    // A file of tied weights may keep either name. If it has both, each is used as it is.
    let names = ["model.embed_tokens", "lm_head"];
    let [embedding, head] = [0, 1].map(|own| {
        let is_tied = config.ties_embeddings && !checkpoint.has(&format!("{}.weight", names[own]));
        names[if is_tied && (own == 1 || checkpoint.has("lm_head.weight")) { 1 - own } else { own }]
    });
    let table = layout.unquantized(embedding, config.vocabulary)?;
    let layers = config.layers.iter().enumerate().map(|(index, layer)| layout.layer(index, layer));
    let weights = Weights {
        layers: layers.collect::<Result<_>>()?,
        norm: layout.vector("model.norm.weight", config.hidden)?,
        head: if head == embedding { table.clone() } else { layout.unquantized(head, config.vocabulary)? },
        embedding: table,
    };
    // A weight that is left out would change the results in silence.
    let is_left_out = |name: &&str| !layout.used.contains(*name) && !name.ends_with("rotary_emb.inv_freq");
    if let Some(name) = checkpoint.names().find(is_left_out) {
        return Err(Error::Model(format!("the checkpoint has {name}, which this {} has no place for", config.class)));
    }
    Ok((weights, layout.transfers))
}

impl Layout<'_> {
    fn layer(&mut self, index: usize, layer: &LayerConfig) -> Result<Layer> {
        let (config, own) = (self.config, format!("model.layers.{index}"));
        let Config { hidden, depth, intermediate, .. } = *config;
        let (queries, keys) = (config.heads * depth, config.key_heads * depth);
        let mut linear = |parts: &[(&str, u64)], inputs, has_bias| {
            let parts = Vec::from_iter(parts.iter().map(|(name, rows)| (format!("{own}.{name}_proj"), *rows)));
            self.linear(&parts, inputs, has_bias, self.precision)
        };
        let qkv = [("self_attn.q", queries), ("self_attn.k", keys), ("self_attn.v", keys)];
        let qkv = linear(&qkv, hidden, config.has_qkv_bias)?;
        let output = linear(&[("self_attn.o", hidden)], queries, config.has_output_bias)?;
        let (router, [gate_up, down]) = match config.experts.filter(|_| layer.has_experts) {
            None => {
                let gate_up =
                    linear(&[("mlp.gate", intermediate), ("mlp.up", intermediate)], hidden, config.has_mlp_bias)?;
                (None, [gate_up, linear(&[("mlp.down", hidden)], intermediate, config.has_mlp_bias)?])
            }
            Some(experts) => (
                Some(self.unquantized(&format!("{own}.mlp.gate"), experts.count)?),
                self.experts(&format!("{own}.mlp.experts"), experts)?,
            ),
        };
        let mut head_norm = |name| {
            config
                .has_head_norms
                .then(|| self.vector(&format!("{own}.self_attn.{name}_norm.weight"), depth))
                .transpose()
        };
        Ok(Layer {
            window: layer.window,
            head_norms: [head_norm("q")?, head_norm("k")?],
            attention_norm: self.vector(&format!("{own}.input_layernorm.weight"), hidden)?,
            mlp_norm: self.vector(&format!("{own}.post_attention_layernorm.weight"), hidden)?,
            qkv,
            output,
            router,
            gate_up,
            down,
        })
    }

    /// A checkpoint has a tensor for each expert, or one for all.
    fn experts(&mut self, own: &str, Experts { count, intermediate, .. }: Experts) -> Result<[Projection; 2]> {
        let (hidden, stacked) = (self.config.hidden, format!("{own}.gate_up_proj"));
        let [gates, ups, downs] = if self.checkpoint.has(&stacked) {
            let gate_up = self.plain(&stacked, &[count, 2 * intermediate, hidden])?;
            let down = self.plain(&format!("{own}.down_proj"), &[count, hidden, intermediate])?;
            let each =
                |all: &Source, first, rows, step| Vec::from_iter((0..count).map(|e| all.rows(first + e * step, rows)));
            [
                each(&gate_up, 0, intermediate, 2 * intermediate),
                each(&gate_up, intermediate, intermediate, 2 * intermediate),
                each(&down, 0, hidden, hidden),
            ]
        } else {
            let mut each = |name, rows, columns| -> Result<Vec<_>> {
                (0..count).map(|expert| self.matrix(&format!("{own}.{expert}.{name}_proj"), rows, columns)).collect()
            };
            [
                each("gate", intermediate, hidden)?,
                each("up", intermediate, hidden)?,
                each("down", hidden, intermediate)?,
            ]
        };
        Ok([self.stack(vec![gates, ups], self.precision), self.stack(vec![downs], self.precision)])
    }

    /// The embedding, the head and the routers lose too much in 8 bits or 4.
    fn unquantized(&mut self, name: &str, rows: u64) -> Result<Projection> {
        let precision = if self.precision == Precision::Fp32 { Precision::Fp32 } else { Precision::Bf16 };
        self.linear(&[(name.into(), rows)], self.config.hidden, false, precision)
    }

    fn linear(
        &mut self,
        parts: &[(String, u64)],
        inputs: u64,
        has_bias: bool,
        precision: Precision,
    ) -> Result<Projection> {
        let sources = parts.iter().map(|(name, rows)| Ok(vec![self.matrix(name, *rows, inputs)?]));
        let sources = sources.collect::<Result<_>>()?;
        let mut projection = self.stack(sources, precision);
        for (part, (name, rows)) in projection.parts.iter_mut().zip(parts).filter(|_| has_bias) {
            part.bias = Some(self.vector(&format!("{name}.bias"), *rows)?);
        }
        Ok(projection)
    }

    /// Takes each expert's matrix of each part.
    fn stack(&mut self, sources: Vec<Vec<Source>>, precision: Precision) -> Projection {
        let first = &sources[0][0].values;
        let (experts, inputs) = (sources[0].len() as u64, first.shape[1]);
        let is_alike = |source: &Source| source.values.element == first.element && source.scales.is_none();
        let element = match precision {
            Precision::Fp32 if sources.iter().flatten().all(is_alike) => first.element,
            Precision::Fp32 => DType::FP32,
            Precision::Bf16 => DType::BF16,
            Precision::Fp8 => DType::FP8E4NV,
            Precision::Int4 => DType::UINT8,
        };
        // A block of FP8 has one scale, so it must not reach into the next part.
        let grain = if precision == Precision::Fp8 { BLOCK } else { 1 };
        let (mut parts, mut outputs) = (Vec::new(), 0u64);
        for rows in sources.iter().map(|part| part[0].values.shape[0]) {
            parts.push(Part { start: outputs.next_multiple_of(grain), rows, bias: None });
            outputs = outputs.next_multiple_of(grain) + rows;
        }
        let blocks = inputs.div_ceil(BLOCK);
        let columns = if precision == Precision::Int4 { blocks * BLOCK / 2 } else { inputs };
        let values = self.arena.take(element, &[experts, outputs, columns]);
        let scales = match precision {
            Precision::Fp8 => Some(self.arena.take(DType::FP32, &[experts, outputs.div_ceil(BLOCK), blocks])),
            Precision::Int4 => Some(self.arena.take(DType::INT32, &[experts, outputs, 2 * blocks])),
            _ => None,
        };
        let matrices = Scaled { values, scales };
        for (part, sources) in parts.iter().zip(sources) {
            let rows = part.rows.next_multiple_of(grain).min(outputs - part.start);
            let place = |expert| matrices.expert(expert).weight_rows(part.start, rows);
            self.transfers.extend((0..).zip(sources).map(|(expert, source)| Transfer { source, place: place(expert) }));
        }
        Projection { matrices, inputs, parts }
    }

    fn vector(&mut self, name: &str, length: u64) -> Result<Tensor> {
        let (source, row) = (self.plain(name, &[length])?.rows(0, 1), self.arena.take(DType::FP32, &[1, length]));
        self.transfers.push(Transfer { source, place: row.clone().into() });
        Ok(row.at(0, 0))
    }

    fn matrix(&mut self, layer: &str, rows: u64, columns: u64) -> Result<Source> {
        let values = self.stored(&format!("{layer}.weight"), &[rows, columns])?;
        if values.element != DType::FP8E4NV {
            return Ok(Source { values, scales: None });
        }
        let blocks = [rows, columns].map(|size| size.div_ceil(BLOCK));
        Ok(Source { values, scales: Some(self.plain(&format!("{layer}.weight_scale_inv"), &blocks)?.values) })
    }

    fn plain(&mut self, name: &str, shape: &[u64]) -> Result<Source> {
        let values = self.stored(name, shape)?;
        if values.element == DType::FP8E4NV {
            return Err(Error::Unsupported(format!("{name} is FP8, which only a single layer's matrix may be")));
        }
        Ok(Source { values, scales: None })
    }

    fn stored(&mut self, name: &str, shape: &[u64]) -> Result<Stored> {
        self.used.insert(name.into());
        self.checkpoint.get(name, shape)
    }
}
