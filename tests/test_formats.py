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


def test_other_vendors_formats_can_only_be_named():
    @smalti.jit
    def kernel(p, convert: tl.constexpr):
        if p.dtype.element_ty == tl.float8e5b16 or convert:
            tl.load(p).to(tl.float8e4b8)

    kernel[(1,)](torch.zeros(1), False)
    with pytest.raises(smalti.CompilationError, match="fp8e4b8 is not supported"):
        kernel[(1,)](torch.zeros(1), True)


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
