"""The Bessel functions."""

import intrinsics
import libdevice

import smalti.language as tl


def _waves(order, t):
    # J and Y of order 0 or 1, for t >= 4, from Hankel's form.
    p = tl._p1_series(1 / t) if order else tl._p0_series(1 / t)
    q = tl._q1_series(1 / t) if order else tl._q0_series(1 / t)
    # The cosine and sine of t - pi / 4, times sqrt(2); each order is a quarter turn behind the last.
    cosine, sine = tl.sin(t) + tl.cos(t), tl.sin(t) - tl.cos(t)
    if order:
        cosine, sine = sine, -cosine
    j, y = (p * cosine - q * sine) * tl.rsqrt(t), (p * sine + q * cosine) * tl.rsqrt(t)
    return tl.where(t == float("inf"), 0.0, j), tl.where(t == float("inf"), 0.0, y)


def j0(x):
    t = tl.abs(intrinsics.wide_float(x))
    return tl.where(t < 4, tl.where(t < 2.0**-30, 1.0, tl._j0_series(t * t)), _waves(0, t)[0])


def j1(x):
    x = intrinsics.wide_float(x)
    far = _waves(1, tl.abs(x))[0]
    return tl.where(tl.abs(x) < 4, x * tl._j1_series(x * x), tl.where(x < 0, intrinsics.negate(far), far))


def y0(x):
    x = intrinsics.wide_float(x)
    near = tl.fma(tl.log(x) * 0.6366197723675814, tl._j0_series(x * x), tl._y0_series(x * x))
    return tl.where(x < 4, near, _waves(0, x)[1])


def y1(x):
    x = intrinsics.wide_float(x)
    near = x * tl.fma(tl.log(x) * 0.6366197723675814, tl._j1_series(x * x), tl._y1_series(x * x))
    return tl.where(x < 4, tl.where(x == 0, -float("inf"), near - 0.6366197723675814 / x), _waves(1, x)[1])


def _largest(n):
    return tl.max(n) if len(n.shape) else n


def _climb(value, following, x, n):
    # Order n, from orders 0 and 1.
    for k in range(1, _largest(n) + 1):
        after = tl.where(following == -float("inf"), following, 2 * k / x * following - value)
        value, following = tl.where(k <= n, following, value), tl.where(k <= n, after, following)
    return value


def yn(n, x):
    n, x = tl.broadcast(libdevice._typed(n, tl.int32), intrinsics.wide_float(x))
    return tl.where(n < 0, float("nan"), _climb(y0(x), y1(x), x, n))


def jn(n, x):
    n, x = tl.broadcast(libdevice._typed(n, tl.int32), intrinsics.wide_float(x))
    t = tl.abs(x)
    # Climbing is stable only up to the order t. Beyond it, the ratios of neighbouring orders are stable going down.
    turn = tl.where(t < n, t.to(tl.int32), n)
    result, ratio = _climb(j0(t), j1(t), t, turn), tl.zeros_like(t)
    top = _largest(tl.where(t < n, n, 0))
    for k in range(top + 16 + tl.sqrt(top * 16.0).to(tl.int32), 0, -1):
        ratio = t / (2 * k - t * ratio)
        result = tl.where((k > turn) & (k <= n), result * ratio, result)
    result = tl.where((tl._bits(x) < 0) & ((n & 1) != 0), intrinsics.negate(result), result)
    return tl.where(n < 0, float("nan"), result)


def _modified(order, t):
    near = t * tl._i1_series(t * t) if order else tl._i0_series(t * t)
    bounded = tl.minimum(t, 93.0 if t.dtype.is_fp32() else 715.0)
    series = tl._i1_far_series(1 / bounded) if order else tl._i0_far_series(1 / bounded)
    fraction, n = tl._exp_parts(bounded)
    return tl.where(t > (8 if t.dtype.is_fp32() else 12), tl._scale(fraction * series * tl.rsqrt(bounded), n), near)


def cyl_bessel_i0(x):
    return _modified(0, tl.abs(intrinsics.wide_float(x)))


def cyl_bessel_i1(x):
    x = intrinsics.wide_float(x)
    return tl._copy_sign(_modified(1, tl.abs(x)), x)
