# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The tile programs that measure a roofline. Their arrays come as bytes."""

import smalti
import smalti.language as tl

TRIPS = 8


@smalti.jit
def read(source, sums, BLOCK: tl.constexpr, TRIPS: tl.constexpr):
    at = source.to(tl.pointer_type(tl.float32)) + tl.program_id(0) * TRIPS * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for trip in tl.static_range(TRIPS):
        total += tl.load(at + trip * BLOCK)
    tl.store(sums.to(tl.pointer_type(tl.float32)) + tl.program_id(0), tl.sum(total, 0))


@smalti.jit
def copy(source, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out.to(tl.pointer_type(tl.float32)) + at, tl.load(source.to(tl.pointer_type(tl.float32)) + at))


@smalti.jit
def multiply_add(out, factor, trips, BLOCK: tl.constexpr):
    at = out.to(tl.pointer_type(tl.float32)) + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(at)
    for _ in range(trips):
        for _ in tl.static_range(8):
            x = tl.fma(x, factor, factor)
    tl.store(at, x)


@smalti.jit
def matmul(
    a,
    b,
    c,
    size,
    pitch,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    ALONG_K: tl.constexpr,
):
    """Programs go down bands of 8 tiles, which share their operands in the cache."""
    a, b = a.to(tl.pointer_type(TYPE)), b.to(tl.pointer_type(TYPE))
    band, within = tl.program_id(0) // (8 * size // BN), tl.program_id(0) % (8 * size // BN)
    m = (band * 8 + within % 8) * BM + tl.arange(0, BM)[:, None]
    n = within // 8 * BN + tl.arange(0, BN)[None, :]
    SUM: tl.constexpr = tl.int32 if TYPE == tl.int8 else tl.float64 if TYPE == tl.float64 else tl.float32
    total = tl.zeros((BM, BN), SUM)
    for start in range(0, size, BK):
        k = start + tl.arange(0, BK)
        right = tl.load(b + (n * pitch + k[:, None] if ALONG_K else k[:, None] * pitch + n))
        total = tl.dot(tl.load(a + m * pitch + k[None, :]), right, total, input_precision=PRECISION, out_dtype=SUM)
    tl.store(c.to(tl.pointer_type(tl.float16)) + m * size + n, total.to(tl.float16))
