//! A model's `config.json`, with the defaults of transformers' class for it.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::rope::Rope;
use crate::{Error, Result};

const WIDTHS: RangeInclusive<u64> = 1..=1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
}

/// Each one's `model_type` and class.
const FAMILIES: [(Family, &str, &str); 5] = [
    (Family::Llama, "llama", "LlamaForCausalLM"),
    (Family::Mistral, "mistral", "MistralForCausalLM"),
    (Family::Qwen2, "qwen2", "Qwen2ForCausalLM"),
    (Family::Qwen3, "qwen3", "Qwen3ForCausalLM"),
    (Family::Qwen3Moe, "qwen3_moe", "Qwen3MoeForCausalLM"),
];

#[derive(Clone, Debug)]
pub struct Config {
    pub class: &'static str,
    pub vocabulary: u64,
    pub hidden: u64,
    pub intermediate: u64,
    pub heads: u64,
    pub key_heads: u64,
    /// Of a head.
    pub depth: u64,
    pub layers: Vec<LayerConfig>,
    pub experts: Option<Experts>,
    pub max_length: u64,
    pub epsilon: f64,
    pub rope: Rope,
    pub ties_embeddings: bool,
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    pub has_mlp_bias: bool,
    /// Whether each head of queries and keys is normalised.
    pub has_head_norms: bool,
    /// Whether the checkpoint is block-scaled FP8.
    pub is_fp8: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerConfig {
    /// How many tokens a token sees, with itself.
    pub window: Option<u64>,
    pub has_experts: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub count: u64,
    /// For each token.
    pub chosen: u64,
    pub intermediate: u64,
    /// Whether the shares of the chosen are scaled to add up to 1.
    pub renormalises: bool,
}

/// A JSON object, in which a null counts as absent.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a Map<String, Value>);

impl<'a> Fields<'a> {
    fn get<T>(self, name: &str, kind: &str, read: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.0.get(name).filter(|value| !value.is_null()) else { return Ok(None) };
        read(value).map(Some).ok_or_else(|| wrong(format!("{name} must be {kind}, not {:.60}", value.to_string())))
    }

    pub fn size(self, name: &str, range: RangeInclusive<u64>) -> Result<Option<u64>> {
        let kind = format!("a whole number from {} to {}", range.start(), range.end());
        self.get(name, &kind, |value| value.as_u64().filter(|size| range.contains(size)))
    }

    pub fn number(self, name: &str) -> Result<Option<f64>> {
        let is_sane = |number: &f64| (0.0..1e30).contains(number);
        self.get(name, "a number that is not negative", |value| value.as_f64().filter(is_sane))
    }

    pub fn flag(self, name: &str) -> Result<Option<bool>> {
        self.get(name, "true or false", Value::as_bool)
    }

    pub fn text(self, name: &str) -> Result<Option<&'a str>> {
        self.get(name, "a string", Value::as_str)
    }

    pub fn object(self, name: &str) -> Result<Option<Self>> {
        self.get(name, "an object", |value| value.as_object().map(Self))
    }

    fn list(self, name: &str) -> Result<Option<&'a Vec<Value>>> {
        self.get(name, "a list", Value::as_array)
    }

    /// For a field whose null means something else than its absence.
    fn size_or(self, name: &str, range: RangeInclusive<u64>, absent: Option<u64>) -> Result<Option<u64>> {
        if self.0.contains_key(name) { self.size(name, range) } else { Ok(absent) }
    }
}

pub fn wrong(reason: String) -> Error {
    Error::Model(format!("config.json: {reason}"))
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| wrong(format!("{name} is missing")))
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        let json: Value =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|it| wrong(it.to_string()))?;
        let fields = Fields(json.as_object().ok_or_else(|| wrong("it must hold an object".into()))?);
        let (family, class) = family(fields)?;
        let size = |name, range| required(name, fields.size(name, range)?);
        if let Some(activation) = fields.text("hidden_act")?.filter(|name| !["silu", "swish"].contains(name)) {
            return Err(Error::Unsupported(format!("the activation {activation} is not supported, only silu")));
        }
        let (hidden, heads) = (size("hidden_size", 1..=32768)?, size("num_attention_heads", 1..=1024)?);
        let (usual_key_heads, usual_length) = match family {
            Family::Llama => (None, 2048),
            Family::Mistral => (Some(8), 131072),
            Family::Qwen2 | Family::Qwen3 => (Some(32), 32768),
            Family::Qwen3Moe => (Some(4), 32768),
        };
        let key_heads = fields.size_or("num_key_value_heads", 1..=1024, usual_key_heads)?.unwrap_or(heads);
        if !heads.is_multiple_of(key_heads) {
            return Err(wrong(format!("{heads} heads cannot share {key_heads} heads of keys evenly")));
        }
        let usual_depth = if family == Family::Qwen3 { 128 } else { hidden / heads };
        let depth = fields.size("head_dim", WIDTHS)?.unwrap_or(usual_depth);
        if !(2..=256).contains(&depth) || depth % 2 == 1 || heads / key_heads > 64 {
            return Err(Error::Unsupported(format!(
                "heads must have an even size up to 256, and at most 64 may share their keys, not {depth} and {}",
                heads / key_heads
            )));
        }
        let experts = if family == Family::Qwen3Moe { experts(fields)? } else { None };
        let trained_length = fields.size("max_position_embeddings", 1..=1 << 24)?.unwrap_or(usual_length);
        let rope = Rope::parse(fields, depth, trained_length)?;
        let attention_bias = fields.flag("attention_bias")?.unwrap_or(false);
        let has_output_bias = attention_bias && !matches!(family, Family::Mistral | Family::Qwen2);
        Ok(Self {
            class,
            vocabulary: size("vocab_size", 1..=1 << 22)?,
            hidden,
            intermediate: size("intermediate_size", WIDTHS)?,
            heads,
            key_heads,
            depth,
            layers: layers(fields, family, size("num_hidden_layers", 1..=1024)?, experts.is_some())?,
            experts,
            max_length: rope.reach,
            epsilon: fields.number("rms_norm_eps")?.unwrap_or(1e-6),
            rope,
            ties_embeddings: fields.flag("tie_word_embeddings")?.unwrap_or(false),
            has_qkv_bias: has_output_bias || family == Family::Qwen2,
            has_output_bias,
            has_mlp_bias: family == Family::Llama && fields.flag("mlp_bias")?.unwrap_or(false),
            has_head_norms: matches!(family, Family::Qwen3 | Family::Qwen3Moe),
            is_fp8: is_fp8(fields)?,
        })
    }

    /// The heads of queries that share one of keys.
    pub fn group(&self) -> u64 {
        self.heads / self.key_heads
    }
}

