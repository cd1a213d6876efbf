"""Kernels made slow on purpose, each beside a sound use of the same source. The script checks its own results."""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def scale(x, out, n, step, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i * step, mask=i < n)  # the load of scale
    tl.store(out + i, tl.load(out + i, mask=i < n) + 2 * value, mask=i < n)


@triton.jit
def matmul(a, b, c, N, K, a_row, BM: tl.constexpr, BN: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        left = tl.load(a + m * a_row + k[None, :])  # the load of matmul
        acc = tl.dot(left, tl.load(b + k[:, None] * N + n), acc)  # the dot of matmul
    tl.store(c + m * N + n, acc)


@triton.jit
def moments(x, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * 3 * BLOCK + tl.arange(0, BLOCK)
    a, b, c = tl.load(x + i), tl.load(x + i + BLOCK), tl.load(x + i + 2 * BLOCK)  # the tiles of moments
    mean = tl.sum(a + b + c, 0) / (3 * BLOCK)
    tl.store(out + i, a - mean)
    tl.store(out + i + BLOCK, b - mean)
    tl.store(out + i + 2 * BLOCK, c - mean)


def numbers(*shape, dtype=np.float32):
    """Small integers, whose sums are exact, from a multiple of 64 bytes on."""
    size = int(np.prod(shape))
    memory = np.random.default_rng(size).integers(-3, 4, size + 64).astype(dtype)
    return memory[-memory.ctypes.data % 64 // memory.itemsize :][:size].reshape(shape)


def run_scale(x, block=1024):
    out = numbers(x.size)
    want = out + 2 * x
    scale[(triton.cdiv(x.size, block),)](x, out, x.size, x.strides[0] // 4, block)
    assert np.array_equal(out, want)


def run_matmul(a, size, tile):
    b, c = numbers(128, size, dtype=np.float16), numbers(size, size)
    matmul[(size // tile, size // tile)](a, b, c, size, 128, a.strides[0] // 2, tile, tile)
    assert np.array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


def run_moments(block, warps):
    x, out = numbers(132, 3 * block), numbers(132, 3 * block)
    moments[(132,)](x, out, block, num_warps=warps)
    assert np.allclose(out, x - x.mean(1, keepdims=True), atol=1e-5)


SIZE = 1 << 18
CASES = {
    "sound_scale": lambda: [run_scale(numbers(SIZE)) for _ in range(3)],
    "sound_matmul": lambda: run_matmul(numbers(1536, 128, dtype=np.float16), 1536, 128),
    "sound_moments": lambda: run_moments(1024, 4),
    "strided": lambda: run_scale(numbers(SIZE, 8)[:, 0]),
    "unaligned": lambda: run_scale(numbers(SIZE + 1)[1:]),
    "odd_size": lambda: run_scale(numbers(SIZE + 1)),
    "small_tile": lambda: run_scale(numbers(SIZE), block=32),
    "small_dot": lambda: run_matmul(numbers(512, 128, dtype=np.float16), 512, 16),
    "few_programs": lambda: run_matmul(numbers(256, 128, dtype=np.float16), 256, 128),
    "no_tma": lambda: run_matmul(numbers(1536, 132, dtype=np.float16)[:, :128], 1536, 128),
    "spill": lambda: run_moments(4096, 1),
}

for case in CASES.values():
    case()
