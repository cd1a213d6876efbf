"""Powers, logarithms and the hyperbolic functions.

A pair is a float and a much smaller one, to be read as their sum.
"""

import intrinsics
import libdevice

import smalti.language as tl


def exp(x):
    return tl._exp(intrinsics.wide_float(x))


def exp2(x):
    return tl.exp2(x)


def _times(x, high, low):
    # x times a pair, as a pair.
    product = tl._product(x, high)
    return product, intrinsics.fma(x, low, intrinsics.fma(x, high, intrinsics.negate(product)))


def _plus(larger, smaller):
    # The exact sum, as a pair.
    total = larger + smaller
    return total, (larger - total) + smaller


def exp10(x):
    x = intrinsics.wide_float(x)
    high: tl.constexpr = 2.3025851249694824 if x.dtype.is_fp32() else 2.302585092994046
    low: tl.constexpr = -3.1975436520781386e-08 if x.dtype.is_fp32() else -2.1707562233822494e-16
    return tl.where(x == x, tl._scale(*tl._exp_parts(*_times(x, high, low))), x)


def expm1(x):
    x = intrinsics.wide_float(x)
    bounded = tl.clamp(x, -50.0, 89.0 if x.dtype.is_fp32() else 710.0)
    n = intrinsics.rint(bounded * 1.4426950408889634)
    near = tl._expm1_near_zero(tl._add_ln2_times(bounded, intrinsics.negate(n)))
    # Half the result, since 2**n may overflow where the result does not.
    power = tl._power_of_two(n.to(tl._bits(x).dtype) - 1, x.dtype)
    return tl.where(tl.abs(x) > 2.0**-60, 2 * tl.fma(power, near, power - 0.5), x)


def log(x):
    return tl.log(x)


def log2(x):
    return tl.log2(x)


def log10(x):
    x = intrinsics.wide_float(x)
    n, f = tl._log_parts(x)
    high: tl.constexpr = 0.3010300099849701 if x.dtype.is_fp32() else 0.3010299956639812
    low: tl.constexpr = -1.4320988897559699e-08 if x.dtype.is_fp32() else -2.8037281277851704e-18
    small = intrinsics.fma(tl._log1p_near_zero(f), 0.4342944819032518, n * low)
    return tl._log_or_special(x, intrinsics.fma(n, high, small))


def log1p(x):
    x = intrinsics.wide_float(x)
    n = tl._nearest_exponent(1 + x)
    # (1 + x) / 2**n - 1, with no rounding of 1 + x. Four times 2**-n is normal for every n.
    f = tl._lower_exponent(x, n) + intrinsics.fma(tl._lower_exponent(tl.full((), 4, x.dtype), n), 0.25, -1.0)
    result = tl._add_ln2_times(tl._log1p_near_zero(f), n.to(tl.int32).to(x.dtype))
    special = tl.where(x == -1, -float("inf"), tl.where(x < -1, float("nan"), x))
    return tl.where((x > -1) & (x < float("inf")) & (x != 0), result, special)


def _log_pair(x):
    # log(x) as a pair, for a finite x above zero, from log(1 + f) = 2 atanh(s) with s = f / (2 + f).
    n, f = tl._log_parts(x)
    inverse = 1 / (2 + f)
    s = tl._product(f, inverse)
    s_low = tl.fma(intrinsics.negate(s), f, f - 2 * s) * inverse
    square = tl._product(s, s)
    if x.dtype.is_fp32():
        tail = tl._product(s * square, intrinsics.fma(square, tl._atanh_series(square), 2 / 3))
        tail_low = 2 * square * s_low
    else:
        # The exponent may be ten times larger here, so the cubic term needs a pair too.
        cube, cube_low = _times(s, square, tl.fma(s, s, intrinsics.negate(square)))
        factor, factor_low = _plus(2 / 3, tl._product(square, tl._atanh_series(square)))
        tail, tail_low = _times(factor, cube, tl.fma(3 * square, s_low, cube_low))
        tail_low = tl.fma(factor_low + 3.700743415417188e-17, cube, tail_low)
    fraction, low = _plus(2 * s, tail)
    # The first part of log(2) is short enough for an exact product.
    short: tl.constexpr = 0.693145751953125 if x.dtype.is_fp32() else 0.6931471805598903
    rest: tl.constexpr = 1.4286068203094173e-06 if x.dtype.is_fp32() else 5.497923018708371e-14
    high, carry = _plus(n * short, fraction)
    return high, intrinsics.fma(n, rest, carry + (low + (2 * s_low + tail_low)))


