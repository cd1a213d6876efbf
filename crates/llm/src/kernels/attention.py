"""Attention over a paged cache, whose keys and values each have the axes [page, head, token of the page, depth].

A run is a few neighbouring tokens of one sequence, as four integers: its first row, its length, where its sequence's
pages start in `tables`, and its first position. Blocks of keys start at multiples of BN whatever the run, and a block
that a row may not see leaves its sums as they are, so a token's result does not depend on the run that it is in.
"""

from common import at

import smalti
import smalti.language as tl

PAGE: tl.constexpr = 16
# A finite peak can be subtracted from scores of -inf, which may be all that a row has seen so far.
NO_PEAK: tl.constexpr = -1e30


@smalti.jit
def halves(part, row, heads, pairs):
    """Both halves of each head, of a projection's output with its bias."""
    x, bias = part[:2]
    HALF: tl.constexpr = pairs.shape[1]
    columns = heads * (2 * HALF) + pairs
    first, second = tl.load(at(x, row, columns)).to(tl.float32), tl.load(at(x, row, columns + HALF)).to(tl.float32)
    if bias is not None:
        first += tl.load(bias + columns)
        second += tl.load(bias + columns + HALF)
    return first, second


@smalti.jit
def rotated(part, row, heads, pairs, cos, sin, epsilon):
    first, second = halves(part, row, heads, pairs)
    gain = part[2]
    if gain is not None:
        HALF: tl.constexpr = pairs.shape[1]
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + epsilon)
        first, second = first * inverse * tl.load(gain + pairs), second * inverse * tl.load(gain + HALF + pairs)
    return first * cos - second * sin, second * cos + first * sin


@smalti.jit
def rope(q, k, v, angles, slots, queries, keys, values, epsilon, GROUP: tl.constexpr, HALF: tl.constexpr,
         BH: tl.constexpr):
    """Turns BH heads of keys and their queries, and puts keys and values in the cache, unless the slot is negative.

    `q`, `k` and `v` are each an array, its bias, and the weight of a norm over each head.
    """
    row, first, pairs = tl.program_id(0), tl.program_id(1) * BH, tl.arange(0, HALF)[None, :]
    heads, asking = first + tl.arange(0, BH)[:, None], first * GROUP + tl.arange(0, BH * GROUP)[:, None]
    cos, sin, slot = tl.load(at(angles, row, pairs)), tl.load(at(angles, row, HALF + pairs)), tl.load(slots + row)
    query = rotated(q, row, asking, pairs, cos, sin, epsilon)
    key, value = rotated(k, row, heads, pairs, cos, sin, epsilon), halves(v, row, heads, pairs)
    for half in tl.static_range(2):
        # Earlier tokens weigh this value by 0, which would not stop a NaN. They skip its key, so that takes the fault.
        depth, is_finite = half * HALF + pairs, tl.abs(value[half]) < 3e38
        place = slot // PAGE, heads, slot % PAGE, depth
        tl.store(at(queries, row, asking, depth), query[half])
        tl.store(at(keys, *place), tl.where(is_finite, key[half], float("nan")), mask=slot >= 0)
        tl.store(at(values, *place), tl.where(is_finite, value[half], 0.0), mask=slot >= 0)


@smalti.jit
def attention(queries, keys, values, runs, tables, out, logs, scale, GROUP: tl.constexpr, D: tl.constexpr,
              WINDOW: tl.constexpr, PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """A program takes one run and one head of keys, with all the heads of queries that share it.

    Where the grid splits the keys, `out` has an axis for the splits, and `logs` gets each one's weight for `merge`.
    """
    split, head, run = tl.program_id(0), tl.program_id(1), runs + 4 * tl.program_id(2)
    top, length, table, start = tl.load(run), tl.load(run + 1), tables + tl.load(run + 2), tl.load(run + 3)
    lines, depth = tl.arange(0, BM), tl.arange(0, D)[None, :]
    token, asking = lines // GROUP, head * GROUP + lines % GROUP
    rows, position, is_live, end = top + token, (start + token)[:, None], token < length, start + length
    query = tl.load(at(queries, rows[:, None], asking[:, None], depth), mask=is_live[:, None], other=0.0)

    first, last = 0 if WINDOW is None else tl.maximum(start + 1 - WINDOW, 0) // BN, tl.cdiv(end, BN)
    if logs is not None:
        share = tl.cdiv(last - first, tl.num_programs(0))
        first += split * share
        last = tl.minimum(last, first + share)
    peak, total, acc = tl.full((BM,), NO_PEAK, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    for block in range(first, last):
        n = block * BN + tl.arange(0, BN)
        page = tl.load(table + n // PAGE, mask=n < end, other=0)
        place, is_written = (page[:, None], head, (n % PAGE)[:, None], depth), (n < end)[:, None]
        key = tl.load(at(keys, *place), mask=is_written, other=0.0).to(query.dtype)
        is_seen = n[None, :] <= position
        if WINDOW is not None:
            is_seen &= n[None, :] > position - WINDOW
        score = tl.where(is_seen, tl.dot(query, key.T, None, PRECISION) * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(score, 1))
        weight, decay = tl.exp2(score - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(weight, 1)
        value = tl.load(at(values, *place), mask=is_written, other=0.0).to(query.dtype)
        acc = tl.dot(weight.to(query.dtype), value, acc * decay[:, None], PRECISION)

    # Only a split with no keys has a total under 1.
    total = tl.maximum(total, 1e-30)
    acc *= (1 / total)[:, None]
    if logs is None:
        tl.store(at(out, rows[:, None], asking[:, None], depth), acc, mask=is_live[:, None])
    else:
        tl.store(at(out, rows[:, None], asking[:, None], split, depth), acc, mask=is_live[:, None])
        tl.store(at(logs, rows, asking, split), peak + tl.log2(total), mask=is_live)


@smalti.jit
def merge(parts, logs, out, splits, D: tl.constexpr, BS: tl.constexpr):
    row, head, split, depth = tl.program_id(0), tl.program_id(1), tl.arange(0, BS), tl.arange(0, D)
    log = tl.load(at(logs, row, head, split), mask=split < splits, other=NO_PEAK)
    part = tl.load(at(parts, row, head, split[:, None], depth[None, :]), mask=(split < splits)[:, None], other=0.0)
    weight = tl.exp2(log - tl.max(log))
    tl.store(at(out, row, head, depth), tl.sum(part * weight[:, None], 0) / tl.sum(weight))
