"""Softmax along the rows of a matrix. A program keeps the first BN columns, and reads any others twice."""

from common import block, part, put_block

import smalti
import smalti.language as tl


@smalti.jit
def finite(peak):
    """What is subtracted from columns that may all be -inf."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@smalti.jit
def softmax(x, y, M, N, END, BM: tl.constexpr, BN: tl.constexpr, WORK: tl.constexpr):
    x, y = part(x, tl.program_id(1)), part(y, tl.program_id(1))
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BN)
    first = block(x, m, n, M, N, -float("inf")).to(WORK)
    first_peak = tl.max(first, 1, keep_dims=True)
    first = tl.exp(first - finite(first_peak))
    peak, total = first_peak, tl.sum(first, 1, keep_dims=True)
    for start in range(BN, END, BN):
        more = block(x, m, start + n, M, N, -float("inf")).to(WORK)
        new_peak = tl.maximum(peak, tl.max(more, 1, keep_dims=True))
        total *= tl.exp(peak - finite(new_peak))
        peak, total = new_peak, total + tl.sum(tl.exp(more - finite(new_peak)), 1, keep_dims=True)
    put_block(y, m, n, M, N, first * (tl.exp(first_peak - peak) / total))
    for start in range(BN, END, BN):
        put_block(y, m, start + n, M, N, tl.exp(block(x, m, start + n, M, N).to(WORK) - peak) * (1 / total))


@smalti.jit
def softmax_backward(y, dy, dx, M, N, END, BM: tl.constexpr, BN: tl.constexpr, WORK: tl.constexpr):
    y, dy, dx = part(y, tl.program_id(1)), part(dy, tl.program_id(1)), part(dx, tl.program_id(1))
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BN)
    first, first_gradient = block(y, m, n, M, N).to(WORK), block(dy, m, n, M, N).to(WORK)
    mean = tl.sum(first * first_gradient, 1, keep_dims=True)
    for start in range(BN, END, BN):
        more = block(y, m, start + n, M, N).to(WORK) * block(dy, m, start + n, M, N).to(WORK)
        mean += tl.sum(more, 1, keep_dims=True)
    put_block(dx, m, n, M, N, first * (first_gradient - mean))
    for start in range(BN, END, BN):
        rest = block(y, m, start + n, M, N).to(WORK) * (block(dy, m, start + n, M, N).to(WORK) - mean)
        put_block(dx, m, start + n, M, N, rest)
