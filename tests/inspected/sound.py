"""Correct kernels that look suspicious. The script checks its own results."""

import numpy as np
import triton
import triton.language as tl


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@triton.jit
def histogram(x, bins):
    tl.atomic_add(bins + tl.load(x + tl.program_id(0) * 64 + tl.arange(0, 64)), 1, sem="relaxed")


x, bins = np.arange(640, dtype=np.int32) % 7, zeros(7, dtype=np.int32)
histogram[(10,)](x, bins)
assert np.array_equal(bins, np.bincount(x))


@triton.jit
def sums_under_locks(x, sums, locks, GROUPS: tl.constexpr):
    """The first to hold a group's lock stores, and the others add, as in a layer norm's backward pass."""
    group, i = tl.program_id(0) % GROUPS, tl.arange(0, 32)
    part = tl.load(x + tl.program_id(0) * 32 + i)
    while tl.atomic_cas(locks + group, 0, 1) == 1:
        pass
    if tl.load(locks + GROUPS + group) == 0:
        tl.atomic_xchg(locks + GROUPS + group, 1)
    else:
        part += tl.load(sums + group * 32 + i)
    tl.store(sums + group * 32 + i, part)
    tl.debug_barrier()
    tl.atomic_xchg(locks + group, 0)


x, sums = np.arange(600 * 32, dtype=np.float32).reshape(-1, 4, 32) % 5, zeros(4, 32) - 1
sums_under_locks[(600,)](x, sums, zeros(8, dtype=np.int32), 4)
assert np.array_equal(sums, x.sum(0))


@triton.jit
def stream_k(x, out, locks, share, TRIPS: tl.constexpr):
    """Whoever ends a tile stores it, and the earlier programs that share the tile wait for that and add."""
    start, i = tl.program_id(0) * share, tl.arange(0, 16)
    last = start + share
    while start < last:
        tile = start // TRIPS
        end = tl.minimum((tile + 1) * TRIPS, last)
        part = tl.zeros((16,), tl.float32)
        for trip in range(start, end):
            part += tl.load(x + trip * 16 + i)
        if end % TRIPS == 0:
            tl.store(out + tile * 16 + i, part)
            tl.atomic_xchg(locks + tile, 1)
        else:
            while tl.atomic_cas(locks + tile, 1, 1) != 1:
                pass
            tl.atomic_add(out + tile * 16 + i, part)
        start = end


x, out = np.arange(33 * 20 * 16, dtype=np.float32).reshape(33, 20, 16) % 11, zeros(33, 16) - 1
stream_k[(110,)](x, out, zeros(33, dtype=np.int32), 6, 20)
assert np.array_equal(out, x.sum(1))


@triton.jit
def rotate(x, arrived, ROUNDS: tl.constexpr):
    """Every program waits for all others, time and again."""
    me, count = tl.program_id(0), tl.num_programs(0)
    for round in range(2 * ROUNDS):
        if round % 2 == 0:
            tl.store(x + count + me, tl.load(x + (me + 1) % count))
        else:
            tl.store(x + me, tl.load(x + count + me))
        tl.atomic_add(arrived, 1, sem="release")
        while tl.atomic_add(arrived, 0, sem="acquire") < (round + 1) * count:
            pass


x = np.arange(32, dtype=np.int32)
rotate[(16,)](x, zeros(1, dtype=np.int32), 3, launch_cooperative_grid=True)
assert np.array_equal(x[:16], np.roll(np.arange(16), -3))


@triton.jit
def last_one_sums(parts, done, out):
    tl.store(parts + tl.program_id(0), tl.program_id(0) + 1)
    if tl.atomic_add(done, 1) == 63:
        tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 64)), 0))
        tl.store(done, 0)


out = zeros(1, dtype=np.int32)
last_one_sums[(64,)](zeros(64, dtype=np.int32), zeros(1, dtype=np.int32), out)
assert out[0] == 64 * 65 // 2


@triton.jit
def running_sum(flags, sums):
    me = tl.program_id(0)
    before = 0
    if me > 0:
        while tl.load(flags + me - 1, volatile=True) == 0:
            pass
        before = tl.load(sums + me - 1)
    tl.store(sums + me, before + me)
    tl.debug_barrier()
    tl.store(flags + me, 1)


sums = zeros(20, dtype=np.int32)
running_sum[(20,)](zeros(20, dtype=np.int32), sums)
assert np.array_equal(sums, np.arange(20).cumsum())


@triton.jit
def agree(x, mean, out):
    """All programs store the same mean, and neighbours store neighbouring bytes."""
    tl.store(mean, tl.sum(tl.load(x + tl.arange(0, 8)), 0) / 8)
    tl.store(out + tl.program_id(0), tl.load(mean).to(tl.int8) + tl.program_id(0))


out = zeros(8, dtype=np.int8)
agree[(8,)](zeros(8) + 3, zeros(1), out)
assert np.array_equal(out, 3 + np.arange(8))


@triton.jit
def copy_view(x, out, rows, columns, row_step, column_step):
    """The lanes that are masked off lie outside the tensor, and the last of them overflow."""
    r, c = tl.arange(0, 4096)[:, None], tl.arange(0, 8)[None, :]
    live = (r < rows) & (c < columns)
    tl.store(out + r * columns + c, tl.load(x + r * row_step + c * column_step, mask=live), mask=live)


base = np.arange(3 << 20, dtype=np.float32).reshape(3, -1)
windows = np.lib.stride_tricks.sliding_window_view(base[0, :20:2], 4)
for view in (
    base[:, 5:10],
    base[::-1, 12:0:-3],
    base[:, :4].T,
    np.broadcast_to(base[1, :6], (4, 6)),
    windows,
    base[:, :0],
):
    out = zeros(*view.shape)
    copy_view[(1,)](view, out, *view.shape, *(stride // 4 for stride in view.strides))
    assert np.array_equal(out, view)


@triton.jit
def hashed(table, pointers, seed):
    """A hash wraps on purpose, and the output is reached through a table of pointers."""
    i = tl.arange(0, 16)
    out = tl.load(pointers + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + i, tl.load(table + (((i + seed) * 1103515245 + 12345) & 0x7FFFFFFF) % 10))


outs = [zeros(16), zeros(16)]
hashed[(2,)](np.arange(10, dtype=np.float32), np.array([out.ctypes.data for out in outs]), 77)
assert np.array_equal(outs[1], (((np.arange(16) + 77) * 1103515245 + 12345) & 0x7FFFFFFF) % 10)
