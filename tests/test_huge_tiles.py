"""Tiles that no block holds in registers go a slice at a time, and mean the same."""

import pytest
import torch

import smalti
import smalti.language as tl
from test_ptxas import PTXAS, assemble_ptx


def assert_is_rolled(compiled, folder):
    if "ptx" in compiled.asm:
        assert compiled.asm["ptx"].count(";\n") < 1500
        if PTXAS:
            assemble_ptx(compiled.asm["ptx"], folder)


@smalti.jit
def add_three(a, b, c, out, ROWS: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, ROWS)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out + i, tl.load(a + i) + tl.load(b + i) + tl.load(c + i))


@pytest.mark.parametrize("shape", [(4, 65536), (300, 256)], ids=str)
def test_elementwise(target, tmp_path, shape):
    a, b, c, out = (torch.randn(shape, device=target) for _ in range(4))
    assert_is_rolled(add_three[(1,)](a, b, c, out, *shape), tmp_path)
    assert torch.equal(out, a + b + c)


@smalti.jit
def normalise_in_place(x, where, n, N: tl.constexpr):
    i = tl.arange(0, N)
    row = tl.load(x + i, mask=i < n, other=-1.0)
    largest, position = tl.max(row, 0, return_indices=True)
    tl.store(x + i, row - largest + tl.sum(row), mask=i < n)
    tl.store(where, position)


def test_reductions_and_a_store_in_place(target, tmp_path):
    x, where = torch.randint(0, 3, (50000,)).float().to(target), torch.zeros(1, dtype=torch.int32, device=target)
    x[[40001, 45000]] = 9
    want = x - 9 + x.sum() - (65536 - 50000)
    assert_is_rolled(normalise_in_place[(1,)](x, where, 50000, 65536), tmp_path)
    assert torch.equal(x, want) and where.item() == 40001


@smalti.jit
def shift_and_sum(x, y, total, N: tl.constexpr):
    i = tl.arange(0, N)
    row = tl.load(x + i)
    tl.store(y + i, row + 1)
    tl.store(total, tl.sum(row))


@pytest.mark.parametrize("shift", [0, 4])
def test_a_load_is_not_repeated_after_a_store_to_its_memory(target, shift):
    memory, total = torch.randint(0, 9, (40964,), device=target).int(), torch.zeros(1, dtype=torch.int32, device=target)
    x, y = memory[:40960], memory[shift : shift + 40960]
    before = x.clone()
    shift_and_sum[(1,)](x, y, total, 40960)
    assert torch.equal(y, before + 1) and total.item() == before.sum().item()
