"""Python around a kernel: named tuples, aggregate classes, builtins written in Python, and the dialects left out."""

from typing import NamedTuple

import pytest
import torch

import smalti
import smalti.language as tl


class Strided(NamedTuple):
    base: object
    stride: object = 2


@smalti.jit
def advance(view):
    return Strided(stride=view.stride, base=view[0] + view.stride)


def test_named_tuples(target):
    @smalti.jit
    def kernel(source, out, n, scale: tl.constexpr):
        destination = Strided(out)
        for _ in range(n):
            base, _ = destination
            tl.store(base, tl.load(source.base) * scale.base + len(source))
            source, destination = advance(source), advance(destination)

    x, out = torch.arange(9, device=target), torch.zeros(6, dtype=torch.int64, device=target)
    kernel[(1,)](Strided(x, 3), out, 3, Strided(10))
    assert out.tolist() == [2, 0, 32, 0, 62, 0]


@tl.core._aggregate
class Mean:
    total: tl.tensor
    count: tl.tensor
    width: tl.constexpr

    @smalti.constexpr_function
    def __init__(self, total, count, width):
        self.total = total
        self.count = count
        self.width = tl.constexpr(width)
        assert self.width <= 16, "too wide"

    @staticmethod
    @smalti.jit
    def start(width: tl.constexpr):
        return Mean(tl.zeros([width], tl.float32), tl.to_tensor(0), width)

    @smalti.jit
    def add(self, p):
        return Mean(self.total + tl.load(p + self.lanes()), self.count + 1, self.width)

    def lanes(self, _semantic=None):
        return tl.arange(0, self.width, _semantic=_semantic)

    @smalti.jit
    def __getitem__(self, scale):
        return self.total / self.count * scale


@smalti.jit
def mean_kernel(p, n, width: tl.constexpr):
    mean = Mean.start(width)
    for row in range(n):
        if row != 1:
            mean = mean.add(p + row * width)
    tl.static_assert(isinstance(mean, Mean) and not isinstance(mean, Strided))
    tl.store(p + mean.lanes(), mean[2])


def test_an_aggregate_is_carried_through_loops_and_branches(target):
    x = torch.arange(32.0, device=target).view(4, 8) * 3
    expected = x[[0, 2, 3]].mean(0) * 2
    mean_kernel[(1,)](x, 4, 8)
    torch.testing.assert_close(x[0], expected)


def test_an_aggregate_is_checked_and_never_changes():
    @smalti.jit
    def kernel():
        mean = Mean.start(4)
        mean.count = 3

    with pytest.raises(smalti.CompilationError, match="too wide"):
        mean_kernel[(1,)](torch.zeros(32), 1, 32)
    with pytest.raises(smalti.CompilationError, match="only names can be assigned"):
        kernel[(1,)]()


@tl.core.builtin
def table_size(name, *, _semantic):
    return tl.constexpr({"small": 4, "large": 8}[name.value])


def unless_none(condition, value, *, _builder=None):
    if isinstance(condition, tl.constexpr) and condition.value is None:
        return tl.constexpr(None)
    return value


unless_none.__triton_builtin__ = True


@tl.core.extern
def power(x, exponent, _semantic=None):
    result = 1
    for _ in range(exponent):
        result = tl.core.mul(result, x, _semantic=_semantic)
    return result


@pytest.mark.parametrize(("masked", "expected"), [(False, [0, 1, 8, 27]), (True, [0, 1, 1000, 1000])])
def test_builtins_written_in_python(target, masked, expected):
    @smalti.jit
    def kernel(p, name: tl.constexpr, masked: tl.constexpr):
        i = tl.arange(0, table_size(name.lower()))
        mask = i < 2 if masked else None
        tl.store(p + i, power(tl.load(p + i, mask, unless_none(mask, tl.to_tensor(10))), 3))

    x = torch.arange(4, device=target)
    kernel[(1,)](x, "SMALL", masked)
    assert x.tolist() == expected


def test_target_info_and_types_at_compile_time():
    @smalti.jit
    def kernel(p, one):
        tl.static_assert(tl.standard._log2(64) == 6 and tl.core.get_int_dtype(16, False) == tl.dtype("uint16"))
        tl.static_assert(isinstance(one.type, tl.constexpr_type) and one.type.is_int())
        tl.static_assert(tl.arange(0, 4).type.with_element_ty(tl.int8) == tl.block_type(tl.int8, [4]))
        tl.static_assert(tl.extra.cuda.num_threads() == 256)
        tl.store(p, tl.target_info.cuda_capability_geq(5) + 2 * tl.target_info.is_hip())

    out = torch.full((1,), 9)
    kernel[(1,)](out, 1, num_warps=8)
    assert out == (smalti.runtime.driver.active.get_current_target().backend == "cuda")


def test_gluon_and_tlx_say_that_they_are_out_of_scope(python):
    program = """
        import smalti.as_triton
        for statement in ("from triton.experimental import gluon", "import triton.language.extra.tlx"):
            try:
                exec(statement)
            except ModuleNotFoundError as error:
                print(error)
    """
    gluon, tlx = python(program=program).stdout.splitlines()
    assert gluon.startswith("Gluon") and tlx.startswith("TLX") and "out of scope" in gluon and "out of scope" in tlx
