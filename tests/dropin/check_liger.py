"""liger-kernel, unmodified, against PyTorch. Run it as `smalti run -m pytest tests/dropin/check_liger.py`."""

import sys

import pytest
import torch
import torch._inductor.config
import triton

import smalti
from conftest import ROOT

sys.path.append(str(ROOT / "benchmarks"))
from liger_cases import CASES, SMALL, prepared, results

assert triton.jit is smalti.jit, "start pytest with `smalti run`"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", CASES)
def test_forward_and_backward(target, name, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    case = CASES[name](SMALL)
    inputs = prepared(case.inputs, case.learned, target, dtype)
    want = results(case.reference, prepared([it.detach() for it in inputs], case.learned, "cpu", torch.float64))
    got = results(case.operator, inputs)
    # A few roundings of the type, or of tf32, at the size of the largest element.
    tolerance = 2**-5 if dtype == torch.bfloat16 else 2**-7 if case.has_dot else 2**-16
    for number, (ours, exact) in enumerate(zip(got, want, strict=True)):
        assert ours.shape == exact.shape
        assert (ours.cpu() - exact).abs().max() <= tolerance * exact.abs().max(), f"result {number}"


def test_within_torch_compile(target):
    case = CASES["swiglu"](SMALL)
    inputs = prepared(case.inputs, case.learned, target, torch.float32)
    with torch._inductor.config.patch(cpu_backend="triton"):
        got = results(torch.compile(case.operator), inputs)
    torch.testing.assert_close(got, results(case.reference, inputs))
