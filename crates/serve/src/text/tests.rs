use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use smalti_llm::Token;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::*;

fn bpe(pieces: impl Iterator<Item = String>, mut file: Value) -> (Tokenizer, tokenizers::Tokenizer) {
    let vocabulary = Value::from_iter(pieces.zip(0..));
    file["model"] = json!({"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true});
    file["added_tokens"] = json!([{
        "id": 0, "content": "<s>", "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    }]);
    let file = file.to_string();
    (Tokenizer::new(file.as_bytes(), &Value::Null, &Value::Null).unwrap(), file.parse().unwrap())
}

/// Ours, and the library's own to compare with.
fn byte_level() -> (Tokenizer, tokenizers::Tokenizer) {
    let mut alphabet = Vec::from_iter(ByteLevel::alphabet().into_iter().map(String::from));
    alphabet.sort();
    let pieces = ["<s>", "Ġa", "âĢ", "ĶĠ", "ðŁ"].map(String::from).into_iter().chain(alphabet);
    let step = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    bpe(pieces, json!({"pre_tokenizer": step, "decoder": step}))
}

fn sentence_piece() -> (Tokenizer, tokenizers::Tokenizer) {
    let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
    let file = json!({
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
    });
    bpe(["<s>", "▁", "a", "é"].map(String::from).into_iter().chain(bytes), file)
}

fn decode(tokenizer: &Tokenizer, tokens: &[Token], starts_text: bool) -> String {
    let mut decoder = Decoder::new(starts_text, false);
    tokens.iter().map(|&token| decoder.push(tokenizer, token)).collect::<String>() + &decoder.finish()
}

thread_local! {
    static BYTE_LEVEL: (Tokenizer, tokenizers::Tokenizer) = byte_level();
    static SENTENCE_PIECE: (Tokenizer, tokenizers::Tokenizer) = sentence_piece();
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_tokens_stream_to_what_the_library_decodes(tokens in prop::collection::vec(0..270u32, 0..40)) {
        BYTE_LEVEL.with(|(ours, theirs)| assert_eq!(decode(ours, &tokens, true), theirs.decode(&tokens, true).unwrap()));
    }

    #[test]
    fn text_survives_its_tokens(text in "[ aé\n—😀\u{ad}\u{7f}\u{fffd}語]{1,12}") {
        for kind in [&BYTE_LEVEL, &SENTENCE_PIECE] {
            kind.with(|(ours, _)| assert_eq!(decode(ours, &ours.encode(&text, true).unwrap().tokens, true), text));
        }
    }

    #[test]
    fn stop_strings_do_not_depend_on_where_tokens_end(
        pieces in prop::collection::vec("[abé]{0,4}", 0..8),
        strings in prop::collection::vec("[abé]{1,5}", 0..3),
    ) {
        let (mut stops, mut seen, mut shown) = (StopStrings::new(strings.clone()).unwrap(), String::new(), String::new());
        for piece in &pieces {
            (seen, shown) = (seen + piece, shown + &stops.push(piece));
            let held = &seen[shown.len()..];
            prop_assert!(stops.is_stopped() || held.is_empty() || strings.iter().any(|stop| stop.starts_with(held)));
        }
        let starts = (0..=seen.len()).filter_map(|end| seen.get(..end)).filter_map(|start| {
            strings.iter().filter_map(|stop| start.strip_suffix(stop)).min_by_key(|before| before.len())
        });
        let expected = starts.into_iter().next();
        prop_assert_eq!(stops.is_stopped(), expected.is_some());
        prop_assert_eq!(shown + &stops.finish(), expected.unwrap_or(&seen));
    }
}

#[test]
fn a_continuation_keeps_its_first_space() {
    let (tokenizer, _) = sentence_piece();
    assert_eq!(decode(&tokenizer, &[0, 1, 2], false), " a");
    assert_eq!(decode(&tokenizer, &[0, 1, 1, 2], true), " a");
}

#[test]
fn a_character_comes_with_its_last_byte() {
    let ((tokenizer, _), mut decoder) = (sentence_piece(), Decoder::new(false, false));
    let pieces = [0xe2, 0x80, 0x94, 0xe2, 0x41, 0xff].map(|byte| decoder.push(&tokenizer, 4 + byte));
    assert_eq!(pieces, ["", "", "—", "", "\u{fffd}A", "\u{fffd}"]);
}

#[test]
fn an_unknown_decoder_is_named() {
    let file = json!({
        "model": {"type": "BPE", "vocab": {}, "merges": []},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
    });
    let refusal = Tokenizer::new(file.to_string().as_bytes(), &Value::Null, &Value::Null).err().unwrap();
    assert!(refusal.to_string().contains("WordPiece"), "{refusal}");
}

fn render(source: &str) -> Result<String, String> {
    let mut chat = Chat::new([("system", " Be brief. "), ("user", "<é> & \"a\"")]);
    chat.set("enable_thinking", "false");
    Template::new(source, named_tokens([&Value::Null, &json!({"bos_token": {"content": "<s>"}})]))?.render(&chat)
}

#[test]
fn templates_render_as_in_transformers() {
    for (source, expected) in [
        ("{{ bos_token }}{{ eos_token }}{{ messages[1].content }}\n", "<s><é> & \"a\""),
        ("  {% for m in messages %}\r\n{{ m.role }}\r\n  {% endfor %}\r\n", "system\nuser\n"),
        ("{{ messages[0].content.strip().split(' ')[-1].rstrip('.').upper() }}", "BRIEF"),
        ("{% for m in messages[::-1] %}{{ m.role }}{% break %}{% endfor %}", "user"),
        ("a {%- generation %}\nb{% endgeneration -%} c generation %}", "abc generation %}"),
        (
            "{{ enable_thinking is false }} {{ add_generation_prompt }} {{ tools }} {{ tools is iterable }}",
            "True True None False",
        ),
        ("{{ messages[1] | tojson }}", r#"{"role": "user", "content": "<é> & \"a\""}"#),
        (
            "{{ {'b': [1.0, none], 'a': {}} | tojson(indent=1, sort_keys=true) }}",
            "{\n \"a\": {},\n \"b\": [\n  1.0,\n  null\n ]\n}",
        ),
        ("{{ ['😀', true] | tojson(ensure_ascii=true, separators=(',', ':')) }}", r#"["\ud83d\ude00",true]"#),
        ("{{ strftime_now('%Y') | int > 2020 }} {{ strftime_now('%d %b') | length }}", "True 6"),
    ] {
        assert_eq!(render(source).as_deref(), Ok(expected), "{source}");
    }
}

#[test]
fn templates_that_fail_say_why() {
    for (source, expected) in [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "takes too long"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% include '/etc/hostname' %}", "not found"),
        ("{% if %}", "syntax error"),
    ] {
        let reason = render(source).unwrap_err();
        assert!(reason.contains(expected), "{source}: {reason}");
    }
}
