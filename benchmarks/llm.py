"""Measures a language model on the CPU, beside transformers: its greedy tokens, its speed, and its perplexity.

    python benchmarks/llm.py [greedy speed perplexity] [--model NAME] [--text FILE]

It fails if a token differs, if decoding is under 1.5 times as fast, or if FP8 raises the perplexity by 3%.
"""

import argparse
import math
import sys
import tempfile
import time
from pydoc_data.topics import topics

import torch
import transformers
from huggingface_hub import snapshot_download
from serving import Server

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
QUESTIONS = [
    "What is gravity?",
    "Write a Python function that reverses a string.",
    "Give me three tips for sleeping better.",
    "Tell a short story about a lighthouse keeper and a storm that lasted for nine days.",
    "Why is the sky blue?",
    "Translate 'good morning, my friend' into French, and explain each word.",
    "List the planets in order.",
    "Summarise the causes of the First World War.",
]


def peer(folder, precision):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=TYPES[precision])


def generate(model, prompt, count):
    # Without a mask it would hide the prompt's `<|im_end|>`, which is also the padding token.
    inputs = {"input_ids": torch.tensor([prompt]), "attention_mask": torch.ones(1, len(prompt), dtype=torch.int64)}
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)
    return tokens[0, len(prompt) :].tolist()


def greedy(folder, tokenizer, text):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    model = peer(folder, "fp32")
    expected = [generate(model, prompt, 64) for prompt in prompts]
    found = {}
    with Server(folder, "--device", "cpu", "--precision", "fp32", "--cache-tokens", 2048) as server:
        found["alone"] = [server.tokens([prompt], 64)[0] for prompt in prompts]
        found["in a batch"] = server.tokens(prompts, 64)
    with Server(folder, "--device", "cpu", "--precision", "fp32", "--cache-tokens", 256) as server:
        tokens = server.tokens(prompts, 64)
        found[f"with {server.metric('preemptions_total'):.0f} preemptions"] = tokens
    for manner, tokens in found.items():
        print(
            f"{manner}: {sum(map(list.__eq__, tokens, expected))} of {len(expected)} answers of 64 tokens are the same"
        )
    return all(tokens == expected for tokens in found.values())


def speed(folder, tokenizer, text):
    """The time for 33 tokens less that for one, so that reading the prompt does not count."""
    prompt, is_met = tokenizer.encode(text[:1000])[:32], True

    def seconds(run, count):
        start = time.perf_counter()
        run(count)
        return time.perf_counter() - start

    # In fp32, weights that the checkpoint has in 16 bits stay so. This copy has 32.
    widened = tempfile.TemporaryDirectory()
    peer(folder, "fp32").save_pretrained(widened.name)
    tokenizer.save_pretrained(widened.name)
    for precision, files in [("fp32", widened.name), *((name, folder) for name in ("fp32", "bf16", "fp8", "int4"))]:
        with Server(files, "--device", "cpu", "--precision", precision, "--cache-tokens", 1024) as server:
            runs = [lambda count: server.tokens([prompt], count)]
            if precision in TYPES:
                runs.append(lambda count, model=peer(folder, precision): generate(model, prompt, count))  # noqa: B008
            turns = [[(seconds(run, 33), seconds(run, 1)) for run in runs] for _ in range(5)]
        rates = [
            32 / (min(long for long, _ in own) - min(short for _, short in own)) for own in zip(*turns, strict=True)
        ]
        beside = f", transformers {rates[1]:.1f}: {rates[0] / rates[1]:.2f}" if rates[1:] else ""
        print(f"{precision}{'' if files == folder else ', widened'}: {rates[0]:.1f} tokens a second{beside}")
        is_met &= not rates[1:] or rates[0] >= 1.5 * rates[1]
    return is_met


def perplexity(folder, tokenizer, text):
    tokens = tokenizer.encode(text, verbose=False)
    windows = [tokens[start : start + 512] for start in range(0, len(tokens) - 511, (len(tokens) - 512) // 7)][:8]
    found = {}
    for flags in ("fp32", "bf16", "fp8", "fp8 --fp8-activations true", "int4"):
        with Server(folder, "--device", "cpu", "--cache-tokens", 1024, "--precision", *flags.split()) as server:
            choices = server.complete(prompt=windows, max_tokens=0, echo=True, logprobs=0)
        logs = [log for choice in choices for log in choice["logprobs"]["token_logprobs"][1:]]
        found[flags] = math.exp(-sum(logs) / len(logs))
        print(
            f"{flags}: perplexity {found[flags]:.3f} over {len(logs)} tokens, {found[flags] / found['fp32'] - 1:+.2%}"
        )
    return all(value < 1.03 * found["fp32"] for flags, value in found.items() if "fp8" in flags)


def main():
    parts = {part.__name__: part for part in (greedy, speed, perplexity)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=open, help="to score, in place of Python's reference manual")
    arguments = parser.parse_args()
    folder = snapshot_download(arguments.model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    text = arguments.text.read() if arguments.text else " ".join(" ".join(topics.values()).split())
    outcomes = [parts[name](folder, tokenizer, text) for name in arguments.parts]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
