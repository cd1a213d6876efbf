"""A training step under `torch.compile` and bf16 autocast, with smalti and with Triton.

python benchmarks/torch_compile.py [transformer] [resnet18]
"""

import argparse
import time

import torch
import torch._inductor.config
from beside import compare, milliseconds
from models import ResNet, Transformer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHRINK = 1 if DEVICE == "cuda" else 8
MODELS = {
    "transformer": lambda: (Transformer(8192, 1024 // SHRINK, 16), torch.randint(8192, (2, 8, 1024 // SHRINK))),
    "resnet18": lambda: (
        ResNet(1000).to(memory_format=torch.channels_last),
        (torch.randn(128 // SHRINK, 224 // SHRINK, 224 // SHRINK, 3).movedim(3, 1), torch.arange(128 // SHRINK)),
    ),
}


def measure(name: str) -> tuple[float, float]:
    torch.manual_seed(0)
    torch._inductor.config.cpu_backend = "triton"
    with torch.device(DEVICE):
        model, batch = MODELS[name]()

    def step(forward) -> torch.Tensor:
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = forward(*batch)
        loss.backward()
        return loss

    def outcome(forward) -> list[torch.Tensor]:
        return [step(forward), model.head.weight.grad]

    want, compiled, began = outcome(model), torch.compile(model, fullgraph=True), time.perf_counter()
    if not all(
        (ours - plain).norm() <= 0.05 * plain.norm() for ours, plain in zip(outcome(compiled), want, strict=True)
    ):
        raise ArithmeticError("a wrong result")
    first = time.perf_counter() - began
    return milliseconds(lambda: step(compiled), DEVICE), first


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    compare(parser.parse_args().names or list(MODELS), measure, DEVICE)
