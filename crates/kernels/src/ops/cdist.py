"""Distances between all pairs of points, and their gradients.

P is a small whole number, "inf", or None for the run-time `p`. The direct kernels sum over the differences.

For p = 2 dots go first: d^2 = |x|^2 + |y|^2 - 2 x.y. That cancels where d is small beside |x| and |y|, so those kernels
mark each tile or row that has such a pair as `doubtful`, and the direct kernels then do only these again.
"""

from common import at, block, part, put_block

import smalti
import smalti.language as tl
from smalti.language.extra import libdevice


@smalti.jit
def raised(size, exponent, WHOLE: tl.constexpr):
    """`size`, which is not negative, to the power WHOLE, or if that is None to the power `exponent`."""
    if WHOLE is None:
        return tl.exp2(exponent * (tl.log2(size) if size.dtype == tl.float64 else libdevice.fast_log2f(size)))
    power = size
    for _ in tl.static_range(WHOLE - 1):
        power *= size
    return power


@smalti.jit
def share(size, whole):
    """`size / whole`, which is at most 1, and exactly 1 for the whole: a high power would magnify its rounding."""
    # The reciprocals of the largest and the smallest floats are out of range.
    lift = tl.where(whole > 2.0**64, 2.0**-64, tl.where(whole < 2.0**-64, 2.0**64, 1.0))
    ratio = tl.minimum(size * lift * (1 / (whole * lift)), 1.0, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(size == whole, 1.0, ratio)


@smalti.jit
def sizes(x, y, eps, batch, k, i, j, N1, N2):
    difference = tl.load(at(x, batch, k, i), mask=i < N1)[:, None] - tl.load(at(y, batch, k, j), mask=j < N2)[None, :]
    return tl.abs(difference if eps is None else difference + eps)


@smalti.jit
def distances(x, y, out, doubtful, eps, p, N1, N2, D, P: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """x and y are [D, N]: a column is a point."""
    batch, across = tl.program_id(1), tl.cdiv(N2, BN)
    if doubtful is None or tl.load(at(doubtful, batch, tl.program_id(0))) != 0:
        i = tl.program_id(0) // across * BM + tl.arange(0, BM)
        j = tl.program_id(0) % across * BN + tl.arange(0, BN)
        total = largest = tl.zeros((BM, BN), p.dtype)
        if P == "inf" or P is None:
            for k in range(D):
                size = sizes(x, y, eps, batch, k, i, j, N1, N2)
                largest = tl.maximum(largest, size, propagate_nan=tl.PropagateNan.ALL)
        if P == "inf":
            total = largest
        else:
            # In units of the largest difference, no power overflows.
            for k in range(D):
                size = sizes(x, y, eps, batch, k, i, j, N1, N2)
                total += raised(share(size, largest) if P is None else size, p, P)
            if P == 2:
                total = tl.sqrt_rn(total) if p.dtype == tl.float32 else tl.sqrt(total)
            elif P != 1:
                total = libdevice.exp2(tl.log2(total) / p)
            total = tl.where(largest == 0, 0.0, total * largest) if P is None else total
        put_block(part(out, batch), i, j, N1, N2, total)


@smalti.jit
def gradients(x, y, distance, upstream, dx, doubtful, eps, p, N1, N2, D, P: tl.constexpr, BM: tl.constexpr,
              BK: tl.constexpr, BJ: tl.constexpr, PREDICATED: tl.constexpr):
    """dx[i] is the sum over j of upstream[i, j] * sign(u) * (|u| / distance[i, j])^(p - 1), with u = x[i] - y[j] + eps.

    BJ such sums run side by side, on different warps. A PREDICATED machine skips an addition more cheaply than it
    masks an operand.
    """
    batch, across = tl.program_id(1), tl.cdiv(D, BK)
    i = tl.program_id(0) // across * BM + tl.arange(0, BM)
    k = tl.program_id(0) % across * BK + tl.arange(0, BK)
    if doubtful is None or tl.max(tl.load(at(doubtful, batch, i), mask=i < N1)) != 0:
        own = block(part(x, batch), i, k, N1, D).to(p.dtype)[None, :, :]
        total = tl.zeros((BJ, BM, BK), p.dtype)
        for start in range(0, N2, BJ):
            j = start + tl.arange(0, BJ)
            live = (j[:, None] < N2) & (i[None, :] < N1)
            weight = tl.load(at(upstream, batch, i[None, :], j[:, None]), mask=live).to(p.dtype)[:, :, None]
            others = block(part(y, batch), j, k, N2, D).to(p.dtype)[:, None, :]
            difference = own - others if eps is None else own - others + eps
            size = tl.abs(difference)
            if P != 1:
                length = tl.load(at(distance, batch, i[None, :], j[:, None]), mask=live).to(p.dtype)[:, :, None]
            if P == "inf":
                weight = tl.where(size == length, weight, 0.0)
            elif P is None:
                weight *= tl.where(length == 0, 0.0, raised(share(size, length), p - 1, None))
            elif P != 1:
                weight = tl.where(length == 0, 0.0, weight / raised(length, p, P - 1))
            if P == 1 or P == "inf" or P is None:
                is_above, is_below = (own > others, own < others) if eps is None else (difference > 0, difference < 0)
                if PREDICATED:
                    total = tl.where(is_above, total + weight, total)
                    total = tl.where(is_below, total - weight, total)
                else:
                    total += tl.where(is_above, weight, 0.0) - tl.where(is_below, weight, 0.0)
            else:
                total += weight * (difference if P == 2 else difference * raised(size, p, P - 2))
        put_block(part(dx, batch), i, k, N1, D, tl.sum(total, 0))


@smalti.jit
def pieces_of(values, TYPE: tl.constexpr, COUNT: tl.constexpr):
    """Numbers of a narrower type that add up to the values, the largest first."""
    pieces = ()
    for _ in tl.static_range(COUNT):
        pieces += (values.to(TYPE),)
        values -= pieces[-1].to(values.dtype)
    return pieces


@smalti.jit
def multiply(left, right, total):
    """Adds the products of those pieces that matter to a float32, the smallest first."""
    for order in tl.static_range(2, -1, -1):
        for first in tl.static_range(min(order + 1, len(left))):
            if order - first < len(right):
                total = tl.dot(left[first], right[order - first], total, "ieee", out_dtype=total.dtype)
    return total


@smalti.jit
def split_points(x, pieces, squares, N, D, PIECES: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr):
    batch, i = tl.program_id(1), tl.program_id(0) * BM + tl.arange(0, BM)
    total = tl.zeros((BM, BK), squares[0].dtype.element_ty)
    for start in range(0, D, BK):
        k = start + tl.arange(0, BK)
        values = block(part(x, batch), i, k, N, D).to(total.dtype)
        total += values * values
        split = pieces_of(values, pieces[0].dtype.element_ty, PIECES)
        for piece in tl.static_range(PIECES):
            put_block(part(pieces, batch, piece), i, k, N, D, split[piece])
    tl.store(at(squares, batch, i), tl.sum(total, 1), mask=i < N)


@smalti.jit
def blocks(pieces, rows, columns, ROWS, COLUMNS, PIECES: tl.constexpr):
    return [block(part(pieces, piece), rows, columns, ROWS, COLUMNS) for piece in tuple(range(PIECES))]


@smalti.jit
def is_sure(square, squares):
    """At most four bits cancel. It is false if anything is infinite or NaN, or so small that pieces underflow."""
    return (square * 16 > squares) & (square > 1e-24) & (square < 1e36)


@smalti.jit
def distances_by_dots(x, y, x_squares, y_squares, out, doubtful, N1, N2, D, PIECES: tl.constexpr,
                      BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    batch, across = tl.program_id(1), tl.cdiv(N2, BN)
    i = tl.program_id(0) // across * BM + tl.arange(0, BM)
    j = tl.program_id(0) % across * BN + tl.arange(0, BN)
    products = tl.zeros((BM, BN), x_squares[0].dtype.element_ty)
    for start in range(0, D, BK):
        k = start + tl.arange(0, BK)
        right = [piece.T for piece in blocks(part(y, batch), j, k, N2, D, PIECES)]
        # A long sum on tensor cores drifts, since they cut each addition short.
        products += 1.0 * multiply(blocks(part(x, batch), i, k, N1, D, PIECES), right, tl.zeros_like(products))
    squares = tl.load(at(x_squares, batch, i), mask=i < N1)[:, None]
    squares += tl.load(at(y_squares, batch, j), mask=j < N2)[None, :]
    square = squares - 2 * products
    put_block(part(out, batch), i, j, N1, N2, tl.sqrt(square))
    is_doubtful = ~is_sure(square, squares) & (i[:, None] < N1) & (j[None, :] < N2)
    tl.store(at(doubtful, batch, tl.program_id(0)), tl.max(tl.max(is_doubtful.to(tl.int32), 1), 0))


@smalti.jit
def gradients_by_dots(x, y, x_squares, y_squares, distance, upstream, dx, doubtful, N1, N2, D, PIECES: tl.constexpr,
                      WEIGHT_PIECES: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """dx[i] is x[i] times the sum of w[i], less w[i] @ y, with w = upstream / distance. Only y comes in pieces."""
    batch, across = tl.program_id(1), tl.cdiv(D, BK)
    i = tl.program_id(0) // across * BM + tl.arange(0, BM)
    k = tl.program_id(0) % across * BK + tl.arange(0, BK)
    own_squares = tl.load(at(x_squares, batch, i), mask=i < N1)[:, None]
    pulled, weights = tl.zeros((BM, BK), own_squares.dtype), tl.zeros((BM, BN), own_squares.dtype)
    doubts = tl.zeros((BM, BN), tl.int32)
    for start in range(0, N2, BN):
        j = start + tl.arange(0, BN)
        length = block(part(distance, batch), i, j, N1, N2).to(pulled.dtype)
        weight = tl.where(length == 0, 0.0, block(part(upstream, batch), i, j, N1, N2).to(pulled.dtype) / length)
        squares = own_squares + tl.load(at(y_squares, batch, j), mask=j < N2)[None, :]
        # Equal points pull on each other with no force, so they cancel nothing.
        doubts = tl.where(is_sure(length * length, squares) | (length == 0), doubts, 1)
        weights += weight
        left = pieces_of(weight, y[0].dtype.element_ty, WEIGHT_PIECES)
        pulled += 1.0 * multiply(left, blocks(part(y, batch), j, k, N2, D, PIECES), tl.zeros_like(pulled))
    own = block(part(x, batch), i, k, N1, D).to(pulled.dtype)
    put_block(part(dx, batch), i, k, N1, D, own * tl.sum(weights, 1)[:, None] - pulled)
    tl.store(at(doubtful, batch, i), tl.max(doubts, 1), mask=(i < N1) & (tl.program_id(0) % across == 0))
