"""Language models against transformers, through the server."""

import json
import math
import struct
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import served
from conftest import needs_gpu
from served import Server

CUDA = pytest.param("cuda", marks=needs_gpu)
# No size is a whole number of blocks of FP8.
SIZES = {
    "vocab_size": 300,
    "hidden_size": 144,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.07,
}
SHORT = {"original_max_position_embeddings": 32, "factor": 16.0}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
FAMILIES = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}),
    "mistral": ("Mistral", {"sliding_window": 12, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "qwen2": (
        "Qwen2",
        {
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 20,
            "max_window_layers": 1,
            "rope_parameters": {"rope_type": "yarn", **SHORT},
        },
    ),
    "qwen3": ("Qwen3", {"num_attention_heads": 2}),
    "moe": ("Qwen3Moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "moe-stacked": ("Qwen3Moe", EXPERTS),
}
TOKENS = np.random.default_rng(0).integers(0, 256, 512).tolist()
SMALL = ["--max-batch", 4, "--step-tokens", 40, "--cache-tokens", 512, "--max-logprobs", 300]


def build(family, rounded=lambda weight: weight.bfloat16(), **changes):
    """A random model in float32. `rounded` makes the layers' matrices exact in some format."""
    import transformers

    name, own = FAMILIES[family]
    config = getattr(transformers, f"{name}Config")(**json.loads(json.dumps(SIZES | own | changes)))
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}ForCausalLM")(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight += torch.randn_like(weight) / 5
        elif "_proj" in name:
            for matrix in weight.view(-1, *weight.shape[-2:]):
                matrix.copy_(rounded(matrix))
        else:
            weight.copy_(weight.bfloat16())
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    served.write_tokenizer(folder)
    return folder


def ask(server, prompts, listed, **fields):
    """For each prompt, the likeliest tokens at each position with their logarithms."""
    fields = {"max_tokens": 1, "ignore_eos": True, "return_tokens_as_token_ids": True} | fields
    choices = server.complete(prompts, logprobs=listed, **fields)["choices"]
    tops = [[top for top in choice["logprobs"]["top_logprobs"] if top is not None] for choice in choices]
    return [[{int(name.split(":")[1]): value for name, value in top.items()} for top in own] for own in tops]


def errors(server, model, length, listed):
    """The largest at each position: of a prompt in chunks, of a token alone, and of tokens in a batch."""
    expected = model(torch.tensor([TOKENS[:length]])).logits[0].log_softmax(-1)
    found = list(enumerate(ask(server, [TOKENS[:length]], listed, echo=True)[0]))
    assert len(found) == length
    # The pages before these positions are in the cache by now.
    for positions in ([32], [0, 16, 32]):
        answers = ask(server, [TOKENS[: position + 1] for position in positions], listed)
        found += [(position, answer[0]) for position, answer in zip(positions, answers, strict=True)]
    assert server.metrics()["cached_tokens_total"] == 80
    assert all(len(top) >= listed for _, top in found)
    return np.array([max(abs(value - expected[at, token]) for token, value in top.items()) for at, top in found])


def assert_near(found, tolerance):
    """A rounding may give a token another expert, so the tolerance holds for nine in ten, and for the last four."""
    assert np.quantile(found, 0.9) < tolerance, found
    assert np.median(found[-4:]) < tolerance and found[-4] < tolerance, found


@pytest.mark.parametrize("device", ["interp", CUDA])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_logits_of_transformers(family, device, tmp_path):
    model = build(family)
    save(model, tmp_path, max_shard_size="500kB", save_original_format=family != "moe-stacked")
    with Server(tmp_path, "--device", device, *SMALL) as server:
        assert errors(server, model, 45, 20).max() < 2e-5
        every = ask(server, [TOKENS[:3]], 300)[0][0]
    expected = model(torch.tensor([TOKENS[:3]])).logits[0, -1].log_softmax(-1)
    np.testing.assert_allclose([every[token] for token in range(300)], expected, atol=2e-5)


def blocks(matrix):
    rows, columns = matrix.shape
    return [matrix[n : n + 128, k : k + 128] for n in range(0, rows, 128) for k in range(0, columns, 128)]


def exact_in_fp8(matrix):
    """Each block of 16 rows or more has the largest E4M3 number, times a scale that differs from its neighbour's."""
    matrix = matrix.clone()
    for index, block in enumerate(blocks(matrix)):
        scale = 2.0 ** -(10 + index % 2)
        block.copy_((block / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale)
        block[::16, 0] = 448 * scale
    return matrix


def exact_in_int4(matrix):
    """Each 64 columns of a row have their own step and base, and the codes 0 and 15. Zeros pad the last."""
    rows, columns = matrix.shape
    codes = torch.randint(16, (rows, math.ceil(columns / 64), 64))
    codes[..., 0], codes[..., 1] = 0, 15
    zeros, steps = torch.randint(7, 9, (*codes.shape[:2], 1)), 2.0 ** torch.randint(-7, -5, (*codes.shape[:2], 1))
    return ((codes - zeros) * steps).flatten(1)[:, :columns]


NARROW = {
    "bf16": (lambda matrix: matrix.bfloat16(), [], 0.05),
    "int4": (exact_in_int4, [], 0.05),
    "fp8": (exact_in_fp8, ["--fp8-activations", "false"], 0.05),
    # Each input of a product is rounded by up to 6%.
    "fp8 with activations": (exact_in_fp8, ["--fp8-activations", "true"], 0.3),
}


@pytest.mark.parametrize("device", ["interp", "sim:sm_90", CUDA])
@pytest.mark.parametrize("kind", NARROW)
def test_weights_that_a_precision_can_hold_lose_nothing(kind, device, tmp_path):
    rounded, flags, tolerance = NARROW[kind]
    model = build("moe", rounded, attention_bias=True, moe_intermediate_size=128)
    save(model, tmp_path)
    with Server(
        tmp_path, "--device", device, "--precision", kind.split()[0], *flags, *SMALL, SMALTI_SIM_SMS=8
    ) as server:
        assert_near(errors(server, model, 34, 2), tolerance)


@pytest.mark.parametrize("device", ["sim:sm_90", "sim:sm_80", "sim:gfx942", CUDA])
def test_a_gpu_adds_every_bias(device, tmp_path):
    model = build("llama")
    with Server(save(model, tmp_path), "--device", device, "--precision", "bf16", *SMALL) as server:
        assert errors(server, model, 34, 2).max() < 0.05


@needs_gpu
@pytest.mark.parametrize("kind", NARROW)
def test_a_gpu_runs_wide_layers_and_long_sequences(kind, tmp_path):
    rounded, flags, tolerance = NARROW[kind]
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "head_dim": 128}
    model = build("qwen3", lambda matrix: rounded(matrix * 4) / 4, **sizes, initializer_range=0.015)
    with Server(save(model, tmp_path), "--device", "cuda", "--precision", kind.split()[0], *flags) as server:
        assert_near(errors(server, model, 500, 2), tolerance)
        prompts = [TOKENS[start : start + 20 + 11 * start] for start in range(40)]
        for some in (prompts, prompts[-1:], prompts[-3:]):
            for prompt, tops in list(zip(some, ask(server, some, 1, max_tokens=8), strict=True))[::-13]:
                answer = [max(top, key=top.get) for top in tops]
                expected = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :].log_softmax(-1)
                assert max(abs(tops[at][token] - expected[at, token]) for at, token in enumerate(answer)) < tolerance


