//! Damaged models get errors, and never a panic or a hang.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Map, Value, json};
use smalti_llm::{Options, Plan, Precision};
use smalti_runtime::Target;

fn config() -> Value {
    json!({
        "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 8, "hidden_size": 4,
        "intermediate_size": 6, "moe_intermediate_size": 2, "num_experts": 2, "num_experts_per_tok": 1,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 2,
        "decoder_sparse_step": 1, "mlp_only_layers": [], "use_sliding_window": true, "sliding_window": 4,
        "max_position_embeddings": 64, "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "quantization_config": null,
        "rope_theta": 100, "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 32},
    })
}

/// With the bytes of its data.
fn header() -> (Value, usize) {
    let layer: [(&str, &[usize]); 11] = [
        ("input_layernorm.weight", &[4]),
        ("post_attention_layernorm.weight", &[4]),
        ("self_attn.q_proj.weight", &[4, 4]),
        ("self_attn.k_proj.weight", &[2, 4]),
        ("self_attn.v_proj.weight", &[2, 4]),
        ("self_attn.o_proj.weight", &[4, 4]),
        ("self_attn.q_norm.weight", &[2]),
        ("self_attn.k_norm.weight", &[2]),
        ("mlp.gate.weight", &[2, 4]),
        ("mlp.experts.gate_up_proj", &[2, 4, 4]),
        ("mlp.experts.down_proj", &[2, 4, 2]),
    ];
    let others = [("model.embed_tokens.weight".into(), &[8, 4][..]), ("model.norm.weight".into(), &[4])];
    let (mut header, mut end) = (Map::new(), 0);
    for (name, shape) in layer.map(|(name, shape)| (format!("model.layers.0.{name}"), shape)).into_iter().chain(others)
    {
        let start = end;
        end += 2 * shape.iter().product::<usize>();
        header.insert(name, json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}));
    }
    (header.into(), end)
}

fn plan(folder: &Path, config: &Value, header: &Value, bytes: usize, precision: Precision) -> smalti_llm::Result<Plan> {
    let text = header.to_string().into_bytes();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("model.safetensors"), [&text.len().to_le_bytes(), &text[..], &vec![0; bytes]].concat())
        .unwrap();
    let mut options = Options::new(vec![Target::Cpu]);
    options.precision = Some(precision);
    Plan::new(folder, &options)
}

/// Of the value, and of all within it.
fn pointers(value: &Value, own: String) -> Vec<String> {
    let within: Vec<_> = match value {
        Value::Object(fields) => fields.iter().flat_map(|(name, it)| pointers(it, format!("{own}/{name}"))).collect(),
        Value::Array(items) => {
            (0..).zip(items).flat_map(|(index, it)| pointers(it, format!("{own}/{index}"))).collect()
        }
        _ => Vec::new(),
    };
    [vec![own], within].concat()
}

fn odd_values() -> Vec<Value> {
    let all = json!([
        0,
        1,
        3,
        -1,
        0.5,
        1e29,
        1 << 24,
        u64::MAX,
        null,
        true,
        "",
        "F8_E4M3",
        "F16",
        "I16",
        "llama3",
        [],
        [0],
        {}
    ]);
    all.as_array().unwrap().clone()
}

proptest! {
    #![proptest_config(Config { cases: 600, rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_changed_model_gets_a_plan_or_a_short_error(
        changes in prop::collection::vec((any::<bool>(), any::<Index>(), select(odd_values())), 1..3),
        precision in select(vec![Precision::Fp32, Precision::Bf16, Precision::Fp8, Precision::Int4]),
    ) {
        let (folder, mut config, (mut header, bytes)) = (tempfile::tempdir().unwrap(), config(), header());
        prop_assert!(plan(folder.path(), &config, &header, bytes, precision).is_ok());
        for (is_config, place, value) in changes {
            let file = if is_config { &mut config } else { &mut header };
            let place = place.get(&pointers(file, String::new())).clone();
            *file.pointer_mut(&place).unwrap() = value;
        }
        let report = plan(folder.path(), &config, &header, bytes, precision).map_or_else(|it| it.to_string(), |it| it.to_string());
        prop_assert!((10..1000).contains(&report.len()), "{}", report);
    }
}
