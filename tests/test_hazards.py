"""Kernels on which a Hopper schedule could easily hang or go wrong."""

import torch

import smalti
import smalti.language as tl


def small(*shape, device, dtype=torch.float16):
    """Small whole numbers, so that every product and sum is exact."""
    return torch.randint(-2, 3, shape).to(dtype).to(device)


@smalti.jit
def recurrence(x, w, out, steps):
    i, j = tl.arange(0, 256)[:, None], tl.arange(0, 32)
    h = tl.load(x + i * 32 + j[None, :])
    for t in range(steps):
        h = tl.dot(h, tl.load(w + t * 1024 + j[:, None] * 32 + j[None, :])).to(tl.float16)
    tl.store(out + i * 32 + j[None, :], h)


def test_a_tall_dot_that_is_only_rounded(target):
    x, w, out = small(256, 32, device=target), small(2, 32, 32, device=target), small(256, 32, device=target)
    recurrence[(1,)](x, w, out, 2)
    assert torch.equal(out.float(), x.float() @ w[0].float() @ w[1].float())


@smalti.jit
def three_projections(x, w, out):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    h = tl.load(x + tile) * 2
    first = tl.dot(h, tl.load(w + tile).T)
    second = tl.dot(h, tl.load(w + 4096 + tile))
    third = tl.dot(h, tl.load(w + 8192 + tile))
    tl.store(out + tile, first * second * third)


def test_a_ring_comes_round_to_a_slot_that_a_dot_still_reads(target):
    x, out, *_ = w = small(5, 64, 64, device=target, dtype=torch.float32)
    three_projections[(1,)](x, w[2:], out)
    assert torch.equal(out, (2 * x @ w[2].T) * (2 * x @ w[3]) * (2 * x @ w[4]))


@smalti.jit
def nested_sums(a, b, out, outer_trips, inner_trips):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    inner, outer = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
    for t in range(outer_trips):
        for k in range(inner_trips):
            inner += tl.dot(tl.load(a + k * 4096 + tile), tl.load(b + k * 4096 + tile))
        outer += tl.dot(tl.load(b + t * 4096 + tile), tl.load(a + t * 4096 + tile))
    tl.store(out + tile, inner - outer)


def test_an_outer_loop_shares_its_ring_with_an_inner_one(target):
    a, b = small(2, 10, 64, 64, device=target)
    out = torch.zeros(64, 64, device=target)
    nested_sums[(1,)](a, b, out, 3, 10)
    assert torch.equal(out, 3 * (a.float() @ b.float()).sum(0) - (b.float() @ a.float())[:3].sum(0))


@smalti.jit
def chosen_half(a, b, out, flags, trips, half):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    first = 0
    if tl.program_id(0) % 2 == 0:
        tl.store(flags + tl.program_id(0), 1)
        first = half
    total = tl.zeros((64, 64), tl.float32)
    for k in range(trips):
        total += tl.dot(tl.load(a + k * 4096 + tile), tl.load(b + first + k * 4096 + tile))
    tl.store(out + tl.program_id(0) * 4096 + tile, total)


def test_the_blocks_of_a_cluster_take_different_branches(target, monkeypatch):
    monkeypatch.setenv("SMALTI_SIM_SMS", "2")
    a, b = small(2, 64, 64, device=target), small(2, 2, 64, 64, device=target)
    out, flags = torch.zeros(2, 64, 64, device=target), torch.zeros(2, dtype=torch.int32, device=target)
    chosen_half[(2,)](a, b, out, flags, 2, 8192, num_ctas=2)
    assert torch.equal(out, (a.float() @ b.float()).sum(1).flip(0))


def test_threads_finish_reading_a_slot_before_tma_may_refill_it(monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    w = torch.zeros(5, 64, 64)
    ptx = three_projections[(1,)](w[0], w[2:], w[1]).asm["ptx"]
    after_reads = ptx[ptx.rindex("ld.shared") :]
    assert after_reads.index("fence.proxy.async") < after_reads.index("mbarrier.arrive")


@smalti.jit
def add_products(a, b, out, trips):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    for k in range(trips):
        tl.atomic_add(out + tile, tl.dot(tl.load(a + k * 4096 + tile), tl.load(b + k * 4096 + tile)))


def test_loads_run_ahead_of_atomic_sums_into_another_array(monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    a, b, out = small(3, 64, 64, device="cpu"), small(3, 64, 64, device="cpu"), torch.zeros(64, 64)
    assert "tma-loads=2" in add_products[(1,)](a, b, out, 3).schedule
    assert torch.equal(out, (a.float() @ b.float()).sum(0))
    assert "tma-loads=1" in add_products[(1,)](a, b, b, 3).schedule


@smalti.jit
def gathered_pairs(q, k, v, rows, out, trips):
    i = tl.arange(0, 64)
    query, total = tl.load(q + i[:, None] * 64 + i[None, :]), tl.zeros((64, 64), tl.float32)
    for t in range(trips):
        tile = tl.load(rows + t * 64 + i)[:, None] * 64 + i[None, :]
        total += tl.dot(tl.dot(query, tl.load(k + tile).T).to(tl.float16), tl.load(v + tile))
    tl.store(out + i[:, None] * 64 + i[None, :], total)


def test_a_skewed_loop_still_gathers_both_operands_ahead(monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "sim:sm_90")
    (q, k, v), rows, out = small(3, 256, 64, device="cpu"), torch.randperm(256).int(), torch.zeros(64, 64)
    compiled = gathered_pairs[(1,)](q, k, v, rows, out, 4)
    assert torch.equal(out, q[:64].float() @ k.float().T @ v.float())
    assert "skewed" in compiled.schedule and "not pipelined" not in str(compiled.remarks)


@smalti.jit
def used_both_ways(a, b, out):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    x, y = tl.load(a + tile), tl.load(b + tile)
    p = tl.dot(x, y).to(tl.float16)
    tl.store(out + tile, tl.dot(p, y) - tl.dot(p.T, x))


def test_an_operand_in_registers_is_also_transposed(target):
    (a, b), out = small(2, 64, 64, device=target), torch.zeros(64, 64, device=target)
    used_both_ways[(1,)](a, b, out)
    p = a.float() @ b.float()
    assert torch.equal(out, p @ b.float() - p.T @ a.float())


@smalti.jit
def short_tiles(a, b, out, M):
    m, i = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, 64)
    product = tl.dot(tl.load(a + m * 64 + i[None, :], mask=m < M), tl.load(b + i[:, None] * 64 + i[None, :]))
    tl.store(out + m * 64 + i[None, :], product, mask=m < M)


def test_a_tile_shorter_than_a_wgmma_stores_only_its_own_rows(target):
    a, b, out = small(200, 64, device=target), small(64, 64, device=target), torch.full((200, 64), 7.0, device=target)
    short_tiles[(3,)](a, b, out, 200)
    assert torch.equal(out[:48], a[:48].float() @ b.float()) and (out[48:] == 7).all()
