"""Inductor's CUDA route on a mock card. Run it alone: `smalti run -m pytest tests/dropin/check_inductor_cuda.py`."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import triton
from mock_card import compiled_for_the_card

from conftest import ROOT
from test_ptxas import PTXAS

sys.path.append(str(ROOT / "benchmarks"))
from models import ResNet, Transformer

randn = torch.randn


@pytest.fixture(autouse=True)
def _simulated_and_assembled(monkeypatch, tmp_path):
    def compile(*args, original=triton.compile, **kwargs):
        kernel = original(*args, **kwargs)
        if PTXAS:
            (tmp_path / "kernel.ptx").write_text(kernel.asm["ptx"])
            subprocess.run([PTXAS, "--gpu-name=sm_90a", "kernel.ptx"], cwd=tmp_path, check=True)
        return kernel

    monkeypatch.setattr(triton, "compile", compile)
    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    monkeypatch.setenv("SMALTI_SIM_SMS", "132")


def check(function, arguments, mark, tolerance=1e-4, **settings):
    """`mark` is in the program if Inductor made the kind of kernel that is meant."""
    got, text = compiled_for_the_card(function, arguments, **settings)
    assert "DeviceProperties(type='cuda'" in text and mark in text
    torch.testing.assert_close(got, function(*arguments), atol=tolerance, rtol=tolerance)


def test_pointwise_kernels_and_reductions():
    def function(x, y, i):
        return (x.T + y).tanh(), x.var(1), x.amax(0), x.softmax(1), y[i].sum(0)

    check(function, [randn(20, 2000), randn(2000, 20), torch.randint(2000, (50,))], "tl.device_assert")


def test_a_scan_that_spans_programs():
    arguments = [randn(2, 20000).sign(), torch.randint(9, (20000,))]
    check(lambda x, i: (x.cumsum(1), i.cumsum(0)), arguments, "decoupled_lookback")


def test_a_cooperative_reduction_gets_as_far_as_its_launch():
    settings = {"triton.cooperative_reductions": True, "triton.force_cooperative_reductions": True}
    with pytest.raises(ValueError, match=r"a cooperative launch .* needs a GPU"):
        compiled_for_the_card(lambda x: x.softmax(1), [randn(2, 9000)], **settings)


def test_a_foreach_kernel():
    check(lambda *it: torch._foreach_add(it[:2], it[2:]), [randn(size) for size in (5, 3000) * 2], "foreach")


@pytest.mark.parametrize("persistent", [False, True])
def test_a_matmul_template(persistent):
    settings = {
        "max_autotune_gemm": True,
        "max_autotune_gemm_backends": "TRITON",
        "triton.enable_persistent_tma_matmul": persistent,
        "test_configs.max_mm_configs": 1,
        "test_configs.autotune_choice_name_regex": "tma" if persistent else None,
    }
    arguments = [randn(100, 136).half(), randn(136, 72).half()]
    check(lambda a, b: (a @ b).relu(), arguments, "descriptor" if persistent else "tl.dot", 2e-3, **settings)


@pytest.mark.parametrize("name", ["transformer", "resnet"])
def test_gradients(name):
    if name == "transformer":
        model, batch = Transformer(50, 32, 2), [torch.randint(50, (2, 12)) for _ in range(2)]
    else:
        model, batch = ResNet(10, (8, 16)), [randn(4, 3, 20, 20), torch.randint(10, (4,))]
    torch.func.replace_all_batch_norm_modules_(model)
    weights = {name: it.detach() for name, it in model.named_parameters()}

    def gradients(x, y, *values):
        given = dict(zip(weights, values, strict=True))
        return torch.func.grad(lambda it: torch.func.functional_call(model, it, (x, y)))(given)

    check(gradients, [*batch, *weights.values()], "persistent_reduction")


def test_flex_attention():
    from torch._higher_order_ops.flex_attention import flex_attention
    from torch.nn.attention.flex_attention import create_block_mask

    def causal(batch, head, row, column):
        return row >= column

    mask = create_block_mask(causal, 1, 1, 200, 200, "cpu").as_tuple()
    tables = [it for it in mask if isinstance(it, torch.Tensor)]
    options = {"PRESCALE_QK": False, "ROWS_GUARANTEED_SAFE": False, "BLOCKS_ARE_CONTIGUOUS": False}
    options |= {"WRITE_DQ": True, "OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": False, "BACKEND": "TRITON"}

    def flexible(q, k, v, *tables):
        return flex_attention(q, k, v, lambda score, *_: score * 2, (*mask[:2], *tables, *mask[-3:]), 0.125, options)[0]

    def plain(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.25)

    def with_gradients(attend, mixture, q, k, v, *others):
        q, k, v = (it.detach().requires_grad_() for it in (q, k, v))
        out = attend(q, k, v, *others)
        return out.detach(), *torch.autograd.grad(out, (q, k, v), mixture)

    arrays = [randn(1, 2, 200, 64).half() for _ in range(4)]
    got, text = compiled_for_the_card(lambda *it: with_gradients(flexible, *it), [*arrays, *tables])
    assert "bwd_dkdv_inner" in text
    for ours, exact in zip(got, with_gradients(plain, *(it.float() for it in arrays)), strict=True):
        assert (ours - exact).abs().max() <= 2**-8 * exact.abs().max()
