"""Serves a model of Llama-3-8B's shape with random weights on a GPU, beside transformers' batched `generate`.

    python benchmarks/llm_gpu.py FOLDER [--precision bf16 fp8 int4]

FOLDER gets 16 GB of weights. It fails if decoding one sequence reads the weights at under 65% of the card's copy
bandwidth, if 64 requests get under 3 times the tokens of transformers, or if FP8 is under 1.3 times as fast as bf16.
"""

import argparse
import json
import pathlib
import sys
import time

import torch
import transformers
from serving import Server

CONFIG = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
}
PROMPT, ANSWER, BATCH = 128, 128, 64


def seconds(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def copy_bandwidth():
    """Bytes read plus written in a second."""
    source, copy = torch.zeros(2, 2**31, dtype=torch.uint8, device="cuda")
    return max(20 * 2**31 / seconds(lambda: [copy.copy_(source) for _ in range(10)]) for _ in range(3))


def write(model, folder):
    model.save_pretrained(folder, max_shard_size="4GB")
    words = {"type": "WordLevel", "vocab": {f"t{at}": at for at in range(CONFIG["vocab_size"])}, "unk_token": "t0"}
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": words, "decoder": decoder}))


def peer_rate(model):
    """Its best turn, with cuDNN's attention or without. That plans for each new length, so a first turn is slow."""
    prompts, times = torch.randint(CONFIG["vocab_size"], (BATCH, PROMPT), device="cuda"), []
    options = {"max_new_tokens": ANSWER, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    for uses_cudnn in (True, True, False, False):
        torch.backends.cuda.enable_cudnn_sdp(uses_cudnn)
        times.append(seconds(lambda: model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)))
    return BATCH * ANSWER / min(times)


def errors(server, model):
    """The median difference in the logarithms of the tokens that the server chooses, alone and in a batch."""
    prompts, differences = torch.randint(CONFIG["vocab_size"], (9, PROMPT)).tolist(), []
    for some in (prompts[:1], prompts[1:]):
        choice = server.complete(prompt=some, max_tokens=32, logprobs=0, ignore_eos=True, return_token_ids=True)[0]
        logits = model(torch.tensor([some[0] + choice["token_ids"]], device="cuda")).logits[0, PROMPT - 1 : -1]
        expected = logits.float().log_softmax(-1)[range(32), choice["token_ids"]].cpu()
        differences.append((expected - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().median().item())
    return differences


def round_to_fp8(model):
    """A deep random model magnifies any rounding, so FP8 is checked against the same rounded weights."""
    for name, weight in model.named_parameters():
        if "_proj" in name:
            blocks = weight.float().view(-1, 128, weight.shape[1] // 128, 128)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            weight.copy_(((blocks * (1 / scales)).to(torch.float8_e4m3fn).float() * scales).view_as(weight))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--precision", nargs="*", default=["fp8", "int4"], help="those to time after bf16")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**CONFIG), dtype=torch.bfloat16
        ).eval()
    write(model, arguments.folder)
    # A token reads one row of the embedding.
    weight_bytes = sum(weight.nbytes for name, weight in model.named_parameters() if "embed" not in name)
    bandwidth, peer = copy_bandwidth(), peer_rate(model)
    print(f"{torch.cuda.get_device_name()} copies {bandwidth / 1e9:.0f} GB/s")
    print(f"transformers {transformers.__version__}: {peer:.0f} tokens a second at {BATCH}")

    figures = {}
    for precision in ["bf16", *arguments.precision]:
        start = time.perf_counter()
        with Server(arguments.folder, "--device", "cuda", "--precision", precision, "--cache-tokens", 65536) as server:
            print(f"{precision}: ready in {time.perf_counter() - start:.1f} s")
            if precision == "fp8":
                round_to_fp8(model)
            if precision != "int4":
                print("  error {:.3f} alone, and {:.3f} in a batch".format(*errors(server, model)))
            for concurrency in (1, 8, BATCH, 128):
                flags = ["--concurrency", concurrency, "--requests", 3 * concurrency]
                (own,) = server.bench(*flags, "--prompt-tokens", PROMPT, "--max-tokens", ANSWER)
                first, between = own["time_to_first_token_ms"], own["time_between_tokens_ms"]
                # The mean, since tokens that arrive in bunches would flatter the median.
                step = (own["seconds"] / 3 - first["median"] / 1e3) / (ANSWER - 1)
                figures[precision, concurrency] = own["tokens_per_second"], step
                print(
                    f"  {concurrency:3}: {own['tokens_per_second']:6.0f} tokens a second, "
                    f"first after {first['median']:.1f} ms, "
                    f"then every {between['median']:.2f} ms (p99 {between['p99']:.2f})"
                )
    ratios = {
        "of the copy bandwidth": (weight_bytes / figures["bf16", 1][1] / bandwidth, 0.65),
        f"times transformers at {BATCH}": (figures["bf16", BATCH][0] / peer, 3),
    }
    if "fp8" in arguments.precision:
        ratios["times as fast in fp8"] = figures["bf16", 1][1] / figures["fp8", 1][1], 1.3
    for name, (ratio, least) in ratios.items():
        print(f"{ratio:.3f} {name} (at least {least})")
    return 0 if all(ratio >= least for ratio, least in ratios.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