@pytest.mark.parametrize(("flags", "tolerance"), [([], 0.05), (["--precision", "fp32"], 2e-5)])
def test_an_fp8_checkpoint_is_read_with_its_scales(flags, tolerance, tmp_path):
    model = build("qwen3", exact_in_fp8)
    tensors = load_file(save(model, tmp_path) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        matrix = tensors[name].clone()
        scales = torch.stack([block.abs().max() / 448 for block in blocks(matrix)])
        for block, scale in zip(blocks(matrix), scales, strict=True):
            block /= scale
        tensors[name], tensors[f"{name}_scale_inv"] = (
            matrix.to(torch.float8_e4m3fn),
            scales.view(-(-len(matrix) // 128), -1),
        )
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "fp8")
    (tmp_path / "fp8").replace(tmp_path / "model.safetensors")
    change_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    with Server(tmp_path, "--device", "interp", *flags, *SMALL) as server:
        assert f"layers, {flags[1] if flags else 'fp8'}," in server.log()
        assert errors(server, model, 34, 2).max() < tolerance


def change_config(folder, **changes):
    served.write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | changes)


WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 128, "initializer_range": 0.03}


@pytest.mark.parametrize(
    ("device", "precision", "sizes"),
    [
        ("cpu", "bf16", {}),
        *(pytest.param("cuda", name, WIDE, marks=needs_gpu) for name in ("bf16", "fp8", "int4", "fp32")),
    ],
)
def test_deterministic_logits_have_the_same_bits_however_they_are_scheduled(device, precision, sizes, tmp_path):
    folder, prompt = save(build("moe", **sizes), tmp_path), TOKENS[:17]
    flags = ["--device", device, "--precision", precision, "--deterministic"]
    others = [TOKENS[start : 2 * start + 5] for start in range(1, 32)]
    with Server(folder, *flags, "--no-prefix-sharing", "--max-batch", 32, "--cache-tokens", 4096) as server:
        alone = ask(server, [prompt], 5, max_tokens=64)[0]
        for batch in (2, 7, 32):
            assert ask(server, [*others[: batch - 1], prompt], 5, max_tokens=64)[-1] == alone
        answer = [max(top, key=top.get) for top in alone]
        read = ask(server, [prompt + answer], 5, max_tokens=0, echo=True)[0]
        assert read[16:] == alone
    with Server(folder, *flags, "--step-tokens", 7, "--cache-tokens", 128) as server:
        assert ask(server, [*others[:2], prompt, prompt], 5, max_tokens=64)[2:] == [alone, alone]
        assert server.metrics()["preemptions_total"] > 0


