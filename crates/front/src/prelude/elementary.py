"""Exponentials, logarithms and `erf`, for fp32 and fp64, with no branches.

A literal is rounded to fp32 by a comparison, `tl.maximum`, `tl.fma` or an assignment. It keeps its digits in
arithmetic, in `tl.where`, in `intrinsics.fma` and as an argument.
"""

import intrinsics

import smalti.language as tl


def _bits(x):
    return x.to(tl.get_int_dtype(x.dtype.primitive_bitwidth, True), bitcast=True)


def _power_of_two(n, dtype):
    return ((n + dtype.exponent_bias) << dtype.fp_mantissa_width).to(dtype, bitcast=True)


def _copy_sign(magnitude, sign):
    bits = _bits(sign)
    return (_bits(tl.abs(magnitude)) | (bits & bits.dtype.get_int_min_value())).to(magnitude.dtype, bitcast=True)


def _product(x, y):
    # Unlike `x * y`, this is never fused into an addition.
    return intrinsics.fma(x, y, intrinsics.negate(0.0))


def _add_ln2_times(x, n):
    high: tl.constexpr = 0.6931471824645996 if x.dtype.is_fp32() else 0.6931471805599453
    low: tl.constexpr = -1.904654299957768e-09 if x.dtype.is_fp32() else 2.3190468138462996e-17
    return intrinsics.fma(n, low, intrinsics.fma(n, high, x))


def _expm1_near_zero(r):
    return tl.fma(r * r, tl._exp_series(r), r)


def _scale(x, n):
    # Two factors, so that the result can overflow or be subnormal.
    n = n.to(_bits(x).dtype)
    return _product(x * _power_of_two(n >> 1, x.dtype), _power_of_two(n - (n >> 1), x.dtype))


def _clamp_exponent(x):
    limit: tl.constexpr = 160.0 if x.dtype.is_fp32() else 1100.0
    return tl.clamp(x, -limit, limit)


def _exp_parts(high, low=None):
    # exp(high + low) = fraction * 2**n, for a `high` that is not NaN. Where it is huge, `low` may be anything.
    bounded = _clamp_exponent(high)
    n = intrinsics.rint(bounded * 1.4426950408889634)
    rest = _add_ln2_times(bounded, intrinsics.negate(n))
    if low is not None:
        rest += tl.clamp(low, -(2.0**-8), 2.0**-8)
    return 1 + _expm1_near_zero(rest), n


def _exp(x):
    if x.dtype.is_fp32():
        # The sum rounds to an integer, and has the biased exponent in its low bits.
        magic: tl.constexpr = 1.5 * 2**23 + 127
        shifted = tl.clamp(x * 1.4426950408889634, -126.0, 127.0) + magic
        rest = intrinsics.fma(x, 1.925963033500011e-08, intrinsics.fma(x, 1.4426950216293335, magic - shifted))
        return intrinsics.exp2(rest) * (_bits(shifted) << 23).to(tl.float32, bitcast=True)
    return tl.where(x == x, _scale(*_exp_parts(x)), x)


def exp(x):
    x = intrinsics.wide_float(x)
    return intrinsics.exp(x) if x.dtype.is_fp32() else _exp(x)


def exp2(x):
    x = intrinsics.wide_float(x)
    if x.dtype.is_fp32():
        return intrinsics.exp2(x)
    bounded = _clamp_exponent(x)
    n = intrinsics.rint(bounded)
    return tl.where(x == x, _scale(1 + _expm1_near_zero((bounded - n) * 0.6931471805599453), n), x)


def _nearest_exponent(x):
    # The n for which x / 2**n is between the square roots of a half and of two, for a normal x above zero.
    return (_bits(x) - (0x3F3504F3 if x.dtype.is_fp32() else 0x3FE6A09E667F3BCD)) >> x.dtype.fp_mantissa_width


def _lower_exponent(x, n):
    return (_bits(x) - (n << x.dtype.fp_mantissa_width)).to(x.dtype, bitcast=True)


def _log_parts(x):
    # n and f with x = 2**n * (1 + f), and f in the range of `_log1p_near_zero`.
    tiny = x < 2.0**-100
    normal = tl.where(tiny, x * 2.0**64, x)
    n = _nearest_exponent(normal)
    return tl.where(tiny, n - 64, n).to(tl.int32).to(x.dtype), _lower_exponent(normal, n) - 1


def _log1p_near_zero(f):
    if f.dtype.is_fp32():
        return tl.fma(f * f, tl._log_series(f), f)
    s = f / (2 + f)
    return f - s * (f - s * s * intrinsics.fma(s * s, tl._atanh_series(s * s), 2 / 3))


def _log_or_special(x, result):
    special = tl.where(x == 0, -float("inf"), tl.where(x < 0, float("nan"), x))
    return tl.where((x > 0) & (x < float("inf")), result, special)


def log(x):
    x = intrinsics.wide_float(x)
    n, f = _log_parts(x)
    return _log_or_special(x, _add_ln2_times(_log1p_near_zero(f), n))


def log2(x):
    x = intrinsics.wide_float(x)
    n, f = _log_parts(x)
    return _log_or_special(x, intrinsics.fma(_log1p_near_zero(f), 1.4426950408889634, n))


def _erfcx(t):
    # exp(t**2) erfc(t), for t >= 0.
    bounded = tl.minimum(t, 2.0**60)
    return tl._erfcx_series(intrinsics.fma(bounded, 1 / (bounded + 4), -0.5)) / (t + 0.5)


def erf(x):
    x = intrinsics.wide_float(x)
    size = tl.abs(x)
    near = tl.fma(size, tl._erf_series(x * x), size)
    if x.dtype.is_fp32():
        rest = intrinsics.exp2(tl._log2_erfc_series(tl.minimum(size, 4.0)))
    else:
        rest = _exp(-(size * size)) * _erfcx(size)
    return _copy_sign(tl.where(size >= 1, 1 - rest, near), x)
