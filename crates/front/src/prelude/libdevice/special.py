"""The error and gamma functions."""

import intrinsics
import libdevice

import smalti.language as tl


def erf(x):
    return tl.erf(x)


def _gaussian(t, rate, factor):
    # factor * exp(rate * t**2), where the rate is a power of two or its negative.
    scaled = rate * t
    high = tl._product(scaled, t)
    fraction, n = tl._exp_parts(high, tl.fma(scaled, t, intrinsics.negate(high)))
    return tl._scale(fraction * factor, n)


def erfc(x):
    x = intrinsics.wide_float(x)
    tail = _gaussian(x, -1.0, tl._erfcx(tl.abs(x)))
    return tl.where(x < 0, 2 - tail, tl.where(x == 0, 1.0, tail))


def erfcx(x):
    x = intrinsics.wide_float(x)
    tail = tl._erfcx(tl.abs(x))
    return tl.where(x < 0, _gaussian(x, 1.0, 2.0) - tail, tl.where(x == 0, 1.0, tail))


def normcdf(x):
    x = intrinsics.wide_float(x)
    tail = _gaussian(x, -0.5, 0.5 * tl._erfcx(tl.abs(x) * 0.7071067811865476))
    return tl.where(x > 0, 1 - tail, tl.where(x == 0, 0.5, tail))


def _erfinv(x, rest, reaches_far):
    # `rest` is 1 - x**2, which the caller may know better than x does.
    w = -tl.log(rest)
    root = tl.sqrt_rn(w)
    tail = tl._erfinv_tail_series(1 / root)
    if reaches_far:
        tail = tl.where(root > 6.25, tl._erfinv_far_series(1 / root), tail)
    return x * tl.where(w < 6.25, tl._erfinv_series(w), tl.where(rest == 0, float("inf"), root * tail))


def erfinv(x):
    x = intrinsics.wide_float(x)
    return _erfinv(x, intrinsics.fma(x, intrinsics.negate(x), 1.0), False)


def erfcinv(x):
    x = intrinsics.wide_float(x)
    return _erfinv(1 - x, x * (2 - x), True)


def normcdfinv(x):
    x = intrinsics.wide_float(x)
    return _erfinv(2 * x - 1, 4 * x * (1 - x), True) * 1.4142135623730951


def _lgamma_near(t):
    # For t from 0 to 3: lgamma(t), or below 1, lgamma(t + 1).
    shifted = tl.where(t < 1, t, t - 1)
    return shifted * (shifted - 1) * tl._lgamma_series(shifted)


def _stirling_rest(t):
    # lgamma(t) - (t - 1 / 2) (log(t) - 1), for t >= 3.
    inverse = 1 / t
    return intrinsics.fma(inverse, tl._stirling_series(inverse * inverse), 0.4189385332046727)


def lgamma(x):
    x = intrinsics.wide_float(x)
    t = tl.abs(x)
    logarithm = tl.log(t)
    core = tl.where(t < 3, _lgamma_near(t), tl.fma(t - 0.5, logarithm - 1, _stirling_rest(t)))
    # gamma(-t) = -pi / (sin(pi t) gamma(t + 1))
    sine = tl.abs(libdevice.sinpi(t)) * 0.3183098861837907
    reflected = tl.where(sine == 0, float("inf"), -tl.log(tl.where(t < 1, sine, sine * t)) - core)
    result = tl.where(x < -(2.0**-60), reflected, tl.where(t < 1, core - logarithm, core + 0.0))
    return tl.where(t == float("inf"), t, result)


def tgamma(x):
    x = intrinsics.wide_float(x)
    t = tl.minimum(tl.abs(x), 200.0)
    logarithm, logarithm_low = libdevice._log_pair(t)
    high, low = libdevice._times(t - 0.5, logarithm - 1, logarithm_low)
    high, carry = libdevice._plus(high, _stirling_rest(t))
    high, low = tl.where(t < 3, _lgamma_near(t), high), tl.where(t < 3, 0.0, low + carry)
    # gamma(-t) = -pi / (sin(pi t) gamma(t + 1))
    reflects = x < -(2.0**-60)
    sign = tl.where(reflects, -1.0, 1.0)
    fraction, n = tl._exp_parts(sign * high, sign * low)
    sine = libdevice.sinpi(x)
    divisor = tl.where(reflects, sine * 0.3183098861837907 * tl.maximum(t, 1.0), tl.where(t < 1, x, 1.0))
    result = tl._scale(tl.div_rn(fraction, divisor), n)
    return tl.where((x >= 0) | (tl.abs(sine) > 0), result, float("nan"))
