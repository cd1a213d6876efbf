"""out = x @ w.T for weights in any format, and the conversion of a checkpoint's weights to those formats.

Weights have the axes [expert, row, column], and their type tells their format:
- Floats of 16 or 32 bits stand for themselves.
- E4M3 has a float32 scale for each block of 128 by 128.
- A byte has 4 bits each of two columns that are 64 apart, so 64 bytes hold 128 columns. Each 64 columns of a row have
  an int32, with a bfloat16 step in its lower half and in its upper the bfloat16 that 0 stands for.
"""

from common import at, block, part, put_block

import smalti
import smalti.language as tl


@smalti.jit
def four_bits(w, scales, n, start, N):
    """The bytes of the 128 columns from `start` on, and the grids of both halves."""
    pairs = tl.load(at(w, n[:, None], start // 2 + tl.arange(0, 64)[None, :]), mask=n[:, None] < N, other=0)
    # As floats they travel ahead with the operands.
    grids = at(scales, n, start // 64).to(tl.pointer_type(tl.float32))
    return pairs.to(tl.int32), (tl.load(grids, mask=n < N, other=0.0), tl.load(grids + 1, mask=n < N, other=0.0))


@smalti.jit
def step_and_base(grid):
    grid = grid.to(tl.int32, bitcast=True)
    return (grid << 16).to(tl.float32, bitcast=True), (grid & -65536).to(tl.float32, bitcast=True)


@smalti.jit
def decoded(pairs, grids):
    half = tl.arange(0, 2)[None, :, None]
    step, base = step_and_base(tl.where(half == 0, grids[0][:, None, None], grids[1][:, None, None]))
    # A GPU's conversions have an eighth of the speed of its sums.
    codes = (pairs[:, None, :] >> 4 * half & 15 | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    return tl.reshape(codes * step + base, (pairs.shape[0], 128))


@smalti.jit
def thin_product(x, m, start, M, K, pairs, grids):
    """For a few rows it is less work to apply the grids to the sums."""
    total = 0.0
    for half in tl.static_range(2):
        a, (step, base) = block(x, m, start + 64 * half + tl.arange(0, 64), M, K), step_and_base(grids[half])
        codes = (pairs >> 4 if half else pairs & 15).to(tl.float32)
        total += tl.dot(a, codes.T, None, "ieee") * step[None, :] + tl.sum(a, 1)[:, None] * base[None, :]
    return total


@smalti.jit
def linear(x, x_scales, w, scales, out, owners, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """`owners` gives the expert of each row, or -1. A tile's rows all go by its first. BN divides 128."""
    top, left = tl.program_id(0) * BM, tl.program_id(1) * BN
    m, n = top + tl.arange(0, BM), left + tl.arange(0, BN)
    expert, rows, depth = 0, M, K
    if owners is not None:
        owner = tl.load(owners + top)
        expert, rows, depth = tl.maximum(owner, 0), tl.where(owner < 0, 0, M), tl.where(owner < 0, 0, K)
    w, scales = part(w, expert), part(scales, expert)
    IS_FP8: tl.constexpr = w[0].dtype.element_ty == tl.float8e4nv
    IS_INT4: tl.constexpr = w[0].dtype.element_ty == tl.uint8
    # Tensor cores take only their left operand from registers, where the weights are decoded.
    SWAPS: tl.constexpr = x[0].dtype.element_ty == tl.bfloat16
    total = tl.zeros((BN, BM) if SWAPS else (BM, BN), tl.float32)
    for start in range(0, depth, BK):
        k = start + tl.arange(0, BK)
        a = block(x, m, k, M, K)
        b = decoded(*four_bits(w, scales, n, start, N)) if IS_INT4 else block(w, n, k, N, K)
        if IS_INT4 and BM <= 8:
            total += thin_product(x, m, start, M, K, *four_bits(w, scales, n, start, N))
        elif SWAPS and IS_FP8:
            total += tl.dot(b.to(a.dtype), a.T) * tl.load(at(scales, left // 128, start // 128))
        elif SWAPS:
            total = tl.dot(b.to(a.dtype), a.T, total)
        else:
            if x_scales is not None:
                a = a.to(tl.float32) * block(x_scales, m, k // 128, M, tl.cdiv(K, 128))
            if IS_FP8:
                # Scaling the thin side lets one step cover many blocks.
                a *= tl.load(at(scales, left // 128, k // 128), mask=k < K, other=0.0)[None, :]
            total = tl.dot(a, b.to(tl.float32).T, total, "ieee")
    if SWAPS:
        put_block((out[0], out[2], out[1]), n, m, N, rows, total)
    else:
        put_block(out, m, n, rows, N, total)


@smalti.jit
def nearest(x, step, base):
    return tl.clamp(tl.floor((x - base) / tl.maximum(step, 1e-30) + 0.5), 0.0, 15.0)


@smalti.jit
def fitted(x):
    """Codes of 4 bits for each row, and its grid. Least squares then fit the grid to the codes, in a few rounds."""
    base = tl.min(x, 1, keep_dims=True)
    step, mean = (tl.max(x, 1, keep_dims=True) - base) / 15, tl.sum(x, 1, keep_dims=True) / 64
    for _ in range(3):
        codes = nearest(x, step, base)
        middle = tl.sum(codes, 1, keep_dims=True) / 64
        codes -= middle
        step = tl.sum(codes * x, 1, keep_dims=True) / tl.maximum(tl.sum(codes * codes, 1, keep_dims=True), 1e-30)
        base = mean - step * middle
    step, base = step.to(tl.bfloat16).to(tl.float32), base.to(tl.bfloat16).to(tl.float32)
    grid = (step.to(tl.int32, bitcast=True) >> 16) & 65535 | base.to(tl.int32, bitcast=True)
    return nearest(x, step, base).to(tl.int32), grid


@smalti.jit
def stored(source, scales, n, k, N, K):
    x = block(source, n, k, N, K).to(tl.float32)
    return x if scales is None else x * tl.load(at(scales, tl.program_id(1), tl.program_id(0)))


@smalti.jit
def convert(source, source_scales, w, scales, N, K, ROWS):
    """Takes a block of 128 by 128 of one expert. `w` has ROWS rows, and those past the source's N become zeros."""
    down, across = tl.program_id(1), tl.program_id(0)
    n, k = down * 128 + tl.arange(0, 128), across * 128 + tl.arange(0, 128)
    if w[0].dtype.element_ty == tl.uint8:
        packed, k = tl.zeros((128, 64), tl.int32), tl.arange(0, 64)
        for half in range(2):
            codes, grid = fitted(stored(source, source_scales, n, across * 128 + half * 64 + k, N, K))
            tl.store(at(scales, n[:, None], across * 2 + half), grid, mask=n[:, None] < ROWS)
            packed |= codes << 4 * half
        tl.store(at(w, n[:, None], across * 64 + k[None, :]), packed, mask=n[:, None] < ROWS)
    elif scales is None:
        put_block(w, n, k, ROWS, K, stored(source, source_scales, n, k, N, K))
    elif source_scales is not None:
        put_block(w, n, k, ROWS, K, block(source, n, k, N, K))
        tl.store(at(scales, down, across), tl.load(at(source_scales, down, across)))
    else:
        x = stored(source, None, n, k, N, K)
        scale = tl.div_rn(tl.maximum(tl.max(tl.abs(x)), 1e-20), 448.0)
        put_block(w, n, k, ROWS, K, x * tl.div_rn(1.0, scale))
        tl.store(at(scales, down, across), scale)
