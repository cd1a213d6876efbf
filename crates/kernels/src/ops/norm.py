"""Layer norm, and RMS norm if not CENTERS. A program keeps the first BN columns of its rows, and reads others again."""

from common import at, block, part, put_block

import smalti
import smalti.language as tl


@smalti.jit
def centered(x, mean, m, n, M, N):
    values = block(x, m, n, M, N).to(mean.dtype)
    return tl.where(n[None, :] < N, values - mean, 0.0)


@smalti.jit
def statistics(x, m, n, M, N, END, eps, CENTERS: tl.constexpr):
    """The first columns less the mean, the mean, and the reciprocal of the deviation."""
    BN: tl.constexpr = n.shape[0]
    first = block(x, m, n, M, N).to(eps.dtype)
    mean = tl.zeros((m.shape[0], 1), eps.dtype)
    if CENTERS:
        mean = tl.sum(first, 1, keep_dims=True)
        for start in range(BN, END, BN):
            mean += tl.sum(block(x, m, start + n, M, N).to(eps.dtype), 1, keep_dims=True)
        mean /= N
        first = tl.where(n[None, :] < N, first - mean, 0.0)
    squares = tl.sum(first * first, 1, keep_dims=True)
    for start in range(BN, END, BN):
        more = centered(x, mean, m, start + n, M, N)
        squares += tl.sum(more * more, 1, keep_dims=True)
    return first, mean, tl.rsqrt(squares / N + eps)


@smalti.jit
def affine(values, weight, bias, n, N):
    if weight is not None:
        values *= tl.load(at(weight, n), mask=n < N).to(values.dtype)[None, :]
    if bias is not None:
        values += tl.load(at(bias, n), mask=n < N).to(values.dtype)[None, :]
    return values


@smalti.jit
def norm(x, y, weight, bias, eps, CENTERS: tl.constexpr,
         M, N, END, BM: tl.constexpr, BN: tl.constexpr, WORK: tl.constexpr):
    x, y = part(x, tl.program_id(1)), part(y, tl.program_id(1))
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BN)
    first, mean, scale = statistics(x, m, n, M, N, END, eps, CENTERS)
    put_block(y, m, n, M, N, affine(first * scale, weight, bias, n, N))
    for start in range(BN, END, BN):
        more = centered(x, mean, m, start + n, M, N) * scale
        put_block(y, m, start + n, M, N, affine(more, weight, bias, start + n, N))


@smalti.jit
def norm_backward(x, dy, dx, means, scales, weight, eps, CENTERS: tl.constexpr,
                  M, N, END, BM: tl.constexpr, BN: tl.constexpr, WORK: tl.constexpr):
    """Also stores each row's statistics, for `column_sums`. There is one matrix."""
    x, dy, dx = part(x, 0), part(dy, 0), part(dx, 0)
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BN)
    first, mean, scale = statistics(x, m, n, M, N, END, eps, CENTERS)
    first, first_gradient = first * scale, affine(block(dy, m, n, M, N).to(WORK), weight, None, n, N)
    along, total = tl.sum(first * first_gradient, 1, keep_dims=True), tl.sum(first_gradient, 1, keep_dims=True)
    for start in range(BN, END, BN):
        gradient = affine(block(dy, m, start + n, M, N).to(WORK), weight, None, start + n, N)
        along += tl.sum(centered(x, mean, m, start + n, M, N) * scale * gradient, 1, keep_dims=True)
        total += tl.sum(gradient, 1, keep_dims=True)
    along, offset = along / N, total / N if CENTERS else 0.0
    put_block(dx, m, n, M, N, (first_gradient - first * along - offset) * scale)
    for start in range(BN, END, BN):
        gradient = affine(block(dy, m, start + n, M, N).to(WORK), weight, None, start + n, N)
        more = centered(x, mean, m, start + n, M, N) * scale
        put_block(dx, m, start + n, M, N, (gradient - more * along - offset) * scale)
    tl.store(at(part(means, 0), m[:, None]), mean, mask=m[:, None] < M)
    tl.store(at(part(scales, 0), m[:, None]), scale, mask=m[:, None] < M)


@smalti.jit
def column_sums(values, x, means, scales, sums, M, N, EACH, BM: tl.constexpr, BN: tl.constexpr, WORK: tl.constexpr):
    """Row `i` of `sums` adds up the `i`-th EACH rows of `values`, times the normalised `x` if that is given."""
    n, top = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1) * EACH
    end, total = tl.minimum(top + EACH, M), tl.zeros((BM, BN), WORK)
    for start in range(top, end, BM):
        m = start + tl.arange(0, BM)
        term = block(values, m, n, end, N).to(WORK)
        if x is not None:
            mean, scale = tl.load(at(means, m), mask=m < end), tl.load(at(scales, m), mask=m < end)
            term *= (block(x, m, n, end, N).to(WORK) - mean[:, None]) * scale[:, None]
        total += term
    tl.store(at(sums, tl.program_id(1), n), tl.sum(total, 0), mask=n < N)
