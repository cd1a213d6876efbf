"""Chooses each token's experts, and sorts the pairs of a token and an expert into the rows of a grouped product."""

from common import at

import smalti
import smalti.language as tl


@smalti.jit
def route(logits, choices, shares, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, RENORMALISES: tl.constexpr):
    row, experts, turns = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, CHOSEN)
    logit = tl.load(at(logits, row, experts))
    weight = tl.exp(logit - tl.max(logit))
    total = tl.sum(weight)
    choice, share = tl.zeros((CHOSEN,), tl.int32), tl.zeros((CHOSEN,), tl.float32)
    for turn in range(CHOSEN):
        best = tl.max(weight)
        # An expert is chosen even where all are NaN, and none twice.
        expert = tl.min(tl.where((weight < best) | (weight < 0), EXPERTS - 1, experts))
        choice, share = tl.where(turns == turn, expert, choice), tl.where(turns == turn, best, share)
        weight = tl.where(experts == expert, -1.0, weight)
    tl.store(choices + row * CHOSEN + turns, choice)
    tl.store(shares + row * CHOSEN + turns, share / (tl.sum(share) if RENORMALISES else total))


@smalti.jit
def group(choices, places, sources, owners, PAIRS, ROWS, ALIGNMENT, CHOSEN: tl.constexpr, BE: tl.constexpr,
          BP: tl.constexpr):
    """A program lays out one expert's rows, from a multiple of ALIGNMENT on. BE is more than the experts.

    `places` gets each pair's row. `sources` and `owners` get each row's token and expert, or -1.
    """
    expert, lanes, counts = tl.program_id(0), tl.arange(0, BP), tl.zeros((BE,), tl.int32)
    for first in range(0, PAIRS, BP):
        counts += tl.histogram(tl.load(choices + first + lanes, mask=first + lanes < PAIRS, other=BE - 1), BE)
    row = tl.sum(tl.where(tl.arange(0, BE) < expert, tl.cdiv(counts, ALIGNMENT) * ALIGNMENT, 0))
    for first in range(0, PAIRS, BP):
        pairs = first + lanes
        is_own = tl.load(choices + pairs, mask=pairs < PAIRS, other=-1) == expert
        rows = row + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + pairs, rows, mask=is_own)
        tl.store(sources + rows, pairs // CHOSEN, mask=is_own)
        tl.store(owners + rows, expert, mask=is_own)
        row += tl.sum(is_own.to(tl.int32))
    end = ROWS if expert == tl.num_programs(0) - 1 else tl.cdiv(row, ALIGNMENT) * ALIGNMENT
    for first in range(row, end, BP):
        tl.store(sources + first + lanes, -1, mask=first + lanes < end)
        tl.store(owners + first + lanes, -1, mask=first + lanes < end)
