"""d = a @ b.T (+ c), for every kind of GEMM. `gemm.rs` launches it, and `config.rs` chooses the constants."""

from common import place, product

import smalti
import smalti.language as tl


@smalti.jit
def operands(lhs, rhs, step, K, BK: tl.constexpr):
    (a, a_k, a_live), (b, b_k, b_live) = lhs, rhs
    k = step * BK + tl.arange(0, BK)
    return (tl.load(a[:, None] + k[None, :] * a_k, mask=a_live[:, None] & (k[None, :] < K), other=0.0),
            tl.load(b[None, :] + k[:, None] * b_k, mask=b_live[None, :] & (k[:, None] < K), other=0.0))


@smalti.jit
def scaled_product(lhs, rhs, scales, step, left, N, K, BN: tl.constexpr, B_ROWS: tl.constexpr):
    """The product over 128 of K, and the scale of each of its elements."""
    sa, sa_k, sb, sb_n, sb_k = scales
    x, y = operands(lhs, rhs, step, K, 128)
    row = tl.load(sa + step * sa_k, mask=lhs[2], other=0.0)[:, None]
    sb += step * sb_k
    if B_ROWS == 1:
        scale = row * tl.load(sb + (left + tl.arange(0, BN)) * sb_n, mask=rhs[2], other=0.0)[None, :]
    else:
        last = (N - 1) // 128
        scale = row * tl.load(sb + tl.minimum(left // 128, last) * sb_n)
        if 128 % BN != 0:
            # The tile may reach into the next block of scales. That starts on a multiple of GRAIN, so a thread chooses
            # once for each GRAIN columns.
            GRAIN: tl.constexpr = BN & -BN
            beyond = row * tl.load(sb + tl.minimum(left // 128 + 1, last) * sb_n)
            scale = tl.where((tl.arange(0, BN) // GRAIN < (128 - left % 128) // GRAIN)[None, :], scale, beyond)
    return product(x, y), scale


@smalti.jit
def gemm(a, a_g, a_m, a_k, b, b_g, b_n, b_k, sa, sa_g, sa_m, sa_k, sb, sb_g, sb_n, sb_k, c, c_g, c_m, c_n,
         d, d_g, d_m, d_n, owners, counts, groups, M, N, K, STEPS, B_ROWS: tl.constexpr,
         BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DEPTH: tl.constexpr,
         CLUSTER: tl.constexpr, DOWN_FIRST: tl.constexpr, BAND: tl.constexpr):
    """Each array comes with its strides. `owners` makes the form contiguous, and `counts` makes it masked.

    A program takes every `num_programs`-th of the tiles that have work. If blocks multicast (CLUSTER) they must stay in
    step, so there is a program for each tile that could have any, and the compiler keeps the blocks resident.
    Splitting K is the compiler's work too: it is a launch option.
    """
    first, programs = tl.program_id(0), tl.num_programs(0)
    for batch in range(groups if counts is not None and CLUSTER == 1 else 1):
        rows = M
        if counts is not None and CLUSTER == 1:
            rows = tl.minimum(tl.maximum(tl.load(counts + batch), 0), M)
        # The tiles of a cluster are neighbours, and share one operand.
        tiles_m = tl.cdiv(rows, BM * CLUSTER) * CLUSTER if DOWN_FIRST else tl.cdiv(rows, BM)
        tiles_n = tl.cdiv(N, BN) if DOWN_FIRST else tl.cdiv(N, BN * CLUSTER) * CLUSTER
        tiles = tiles_m * tiles_n
        turns = (tiles + programs - 1 - first) // programs if CLUSTER == 1 else 1
        for turn in range(turns):
            tile, group, end = first + turn * programs, batch, rows
            if counts is not None and CLUSTER > 1:
                tile, group = first % tiles, first // tiles
                end = tl.minimum(tl.maximum(tl.load(counts + group), 0), M)
            if DOWN_FIRST:
                tile_m, tile_n = place(tile, tiles_m, tiles_n, BAND)
            else:
                tile_n, tile_m = place(tile, tiles_n, tiles_m, BAND)
            top, left = tl.maximum(tile_m, 0) * BM, tl.maximum(tile_n, 0) * BN
            m, n, steps = top + tl.arange(0, BM), left + tl.arange(0, BN), STEPS
            if owners is not None:
                owner = tl.load(owners + top, mask=top < M, other=-1)
                is_owned = (owner >= 0) & (owner < groups)
                group = tl.where(is_owned, owner, 0)
                end = tl.where(is_owned, M, 0)
                in_group = tl.load(owners + m, mask=m < M, other=-1) == group
                if CLUSTER == 1:
                    steps = tl.where(is_owned, steps, 0)

            lhs = a + group * a_g + m * a_m, a_k, m < M
            rhs = b + group * b_g + n * b_n, b_k, n < N
            acc = tl.zeros((BM, BN), tl.float32)
            if sa is None:
                for step in range(steps):
                    x, y = operands(lhs, rhs, step, K, BK)
                    acc = product(x, y, acc)
            else:
                # Tensor cores sum FP8 products in few bits, so each 128 of K start from zero. DEPTH of them are in
                # flight together, which hides their latency in a small tile.
                scales = sa + group * sa_g + m * sa_m, sa_k, sb + group * sb_g, sb_n, sb_k
                for trip in range(steps // DEPTH):
                    parts = ()
                    for i in tl.static_range(DEPTH):
                        parts += (scaled_product(lhs, rhs, scales, trip * DEPTH + i, left, N, K, BN, B_ROWS),)
                    for i in tl.static_range(DEPTH):
                        acc += parts[i][0] * parts[i][1]

            live = (m[:, None] < end) & (n[None, :] < N)
            if c is not None:
                acc += tl.load(c + group * c_g + m[:, None] * c_m + n[None, :] * c_n, mask=live).to(tl.float32)
            if owners is not None:
                live &= in_group[:, None]
            tl.store(d + group * d_g + m[:, None] * d_m + n[None, :] * d_n, acc, mask=live)
        if counts is not None and CLUSTER == 1:
            first += turns * programs - tiles
