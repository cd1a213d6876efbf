"""What libraries use of Triton's host side, beyond launching."""

import os

import numpy as np
import pytest
import torch

import smalti
import smalti.language as tl
from smalti import knobs


@smalti.jit
def halve(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) // 2, mask=i < n)


def test_reinterpret_changes_the_type_that_a_kernel_sees(target):
    x, out = torch.tensor([-2, 6], dtype=torch.int8, device=target), torch.zeros(2, dtype=torch.int32, device=target)
    wrapped = smalti.reinterpret(x, tl.uint8)
    halve[(1,)](wrapped, out, 2, 2)
    assert out.tolist() == [127, 3]
    assert smalti.reinterpret(wrapped, torch.int8) is x
    assert (wrapped.shape, wrapped.stride(0), wrapped.cpu().dtype) == ((2,), 1, tl.uint8)


def test_anything_with_an_address_and_a_type_is_an_array():
    class Foreign:
        dtype, device, memory = "int32", "cpu", np.array([8, 10], np.int32)

        def data_ptr(self):
            return self.memory.ctypes.data

    halve[(1,)](Foreign(), Foreign(), 2, 2)
    assert Foreign.memory.tolist() == [4, 5]


def test_warmup_with_types_compiles_what_the_launch_runs(target):
    warmed = halve.warmup(torch.int32, smalti.MockTensor(tl.int32), 64, BLOCK=32, grid=(2,))
    x = torch.arange(64, dtype=torch.int32, device=target)
    assert halve[(2,)](x, x.clone(), 64, BLOCK=32).asm == warmed.asm
    with pytest.raises(ValueError, match="`x` is a MockTensor"):
        halve[(2,)](smalti.MockTensor(torch.int32), x, 64, BLOCK=32)


def test_knobs_follow_and_set_their_variables():
    assert knobs.language.fp32_default is None
    with knobs.language.scope():
        knobs.language.fp32_default, knobs.language.default_fp_fusion = "ieee", False
        assert (os.environ["TRITON_F32_DEFAULT"], os.environ["TRITON_DEFAULT_FP_FUSION"]) == ("ieee", "0")
        assert knobs.language.copy().reset().knobs == {"fp32_default": "ieee", "default_fp_fusion": False}
    assert knobs.language.knobs == {"fp32_default": None, "default_fp_fusion": True}
    assert "TRITON_F32_DEFAULT" not in os.environ


def test_the_driver_describes_the_device(monkeypatch):
    active = smalti.runtime.driver.active
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    assert (active.get_current_target().backend, active.get_active_torch_device().type) == (kind, kind)
    assert active.get_current_stream(active.get_current_device()) == 0
    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    monkeypatch.setenv("SMALTI_SIM_SMS", "7")
    assert smalti.backends.backends["cpu"].driver().utils.get_device_properties(0)["multiprocessor_count"] == 7
