"""Kernels with planted faults. A comment on the line of each says how the report must start, and what it must hold."""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def no_mask(x, out, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    value = tl.load(x + i)  # out of bounds: program (1, 0, 0) reads `x` at offset 100, 1 element past its last
    tl.store(out + i, value, mask=i < n)


@triton.jit
def one_early(x, out):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + i, tl.load(x + i - 1))  # out of bounds: reads `x` at offset -1, 1 element before its start


@triton.jit
def ignores_stride(out):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(out + at, 1.0)  # out of bounds: program (1, 0, 0) writes `out` at offset 8, in a gap


@triton.jit
def into_neighbour(q, k, n):
    i = tl.arange(0, 64)
    tl.store(q + i, 5.0, mask=i <= n)  # out of bounds: (shape [32], strides [1]), and in `k`


@triton.jit
def wraps_below(x, out, stride):
    row = tl.program_id(0) * stride
    value = tl.load(x + row + tl.arange(0, 4))  # 32-bit overflow: program (2, 0, 0) reads `x`
    tl.store(out + tl.program_id(0) * 4 + tl.arange(0, 4), value)


@triton.jit
def widened_too_late(x, out, stride):
    at = (tl.arange(0, 2)[:, None] * 4 * stride + tl.arange(0, 4)[None, :]).to(tl.int64)
    tl.store(out, tl.sum(tl.load(x + at)))  # 32-bit overflow: reads `x` at offset 0, because its offset overflowed


@triton.jit
def lost_update(x, total):
    sum = tl.sum(tl.load(x + tl.program_id(0) * 16 + tl.arange(0, 16)), 0)
    before = tl.load(total)  # race: program (1, 0, 0) reads `total` at offset 0, which program (0, 0, 0) writes
    tl.store(total, before + sum)  # race: program (1, 0, 0) writes `total`


@triton.jit
def forgets_an_axis(out):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + i, tl.program_id(1))  # race: program (0, 1, 0) writes `out` at offset 0, which program (0, 0, 0)


@triton.jit
def shifts_in_place(x, n):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    value = tl.load(x + i + 1, mask=i + 1 < n)
    tl.store(x + i, value)  # race: writes `x` at offset 16, which program (0, 0, 0) reads


@triton.jit
def zeroes_too_late(total):
    if tl.program_id(0) == 0:
        tl.store(total, 0.0)
    tl.atomic_add(total, 1.0)  # race: program (1, 0, 0) atomically updates `total`


@triton.jit
def relaxed_lock(lock, x, out):
    while tl.atomic_cas(lock, 0, 1, sem="relaxed") == 1:
        pass
    tl.store(out, tl.load(x + tl.program_id(0)))  # race: program (1, 0, 0) writes `out`
    tl.atomic_xchg(lock, 0, sem="relaxed")


@triton.jit
def writes_after_unlock(lock, out):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.atomic_xchg(lock, 0)
    tl.store(out, tl.program_id(0) + 1)  # race: program (1, 0, 0) writes `out`


def count(n):
    return np.arange(1, n + 1, dtype=np.float32)


no_mask[(2,)](count(100), count(100), 100)
one_early[(2,)](count(32), count(32))
ignores_stride[(4,)](np.zeros((4, 16), np.float32)[:, :8])
both = np.zeros(64, np.float32)
into_neighbour[(1,)](both[:32], both[32:], 32)
assert not both[32:].any()
# Only the pages that are touched take memory.
wraps_below[(3,)](np.zeros((3, 1 << 30), np.int8), np.zeros(12, np.int8), 1 << 30)
widened_too_late[(1,)](count(4), count(1), 1 << 30)
lost_update[(4,)](count(64), count(1))
forgets_an_axis[(2, 2)](np.zeros(32, np.int32))
shifts_in_place[(2,)](count(32), 32)
zeroes_too_late[(3,)](count(1))
relaxed_lock[(2,)](np.zeros(1, np.int32), count(2), np.zeros(1, np.float32))
writes_after_unlock[(2,)](np.zeros(1, np.int32), np.zeros(1, np.int32))
