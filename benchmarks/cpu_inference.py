"""Tile programs of the kinds that inference is made of, on the CPU.

    python benchmarks/cpu_inference.py dense conv decode int8 threads

Each line gives smalti's microseconds, its rate, and PyTorch's time divided by smalti's. A time is the least over short
rounds that go through enough copies of the weights to miss the caches.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import smalti
import smalti.language as tl

COLD_BYTES = 48 << 20
Call = Callable[[torch.Tensor], Any]


@smalti.jit
def dense_kernel(x, w, bias, out, M, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
                 BK: tl.constexpr, PACKED: tl.constexpr):  # fmt: skip
    """`w` is [N / BN, K, BN] if PACKED, and otherwise [N, K]."""
    m, n = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.int32 if x.dtype.element_ty.is_int() else tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        at = (tl.program_id(1) * K + k[:, None]) * BN + tl.arange(0, BN)[None, :] if PACKED else n * K + k[:, None]
        left = tl.load(x + m * K + k[None, :], mask=m < M, other=0)
        total = tl.dot(left, tl.load(w + at).to(left.dtype), total, out_dtype=total.dtype)
    if bias is not None:
        total += tl.load(bias + n)
        total *= 0.5 + 0.5 * tl.erf(total * 0.7071067811865476)
    tl.store(out + m * N + n, total, mask=m < M)


@smalti.jit
def conv_kernel(image, w, out, SIDE: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
                BK: tl.constexpr):  # fmt: skip
    """3 x 3 on a channels-last image. `w` is [C / BN, 9 * C, BN]."""
    pixel, n = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :]
    total, k = tl.zeros((BM, BN), tl.float32), tl.arange(0, BK)
    for start in range(0, 9 * C, BK):
        y, x = pixel // SIDE + start // C // 3 - 1, pixel % SIDE + start // C % 3 - 1
        live = (pixel < SIDE * SIDE) & (y >= 0) & (y < SIDE) & (x >= 0) & (x < SIDE)
        left = tl.load(image + (y * SIDE + x) * C + start % C + k[None, :], mask=live, other=0.0)
        total = tl.dot(left, tl.load(w + (tl.program_id(1) * 9 * C + start + k[:, None]) * BN + n), total)
    tl.store(out + pixel * C + tl.program_id(1) * BN + n, total, mask=pixel < SIDE * SIDE)


@smalti.jit
def row_sums_kernel(x, w, out, K: tl.constexpr, BN: tl.constexpr):
    """One row of `x`. A byte of an unsigned `w` has the weights `k` and `k + K / 2`, each plus 8."""
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    if w.dtype.element_ty == tl.uint8:
        k = tl.arange(0, K // 2)[None, :]
        pairs = tl.load(w + n[:, None] * (K // 2) + k).to(tl.int32)
        low, high = ((pairs & 15) - 8).to(tl.float32), ((pairs >> 4) - 8).to(tl.float32)
        products = low * tl.load(x + k) + high * tl.load(x + K // 2 + k)
    else:
        k = tl.arange(0, K)[None, :]
        products = tl.load(w + n[:, None] * K + k).to(tl.float32) * tl.load(x + k)
    tl.store(out + n, tl.sum(products, 1))


def microseconds(call: Call, weights: torch.Tensor, cold: bool = True) -> float:
    copies = [weights.clone() for _ in range(-(-COLD_BYTES // weights.nbytes) if cold else 1)]
    best, calls = float("inf"), 0
    for _ in range(20):
        begin, first = time.perf_counter(), calls
        while (elapsed := time.perf_counter() - begin) < 0.005:
            call(copies[calls % len(copies)])
            calls += 1
        best = min(best, elapsed * 1e6 / (calls - first))
    return best


def report(case: str, ours: Call, weights: torch.Tensor, out: torch.Tensor, peer: Call, plain: torch.Tensor,
           amount: float, unit: str) -> None:  # fmt: skip
    ours(weights)
    want = peer(plain).float()
    if not (out - want).norm() <= 1e-4 * want.norm():
        raise SystemExit(f"{case} gave a wrong result")
    took = microseconds(ours, weights)
    rate = amount / took / 1e3
    print(f"{case:44} {took:8.1f} {rate:6.1f} {unit}  torch {microseconds(peer, plain) / took:.2f}", flush=True)


def panels(w: torch.Tensor, width: int) -> torch.Tensor:
    return w.view(-1, width, w.shape[1]).transpose(1, 2).contiguous()


def product(x: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, tile: Sequence[int], packed: bool) -> Call:
    (m, k), n = x.shape, out.shape[1]
    launch = dense_kernel[smalti.cdiv(m, tile[0]), n // tile[1]]
    return lambda w: launch(x, w, bias, out, m, n, k, *tile, packed)


def dense() -> None:
    for m, n, k, rows in ((16, 1536, 384, 16), (128, 1536, 384, 64), (200, 384, 1536, 100)):
        x, w, bias, out = torch.randn(m, k), torch.randn(n, k), torch.randn(n), torch.empty(m, n)
        for packed in (True, False):
            ours = product(x, bias, out, (rows, 32, 128), packed)
            peer = functools.partial(lambda x, bias, w: F.gelu(F.linear(x, w, bias)), x, bias)
            case = f"dense and GELU {m}x{n}x{k} {'panels' if packed else '[N, K]'}"
            report(case, ours, panels(w, 32) if packed else w, out, peer, w, 2 * m * n * k, "GFLOP/s")


def convolution(side: int, channels: int, rows: int) -> None:
    image, out = torch.randn(2, 1, side, side, channels).permute(0, 1, 4, 2, 3)
    w = torch.randn(channels, 3, 3, channels)
    launch, depth = conv_kernel[smalti.cdiv(side * side, rows), channels // 32], min(channels, 128)
    report(
        f"conv 3x3 {side}x{side}x{channels}",
        lambda w: launch(image, w, out, side, channels, rows, 32, depth),
        panels(w.view(channels, -1), 32),
        out,
        lambda w: F.conv2d(image, w, padding=1),
        w.permute(0, 3, 1, 2),
        2 * side * side * w.numel(),
        "GFLOP/s",
    )


def conv() -> None:
    for layer in ((56, 64, 112), (14, 256, 98), (7, 512, 49)):
        convolution(*layer)


def decode() -> None:
    n, k = 2048, 1024
    nibbles = torch.randint(0, 16, (n, k), dtype=torch.uint8)
    plain = nibbles.float() - 8
    formats = {name: plain.to(getattr(torch, name)) for name in ("float32", "bfloat16", "float8_e4m3fn", "int8")}
    for m in (1, 4, 8):
        x, out = torch.randn(m, k), torch.empty(m, n)
        peer = functools.partial(F.linear, x)
        for name, w in formats.items():
            ours = product(x, None, out, (m, 32, k), False)
            report(f"decode by dot {m}x{n}x{k} {name}", ours, w, out, peer, plain, w.nbytes, "GB/s")
    x, out = torch.randn(1, k), torch.empty(1, n)
    for name, w in (formats | {"int4": nibbles[:, : k // 2] | nibbles[:, k // 2 :] << 4}).items():
        ours, peer = lambda w: row_sums_kernel[(n // 32,)](x, w, out, k, 32), functools.partial(F.linear, x)
        report(f"decode by sum 1x{n}x{k} {name}", ours, w, out, peer, plain, w.nbytes, "GB/s")


def int8() -> None:
    m, n, k = 128, 1536, 384
    x, w = torch.randint(-128, 128, (m, k)).float(), torch.randint(-128, 128, (n, k)).float()
    for operands, total in ((torch.float32, torch.float32), (torch.int8, torch.int32)):
        out = torch.empty(m, n, dtype=total)
        ours, peer = product(x.to(operands), None, out, (128, 64, 128), False), functools.partial(F.linear, x)
        report(f"dense {m}x{n}x{k} {operands}", ours, w.to(operands), out, peer, w, 2 * m * n * k, "GOP/s")


def threads() -> None:
    """A model alternates PyTorch's operators and kernels. Ideally their times add up."""
    x, out, other = torch.randn(1, 256), torch.empty(512), torch.empty(512, 256)
    steps: dict[str, Call] = {
        "smalti": lambda w: row_sums_kernel[(16,)](x, w, out, 256, 32),
        "torch": lambda w: torch.mul(w, w, out=other),
        "in turn": lambda w: (steps["smalti"](w), steps["torch"](w)),
    }
    for name, step in steps.items():
        time.sleep(0.1)
        print(f"{name:44} {microseconds(step, torch.randn(512, 256), cold=False):8.1f}", flush=True)


def main() -> None:
    sections = {section.__name__: section for section in (dense, conv, decode, int8, threads)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("section", nargs="+", choices=sections)
    for name in parser.parse_args().section:
        sections[name]()


if __name__ == "__main__":
    main()
