"""From logits to tokens. A program takes one row, in passes of BV.

All but the logits are rows of 32-bit words, some of them floats, in the order of `sampler.rs`.
"""

from common import at

import smalti
import smalti.language as tl

INFINITY: tl.constexpr = float("inf")


@smalti.jit
def real(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@smalti.jit
def put_real(pointer, x):
    tl.store(pointer, x.to(tl.int32, bitcast=True))


@smalti.jit
def first_best(best, where):
    """Of the best in each lane and their places."""
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, where, 2147483647))


@smalti.jit
def adjust(logits, changes, count, BV: tl.constexpr):
    """No two changes are of one logit."""
    index = tl.program_id(0) * BV + tl.arange(0, BV)
    change = changes + 4 * tl.minimum(index, count - 1)
    place, penalty = at(logits, tl.load(change), tl.load(change + 1)), real(change + 2)
    x = tl.load(place, mask=index < count, other=0.0)
    tl.store(place, tl.where(x < 0, x * penalty, x / penalty) + real(change + 3), mask=index < count)


@smalti.jit
def likeliest(logits, results, V, BV: tl.constexpr):
    """The token is -1 if any logit is not finite."""
    row, result, lanes = at(logits, tl.program_id(0)), at(results, tl.program_id(0)), tl.arange(0, BV)
    best, where, poison = tl.full((BV,), -INFINITY, tl.float32), lanes, tl.zeros((BV,), tl.float32)
    for start in range(0, V, BV):
        x = tl.load(row + start + lanes, mask=start + lanes < V, other=-3e38)
        where, best, poison = tl.where(x > best, start + lanes, where), tl.maximum(best, x), poison + (x - x)
    peak, token = first_best(best, where)
    tl.store(result, tl.where(tl.sum(poison) == 0, token, -1))
    put_real(result + 1, peak)


@smalti.jit
def survey(row, V, level, peak, sharpness, BV: tl.constexpr):
    """The weight of the logits from `level` up, the least of those, and the greatest of the others."""
    weight, above = tl.zeros((BV,), tl.float32), tl.full((BV,), INFINITY, tl.float32)
    below = -above
    for start in range(0, V, BV):
        index = start + tl.arange(0, BV)
        x = tl.load(row + index, mask=index < V, other=-INFINITY)
        is_in = (x >= level) & (index < V)
        weight += tl.where(is_in, tl.exp((x - peak) * sharpness), 0.0)
        above, below = tl.minimum(above, tl.where(is_in, x, INFINITY)), tl.maximum(below, tl.where(is_in, -INFINITY, x))
    return tl.sum(weight), tl.min(above), tl.max(below)


@smalti.jit
def waiting_times(bits):
    """Exponential variates. The short ones win, so those are made of the small integers, which floats keep exact."""
    u = tl.minimum((bits.to(tl.uint32).to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    return tl.where(u < 0.004, u + 0.5 * u * u, -tl.log(1 - u))


@smalti.jit
def draw(logits, settings, results, V, BV: tl.constexpr):
    """Replaces the likeliest token with the winner of a race of exponential variates among those that are kept.

    A token's variate depends on the seed, the position and itself alone. So a small change of the logits changes the
    winner only in a near tie.
    """
    row, setting, result = at(logits, tl.program_id(0)), at(settings, tl.program_id(0)), at(results, tl.program_id(0))
    temperature, peak = real(setting), real(result + 1)
    if (temperature > 0) & (tl.load(result) >= 0):
        floor = -INFINITY
        # Top-k, where every token weighs 1, and then top-p. Each finds the highest floor that keeps enough weight.
        for turn in range(2):
            limit, sharpness = real(setting + 1 + turn), turn / temperature
            if limit >= 0:
                whole, floor, _ = survey(row, V, floor, peak, sharpness, BV)
                wanted, ceiling = limit if turn == 0 else limit * whole, peak
                while floor < ceiling:
                    middle = 0.5 * floor + 0.5 * ceiling
                    weight, above, below = survey(row, V, middle if middle > floor else ceiling, peak, sharpness, BV)
                    floor, ceiling = above if weight >= wanted else floor, ceiling if weight >= wanted else below
        floor = tl.maximum(floor, peak + temperature * real(setting + 3))

        seed = tl.load(setting + 4).to(tl.uint32).to(tl.uint64) | tl.load(setting + 5).to(tl.uint64) << 32
        position, lanes = tl.load(setting + 6).to(tl.int64) << 32, tl.arange(0, BV)
        best, where = tl.full((BV,), -INFINITY, tl.float32), lanes
        for start in range(0, V, 4 * BV):
            bits = tl.randint4x(seed, position + start // 4 + lanes)
            for quarter in tl.static_range(4):
                index = start + quarter * BV + lanes
                x = tl.load(row + index, mask=index < V, other=-INFINITY)
                x = tl.where(x >= floor, (x - peak) / temperature - tl.log(waiting_times(bits[quarter])), -INFINITY)
                where, best = tl.where(x > best, index, where), tl.maximum(best, x)
        tl.store(result, first_best(best, where)[1])


@smalti.jit
def score(logits, settings, results, V, BV: tl.constexpr):
    """The logarithm of the probability of the given or the drawn token, and then the likeliest tokens with theirs."""
    row, setting, result = at(logits, tl.program_id(0)), at(settings, tl.program_id(0)), at(results, tl.program_id(0))
    given, count, token, peak = tl.load(setting + 7), tl.load(setting + 8), tl.load(result), real(result + 1)
    if (count >= 0) & (token >= 0):
        log = tl.log(survey(row, V, -INFINITY, peak, 1.0, BV)[0])
        put_real(result + 2, tl.load(row + (token if given < 0 else given)) - peak - log)
        last, token, lanes = INFINITY, -1, tl.arange(0, BV)
        for rank in range(count):
            best, where = tl.full((BV,), -INFINITY, tl.float32), lanes
            for start in range(0, V, BV):
                x = tl.load(row + start + lanes, mask=start + lanes < V, other=-INFINITY)
                x = tl.where((x < last) | (x == last) & (start + lanes > token), x, -INFINITY)
                where, best = tl.where(x > best, start + lanes, where), tl.maximum(best, x)
            last, token = first_best(best, where)
            tl.store(result + 3 + 2 * rank, token)
            put_real(result + 4 + 2 * rank, last - peak - log)
