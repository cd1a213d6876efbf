"""The language's semantics, on every target."""

import re

import pytest
import torch

import smalti
import smalti.language as tl


def ints(target, *values):
    return torch.tensor(values, dtype=torch.int32, device=target)


@smalti.jit
def classify(x):
    for limit in tl.static_range(2):
        if x == limit:
            return -limit
    if x < 10:
        if x % 2 == 0:
            return x * 100
        x += 1000
    elif x < 20:
        return 7
    return x + 1


def test_returns_from_branches(target):
    @smalti.jit
    def kernel(p):
        at = p + tl.program_id(0)
        if tl.load(at) > 50:
            return
        tl.store(at, classify(tl.load(at)))

    p = ints(target, 0, 1, 4, 5, 15, 30, 60)
    kernel[(7,)](p)
    assert p.tolist() == [0, -1, 400, 1006, 7, 31, 60]


@pytest.mark.parametrize("bounds", [(7, -1, -2), (2, 5, -1), (1, 8, 1), (0, 0, 3)])
def test_loops(target, bounds):
    @smalti.jit
    def kernel(p, start, end, step):
        for i in range(start, end, step):
            step += i + 1
        halvings = 0
        while end > 0:
            end >>= 1
            halvings += 1
        tl.store(p, step)
        tl.store(p + 1, halvings)

    p = ints(target, 0, 0)
    kernel[(1,)](p, *bounds)
    assert p.tolist() == [bounds[2] + sum(i + 1 for i in range(*bounds)), max(bounds[1], 0).bit_length()]


def test_integer_rules(target):
    @smalti.jit
    def kernel(p, x, one):
        results: tl.constexpr = (x // 2, x % 2, -7 // 2, -7 % 2, x >> 1, x.to(tl.uint32) >> 28, one.to(tl.int64) * 3)
        for i in tl.static_range(7):
            tl.store(p + i, results[i])
        tl.store(p + 7, tl.sum(tl.arange(0, 96)))
        tl.store(p + 8, (x < 0) + (x < 0))

    p = ints(target, *[9] * 9)
    kernel[(1,)](p, -7, 1)
    assert p.tolist() == [-3, -1, -4, 1, -4, 15, 3, 4560, 0]


def test_reductions_scans_and_atomics(target):
    @smalti.jit
    def kernel(x, sums, where, peak):
        rows = tl.arange(0, 4)
        at = rows[:, None] * 24 + tl.arange(0, 24)
        tile = tl.load(x + at)
        tl.store(sums + at, tile.cumsum(1))
        tl.store(where + rows, tl.argmax(tile, 1))
        tl.atomic_max(peak + rows * 0, tl.min(tile, 1))

    x = torch.randint(-4, 4, (4, 24), device=target).float()
    sums, where, peak = torch.empty_like(x), ints(target, 0, 0, 0, 0), torch.full((1,), -99.0, device=target)
    kernel[(1,)](x, sums, where, peak)
    assert torch.equal(sums, x.cumsum(1))
    assert where.tolist() == x.cpu().numpy().argmax(1).tolist()
    assert peak.item() == x.amin(1).max().item()


def test_block_pointers_and_descriptors(target):
    @smalti.jit
    def kernel(x, out, M, N):
        block = tl.make_block_ptr(x, (M, N), (N, 1), (-1, 0), (8, 16), (1, 0))
        shifted = tl.make_tensor_descriptor(out, [M, N], [N, 1], [8, 16])
        for top in range(0, M, 8):
            shifted.store([top, 0], tl.load(block, boundary_check=(0, 1), padding_option="zero"))
            block = block.advance((8, 0))

    x = torch.randn(19, 12, device=target)
    out = torch.ones(20, 12, device=target)
    kernel[(1,)](x, out, 19, 12)
    assert torch.equal(out, torch.cat([torch.zeros_like(x[:1]), x[:18], torch.ones_like(x[:1])]))


def test_masked_lanes_read_zero(target):
    @smalti.jit
    def kernel(x, out):
        i = tl.arange(0, 64)
        tl.store(out + i, tl.load(x + i - 1, i > 0) + tl.load(x + i) + tl.load(x + i + 1, i < 63))

    x = torch.arange(64, device=target).half()
    out = torch.empty_like(x)
    kernel[(1,)](x, out)
    assert out.tolist() == [1, *range(3, 189, 3), 125]


def test_fp8_rounds_to_even_and_saturates(target):
    @smalti.jit
    def kernel(p):
        at = p + tl.arange(0, 4)
        tl.store(at, tl.load(at).to(tl.float8e5))

    p = torch.tensor([9, 11, 1.125, float("inf")], device=target).half()
    kernel[(1,)](p)
    assert p.tolist() == [8, 12, 1, 57344]


@pytest.mark.parametrize("precision", ["ieee", "tf32x3", "bf16x3", "bf16x6"])
def test_precise_dots(target, precision):
    @smalti.jit
    def kernel(out, precision: tl.constexpr):
        i = tl.arange(0, 16)
        eye = (i[:, None] == i).to(tl.float32)
        tl.store(out + i[:, None] * 16 + i, tl.dot(eye * (1 + 2**-12), eye, input_precision=precision))

    out = torch.empty(16, 16, device=target)
    kernel[(1,)](out, precision)
    assert torch.equal(out, torch.eye(16, device=target) * (1 + 2**-12))


def test_tritons_variables_are_not_ignored(monkeypatch):
    def kernel(p):
        at = p + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
        assert tl.load(p) > 0
        tl.store(at, tl.dot(tl.load(at), tl.load(at), allow_tf32=True))

    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    p = torch.eye(16) * (1 + 2**-12)
    assert "ieee" in smalti.jit(kernel)[(1,)](p).asm["tile"].lower()
    assert torch.equal(p, torch.eye(16) * (1 + 2**-11))
    monkeypatch.setenv("TRITON_DEBUG", "1")
    monkeypatch.setenv("SMALTI_TARGET", "interp")
    with pytest.raises(smalti.KernelFault, match="failed an assertion"):
        smalti.jit(kernel)[(1,)](-p)


def test_fusion_can_be_switched_off(target, monkeypatch):
    def kernel(p):
        tl.store(p, tl.load(p) * tl.load(p) + tl.load(p + 1))

    for variable, options in [("1", {"enable_fp_fusion": False}), ("0", {})]:
        monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", variable)
        p = torch.tensor([1 + 2**-12, -1 - 2**-11], device=target)
        smalti.jit(kernel)[(1,)](p, **options)
        assert p[0] == 0


def test_a_hint_as_a_statement_holds_in_the_rest_of_its_region(monkeypatch):
    @smalti.jit
    def kernel(p, n):
        if n > 0:
            tl.multiple_of(n, 16)
            tl.multiple_of(p, 0)
            tl.store(p, n)
        tl.store(p + 1, n)

    monkeypatch.setenv("SMALTI_TARGET", "interp")
    p = ints("cpu", 0, 0)
    text = kernel[(1,)](p, 32).asm["tile"]
    (hinted,) = re.findall(r"(%\w+)[^\n]* = multiple_of[^\n]*16", text)
    assert [hinted in re.findall(r"%\w+", line) for line in text.splitlines() if "store" in line] == [True, False]
    assert p.tolist() == [32, 32]
