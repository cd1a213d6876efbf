"""What the formulas of a generated kernel may call."""

from common import activate, rounded  # noqa: F401

import smalti
import smalti.language as tl
from smalti.language.extra import libdevice  # noqa: F401


@smalti.jit
def times(a, b):
    return a * b


@smalti.jit
def divide(a, b):
    """A GPU's plain float32 quotient may be off by an ulp, which a Floor or a Round after it would turn into 1."""
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@smalti.jit
def square_root(x):
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)


@smalti.jit
def float16_digits(x):
    is_normal = (tl.abs(x) >= 2**-14) & (tl.abs(x) <= 65504)
    return tl.where(is_normal, x.to(tl.float16).to(tl.float32), x)


@smalti.jit
def whole_power(base, exponent):
    """By squaring, so it is exact. A negative power is cut toward zero."""
    base, exponent = tl.broadcast(base, exponent.to(tl.int64))
    result, square, left = tl.full(base.shape, 1, base.dtype), base, tl.abs(exponent)
    for _ in range(63):
        result, square, left = tl.where(left & 1 != 0, result * square, result), square * square, left >> 1
    return tl.where((exponent < 0) & (tl.abs(base) != 1), 0, result)
