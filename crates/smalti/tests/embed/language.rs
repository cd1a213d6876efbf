//! A language model that recites the alphabet: its one layer adds nothing, and its head maps each letter to the next.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use smalti::{ErrorKind, Generation, LanguageModel, LanguageOptions, Message};

use crate::assert_fails;

/// Of the vocabulary and of every layer. The letters come first, and then the end.
const SIZE: usize = 32;

fn write_model(folder: &Path) {
    let write = |name: &str, bytes: &[u8]| fs::write(folder.join(name), bytes).unwrap();
    let config = r#"{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 32, "hidden_size": 32,
        "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 64,
        "tie_word_embeddings": false, "eos_token_id": 26}"#;
    write("config.json", config.as_bytes());
    let letters = Vec::from_iter(('a'..='z').zip(0..).map(|(letter, id)| format!(r#""{letter}": {id}"#))).join(",");
    let decoder = r#"{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false}"#;
    let model = format!(r#"{{"type": "BPE", "vocab": {{{letters}}}, "merges": []}}"#);
    write("tokenizer.json", format!(r#"{{"model": {model}, "decoder": {decoder}}}"#).as_bytes());
    write("chat_template.jinja", b"{% for message in messages %}{{ message.content + message.role[0] }}{% endfor %}");

    let diagonal = |below| Vec::from_iter((0..SIZE * SIZE).map(|at| f32::from(at / SIZE == at % SIZE + below)));
    let mut tensors = vec![("model.embed_tokens".into(), diagonal(0)), ("lm_head".into(), diagonal(1))];
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        tensors.push((format!("model.{norm}"), vec![1.0; SIZE]));
    }
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
        tensors.push((format!("model.layers.0.{name}_proj"), vec![0.0; SIZE * SIZE]));
    }
    let (mut entries, mut data) = (Vec::new(), Vec::new());
    for (name, values) in tensors {
        let (shape, start) = (vec![SIZE; if values.len() == SIZE { 1 } else { 2 }], data.len());
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        let offsets = [start, data.len()];
        entries
            .push(format!(r#""{name}.weight": {{"dtype": "F32", "shape": {shape:?}, "data_offsets": {offsets:?}}}"#));
    }
    let header = format!("{{{}}}", entries.join(","));
    write("model.safetensors", &[&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat());
}

#[test]
fn a_language_model_continues_chats_and_stops() {
    let folder = tempfile::tempdir().unwrap();
    write_model(folder.path());
    let (device, mut options) = ("interp".parse().unwrap(), LanguageOptions::default());
    let model = LanguageModel::load(folder.path(), device, &options).unwrap();

    let mut generation = Generation::default();
    let answer = model.generate("saw", &generation).unwrap();
    assert_eq!((answer.text.as_str(), answer.prompt_tokens, answer.tokens, answer.is_cut_short), ("xyz", 3, 4, false));
    assert_eq!(model.chat(&[Message::System("be"), Message::User("hi")], &generation).unwrap().text, "vwxyz");
    let until_c = |piece: &str| if piece == "c" { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    assert_eq!(model.generate_with("a", &generation, until_c).unwrap().text, "bc");

    (generation.max_tokens, generation.stop) = (Some(3), vec!["cd".into(), "no".into()]);
    assert_eq!(model.generate("a", &generation).unwrap().text, "b");
    let answer = model.generate("k", &generation).unwrap();
    assert_eq!((answer.text.as_str(), answer.is_cut_short), ("lmn", true));

    assert_fails(model.generate(&"a".repeat(65), &generation), ErrorKind::Argument, "64");
    assert_fails(LanguageModel::load(folder.path().join("none"), device, &options), ErrorKind::File, "none");
    options.precision = Some("fp7".into());
    assert_fails(LanguageModel::load(folder.path(), device, &options), ErrorKind::Argument, "fp7");
}
