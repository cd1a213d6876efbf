"""One token's product on a GPU, with the work before and after it. Weights are as in `linear.py`.

The weights' way from memory is all that takes time here, so it should never pause. A program keeps `x` in registers and
takes every `num_programs`-th tile of whole rows. It asks for the first before the kernel ahead has finished, and for
each further one before it sums the last across threads.

A row is cut into pieces of 16 bytes, and those into a stretch for each warp. So tiles have the axes
[warp, row, piece, element].
"""

from common import at

import smalti
import smalti.language as tl
from smalti.language.extra.cuda import gdc_launch_dependents, gdc_wait


@smalti.jit
def fetch(weights, starts, top, N, BN: tl.constexpr):
    """For each start, the BN rows from `start + top` on, with each piece's scale or the grids of both its halves."""
    w, scales, pieces, is_piece = weights
    FORMAT: tl.constexpr = w[0].dtype.element_ty
    SIZE: tl.constexpr = 128 // FORMAT.primitive_bitwidth
    rows = top + tl.arange(0, BN)[None, :, None]
    columns, is_live = pieces[:, :, :, None] * SIZE + tl.arange(0, SIZE), is_piece & (rows < N)
    fetched = ()
    for part in tl.static_range(len(starts)):
        own = starts[part] + rows
        tile = tl.load(at(w, own[:, :, :, None], columns), is_live[:, :, :, None], 0, eviction_policy="evict_first")
        if scales is None:
            fetched += ((tile,),)
        elif FORMAT == tl.uint8:
            grids = at(scales, own, pieces // 4 * 2)
            fetched += ((tile, tl.load(grids, is_live, 0), tl.load(grids + 1, is_live, 0)),)
        else:
            fetched += ((tile, tl.load(at(scales, (starts[part] + top) // 128, pieces // 8), is_piece & (top < N), 0)),)
    return fetched


@smalti.jit
def spread(vector, pieces, K, FORMAT: tl.constexpr):
    """The elements that meet each piece, as a tuple of one tile, or for 4 bits of two."""
    SIZE: tl.constexpr = 128 // FORMAT.primitive_bitwidth
    first = pieces // 4 * 128 + pieces % 4 * 16 if FORMAT == tl.uint8 else pieces * SIZE
    tiles = ()
    for half in tl.static_range(2 if FORMAT == tl.uint8 else 1):
        k = first[:, :, :, None] + 64 * half + tl.arange(0, SIZE)
        tiles += (tl.load(vector + k, k < K, 0).to(tl.float32),)
    return tiles


@smalti.jit
def products(fetched, x):
    """The sum over each piece."""
    if len(fetched) < 3:
        total = tl.sum(fetched[0].to(tl.float32) * x[0], 3)
        return total if len(fetched) == 1 else total * fetched[1]
    total = 0.0
    for half in tl.static_range(2):
        # A small integer's bits are the float that is 2**-149 times as large, which spares a conversion.
        codes, grid = (fetched[0].to(tl.int32) & 15 << 4 * half).to(tl.float32, bitcast=True), fetched[1 + half]
        step = (grid << 16).to(tl.float32, bitcast=True) * 2.0 ** (69 - 4 * half)
        total += tl.sum(codes * (x[half] * 2.0 ** 80), 3) * step
        total += tl.sum(x[half], 3) * (grid & -65536).to(tl.float32, bitcast=True)
    return total


@smalti.jit
def add_both(a, b, c, d):
    return a + c, b + d


@smalti.jit
def biased(x, bias, rows, N):
    return x if bias is None else x + tl.load(bias + rows, rows < N)


@smalti.jit
def project(x, gain, w, scales, starts, biases, out, epsilon, N, K: tl.constexpr, PIECES: tl.constexpr,
            ADDS: tl.constexpr, WARPS: tl.constexpr, BN: tl.constexpr, BP: tl.constexpr):
    """With a `gain`, x is normalised first. With two `starts` and `biases`, for gates and values, it is a SwiGLU."""
    FORMAT: tl.constexpr = w[0].dtype.element_ty
    first, stride = tl.program_id(0) * BN, tl.num_programs(0) * BN
    pieces = tl.arange(0, WARPS)[:, None, None] * BP + tl.arange(0, BP)[None, None, :]
    weights = w, scales, pieces, pieces < PIECES
    fetched = fetch(weights, starts, first, N, BN)
    if gain is not None:
        gains = spread(gain, pieces, K, FORMAT)
    gdc_wait()
    gdc_launch_dependents()

    x, inverse = spread(x, pieces, K, FORMAT), 1.0
    if gain is not None:
        squares, scaled = 0.0, ()
        for half in tl.static_range(len(x)):
            squares += tl.sum(x[half] * x[half], 3)
            scaled += (x[half] * gains[half],)
        x, inverse = scaled, tl.rsqrt(tl.sum(tl.sum(squares, 2)) / K + epsilon)

    for top in range(first, N, stride):
        sums = ()
        for part in tl.static_range(len(starts)):
            sums += (products(fetched[part], x),)
        fetched = fetch(weights, starts, top + stride, N, BN)
        if len(starts) == 1:
            sums = (tl.sum(tl.sum(sums[0], 2), 0),)
        else:
            sums = tl.reduce((tl.sum(sums[0], 2), tl.sum(sums[1], 2)), 0, add_both)
        rows = top + tl.arange(0, BN)
        y = biased(sums[0] * inverse, biases[0], rows, N)
        if len(starts) == 2:
            y *= tl.sigmoid(y) * biased(sums[1] * inverse, biases[1], rows, N)
        if ADDS:
            # Nothing else adds to these elements. An atomic only spares the wait for their old values.
            tl.atomic_add(out + rows, y, rows < N, sem="relaxed")
        else:
            tl.store(out + rows, y, rows < N)
