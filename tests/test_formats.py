"""Rounding toward zero, fp8e4b15, and products of block-scaled matrices."""

import pytest
import torch

import smalti
import smalti.language as tl

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_rounding_to_fp8_toward_zero(target, source, format):
    @smalti.jit
    def kernel(p, out):
        i = tl.arange(0, 512)
        tl.store(out + i, tl.load(p + i).to(out.dtype.element_ty, fp_downcast_rounding="rtz"))

    x = (torch.randn(512) * 2.0 ** torch.randint(-20, 20, (512,))).to(source)
    x[:2] = torch.tensor([float("inf"), -0.0])
    out = torch.zeros(512, dtype=DTYPES[format], device=target)
    kernel[(1,)](x.to(target), out)
    magnitudes = torch.arange(128, dtype=torch.uint8).view(out.dtype).float()
    codes = (magnitudes <= x.float().abs()[:, None]).sum(1) - 1 + 128 * x.signbit()
    assert out.view(torch.uint8).tolist() == codes.tolist()


def test_fp8e4b15(target):
    @smalti.jit
    def kernel(values, codes):
        i = tl.arange(0, 256)
        x = i.to(tl.uint8).to(tl.float8e4b15, bitcast=True).to(tl.float32)
        tl.store(values + i, x)
        tl.store(codes.to(tl.pointer_type(tl.float8e4b15)) + i, x * 1.01)

    values, codes = torch.zeros(256, device=target), torch.zeros(256, dtype=torch.uint8, device=target)
    kernel[(1,)](values, codes)
    magnitudes = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 18) for code in range(128)]
    assert values.tolist() == magnitudes + [-magnitude for magnitude in magnitudes]
    assert codes.tolist() == [code - (code % 128 == 127) for code in range(256)]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_amds_formats(target, dtype):
    @smalti.jit
    def convert(source, to, N: tl.constexpr):
        tl.store(to + tl.arange(0, N), tl.load(source + tl.arange(0, N)))

    def converted(source, to):
        out = torch.zeros(len(source), dtype=to, device=target)
        convert[(1,)](source.to(target), out, len(source))
        return out.cpu()

    every = torch.arange(256).to(torch.uint8).view(dtype)
    for wide in (torch.float16, torch.float32):
        torch.testing.assert_close(converted(every, wide), every.to(wide), rtol=0, atol=0, equal_nan=True)
    values = every.float().nan_to_num().sort().values
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties * 1.001, ties * 0.999, torch.tensor([-0.0, torch.nan, -1e30])])
    saturated = x.clamp(values[0], values[-1]).to(dtype)
    assert torch.equal(converted(x, dtype).view(torch.uint8), saturated.view(torch.uint8))


@smalti.jit
def matrix(p, shape: tl.constexpr):
    return None if p is None else tl.load(p + tl.arange(0, shape[0])[:, None] * shape[1] + tl.arange(0, shape[1]))


def scaled_operand(rows, format, scaling, k_pack):
    """The stored elements with K last, the stored scales, and what they stand for."""
    if format == "e2m1":
        codes = torch.randint(16, (rows, 64), dtype=torch.uint8)
        stored = codes[:, 0::2] | codes[:, 1::2] << 4 if k_pack else codes[0::2] | codes[1::2] << 4
        values = E2M1[codes.long()]
    else:
        stored = torch.randn(rows, 64).to(DTYPES[format])
        values = stored.float()
    if scaling == "e8m0":
        scales = torch.randint(124, 131, (rows, 2), dtype=torch.uint8)
        scales[3, 1] = 255
        return (
            stored,
            scales,
            values * (2.0 ** (scales - 127.0)).where(scales != 255, torch.nan).repeat_interleave(32, 1),
        )
    if scaling == "e4m3":
        scales = torch.rand(rows, 4).to(DTYPES["e4m3"])
        return stored, scales, values * scales.float().repeat_interleave(16, 1)
    return stored, None, values


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (("e2m1", "e8m0", True), ("bf16", None, True)),
        (("e4m3", "e8m0", True), ("e2m1", "e8m0", False)),
        (("fp16", None, True), ("e5m2", "e8m0", True)),
        (("e2m1", "e4m3", False), ("e2m1", "e4m3", True)),
    ],
)
def test_dot_scaled(target, left, right):
    @smalti.jit
    def kernel(pointers, shapes: tl.constexpr, out, left: tl.constexpr, right: tl.constexpr):
        a, a_scale, b, b_scale = [matrix(pointers[at], shapes[at]) for at in range(4)]
        acc = matrix(out, (64, 32))
        acc = tl.dot_scaled(a, a_scale, left[0], b, b_scale, right[0], acc, lhs_k_pack=left[2], rhs_k_pack=right[2])
        tl.store(out + tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32), acc)

    (a, a_scale, a_values), (b, b_scale, b_values) = scaled_operand(64, *left), scaled_operand(32, *right)
    arrays = tuple(x if x is None else x.to(target) for x in (a, a_scale, b.T.contiguous(), b_scale))
    out = torch.ones(64, 32, device=target)
    kernel[(1,)](arrays, [x if x is None else x.shape for x in arrays], out, left, right)
    expected = (1 + a_values.double() @ b_values.double().T).float()
    torch.testing.assert_close(out.cpu(), expected, rtol=1e-5, atol=1e-4, equal_nan=True)
