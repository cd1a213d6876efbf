"""Kernels in the shapes that libraries write, against PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import smalti
import smalti.language as tl


def small(*shape, device, dtype=torch.float16):
    """Small whole numbers, so that every product and sum is exact."""
    return torch.randint(-2, 3, shape).to(dtype).to(device)


def normal(*shape, device):
    return torch.randn(shape).half().to(device)


def ints(values, device):
    return torch.as_tensor(values, dtype=torch.int32).to(device)


def assert_near(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), atol=1e-2, rtol=1e-2)


def attend(q, k, v, scale, causal):
    scores = q.float() @ k.float().mT * scale
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    return scores.softmax(-1) @ v.float(), scores.logsumexp(-1)


@smalti.jit
def softmax_step(scores, v, top, total, acc):
    new_top = tl.maximum(top, tl.max(scores, 1))
    p, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
    return new_top, total * fade + tl.sum(p, 1), tl.dot(p.to(v.dtype), v, acc * fade[:, None])


@smalti.jit
def ragged_attention(Q, K, V, Out, Lse, starts, stride, scale, causal, BM: tl.constexpr, D: tl.constexpr):
    start = tl.load(starts + tl.program_id(1))
    length = tl.load(starts + tl.program_id(1) + 1) - start
    if tl.program_id(0) * BM >= length:
        return
    m, d = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)
    rows = (start + m[:, None]) * stride + d[None, :]
    q = tl.load(Q + rows, mask=m[:, None] < length, other=0.0)
    top, total, acc = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    for first in range(0, length, 64):
        n = first + tl.arange(0, 64)
        scores = tl.dot(q, tl.load(K + (start + n[None, :]) * stride + d[:, None], mask=n[None, :] < length)) * scale
        if causal:
            scores = tl.where(m[:, None] >= n[None, :], scores, -1e30)
        scores = tl.where(n[None, :] < length, scores, -1e30)
        v = tl.load(V + (start + n[:, None]) * stride + d[None, :], mask=n[:, None] < length)
        top, total, acc = softmax_step(scores, v, top, total, acc)
    tl.store(Lse + start + m, top + tl.log(total), mask=m < length)
    tl.store(Out + rows, acc / total[:, None], mask=m[:, None] < length)


@pytest.mark.parametrize(("causal", "block", "width"), [(0, 64, 64), (2, 128, 128)])
def test_attention_over_sequences_of_different_lengths(target, causal, block, width):
    starts = [0, 200, 201, 270]
    q, k, v, out = (normal(270, width, device=target) for _ in range(4))
    lse = torch.zeros(270, device=target)
    ragged_attention[(256 // block, 3)](q, k, v, out, lse, ints(starts, target), width, 0.1, causal, block, width)
    for rows in map(slice, starts, starts[1:]):
        expected = attend(q[rows], k[rows], v[rows], 0.1, causal)
        assert_near(out[rows], expected[0])
        assert_near(lse[rows], expected[1])


@smalti.jit
def paged_attention(Q, K, V, Out, table, lengths, pages, scale, PAGE: tl.constexpr, D: tl.constexpr):
    h, d = tl.arange(0, 16), tl.arange(0, D)
    rows = (tl.program_id(0) * 16 + h[:, None]) * D + d[None, :]
    q, length = tl.load(Q + rows), tl.load(lengths + tl.program_id(0))
    top, total, acc = tl.full((16,), -1e30, tl.float32), tl.zeros((16,), tl.float32), tl.zeros((16, D), tl.float32)
    for first in range(0, length, 64):
        n = first + tl.arange(0, 64)
        if PAGE == 64:
            slots = tl.load(table + tl.program_id(0) * pages + first // 64).to(tl.int64) * 64 + tl.arange(0, 64)
        else:
            slots = tl.load(table + tl.program_id(0) * pages + n // PAGE, mask=n < length, other=0) * PAGE + n % PAGE
        k = tl.load(K + slots[None, :] * D + d[:, None], mask=n[None, :] < length, other=0.0)
        v = tl.load(V + slots[:, None] * D + d[None, :], mask=n[:, None] < length, other=0.0)
        scores = tl.where(n[None, :] < length, tl.dot(q, k) * scale, -1e30)
        top, total, acc = softmax_step(scores, v, top, total, acc)
    tl.store(Out + rows, acc / total[:, None])


@pytest.mark.parametrize("page", [16, 64])
def test_attention_over_a_paged_cache(target, page):
    lengths, pages = [250, 1, 70], 256 // page
    table = torch.randperm(3 * pages).view(3, pages)
    q, out = normal(3, 16, 128, device=target), normal(3, 16, 128, device=target)
    k, v = normal(2, 3 * pages, page, 128, device=target)
    paged_attention[(3,)](q, k, v, out, ints(table, target), ints(lengths, target), pages, 0.1, page, 128)
    for row, length in enumerate(lengths):
        keys, values = (cache[table[row]].flatten(0, 1)[:length] for cache in (k, v))
        assert_near(out[row], attend(q[row], keys, values, 0.1, False)[0])


@smalti.jit
def attention_backward(Q, K, V, dO, Lse, Delta, dQ, dK, dV, N, scale, BM: tl.constexpr, D: tl.constexpr):
    own, d = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, D)
    rows = own[:, None] * D + d[None, :]
    k, v = tl.load(K + rows), tl.load(V + rows)
    dk, dv = tl.zeros((128, D), tl.float32), tl.zeros((128, D), tl.float32)
    for first in range(tl.program_id(0) * 128, N, BM):
        m = first + tl.arange(0, BM)
        qt = tl.load(Q + m[None, :] * D + d[:, None])
        pt = tl.exp(tl.dot(k, qt) * scale - tl.load(Lse + m)[None, :])
        pt = tl.where(m[None, :] >= own[:, None], pt, 0.0)
        do = tl.load(dO + m[:, None] * D + d[None, :])
        dv += tl.dot(pt.to(tl.float16), do)
        dst = pt * (tl.dot(v, tl.trans(do)) - tl.load(Delta + m)[None, :])
        dk += tl.dot(dst.to(tl.float16), tl.trans(qt))
    tl.store(dV + rows, dv)
    tl.store(dK + rows, dk * scale)

    q, do, dq = tl.load(Q + rows), tl.load(dO + rows), tl.zeros((128, D), tl.float32)
    lse, delta = tl.load(Lse + own)[:, None], tl.load(Delta + own)[:, None]
    for first in range(0, tl.program_id(0) * 128 + 128, BM):
        n = first + tl.arange(0, BM)
        kt, vt = tl.load(K + n[None, :] * D + d[:, None]), tl.load(V + n[None, :] * D + d[:, None])
        p = tl.where(own[:, None] >= n[None, :], tl.exp(tl.dot(q, kt) * scale - lse), 0.0)
        dq += tl.dot((p * (tl.dot(do, vt) - delta)).to(tl.float16), tl.trans(kt))
    tl.store(dQ + rows, dq * scale)


@pytest.mark.parametrize(("block", "width"), [(32, 64), (64, 128)])
def test_attention_backward(target, block, width):
    q, k, v, do, *found = (normal(256, width, device=target) for _ in range(7))
    leaves = [x.float().requires_grad_() for x in (q, k, v)]
    out, lse = attend(*leaves, 0.1, True)
    attention_backward[(2,)](q, k, v, do, lse.detach(), (out.detach() * do).sum(1), *found, 256, 0.1, block, width)
    for gradient, expected in zip(found, torch.autograd.grad(out, leaves, do.float()), strict=True):
        assert_near(gradient, expected)


@smalti.jit
def experts(A, B, C, weights, sorted_ids, expert_ids, padded, valid, N, K, ADD: tl.constexpr):
    row, column = tl.program_id(0) // tl.cdiv(N, 128), tl.program_id(0) % tl.cdiv(N, 128)
    if row * 64 >= tl.load(padded):
        return
    ids = tl.load(sorted_ids + row * 64 + tl.arange(0, 64)).to(tl.int64)
    n, k, real = column * 128 + tl.arange(0, 128), tl.arange(0, 64), ids[:, None] < valid
    a = A + ids[:, None] // 2 * K + k[None, :]
    b = B + tl.load(expert_ids + row).to(tl.int64) * N * K + (n % N)[None, :] * K + k[:, None]
    acc = tl.zeros((64, 128), tl.float32)
    for step in range(tl.cdiv(K, 64)):
        x = tl.load(a, mask=real & (k[None, :] < K - step * 64), other=0.0)
        acc += tl.dot(x, tl.load(b, mask=k[:, None] < K - step * 64, other=0.0))
        a += 64
        b += 64
    acc *= tl.load(weights + ids, mask=ids < valid, other=0)[:, None]
    if ADD:
        tl.atomic_add(C + ids[:, None] // 2 * N + n[None, :], acc, mask=real & (n[None, :] < N))
    else:
        tl.store(C + ids[:, None] * N + n[None, :], acc, mask=real & (n[None, :] < N))


@pytest.mark.parametrize("add", [False, True])
def test_mixture_of_experts(target, add):
    a, b, weights = small(50, 208, device=target), small(3, 144, 208, device=target), small(100, device=target).float()
    chosen = torch.randint(0, 3, (100,))
    groups = [F.pad(ids, (0, 64 - len(ids)), value=100) for ids in (torch.where(chosen == e)[0] for e in range(3))]
    c = torch.zeros(50 if add else 100, 144, device=target)
    tables = (ints(values, target) for values in (torch.cat(groups), [0, 1, 2], [192]))
    experts[(8,)](a, b, c, weights, *tables, 100, 144, 208, add)
    expected = (b[chosen].float() @ a.float().repeat_interleave(2, 0)[..., None])[..., 0] * weights[:, None]
    assert torch.equal(c, expected.view(50, 2, 144).sum(1) if add else expected)


@smalti.jit
def split_k(A, B, C, M, N, K):
    m, n = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None], tl.arange(0, 128)[None, :]
    acc = tl.zeros((128, 128), tl.float32)
    for first in range(tl.program_id(1) * 32, K, 32 * tl.num_programs(1)):
        k = first + tl.arange(0, 32)
        a = tl.load(A + m * K + k[None, :], mask=(m < M) & (k[None, :] < K))
        acc += tl.dot(a, tl.load(B + k[:, None] * N + n, mask=(k[:, None] < K) & (n < N)))
    tl.atomic_add(C + m * N + n, acc, mask=(m < M) & (n < N))


def test_split_k(target):
    a, b, c = small(150, 304, device=target), small(304, 112, device=target), torch.zeros(150, 112, device=target)
    split_k[(2, 3)](a, b, c, 150, 112, 304)
    assert torch.equal(c, a.float() @ b.float())


@smalti.jit
def gated(X, Gate, Up, Out, N, K, BM: tl.constexpr, BN: tl.constexpr):
    m, n = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    gate, up = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for first in range(0, K, 64):
        k = first + tl.arange(0, 64)
        x = tl.load(X + m * K + k[None, :])
        gate += tl.dot(x, tl.load(Gate + n * K + k[:, None]))
        up += tl.dot(x, tl.load(Up + n * K + k[:, None]))
    tl.store(Out + m * N + n, gate * tl.sigmoid(gate) * up)


@pytest.mark.parametrize("tile", [(128, 128), (64, 256)], ids=str)
def test_gated_projection(target, tile):
    x, gate, up = small(3, 256, 256, device=target)
    out = small(256, 256, device=target)
    gated[(256 // tile[0], 256 // tile[1])](x, gate, up, out, 256, 256, *tile)
    assert_near(out, F.silu(x.float() @ gate.float().T) * (x.float() @ up.float().T))


@smalti.jit
def dequantising(A, B, scales, C, M, N, K, BITS: tl.constexpr):
    m, n = tl.arange(0, 16)[:, None], tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]
    acc = tl.zeros((16, 128), tl.float32)
    for first in range(0, K, 64):
        k = first + tl.arange(0, 64)
        if BITS == 4:
            b = (tl.load(B + k[:, None] // 8 * N + n) >> k[:, None] % 8 * 4 & 15) - 8
        else:
            b = tl.load(B + k[:, None] * N + n)
        b = b.to(tl.float16) * tl.load(scales + first // 64 * N + n)
        acc += tl.dot(tl.load(A + m * K + k[None, :], mask=m < M), b)
    tl.store(C + m * N + n, acc, mask=m < M)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights(target, bits):
    a, scales, c = small(5, 256, device=target), small(4, 256, device=target), torch.zeros(5, 256, device=target)
    b = torch.randint(-8, 8, (256, 256))
    packed = ((b + 8).view(32, 8, 256) << 4 * torch.arange(8)[:, None]).sum(1).int() if bits == 4 else b.char()
    dequantising[(2,)](a, packed.to(target), scales, c, 5, 256, 256, bits)
    assert torch.equal(c, a.float() @ (b.to(target) * scales.float().repeat_interleave(64, 0)))


@smalti.jit
def linear_attention(Q, K, V, Out, States, T, D: tl.constexpr, CHUNK: tl.constexpr):
    head, i = tl.program_id(0), tl.arange(0, CHUNK)
    state = tl.zeros((D, D), tl.float32)
    for chunk in range(tl.cdiv(T, CHUNK)):
        at = chunk * CHUNK
        q = tl.make_block_ptr(Q + head * T * D, (T, D), (D, 1), (at, 0), (CHUNK, D), (1, 0))
        k = tl.make_block_ptr(K + head * T * D, (D, T), (1, D), (0, at), (D, CHUNK), (0, 1))
        v = tl.make_block_ptr(V + head * T * D, (T, D), (D, 1), (at, 0), (CHUNK, D), (1, 0))
        out = tl.make_block_ptr(Out + head * T * D, (T, D), (D, 1), (at, 0), (CHUNK, D), (1, 0))
        saved = States + (head * tl.cdiv(T, CHUNK) + chunk) * D * D
        tl.store(tl.make_block_ptr(saved, (D, D), (D, 1), (0, 0), (D, D), (1, 0)), state)
        qs = tl.load(q, boundary_check=(0, 1), padding_option="zero")
        ks = tl.load(k, boundary_check=(0, 1), padding_option="zero")
        vs = tl.load(v, boundary_check=(0, 1), padding_option="zero")
        scores = tl.where(i[:, None] >= i[None, :], tl.dot(qs, ks), 0).to(qs.dtype)
        tl.store(out, tl.dot(qs, state.to(qs.dtype)) + tl.dot(scores, vs), boundary_check=(0, 1))
        state += tl.dot(ks, vs)


@pytest.mark.parametrize(
    ("dtype", "width", "chunk"), [(torch.float16, 128, 64), (torch.float16, 32, 16), (torch.float32, 64, 64)], ids=str
)
def test_chunked_linear_attention(target, dtype, width, chunk):
    q, k, v = small(3, 4, 150, width, device=target, dtype=dtype)
    out, states = torch.zeros(q.shape, device=target), torch.zeros(4, -(-150 // chunk), width, width, device=target)
    linear_attention[(4,)](q, k, v, out, states, 150, width, chunk)
    assert torch.equal(out, (q.float() @ k.float().mT).tril() @ v.float())
    assert torch.equal(states[:, 2], k[:, : 2 * chunk].float().mT @ v[:, : 2 * chunk].float())


@smalti.jit
def convolution(X, W, Out, T, C: tl.constexpr, TAPS: tl.constexpr):
    t, c = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, C)
    acc = tl.zeros((64, C), tl.float32)
    for tap in tl.static_range(TAPS):
        at = t + tap - TAPS // 2
        x = tl.load(X + at * C + c[None, :], mask=(at >= 0) & (at < T), other=0.0)
        acc += tl.dot(x, tl.load(W + (tap * C + c[:, None]) * C + c[None, :]))
    tl.store(Out + t * C + c[None, :], acc, mask=t < T)


def test_convolution_with_padding(target):
    x, w, out = small(150, 32, device=target), small(5, 32, 32, device=target), torch.zeros(150, 32, device=target)
    convolution[(3,)](x, w, out, 150, 32, 5)
    assert torch.equal(out.cpu(), F.conv1d(x.float().cpu().T, w.float().cpu().permute(2, 1, 0), padding=2).T)


@smalti.jit
def exact_product(A, B, C, K, BATCH: tl.constexpr, S: tl.constexpr):
    z, i = tl.arange(0, BATCH)[:, None, None], tl.arange(0, S)
    m, n = i[None, :, None], i[None, None, :]
    acc = tl.zeros((BATCH, S, S), C.dtype.element_ty)
    for first in range(0, K, 32):
        k = first + tl.arange(0, 32)
        a, b = tl.load(A + (z * S + m) * K + k[None, None, :]), tl.load(B + (z * K + k[None, :, None]) * S + n)
        acc = tl.dot(a, b, acc, input_precision="ieee", out_dtype=acc.dtype)
    tl.store(C + (z * S + m) * S + n, acc)


@pytest.mark.parametrize(
    ("dtype", "batch", "size"), [(torch.float16, 4, 64), (torch.float32, 1, 128), (torch.float64, 1, 64)], ids=str
)
def test_batched_and_wide_products(target, dtype, batch, size):
    a, b = small(batch, size, 64, device=target, dtype=dtype), small(batch, 64, size, device=target, dtype=dtype)
    c = torch.zeros(batch, size, size, device=target, dtype=torch.promote_types(dtype, torch.float32))
    exact_product[(1,)](a, b, c, 64, batch, size)
    assert torch.equal(c, a.to(c.dtype) @ b.to(c.dtype))


@smalti.jit
def log_sum_exp(X, Out, N, BLOCK: tl.constexpr):
    x = tl.load(X + tl.arange(0, BLOCK), mask=tl.arange(0, BLOCK) < N, other=-float("inf")).to(tl.float32)
    tl.store(Out, tl.max(x) + tl.log(tl.sum(tl.exp(x - tl.max(x)))))


def test_a_whole_vocabulary_in_one_tile(target):
    x, out = normal(50257, device=target), torch.zeros((), device=target)
    log_sum_exp[(1,)](x, out, 50257, 65536)
    assert_near(out, x.float().logsumexp(0))
