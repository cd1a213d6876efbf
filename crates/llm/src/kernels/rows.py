"""The work between a model's matrix products. A program takes one token's row, and computes in float32.

An operand is what a product reads: an array, and its scales if it is FP8.
"""

from common import at

import smalti
import smalti.language as tl


@smalti.jit
def read(array, row, columns, WIDTH):
    return tl.load(at(array, row, columns), mask=columns < WIDTH, other=0.0).to(tl.float32)


@smalti.jit
def biased(x, bias, columns, WIDTH):
    return x if bias is None else x + tl.load(bias + columns, mask=columns < WIDTH, other=0.0)


@smalti.jit
def write(operand, row, left, x, WIDTH):
    """Stores the columns from `left` on. For FP8 they are whole blocks of 128, with zeros past the WIDTH."""
    values, scales = operand
    BN: tl.constexpr = x.shape[0]
    if scales is not None:
        x = tl.reshape(x, (BN // 128, 128))
        # 448 is the largest E4M3 number, and the floor keeps a block of zeros from dividing by zero.
        scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-10) * (1 / 448)
        blocks = left // 128 + tl.arange(0, BN // 128)
        tl.store(at(scales, row, blocks), scale, mask=blocks * 128 < WIDTH)
        x = tl.reshape(x * (1 / scale)[:, None], (BN,))
    columns = left + tl.arange(0, BN)
    tl.store(at(values, row, columns), x, mask=columns < WIDTH)


@smalti.jit
def embed(tokens, positions, table, frequencies, residual, angles, magnitude, WIDTH: tl.constexpr,
          HALF: tl.constexpr):
    """Starts the residual stream, and works out RoPE's cosines and sines once for all layers."""
    row, columns, pairs = tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, HALF)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pairs)
    tl.store(at(residual, row, columns), read(table, tl.load(tokens + row), columns, WIDTH))
    tl.store(at(angles, row, pairs), tl.cos(angle) * magnitude)
    tl.store(at(angles, row, HALF + pairs), tl.sin(angle) * magnitude)


@smalti.jit
def norm(residual, delta, bias, picks, weight, out, epsilon, WIDTH: tl.constexpr, BN: tl.constexpr):
    """Adds `delta + bias` to the residual stream, and normalises that. With `picks` it reads those rows alone."""
    row, columns = tl.program_id(0), tl.arange(0, BN)
    source = row if picks is None else tl.load(picks + row)
    gain = tl.load(weight + columns, mask=columns < WIDTH, other=0.0)
    x = read(residual, source, columns, WIDTH)
    if delta is not None:
        x += biased(read(delta, source, columns, WIDTH), bias, columns, WIDTH)
        if picks is None:
            tl.store(at(residual, row, columns), x, mask=columns < WIDTH)
    write(out, row, 0, x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * gain, WIDTH)


@smalti.jit
def swiglu(gates, values, gate_bias, value_bias, out, WIDTH: tl.constexpr, BN: tl.constexpr):
    row, left = tl.program_id(0), tl.program_id(1) * BN
    columns = left + tl.arange(0, BN)
    gate = biased(read(gates, row, columns, WIDTH), gate_bias, columns, WIDTH)
    value = biased(read(values, row, columns, WIDTH), value_bias, columns, WIDTH)
    write(out, row, left, gate * tl.sigmoid(gate) * value, WIDTH)


@smalti.jit
def gather(x, sources, out, WIDTH: tl.constexpr, BN: tl.constexpr):
    """Makes an operand of the rows `sources`, or of all. A negative source leaves its row alone."""
    row, left = tl.program_id(0), tl.program_id(1) * BN
    source = row if sources is None else tl.load(sources + row)
    if source >= 0:
        write(out, row, left, read(x, source, left + tl.arange(0, BN), WIDTH), WIDTH)


@smalti.jit
def mix(x, places, shares, out, WIDTH: tl.constexpr, CHOSEN: tl.constexpr, BN: tl.constexpr):
    """Sums what a token's experts made of it."""
    row, columns = tl.program_id(0), tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BN,), tl.float32)
    for choice in range(CHOSEN):
        pair = row * CHOSEN + choice
        total += read(x, tl.load(places + pair), columns, WIDTH) * tl.load(shares + pair)
    tl.store(at(out, row, columns), total, mask=columns < WIDTH)