@pytest.fixture(scope="module", params=["cpu", CUDA])
def tiny(request, tmp_path_factory):
    folder = served.write_llama(tmp_path_factory.mktemp("tiny"))
    with Server(folder, "--device", request.param, "--deterministic", "--max-logprobs", 320) as server:
        yield server


def test_tokens_are_drawn_as_often_as_transformers_would(tiny):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    prompt, draws = TOKENS[:17], 1024
    every = ask(tiny, [prompt], 320)[0][0]
    for temperature, top_k, top_p, min_p in [
        (1, 320, 1, 0),
        (2, 5, 1, 0),
        (0.7, 320, 0.5, 0),
        (1.5, 30, 0.4, 0),
        (1, 320, 1, 0.3),
    ]:
        logits = torch.tensor([[every[token] for token in range(320)]]) / temperature
        for warper in (TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
            logits = warper(None, logits)
        expected, counts = logits[0].softmax(-1).numpy() * draws, np.zeros(320)
        fields = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "ignore_eos": True}
        for seed in range(draws // 64):
            for choice in tiny.complete(prompt, max_tokens=1, n=64, seed=seed, **fields)["choices"]:
                counts[choice["token_ids"][0]] += 1
        assert not counts[expected == 0].any() and counts[expected > 20].all()
        kept = expected > 0
        chi_squared, freedom = ((counts - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
        assert chi_squared < freedom + 6 * math.sqrt(2 * freedom) + 5, fields


def test_penalties_and_biases_change_the_logits_of_their_tokens(tiny):
    prompt, bias = TOKENS[:9], {7: 9.0, 200: -3.0}
    fields = {"presence_penalty": 0.5, "frequency_penalty": 0.75, "logit_bias": bias, "max_tokens": 6}
    tops = ask(tiny, [prompt], 320, **fields)[0]
    answer = [max(top, key=top.get) for top in tops[:-1]]
    assert answer.count(7) > 1
    plain = ask(tiny, [prompt + answer], 320)[0][0]
    changed = [
        plain[token] + bias.get(token, 0) - 0.5 * (token in answer) - 0.75 * answer.count(token) for token in range(320)
    ]
    np.testing.assert_allclose(
        [tops[-1][token] for token in range(320)], torch.tensor(changed).log_softmax(0), atol=1e-4
    )

    # The logits of tokens that are not in the prompt stay, so they tell what was taken off all to make logarithms.
    penalised = ask(tiny, [prompt + answer], 320, repetition_penalty=2)[0][0]
    gaps = {token: penalised[token] - plain[token] for token in range(320)}
    (shift,) = {round(gap, 3) for token, gap in gaps.items() if token not in prompt + answer}
    losses = {token: shift - gaps[token] for token in prompt + answer}
    offsets = [{round(2 * loss - plain[token], 1), round(-loss - plain[token], 1)} for token, loss in losses.items()]
    assert min(losses.values()) > 0 and set.intersection(*offsets)


def test_logits_that_are_not_numbers_fail_their_request_alone(tmp_path):
    folder = served.write_llama(tmp_path)
    weights = served.llama_weights(served.CONFIG)
    weights["model.embed_tokens.weight"][5] = np.inf
    served.write_safetensors(folder / "model.safetensors", weights)
    with Server(folder, "--device", "interp", "--max-batch", 2, "--step-tokens", 24, "--cache-tokens", 32) as server:
        before = server.complete([1, 2], max_tokens=3)["choices"]
        response = server.ask("/v1/completions", {"prompt": [7] * 17 + [5, 6], "max_tokens": 3})
        assert response.status == 500 and "not finite" in response.text
        # These share its first page, and write over its second.
        assert server.complete([7] * 18, max_tokens=3)["usage"]["prompt_tokens_details"]["cached_tokens"] == 16
        assert server.complete([1, 2], max_tokens=3)["choices"] == before


def refusal(folder, *flags, **variables):
    arguments = served.command("serve", folder, "--device", "cpu", "--port", 0, *flags)
    done = subprocess.run(arguments, env=served.environment(**variables), capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "internal error" not in done.stderr, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GemmaForCausalLM"], "model_type": "gemma"}, "the architecture GemmaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        ({"hidden_act": "gelu"}, "the activation gelu"),
        ({"intermediate_size": 96}, "has the shape [128, 64], but config.json implies [96, 64]"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "has model.layers.1."),
        ({"hidden_size": -1}, "hidden_size must be a whole number"),
    ],
)
def test_what_cannot_be_run_rightly_is_named(changes, message, tmp_path):
    change_config(served.write_llama(tmp_path), **changes)
    assert message in refusal(tmp_path)


def test_a_cpu_with_no_compiler_is_refused(tmp_path):
    assert "needs gcc or clang" in refusal(served.write_llama(tmp_path), PATH=tmp_path, CC="")


def test_damaged_files_are_named(tmp_path):
    shard = served.write_llama(tmp_path, shards=2) / "model-00002-of-00002.safetensors"
    whole = shard.read_bytes()
    for damaged, message in [
        (whole[:-1], "not a whole safetensors file"),
        (whole[:20], "its header claims"),
        (b"", "not a whole safetensors file"),
        (b"version https://git-lfs", "git lfs pull"),
    ]:
        shard.write_bytes(damaged)
        assert f"{shard.name}: " in (error := refusal(tmp_path)) and message in error
    served.write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {"x": "../model.safetensors"}})
    assert "is not a file in the model's folder" in refusal(tmp_path)


