"""Rounds to FP8 with a scale for each block of 128 columns. `quantize.rs` launches it."""

import smalti
import smalti.language as tl


@smalti.jit
def quantize(x, x_g, x_m, x_n, q, q_g, q_m, q_n, scales, s_g, s_m, s_n, counts, M, N,
             BM: tl.constexpr, PER_BLOCK: tl.constexpr, SWIGLU: tl.constexpr, POWER_OF_TWO: tl.constexpr):
    """With SWIGLU a row of `x` is N gates and then N values. `counts` gives the rows of each group that matter."""
    tiles_m, tiles_n = tl.cdiv(M, BM), tl.cdiv(N, 128)
    tile = tl.program_id(0)
    group, tile_m, tile_n = tile // tiles_n // tiles_m, tile // tiles_n % tiles_m, tile % tiles_n
    m, n = tile_m * BM + tl.arange(0, BM), tile_n * 128 + tl.arange(0, 128)
    rows = M if counts is None else tl.minimum(tl.load(counts + group), M)
    if tile_m * BM < rows:
        live = (m[:, None] < rows) & (n[None, :] < N)
        source = x + group * x_g + m[:, None] * x_m + n[None, :] * x_n
        value = tl.load(source, mask=live, other=0.0).to(tl.float32)
        if SWIGLU:
            value *= tl.sigmoid(value) * tl.load(source + N * x_n, mask=live, other=0.0).to(tl.float32)

        peak = tl.max(tl.abs(value), axis=1, keep_dims=True)
        if PER_BLOCK:
            peak = tl.max(peak, axis=0, keep_dims=True)
        # 448 is the largest E4M3 number, and the floor keeps a block of zeros from dividing by zero.
        scale = tl.div_rn(tl.maximum(peak, 1e-4), 448.0)
        if POWER_OF_TWO:
            scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)

        tl.store(q + group * q_g + m[:, None] * q_m + n[None, :] * q_n, value * tl.div_rn(1.0, scale), mask=live)
        row = tl.full((1, 1), tile_m, tl.int32) if PER_BLOCK else m[:, None]
        tl.store(scales + group * s_g + row * s_m + tile_n * s_n, scale, mask=row < rows)
