"""Offsets that overflow 32 bits. The buffers are fresh pages of zeros, of which only a few are ever touched."""

import mmap

import pytest
import torch

import smalti
import smalti.language as tl


def huge(target, elements=2**32 + 2**12, dtype=torch.int8):
    if target.name == "cuda":
        return torch.zeros(elements, dtype=dtype, device=target)
    return torch.frombuffer(mmap.mmap(-1, elements * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)


@smalti.jit
def by_product(p, stride):
    tl.store(p + tl.program_id(0) * stride, tl.program_id(0) + 1)


@smalti.jit
def by_late_cast(p, stride):
    i = tl.arange(0, 4)
    tl.store(p + (i * stride).to(tl.int64), i + 1, i < 3)


@smalti.jit
def by_constants(p, stride):
    for i in tl.static_range(3):
        tl.store(p + tl.full((), i, tl.int32) * 2**15 * 2**15, i + 1)


@smalti.jit
def by_carried_offset(p, stride):
    offsets = tl.arange(0, 1)
    for i in range(tl.num_programs(0)):
        tl.store(p + offsets, i + 1)
        offsets += stride


@smalti.jit
def by_while_and_if(p, stride):
    offset, count = 0, 0
    while offset <= 2 * stride:
        count += 1
        tl.store(p + offset, count)
        if count > 0:
            offset += stride


@smalti.jit
def by_loop_bounds(p, stride):
    for offset in range(0, 3 * stride, stride):
        tl.store(p + offset, offset // stride + 1)


@smalti.jit
def by_loaded_index(p, stride):
    tl.store(p + 1, 2)
    row = tl.load(p + 1).to(tl.int32) - 2 + tl.arange(0, 3)
    tl.store(p + row * stride, row + 1)


@smalti.jit
def by_block_pointer(p, stride):
    block = tl.make_block_ptr(p, (3, 1), (stride, 1), (0, 0), (4, 1), (1, 0))
    tl.store(block, (tl.arange(0, 4)[:, None] + 1).to(tl.int8), boundary_check=(0,))


@pytest.mark.parametrize(
    "kernel",
    [
        by_product,
        by_late_cast,
        by_constants,
        by_carried_offset,
        by_while_and_if,
        by_loop_bounds,
        by_loaded_index,
        by_block_pointer,
    ],
    ids=lambda kernel: kernel.__name__,
)
def test_offsets_do_not_wrap(target, kernel):
    # An offset that wraps stays in the buffer, at its first byte.
    buffer = huge(target)
    kernel[(3,)](buffer[2**31 :], 2**30)
    assert buffer[:: 2**30].tolist() == [0, 0, 1, 2, 3]


def test_a_flat_index_and_its_mask(target):
    @smalti.jit
    def kernel(p, first, rows, columns):
        i = (first + tl.program_id(0)) * 128 + tl.arange(0, 128)
        tl.store(p + i // columns * columns + i % columns, 1, i < rows * columns)

    buffer = huge(target)
    kernel[(3,)](buffer, 2**24 - 1, 2**25 + 1, 64)
    assert buffer[2**31 - 256 : 2**31 + 256].tolist() == [0] * 128 + [1] * 192 + [0] * 192


def test_hashes_and_stored_values_still_wrap(target):
    @smalti.jit
    def kernel(p, out, stride, seed):
        i = tl.arange(0, 4)
        mixed = (i + seed) * 1103515245
        slots: tl.constexpr = (mixed % 100, (seed * 1103515245 + 12345) % 100 + i, mixed >> 25, mixed & 63)
        for k in tl.static_range(4):
            tl.store(out + 4 * k + i, tl.load(p + i * stride + (100 + slots[k])))
        tl.store(out + 16 + i, i * stride)
        tl.store(out + 20 + i, mixed < 0)

    def wrapped(x):
        return torch.as_tensor(x).to(torch.int32)

    buffer, out = huge(target), torch.zeros(24, dtype=torch.int64, device=target)
    buffer[: 2**32].view(4, -1)[:, :220] = torch.arange(-100, 120)
    kernel[(1,)](buffer, out, 2**30, 7)
    i = torch.arange(4)
    mixed = wrapped((i + 7) * 1103515245)
    slots = [mixed.fmod(100), wrapped(7 * 1103515245 + 12345).fmod(100) + i, mixed >> 25, mixed & 63]
    assert out.tolist() == torch.cat([*slots, wrapped(i * 2**30), mixed < 0]).tolist()


def test_only_launches_that_may_overflow_on_a_huge_array_are_widened(monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "cpu")
    kernel, buffer = smalti.jit(by_product.fn), torch.frombuffer(mmap.mmap(-1, 2**32), dtype=torch.int8)
    narrow = kernel.warmup(buffer, 16, grid=(3,)).asm["tile"]
    assert kernel.warmup(torch.zeros(16, dtype=torch.int8), 2**30, grid=(3,)).asm["tile"] == narrow
    assert "i64" not in narrow and "i64" in kernel.warmup(buffer, 2**30, grid=(3,)).asm["tile"]


def test_a_matmul_on_huge_rows_keeps_its_fast_path(target, plain):
    m, n, k, stride = 130, 128, 128, 2**24
    a = huge(target, m * stride, torch.float16).view(m, stride)[:, :k].copy_(torch.randint(-2, 3, (m, k)))
    b, c = torch.randint(-2, 3, (k, n), device=target).half(), torch.zeros(m, n, device=target).half()

    ordinary, widened = (plain.matmul(rows, b, c.zero_()) for rows in (a.contiguous(), a))
    assert torch.equal(c.float(), a.float() @ b.float())
    assert widened.schedule == ordinary.schedule and widened.asm["tile"] != ordinary.asm["tile"]