def test_what_cannot_fit_is_refused_with_a_remedy(tmp_path):
    assert "lower --cache-tokens" in refusal(served.write_llama(tmp_path, head_dim=256), "--cache-tokens", 2**30)
    # Four terabytes, in a file that is all holes.
    sizes = {"hidden_size": 32768, "intermediate_size": 131072, "num_hidden_layers": 160, "head_dim": 256}
    stretch = {64: 32768, 128: 131072, 256: 256, 512: 512, 320: 320}
    header, end = {}, 0
    for name, weight in served.llama_weights(served.CONFIG | {"num_hidden_layers": 160, "head_dim": 256}).items():
        shape = [stretch[size] for size in weight.shape]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        file.truncate(file.tell() + end)
    change_config(tmp_path, **sizes)
    error = refusal(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert "does not fit cpu" in error and "No precision fits" in error


def test_smollm2_gives_the_greedy_tokens_of_transformers():
    import transformers
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
        )
    except Exception as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left")
    texts = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, in a town by the sea, there lived"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs = tokenizer(texts, return_tensors="pt", padding=True, return_token_type_ids=False)
    expected = model.generate(**inputs, max_new_tokens=24, do_sample=False, eos_token_id=None)[:, -24:].tolist()

    def answers(prompts):
        return [choice["token_ids"] for choice in server.complete(prompts, max_tokens=24, ignore_eos=True)["choices"]]

    # This much arithmetic needs the system's compiler with its usual flags.
    flags = ["--precision", "fp32", "--max-batch", 3, "--step-tokens", 4, "--cache-tokens", 80]
    with Server(folder, *flags, SMALTI_NUM_THREADS=1, CC="") as server:
        assert [answers([text])[0] for text in texts] == expected
        assert answers(texts[:2]) == expected[:2]
        assert server.metrics()["preemptions_total"] == 0
        assert answers(texts) == expected
        assert server.metrics()["preemptions_total"] > 0
