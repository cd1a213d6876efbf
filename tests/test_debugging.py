"""Printing and assertions at run time."""

import ctypes

import pytest
import torch

import smalti
import smalti.language as tl


@pytest.fixture
def debug(target, monkeypatch):
    if target.name == "cuda":
        pytest.skip("a failed assertion ends the process's CUDA context")
    monkeypatch.setenv("TRITON_DEBUG", "1")


def test_printing(target, capfd):
    @smalti.jit
    def kernel(p):
        x = tl.load(p + tl.arange(0, 2))
        print('100%s "done"\\')
        tl.device_print("x", x[None, :], x.to(tl.int8))
        tl.device_print("bits: ", x, hex=True)
        tl.device_print("", (tl.arange(0, 11) - 1).to(tl.uint32))

    kernel[(1,)](torch.tensor([-2.5, 1], dtype=torch.float16, device=target))
    if target == "cuda":
        torch.cuda.synchronize()
        ctypes.CDLL(None).fflush(None)
    expected = [
        ' 100%s "done"\\',
        " idx (0, 0) x: (operand 0) -2.500000",
        " idx (0, 1) x: (operand 0) 1.000000",
        " idx (0) x: (operand 1) -2",
        " idx (1) x: (operand 1) 1",
        " idx (0) bits: 0xc100",
        " idx (1) bits: 0x3c00",
        *(f" idx ({i:2}): {(i - 1) % 2**32}" for i in range(11)),
    ]
    assert sorted(capfd.readouterr().out.splitlines()) == sorted("pid (0, 0, 0)" + line for line in expected)


def checked_copy(p, out, n):
    i = tl.program_id(0) * 20 + tl.arange(0, 20)
    x = tl.load(p + i)
    tl.device_assert(x >= 0, "a negative element", mask=i < n)
    tl.store(out + i, x)


def test_assertions_are_not_checked_by_default(target):
    x, out = -torch.ones(20, device=target), torch.zeros(20, device=target)
    smalti.jit(checked_copy)[(1,)](x, out, 20)
    assert torch.equal(out, x)


def test_a_failed_assertion_names_its_line_and_stops_the_program(debug):
    kernel, x, out = smalti.jit(checked_copy), torch.ones(60), torch.zeros(60)
    x[59] = -1
    line = checked_copy.__code__.co_firstlineno + 3
    with pytest.raises(smalti.KernelFault, match=f"test_debugging.py:{line}") as fault:
        kernel[(3,)](x, out, 60)
    assert "a negative element" in str(fault.value) and out[59] == 0
    kernel[(3,)](x, out, 59)
    assert torch.equal(out, x)


def test_overflow_is_an_assertion(debug):
    @smalti.jit
    def kernel(p, checked: tl.constexpr):
        tl.store(p, tl.mul(tl.load(p), 2, sanitize_overflow=checked) + tl.randint(0, 0).to(tl.int32) // 2**30)

    with pytest.raises(smalti.KernelFault, match="int32 overflow detected for operation mul"):
        kernel[(1,)](torch.tensor([2**30], dtype=torch.int32), True)
    x = torch.tensor([2**30], dtype=torch.int32)
    kernel[(1,)](x, False)
    assert x == 1 - 2**31


def test_programs_do_not_wait_for_one_that_failed(debug):
    @smalti.jit
    def kernel(turn):
        while tl.atomic_add(turn, 0) != tl.program_id(0):
            pass
        assert tl.program_id(0) != 3, "the fourth"
        tl.atomic_add(turn, 1)

    with pytest.raises(smalti.KernelFault, match="the fourth"):
        kernel[(4096,)](torch.zeros(1, dtype=torch.int32))


@smalti.jit
def add_small(a, b):
    if a > 0:
        assert a + b < 100, "too large"
    return a + b


def test_an_assertion_in_a_combining_function(debug):
    @smalti.jit
    def kernel(p):
        i = tl.arange(0, 32)
        tl.store(p + i, tl.associative_scan(tl.load(p + i), 0, add_small))

    x = torch.tensor([0] * 31 + [500], dtype=torch.int32)
    kernel[(1,)](x)
    assert x[-1] == 500
    with pytest.raises(smalti.KernelFault, match="too large"):
        kernel[(1,)](torch.full((32,), 4, dtype=torch.int32))
