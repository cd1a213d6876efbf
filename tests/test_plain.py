"""The benchmark's kernels against PyTorch, on every target."""

import pytest
import torch
import torch.nn.functional as F

import smalti
import smalti.language as tl

NAN = float("nan")
GUARD = 64
# Half a unit in the last place, at worst, as a fraction of the value.
ROUNDING = {torch.float32: 2**-24, torch.float16: 2**-11, torch.bfloat16: 2**-8}


def placed(values, device, offset=0):
    """A contiguous copy that starts `offset` elements past an aligned address, with NaN on both sides."""
    room = torch.full((values.numel() + offset + 2 * GUARD,), NAN).to(values.dtype).to(device)
    return room[GUARD + offset : -GUARD].view(values.shape).copy_(values)


def randn(*shape, dtype, device, offset=0):
    return placed(torch.randn(shape).to(dtype), device, offset)


def blank(*shape, dtype, device, offset=0):
    return placed(torch.full(shape, NAN, dtype=dtype), device, offset)


def exact(tensor):
    return tensor.cpu().double()


def check(out, want, slack):
    """Every element is `want` rounded to its type, give or take `slack`, and nothing around `out` was written."""
    allowed = ROUNDING[out.dtype] * (want.abs() + slack) + slack + 2**-25 * (out.dtype == torch.float16)
    wrong = ~((exact(out) - want).abs() <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.numel()} are wrong, the first at {wrong.nonzero()[0].tolist()}"
    room = out._base.cpu()
    assert room[: out.storage_offset()].isnan().all() and room[-GUARD:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("n", "offset"), [(4096, 0), (1, 0), (3001, 0), (2048, 1)])
def test_add(plain, target, dtype, n, offset):
    x, y, out = (make(n, dtype=dtype, device=target, offset=offset) for make in (randn, randn, blank))
    plain.add(x, y, out)
    check(out, exact(x + y), 0)
    assert torch.equal(out, x + y)


ROWS = [(4, 1024, 0, 4), (3, 1000, 0, 8), (5, 77, 0, 4), (2, 4096, 1, 8), (3, 1, 0, 4)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "width", "offset", "warps"), ROWS)
def test_softmax(plain, target, dtype, rows, width, offset, warps):
    x, out = (make(rows, width, dtype=dtype, device=target, offset=offset) for make in (randn, blank))
    plain.softmax(x, out, num_warps=warps)
    want = exact(x).softmax(1)
    check(out, want, 1e-5 * want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "width", "offset", "warps"), ROWS)
def test_rms_norm(plain, target, dtype, rows, width, offset, warps):
    x, out = (make(rows, width, dtype=dtype, device=target, offset=offset) for make in (randn, blank))
    gain = randn(width, dtype=dtype, device=target, offset=offset)
    plain.rms_norm(x, gain, out, num_warps=warps)
    want = F.rms_norm(exact(x), (width,), exact(gain), 1e-6)
    check(out, want, 1e-5 * want.abs())


def operand(rows, columns, layout, **where):
    """Row-major ("n"), column-major ("t"), or every other column of a wider matrix ("s")."""
    if layout == "t":
        return randn(columns, rows, **where).t()
    return randn(rows, 2 * columns, **where)[:, ::2] if layout == "s" else randn(rows, columns, **where)


def product_slack(a, b, target):
    """Tensor cores cut tf32 operands to 10 bits, and keep about 13 bits of a sum of FP8 products."""
    tensor_cores = {torch.float32: 2**-9, torch.float8_e4m3fn: 2**-10, torch.float8_e5m2: 2**-10}
    step = tensor_cores.get(a.dtype, 2**-19) if target.name in ("cuda", "sim:sm_90") else 2**-19
    return step * (exact(a).abs() @ exact(b).abs())


def check_matmul(plain, target, shape, layouts="nt", dtype=torch.bfloat16, out=torch.float32, offset=0, **config):
    (m, n, k), where = shape, dict(dtype=dtype, device=target, offset=offset)
    a, b = operand(m, k, layouts[0], **where), operand(k, n, layouts[1], **where)
    c = blank(m, n, dtype=out, device=target, offset=offset)
    plain.matmul(a, b, c, **config)
    check(c, exact(a) @ exact(b), product_slack(a, b, target))


DOT_TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.mark.parametrize("dtype", DOT_TYPES, ids=str)
@pytest.mark.parametrize("layouts", ["nn", "nt", "tn", "tt"])
def test_matmul_in_every_type_and_layout(plain, target, dtype, layouts):
    check_matmul(plain, target, (144, 80, 208), layouts, dtype, BM=64, BN=64)


@pytest.mark.parametrize(
    ("bm", "bn", "warps", "stages"), [(128, 256, 8, 3), (128, 256, 8, 4), (128, 128, 4, 4), (64, 128, 4, 5)]
)
@pytest.mark.parametrize("shape", [(256, 512, 128), (200, 272, 400)], ids=str)
def test_matmul_in_the_benchmarks_configurations(plain, target, shape, bm, bn, warps, stages):
    check_matmul(plain, target, shape, out=torch.bfloat16, BM=bm, BN=bn, num_warps=warps, num_stages=stages)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("shape", "layouts", "offset"),
    [
        ((67, 131, 77), "nn", 0),
        ((67, 131, 77), "tt", 0),
        ((64, 64, 128), "nt", 1),
        ((70, 48, 96), "ss", 0),
        ((1, 1, 1), "nn", 0),
        ((16, 80, 0), "nt", 0),
    ],
    ids=str,
)
def test_matmul_of_odd_and_unaligned_operands(plain, target, dtype, shape, layouts, offset):
    check_matmul(plain, target, shape, layouts, dtype, torch.float16, offset, BM=64, BN=64)


