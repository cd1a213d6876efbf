"""`smalti bench gemm`: block-scaled FP8 GEMMs, beside each peer that is installed."""

import argparse
import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from .. import deep_gemm
from .._native import GemmCall
from ..deep_gemm import _settings
from . import timing

# N and K of DeepSeek-V3's layers.
WEIGHTS = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
CASES = [
    *(f"dense:{m}x{n}x{k}" for m in (64, 128, 4096) for n, k in WEIGHTS),
    *(f"contiguous:8x4096x{n}x{k}" for n, k in WEIGHTS[4:]),
    *(f"masked:{g}x{m}x{n}x{k}" for g, m in ((1, 1024), (4, 256)) for n, k in WEIGHTS[4:]),
    *(f"ragged:32x{m}x4096x2048" for m in (20, 192)),
]
# Inputs are copied until they are several times the size of L2.
COLD_BYTES = 200_000_000


@dataclass
class Inputs:
    kind: str
    a: tuple[Tensor, Tensor]
    b: tuple[Tensor, Tensor]
    d: Tensor
    layout: tuple[Tensor, ...]
    expected_m: int | None

    @classmethod
    def make(cls, kind: str, groups: int, m: int, n: int, k: int, device: str) -> "Inputs":
        """The groups of a ragged case have from 0 to 2m rows, and room for more."""
        rows = {"dense": [m], "contiguous": [groups * m], "masked": [groups, m]}.get(kind, [groups, max(2 * m, 512)])
        normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        a = deep_gemm.per_token_cast_to_fp8(normal(*rows, k))
        b = deep_gemm.per_block_cast_to_fp8(normal(n, k) if kind == "dense" else normal(groups, n, k))
        group = torch.arange(groups, dtype=torch.int32, device=device)
        layout = {
            "contiguous": (group.repeat_interleave(m),),
            "masked": (torch.full_like(group, m),),
            "ragged": ((2 * group.flip(0) + 1) * m // groups,),
        }
        return cls(kind, a, b, normal(*rows, n), layout.get(kind, ()), m if len(rows) == 2 else None)

    def run(self, library: ModuleType) -> None:
        if self.kind == "dense":
            library.fp8_gemm_nt(self.a, self.b, self.d, compiled_dims="nk")
        elif self.kind == "contiguous":
            library.m_grouped_fp8_gemm_nt_contiguous(self.a, self.b, self.d, *self.layout)
        else:
            library.fp8_m_grouped_gemm_nt_masked(self.a, self.b, self.d, *self.layout, self.expected_m)

    def run_cublaslt(self) -> None:
        torch._scaled_mm(self.a[0], self.b[0].T, self.a[1], self.b[1].T, out_dtype=self.d.dtype, out=self.d)

    def run_config(self, index: int) -> None:
        self.call().launch(index)

    def call(self) -> GemmCall:
        return GemmCall((self.a, self.b, self.d, None, *self.layout), self.expected_m, 128, "nk", _settings.current)

    def exact(self) -> Tensor:
        """In float64, from the quantised inputs."""
        (n, k), (a, a_scales), (b, b_scales) = self.b[0].shape[-2:], self.a, self.b
        lhs = a.double() * a_scales.repeat_interleave(128, -1)[..., :k]
        rhs = b.double() * b_scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :n, :k]
        return (lhs.view(*rhs.shape[:-2], -1, k) @ rhs.mT).view(self.d.shape)

    def error(self, exact: Tensor) -> float:
        difference = self.d - exact
        if self.expected_m is not None:
            live = torch.arange(self.d.shape[1], device=self.d.device) < self.layout[0][:, None]
            difference, exact = difference[live], exact[live]
        return float(difference.norm() / exact.norm())


def microseconds(run: Callable[[Inputs], None], sets: Sequence[Inputs]) -> float:
    def run_all() -> None:
        for inputs in sets:
            run(inputs)

    return timing.microseconds(run_all, str(sets[0].d.device)) / len(sets)


def measure(kind: str, groups: int, m: int, n: int, k: int, device: str, sweep: int) -> None:
    size, work = groups * (m * k + n * k + 2 * m * n), 2 * groups * m * n * k
    copies = max(2, min(32, COLD_BYTES // size + 1)) if device == "cuda" else 1
    sets = [Inputs.make(kind, groups, m, n, k, device) for _ in range(copies)]
    exact, configs = sets[0].exact(), sets[0].call().configs()

    def report(who: str, run: Callable[[Inputs], None]) -> float:
        sets[0].d.fill_(torch.nan)
        run(sets[0])
        error, us = sets[0].error(exact), microseconds(run, sets)
        print(f"  {who:36}{us:10.2f} us{work / us / 1e6:9.1f} TFLOP/s{size / us / 1e3:8.0f} GB/s  error {error:.2e}")
        return us

    times = [report(f"smalti {configs[0]}", lambda inputs: inputs.run(deep_gemm))]
    peers: dict[str, Callable[[Inputs], None]] = {}
    if device == "cuda" and importlib.util.find_spec("deep_gemm"):
        peers["DeepGEMM"] = lambda inputs: inputs.run(importlib.import_module("deep_gemm"))
    if device == "cuda" and kind == "dense":
        peers["cuBLASLt"] = Inputs.run_cublaslt
    for peer, run in peers.items():
        try:
            report(peer, run)
        except Exception as reason:
            print(f"  {peer} failed: {reason!r:.100}")
    for index, config in enumerate(configs[1 : sweep + 1], 1):
        times.append(report(f"       {config}", functools.partial(Inputs.run_config, index=index)))
    if sweep:
        print(
            f"  the pick has {min(times) / times[0]:.0%} of the speed of the best, {configs[times.index(min(times))]}"
        )


def parse_case(text: str) -> tuple[str, list[int]]:
    kind, _, shape = text.partition(":")
    sizes = [1] * (kind == "dense") + [int(size) if size.isdecimal() else 0 for size in shape.split("x")]
    if kind not in ("dense", "contiguous", "masked", "ragged") or len(sizes) != 4 or 0 in sizes:
        raise argparse.ArgumentTypeError(f"{text} is not dense:MxNxK, or contiguous, masked or ragged with :GxMxNxK")
    if kind == "contiguous" and sizes[1] % 128:
        raise argparse.ArgumentTypeError(f"the M of {text} must be a multiple of 128")
    return kind, sizes


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="smalti bench gemm", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", type=parse_case, help="such as dense:64x4096x7168 or masked:4x256x7168x2048"
    )
    parser.add_argument("--sweep", type=int, default=0, metavar="N", help="also time the cost model's next N choices")
    options = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU")
    for kind, (groups, m, n, k) in options.cases or map(parse_case, CASES if device == "cuda" else CASES[:6]):
        print(f"{kind}:{'' if kind == 'dense' else f'{groups}x'}{m}x{n}x{k}", flush=True)
        measure(kind, groups, m, n, k, device, max(options.sweep, 0))
    return 0