fn family(fields: Fields) -> Result<(Family, &'static str)> {
    let class = fields.list("architectures")?.and_then(|all| all.first()?.as_str());
    let kind = fields.text("model_type")?;
    let named = required("model_type", class.or(kind))?;
    let fits = |(_, own_kind, own_class): &(_, &str, &str)| {
        kind.is_none_or(|kind| kind == *own_kind) && class.is_none_or(|class| class == *own_class)
    };
    let (family, _, class) = FAMILIES.into_iter().find(fits).ok_or_else(|| {
        Error::Unsupported(format!(
            "the architecture {named:.80} (model type {:.80}) is not supported; these are: {}",
            kind.unwrap_or("not given"),
            FAMILIES.map(|(.., class)| class).join(", ")
        ))
    })?;
    Ok((family, class))
}

fn experts(fields: Fields) -> Result<Option<Experts>> {
    // Newer files have the second name.
    let count = fields.size("num_experts", 0..=1023)?.or(fields.size("num_local_experts", 0..=1023)?).unwrap_or(128);
    if count == 0 {
        return Ok(None);
    }
    Ok(Some(Experts {
        count,
        chosen: fields.size("num_experts_per_tok", 1..=count.min(64))?.unwrap_or(count.min(8)),
        intermediate: fields.size("moe_intermediate_size", WIDTHS)?.unwrap_or(768),
        renormalises: fields.flag("norm_topk_prob")?.unwrap_or(false),
    }))
}

fn layers(fields: Fields, family: Family, count: u64, has_experts: bool) -> Result<Vec<LayerConfig>> {
    let slides = match family {
        Family::Llama => false,
        Family::Mistral => true,
        _ => fields.flag("use_sliding_window")?.unwrap_or(false),
    };
    let window = if slides { fields.size_or("sliding_window", 1..=1 << 30, Some(4096))? } else { None };
    let is_mixed = matches!(family, Family::Qwen2 | Family::Qwen3);
    let first_sliding = if is_mixed { fields.size("max_window_layers", 0..=1 << 30)?.unwrap_or(28) } else { 0 };
    let kinds = fields.list("layer_types")?.filter(|_| is_mixed || family == Family::Mistral);
    let (dense, step) = (fields.list("mlp_only_layers")?, fields.size("decoder_sparse_step", 1..=1024)?.unwrap_or(1));
    let layer = |index: u64| {
        let window = match kinds.map(|kinds| kinds.get(index as usize).and_then(Value::as_str)) {
            None => window.filter(|_| index >= first_sliding),
            Some(Some("full_attention")) => None,
            Some(Some("sliding_attention")) => Some(required("sliding_window", window)?),
            Some(Some(other)) => return Err(Error::Unsupported(format!("layers of {other:.80} are not supported"))),
            Some(None) => return Err(wrong(format!("layer_types does not name layer {index}"))),
        };
        let is_dense = dense.is_some_and(|dense| dense.contains(&index.into()));
        Ok(LayerConfig { window, has_experts: has_experts && !is_dense && (index + 1).is_multiple_of(step) })
    };
    (0..count).map(layer).collect()
}

fn is_fp8(fields: Fields) -> Result<bool> {
    let Some(quantization) = fields.object("quantization_config")? else { return Ok(false) };
    let method = quantization.text("quant_method")?.unwrap_or("an unnamed method");
    let has_blocks = quantization.list("weight_block_size")?.is_some_and(|sides| *sides == [128, 128]);
    if method == "fp8" && has_blocks {
        return Ok(true);
    }
    Err(Error::Unsupported(format!(
        "this checkpoint is quantised with {method:.80}{}, and only fp8 in blocks of 128 by 128 is supported. \
         Use the model's 16-bit checkpoint with --precision fp8 or int4",
        if method == "fp8" { " in other blocks" } else { "" }
    )))
}
