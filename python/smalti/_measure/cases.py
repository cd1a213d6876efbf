"""Each operator with its sizes, its counterpart in PyTorch and its plain formula."""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops

Function = Callable[..., Tensor]
DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}


@dataclass
class Case:
    shapes: list[tuple[int, ...]]
    ours: Function
    peer: Function
    naive: Function
    #: The elements of the naive formula's largest temporary.
    naive_elements: int

    def inputs(self, dtype: torch.dtype, device: str, seed: int = 0) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(shape, generator=generator).to(device, dtype) for shape in self.shapes]


def cdist(batch: int = 1, n1: int = 300, n2: int = 200, d: int = 128, p: float = 2.0, eps: float = 0.0) -> Case:
    return Case(
        [(batch, n1, d), (batch, n2, d)],
        functools.partial(ops.cdist, p=p, eps=eps),
        lambda x, y: torch.cdist(x + eps if eps else x, y, p),
        lambda x, y: torch.linalg.vector_norm(x[:, :, None] - y[:, None] + eps, p, dim=-1),
        batch * n1 * n2 * d,
    )


def attention(
    batch: int = 1, heads: int = 8, group: int = 1, queries: int = 200, keys: int = 300, d: int = 64, causal: int = 0
) -> Case:
    def naive(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = q @ k.repeat_interleave(group, 1).mT / math.sqrt(d)
        if causal:
            scores = scores.masked_fill(torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(1), -math.inf)
        return scores.softmax(-1) @ v.repeat_interleave(group, 1)

    if group == 0 or heads % group:
        raise ValueError(f"group must divide the {heads} heads, and is {group}")
    return Case(
        [(batch, heads, queries, d), (batch, heads // group, keys, d), (batch, heads // group, keys, d)],
        functools.partial(ops.attention, is_causal=bool(causal), enable_gqa=group > 1),
        functools.partial(F.scaled_dot_product_attention, is_causal=bool(causal), enable_gqa=group > 1),
        naive,
        batch * heads * queries * keys,
    )


def matmul(batch: int = 1, m: int = 300, n: int = 200, k: int = 256) -> Case:
    def naive(a: Tensor, b: Tensor) -> Tensor:
        return (a[..., None] * b[:, None]).sum(-2)

    return Case([(batch, m, k), (batch, k, n)], ops.matmul, torch.matmul, naive, batch * m * n * k)


def conv2d(
    batch: int = 2,
    channels: int = 64,
    filters: int = 64,
    side: int = 28,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 1,
    dilation: int = 1,
    groups: int = 1,
) -> Case:
    def naive(x: Tensor, weight: Tensor) -> Tensor:
        patches = torch.unflatten(F.unfold(x, kernel, dilation, padding, stride), 1, (groups, -1))
        out = (weight.view(groups, filters // groups, -1) @ patches).flatten(1, 2)
        return torch.unflatten(out, 2, (math.isqrt(out.shape[2]), -1))

    return Case(
        [(batch, channels, side, side), (filters, channels // max(groups, 1), kernel, kernel)],
        lambda x, weight: ops.conv2d(x, weight, None, stride, padding, dilation, groups),
        lambda x, weight: F.conv2d(x, weight, None, stride, padding, dilation, groups),
        naive,
        batch * channels * (side * kernel) ** 2,
    )


def softmax(m: int = 1024, n: int = 1000) -> Case:
    def naive(x: Tensor) -> Tensor:
        weights = (x - x.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True)

    return Case([(m, n)], ops.softmax, functools.partial(torch.softmax, dim=-1), naive, m * n)


def _scaled(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def layer_norm(m: int = 1024, n: int = 1000) -> Case:
    return Case(
        [(m, n), (n,), (n,)],
        lambda x, weight, bias: ops.layer_norm(x, (n,), weight, bias),
        lambda x, weight, bias: F.layer_norm(x, (n,), weight, bias),
        lambda x, weight, bias: _scaled(x - x.mean(-1, keepdim=True), weight) + bias,
        m * n,
    )


def rms_norm(m: int = 1024, n: int = 1000) -> Case:
    return Case(
        [(m, n), (n,)],
        lambda x, weight: ops.rms_norm(x, (n,), weight, 1e-5),
        lambda x, weight: F.rms_norm(x, (n,), weight, 1e-5),
        _scaled,
        m * n,
    )


@dataclass
class Operator:
    case: Callable[..., Case]
    #: The settings that a benchmark's size stands for, and the least size.
    swept: tuple[str, ...]
    least: int
    #: What a GPU is timed in.
    gpu_dtype: str = "bfloat16"

    def defaults(self) -> dict[str, float]:
        names = self.case.__code__.co_varnames[: self.case.__code__.co_argcount]
        return dict(zip(names, self.case.__defaults__ or (), strict=True))

    def settings(self, words: Sequence[str]) -> dict[str, float]:
        """Reads words such as `n1=100`."""
        settings = self.defaults()
        for name, _, text in (word.partition("=") for word in words):
            if name not in settings:
                raise ValueError(f"{self.case.__name__} has no setting {name!r}: it has {spell(self.defaults())}")
            is_whole = isinstance(settings[name], int)
            if is_whole and not text.isdecimal():
                raise ValueError(f"{name} must be a whole number, not {text!r}")
            settings[name] = int(text) if is_whole else float(text)
        return settings


OPERATORS = {
    "attention": Operator(attention, ("queries", "keys"), 128),
    "cdist": Operator(cdist, ("n1", "n2"), 64, "float32"),
    "conv2d": Operator(conv2d, ("side",), 7),
    "layer_norm": Operator(layer_norm, ("n",), 256),
    "matmul": Operator(matmul, ("m", "n", "k"), 64),
    "rms_norm": Operator(rms_norm, ("n",), 256),
    "softmax": Operator(softmax, ("n",), 256),
}


def spell(settings: dict[str, float]) -> str:
    return " ".join(
        f"{name}={value if isinstance(value, int) else format(value, 'g')}" for name, value in settings.items()
    )


def parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """With the arguments that `check` and `bench` share."""
    table = "\n".join(f"  {name:12}{spell(operator.defaults())}" for name, operator in OPERATORS.items())
    made = argparse.ArgumentParser(
        prog=f"smalti {command}",
        description=description,
        epilog=f"operators, with their default settings:\n{table}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    made.add_argument("operator", choices=OPERATORS, metavar="OP")
    made.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="sizes and other settings of the operator")
    made.add_argument("--backward", action="store_true", help="also compute the gradients")
    made.add_argument("--dtype", choices=DTYPES)
    made.add_argument("--device", type=_device, help="cpu, cuda or cuda:N (default: the CPU and each kind of GPU)")
    return made


def _device(text: str) -> str:
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if (device := "cuda:0" if text == "cuda" else text) not in present:
        raise argparse.ArgumentTypeError(f"there is no device {text}: this machine has {', '.join(present)}")
    return device


def devices(chosen: str | None) -> dict[str, str]:
    """Each device to use, with its name."""
    if chosen is None:
        gpus = {torch.cuda.get_device_name(index): index for index in reversed(range(torch.cuda.device_count()))}
        return devices("cpu") | {f"cuda:{index}": name for name, index in gpus.items()}
    return {
        chosen: f"CPU, {torch.get_num_threads()} threads" if chosen == "cpu" else torch.cuda.get_device_name(chosen)
    }


def results(function: Function, inputs: Sequence[Tensor], gradient: Tensor | None) -> list[Tensor]:
    """The result and, if its `gradient` is given, those of the inputs."""
    if gradient is None:
        return [function(*inputs)]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, gradient)]
