"""Faults that users of other tile compilers have reported, where no other file has the case."""

import numpy as np
import pytest
import torch

import smalti
import smalti.language as tl


@pytest.mark.parametrize("other", [None, float("nan")])
def test_masked_lanes_that_are_selected_away(target, other):
    @smalti.jit
    def kernel(x, out, other: tl.constexpr):
        i = tl.arange(0, 64)
        left, right = tl.load(x + i - 1, i > 0, other), tl.load(x + i + 1, i < 63, other)
        tl.store(out + i, tl.where(i > 0, left, 0) + tl.load(x + i) + tl.where(i < 63, right, 0))

    x = torch.arange(64, device=target).half()
    out = torch.empty_like(x)
    kernel[(1,)](x, out, other)
    assert out.tolist() == [1, *range(3, 189, 3), 125]


def test_a_negative_step_at_run_time_and_a_step_of_zero(target):
    @smalti.jit
    def kernel(x, out, start, end, step):
        total = 0.0
        for i in range(start, end, step):
            total += tl.load(x + i)
        tl.store(out, total)

    x, out = torch.arange(1.0, 9, device=target), torch.ones(1, device=target)
    for bounds, total in ((7, -1, -2), 20), ((2, 5, -1), 0):
        kernel[(1,)](x, out, *bounds)
        assert out.item() == total
    with pytest.raises(smalti.CompilationError, match="step"):
        kernel[(1,)](x, out, 0, 4, tl.constexpr(0))


def test_tf32_drops_digits_only_on_tensor_cores(target):
    @smalti.jit
    def kernel(a, b, out):
        at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
        tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision="tf32"))

    eye, out = torch.eye(16, device=target), torch.empty(16, 16, device=target)
    kernel[(1,)](eye * (1 + 2**-12), eye, out)
    assert torch.equal(out, eye * (1 + 2**-12 if target.name in ("interp", "cpu") else 1))


def test_an_integer_argument_of_any_value_is_a_tile(target):
    @smalti.jit
    def kernel(p, s):
        tl.store(p + 1, s.to(tl.int64) * tl.load(p))

    p = torch.tensor([3, -1], device=target)
    for s in 0, 1, 16, 2**31:
        kernel[(1,)](p, s)
        assert p[1] == 3 * s


def test_changing_sizes_compile_nothing_once_each_kind_is_warm(monkeypatch):
    @smalti.jit
    def kernel(p, n, sizes):
        tl.store(p + tl.program_id(0) * n, sizes[27])

    monkeypatch.setenv("SMALTI_TARGET", "cpu")
    p = np.zeros(1, np.int32)
    codes = {kernel[(1,)](p, n, (n,) * 28) for n in range(1, 2000)}
    assert len(codes) == 3 and p[0] == 1999


@pytest.mark.parametrize(("n", "offset"), [(0, 0), (1, 0), (1000, 0), (1000, 1)])
def test_a_masked_add_at_any_size_and_alignment(target, n, offset):
    @smalti.jit
    def kernel(x, y, out, n):
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

    x, out = torch.arange(1001.0, device=target)[offset:], torch.zeros(1002, device=target)
    kernel[(4,)](x, torch.ones(1000, device=target), out[offset:], n)
    assert out.tolist() == [0] * offset + (x[:n] + 1).tolist() + [0] * (1002 - offset - n)


@smalti.jit
def attend_with_one_row(q, k, v, out, grad_out, grad_v, n):
    d = tl.arange(0, 128)[None, :]
    query, acc = tl.load(q + d), tl.zeros((1, 128), tl.float32)
    total = tl.zeros((1, 1), tl.float32)
    for backward in tl.static_range(2):
        for first in range(0, n, 32):
            j = first + tl.arange(0, 32)[:, None]
            scores = tl.dot(query, tl.load(k + j * 128 + d, j < n).T)
            weights = tl.where(j.T < n, tl.exp(scores), 0)
            if backward:
                tl.store(grad_v + j * 128 + d, tl.dot((weights / total).to(tl.float16).T, tl.load(grad_out + d)), j < n)
            else:
                total += tl.sum(weights, 1, keep_dims=True)
                acc = tl.dot(weights.to(tl.float16), tl.load(v + j * 128 + d, j < n), acc)
    tl.store(out + d, acc / total)


def test_attention_with_one_query_and_nan_beyond_the_keys(target):
    q, out, grad_out = (torch.full((128,), value, device=target).half() for value in (0, -1, 1))
    for n in 1, 17, 20, 129:
        k, v, grad_v = (torch.full((n + 32, 128), torch.nan, device=target).half() for _ in range(3))
        k[:n], v[:n] = 1, torch.arange(n)[:, None]
        attend_with_one_row[(1,)](q, k, v, out, grad_out, grad_v, n)
        assert (out == (n - 1) / 2).all() and grad_v[n:].isnan().all()
        torch.testing.assert_close(grad_v[:n], torch.full_like(v[:n], 1 / n), rtol=1e-3, atol=0)
