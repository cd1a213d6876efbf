"""Compares the engine with ONNX Runtime on real models: the error at several shapes, and the time at the first.

    python benchmarks/engine.py FOLDER [MODEL ...] [--device cpu] [--precision fp32] [--tune 0]

Models are downloaded or exported into FOLDER once. That needs huggingface_hub, timm, transformers and onnxscript.
"""

import argparse
import pathlib
import shutil
import time

import numpy as np
import onnxruntime

import smalti


def download_minilm(path):
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def export_resnet(path):
    import timm
    import torch

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    sample, sizes = (torch.randn(2, 3, 224, 224),), {0: "batch", 2: "height", 3: "width"}
    torch.onnx.export(model, sample, path, input_names=["image"], dynamo=False, dynamic_axes={"image": sizes})


def export_vit(path):
    import torch
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    torch.onnx.export(model, (torch.randn(2, 3, 224, 224),), path, dynamo=True, dynamic_shapes=[{0: "batch"}])


def export_gpt(path):
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_kernels=False)

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits

    sample, sizes = (torch.randint(1000, (2, 9)), torch.ones(2, 9, dtype=torch.int64)), {0: "batch", 1: "length"}
    torch.onnx.export(Logits().eval(), sample, path, dynamo=True, dynamic_shapes=[sizes, sizes])


IMAGES = [(1, 3, 224, 224), (3, 3, 224, 224)]
TEXTS = [(1, 128), (3, 17), (2, 1)]
# How to get each model, and its shapes.
MODELS = {
    "resnet18": (export_resnet, [*IMAGES, (2, 3, 97, 160)]),
    "minilm": (download_minilm, TEXTS),
    "vit": (export_vit, [*IMAGES, (8, 3, 224, 224)]),
    "distilgpt2": (export_gpt, TEXTS),
}


def sample(port, shape, random):
    if port.dtype == "float32":
        return random.standard_normal(shape, np.float32)
    if "mask" in port.name:
        # Each row is shorter than the one before.
        return (np.arange(shape[1]) < np.maximum(shape[1] - 5 * np.arange(shape[0]), 1)[:, None]).astype(port.dtype)
    return random.integers(2 if "type" in port.name else 30000, size=shape).astype(port.dtype)


def least_seconds(work):
    # ONNX Runtime's threads spin for a while after their last run.
    time.sleep(0.2)
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def compare(name, path, options):
    began = time.perf_counter()
    engine = smalti.Engine.build(path, options.device, options.precision)
    random = np.random.default_rng(0)
    samples = [{port.name: sample(port, shape, random) for port in engine.inputs} for shape in MODELS[name][1]]
    engine.prepare(samples[0])
    print(f"{name}: {len(engine.summary(samples[0]).layers)} layers, ready in {time.perf_counter() - began:.1f} s")
    engine.tune(samples[0], options.tune)
    peer = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for shape, inputs in zip(MODELS[name][1], samples, strict=True):
        pairs = zip(engine.run(inputs).values(), peer.run(None, inputs), strict=True)
        error = max(np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs)
        print(f"  {shape}: largest error over largest value {error:.1e}", flush=True)
    contenders = (lambda: engine.run(samples[0]), lambda: peer.run(None, samples[0]))
    rounds = [[least_seconds(work) for work in contenders] for _ in range(12)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    print(f"  {ours * 1e3:.1f} ms on {engine.device}; ONNX Runtime {theirs * 1e3:.1f} ms; ratio {theirs / ours:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="|".join(MODELS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        path = options.folder / f"{name}.onnx"
        if not path.exists():
            MODELS[name][0](path)
        compare(name, path, options)


if __name__ == "__main__":
    main()