def pow(x, y):
    if tl.to_tensor(y).dtype.is_int():
        # An integer may have more digits than a float.
        x, whole = intrinsics.wide_float(x), libdevice._typed(y, tl.int32)
        left = tl.where((whole >> 24) == (whole >> 31), 0, whole & 255)
        return _pow(x, (whole - left).to(x.dtype), left.to(x.dtype), True, (whole & 1) != 0)
    x, y = libdevice._alike(x, y)
    is_whole = tl.floor(y) == y
    return _pow(x, y, None, is_whole, is_whole & (tl.floor(0.5 * y) != 0.5 * y))


def _pow(x, y, y_low, is_whole, is_odd):
    size = tl.abs(x)
    logarithm, logarithm_low = _plus(*_log_pair(size))
    logarithm = tl.where(size == 0, -float("inf"), tl.where(size < float("inf"), logarithm, size))
    high, low = _times(y, logarithm, logarithm_low)
    if y_low is not None:
        low = tl.fma(y_low, logarithm, low)
    result = tl.where(high == high, tl._scale(*tl._exp_parts(high, low)), high)
    result = tl.where((y == 0) | (x == 1) | ((x == -1) & (y == y)), 1.0, result)
    result = tl.where(is_odd, tl._copy_sign(result, x), result)
    return tl.where((x < 0) & (size < float("inf")), tl.where(is_whole, result, float("nan")), result)


def _half_exp(x):
    fraction, n = tl._exp_parts(x)
    return tl._scale(fraction, n - 1)


def sinh(x):
    x = intrinsics.wide_float(x)
    size = tl.abs(x)
    half = _half_exp(size)
    near = tl.fma(size * (x * x), tl._sinh_series(x * x), size)
    return tl._copy_sign(tl.where(size >= 1, half - 0.25 / half, near), x)


def cosh(x):
    x = intrinsics.wide_float(x)
    half = _half_exp(tl.abs(x))
    return tl.where(x == x, half + 0.25 / half, x)


def tanh(x):
    x = intrinsics.wide_float(x)
    size = tl.abs(x)
    near = tl.fma(size * (x * x), tl._tanh_series(x * x), size)
    power = tl.exp2(size * 2.8853900817779268) if x.dtype.is_fp32() else tl.exp(2 * size)
    return tl._copy_sign(tl.where(size >= 0.625, 1 - 2 / (power + 1), near), x)


def asinh(x):
    x = intrinsics.wide_float(x)
    size = tl.abs(x)
    huge = size > 2.0**60
    logarithm = log1p(tl.where(huge, size, size + x * x / (1 + tl.sqrt(intrinsics.fma(x, x, 1.0)))))
    return tl._copy_sign(tl.where(huge, logarithm + 0.6931471805599453, logarithm), x)


def acosh(x):
    x = intrinsics.wide_float(x)
    huge = x > 2.0**60
    logarithm = log1p(tl.where(huge, x, (x - 1) + tl.sqrt((x - 1) * (x + 1))))
    return tl.where(x >= 1, tl.where(huge, logarithm + 0.6931471805599453, logarithm), float("nan"))


def atanh(x):
    x = intrinsics.wide_float(x)
    size = tl.abs(x)
    return tl._copy_sign(0.5 * log1p(2 * size / (1 - size)), x)
