"""The code for sm_80 and sm_89: on the simulator, through ptxas, and on whatever card is present."""

import pytest
import torch
import torch.nn.functional as F

import smalti
import smalti.language as tl
from conftest import needs_gpu
from test_ptxas import PTXAS, assemble_ptx

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(params=["sim:sm_80", "sim:sm_89", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", request.param)
    if request.param == "cuda":
        monkeypatch.setenv("SMALTI_DISABLE", "hopper")
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def fresh():
    """`SMALTI_DISABLE` is read at a kernel's first launch."""
    return lambda kernel: smalti.jit(kernel.fn)


@pytest.fixture
def check(tmp_path):
    def check(compiled, *instructions):
        ptx = compiled.asm["ptx"]
        assert "sm_90" not in ptx and all(instruction in ptx for instruction in instructions)
        if PTXAS:
            assemble_ptx(ptx, tmp_path)

    return check


@smalti.jit
def matmul(a, b, c, M, N, K, a_m, a_k, b_k, b_n, BM: tl.constexpr, BN: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), c.dtype.element_ty)
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        x = tl.load(a + m * a_m + k[None, :] * a_k, mask=(m < M) & (k[None, :] < K))
        total += tl.dot(x, tl.load(b + k[:, None] * b_k + n * b_n, mask=(k[:, None] < K) & (n < N)))
    tl.store(c + m * N + n, total, mask=(m < M) & (n < N))


@pytest.mark.parametrize(
    ("dtype", "order", "tile"),
    [
        (torch.float16, "nt", (128, 128)),
        (torch.bfloat16, "nn", (128, 64)),
        (torch.float16, "tt", (64, 24)),
        (torch.float32, "nt", (64, 64)),
        (torch.int8, "nt", (16, 64)),
        (E4M3, "nt", (64, 32)),
        (E5M2, "nn", (32, 32)),
    ],
    ids=str,
)
def test_dots(device, fresh, check, dtype, order, tile):
    m, n, k = 144, 80, 208
    a, b = (torch.randint(-3, 4, shape).to(dtype).to(device) for shape in ((m, k), (k, n)))
    a, b = (x.t().contiguous().t() if how == "t" else x for x, how in zip((a, b), order, strict=True))
    c = torch.empty(m, n, dtype=torch.int32 if dtype == torch.int8 else torch.float32, device=device)
    grid = smalti.cdiv(m, tile[0]), smalti.cdiv(n, tile[1])
    compiled = fresh(matmul)[grid](a, b, c, m, n, k, *a.stride(), *b.stride(), *tile)
    assert torch.equal(c.double(), a.double() @ b.double())
    assert {"mma-dots=1", "specialized"} <= set(compiled.schedule.split())
    check(compiled, "mma.sync", "ldmatrix", "cp.async")


def test_attention(device, plain, fresh, check, monkeypatch):
    monkeypatch.setattr(plain, "attention_kernel", fresh(plain.attention_kernel))
    q, k, v, out = (torch.randn(1, 2, 256, 64, dtype=torch.float16, device=device) for _ in range(4))
    compiled = plain.attention(q, k, v, out, True, BM=128, BN=64)
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(out.float(), want, atol=2e-3, rtol=2e-3)
    check(compiled, "mma.sync", ".trans")


@smalti.jit
def convert(x, y):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y + i, tl.load(x + i))


def same_numbers(got, want):
    got, want = got.cpu().double(), want.double()
    return torch.equal(got.nan_to_num(0.125), want.nan_to_num(0.125)) and torch.equal(
        got.signbit() | got.isnan(), want.signbit() | want.isnan()
    )


@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=str)
def test_every_half_and_every_byte_converts(device, fresh, check, fp8):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    every_byte, largest = torch.arange(256).to(torch.uint8).view(fp8), torch.finfo(fp8).max
    for x, want in [(halves, halves.float().clamp(-largest, largest).to(fp8)), (every_byte, every_byte.float())]:
        y = torch.empty_like(want, device=device)
        compiled = fresh(convert)[(len(x) // 256,)](x.to(device), y)
        assert same_numbers(y, want)
        check(compiled)


@smalti.jit
def bf16_work(x, y, wide, out, totals):
    i = tl.arange(0, 256)
    a, b = tl.load(x + i), tl.load(y + i)
    tl.store(out + i, a + b)
    tl.store(out + 256 + i, a - b)
    tl.store(out + 512 + i, a * b)
    tl.store(out + 768 + i, tl.load(wide + i))
    tl.atomic_add(totals + i % 3, tl.full((256,), 1, tl.bfloat16), mask=i < 200)


def test_what_bfloat16_lacks(device, fresh, check):
    x, y = torch.randn(2, 256).bfloat16()
    x[:2], y[:2] = torch.tensor([-0.0, 0.0]), torch.tensor([-0.0, -1.0])
    # Just above a tie, by less than a float32 can tell.
    wide = torch.full((256,), 1 + 2**-8 + 2**-40, dtype=torch.float64)
    out, totals = (torch.zeros(size, dtype=torch.bfloat16, device=device) for size in ((4, 256), 3))
    compiled = fresh(bf16_work)[(1,)](x.to(device), y.to(device), wide.to(device), out, totals)
    assert same_numbers(out, torch.stack([x + y, x - y, x * y, torch.full_like(x, 1 + 2**-7)]))
    assert totals.tolist() == [67, 67, 66]
    check(compiled)