@smalti.jit
def int8_matmul(a, b, c, M, N, K, a_row, a_col, b_row, b_col, BLOCK: tl.constexpr):
    m = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    acc = tl.zeros((BLOCK, BLOCK), tl.int32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        lhs = tl.load(a + m * a_row + k[None, :] * a_col, mask=(m < M) & (k[None, :] < K), other=0)
        rhs = tl.load(b + k[:, None] * b_row + n * b_col, mask=(k[:, None] < K) & (n < N), other=0)
        acc += tl.dot(lhs, rhs)
    tl.store(c + m * N + n, acc, mask=(m < M) & (n < N))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(128, 80, 208), (67, 131, 77)])
def test_matmul_in_int8(target, transposed, m, n, k):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8, device=target) for shape in ((m, k), (k, n)))
    b = b.t().contiguous().t() if transposed else b
    c = torch.zeros(m, n, dtype=torch.int32, device=target)
    int8_matmul[smalti.cdiv(m, 64), smalti.cdiv(n, 64)](a, b, c, m, n, k, *a.stride(), *b.stride(), 64)
    assert torch.equal(exact(c), exact(a) @ exact(b))


@pytest.mark.parametrize(
    ("bm", "bn", "warps", "stages"), [(128, 128, 8, 4), (64, 128, 4, 3), (256, 128, 8, 3), (64, 64, 4, 5)]
)
@pytest.mark.parametrize(
    ("m", "n", "k", "column_major"), [(256, 256, 256, True), (75, 200, 640, False), (300, 144, 128, True)]
)
def test_scaled_matmul(plain, target, m, n, k, column_major, bm, bn, warps, stages):
    a, a_scale = (
        t.to(target) for t in plain.quantize(torch.randn(m, k) * torch.rand(m, k // 128).repeat_interleave(128, 1), 1)
    )
    b, b_scale = (t.to(target) for t in plain.quantize(torch.randn(n, k), 128))
    a_scale = a_scale.t().contiguous().t() if column_major else a_scale
    c = blank(m, n, dtype=torch.bfloat16, device=target)
    plain.scaled_matmul(a, a_scale, b, b_scale, c, BM=bm, BN=bn, num_warps=warps, num_stages=stages)
    lhs = exact(a) * exact(a_scale).repeat_interleave(128, 1)
    rhs = exact(b) * exact(b_scale).repeat_interleave(128, 0)[:n].repeat_interleave(128, 1)
    check(c, lhs @ rhs.t(), (2**-10 if target.name in ("cuda", "sim:sm_90") else 2**-19) * (lhs.abs() @ rhs.abs().t()))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "offset", "bm", "bn", "warps"),
    [
        ((1, 2, 256, 128), torch.bfloat16, 0, 128, 64, 8),
        ((1, 1, 384, 128), torch.bfloat16, 0, 128, 128, 8),
        ((2, 1, 256, 64), torch.float16, 0, 128, 128, 8),
        ((1, 3, 192, 64), torch.bfloat16, 0, 64, 64, 4),
        ((1, 1, 128, 64), torch.float16, 1, 64, 64, 4),
        ((1, 2, 96, 32), torch.float32, 0, 32, 32, 4),
    ],
    ids=str,
)
def test_attention(plain, target, causal, shape, dtype, offset, bm, bn, warps):
    q, k, v, out = (make(*shape, dtype=dtype, device=target, offset=offset) for make in (randn, randn, randn, blank))
    plain.attention(q, k, v, out, causal, BM=bm, BN=bn, num_warps=warps)
    want, size = (
        F.scaled_dot_product_attention(exact(q), exact(k), x, is_causal=causal) for x in (exact(v), exact(v).abs())
    )
    # The kernel rounds each weight to the values' type. In tf32 the scores lose bits as well.
    in_tf32 = dtype == torch.float32 and target.name in ("cuda", "sim:sm_90")
    check(out, want, (2**-7 if in_tf32 else ROUNDING[dtype] + 1e-5) * size)


@pytest.mark.parametrize(
    ("d", "n1", "n2", "offset", "block", "warps"),
    [(16, 128, 128, 0, 64, 4), (9, 131, 70, 0, 64, 4), (8, 144, 160, 1, 128, 8), (1, 1, 3, 0, 32, 4)],
)
def test_l1_distance(plain, target, d, n1, n2, offset, block, warps):
    where = dict(dtype=torch.float32, device=target, offset=offset)
    x, y, out = randn(d, n1, **where), randn(d, n2, **where), blank(n1, n2, **where)
    plain.l1_distance(x, y, out, BM=block, BN=block, num_warps=warps)
    want = torch.cdist(exact(x).t(), exact(y).t(), 1)
    check(out, want, d * 2**-23 * want)
