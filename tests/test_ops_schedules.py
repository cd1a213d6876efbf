"""At real sizes, the operators get Hopper's fast paths, and ptxas spills nothing."""

import pytest
import torch

from smalti import _native, ops
from test_ptxas import assemble_ptx, pytestmark  # noqa: F401


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """Compiles an operator and its gradient without running them. Gives each kernel's schedule by its name."""
    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    monkeypatch.setenv("SMALTI_SIM_SMS", "132")
    monkeypatch.setattr(ops._torch, "run", recorder := _native.Operators(record=True))

    def run(operator, dtype, *shapes, backward=True):
        inputs = [torch.empty(shape, dtype=dtype, requires_grad=backward) for shape in shapes]
        out = operator(*inputs)
        if backward:
            torch.autograd.grad(out, inputs, torch.empty_like(out))
        listings = recorder.listings()
        for ptx in {ptx for *_, ptx in listings}:
            assemble_ptx(ptx, tmp_path)
        return {name: schedule for name, schedule, *_ in listings}

    return run


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(compiled, is_causal):
    shapes = [(1, 16, 4096, 128)] * 3
    schedules = compiled(lambda *qkv: ops.attention(*qkv, is_causal=is_causal), torch.bfloat16, *shapes, backward=False)
    assert all(word in schedules["attention"] for word in ("tma-loads", "persistent", "ping-pong"))


def test_the_gradients_of_attention(compiled):
    schedules = compiled(ops.attention, torch.bfloat16, *[(1, 16, 4096, 64)] * 3)
    assert list(schedules) == ["attention", "query_gradients", "key_gradients"]
    assert all("persistent" in schedule and "gathered" not in schedule for schedule in schedules.values())


def test_large_heads_fit_a_small_shared_memory_where_tf32_is_allowed(monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_89")
    monkeypatch.setattr(ops._torch, "run", recorder := _native.Operators(record=True))
    monkeypatch.setattr(ops._torch, "allows_tf32", lambda tensor: True)
    x = torch.empty(1, 128, 256, requires_grad=True)
    ops.attention(x, x, x).backward(torch.empty_like(x))
    assert {name for name, *_ in recorder.listings()} == {"attention", "query_gradients", "key_gradients"}


@pytest.mark.parametrize("m", [16, 4096])
def test_matmul(compiled, m):
    schedules = compiled(lambda a, b: ops.matmul(a, b.T), torch.bfloat16, (m, 4096), (14336, 4096), backward=False)
    assert "tma-loads=2" in schedules["matmul"] and "persistent" in schedules["matmul"]


@pytest.mark.parametrize("p", [1, 2])
def test_cdist(compiled, p):
    schedules = compiled(lambda x, y: ops.cdist(x, y, p), torch.float32, (4096, 128), (4096, 128))
    assert sum("wgmma-dots=6" in schedule for schedule in schedules.values()) == (2 if p == 2 else 0)


def test_conv2d(compiled):
    schedules = compiled(lambda x, w: ops.conv2d(x, w, padding=1), torch.float16, (32, 128, 28, 28), (128, 128, 3, 3))
    assert all("specialized" in schedules[name] for name in ("convolve", "filter_gradients"))
