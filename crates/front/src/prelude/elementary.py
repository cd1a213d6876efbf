"""Exponentials, logarithms and their kin, for fp32 and fp64, with no branches.

Each polynomial interpolates its function at Chebyshev nodes.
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


def _add_ln2_times(x, n):
    high: tl.constexpr = 0.6931471824645996 if x.dtype.is_fp32() else 0.6931471805599453
    low: tl.constexpr = -1.904654299957768e-09 if x.dtype.is_fp32() else 2.3190468138462996e-17
    return intrinsics.fma(n, low, intrinsics.fma(n, high, x))


def _exp_series(x):
    # (exp(x) - 1 - x) / x**2 for |x| <= log(2) / 2
    single: tl.constexpr = """
        0.5 0.16666667 0.041666463 0.008333311 0.0013933686 0.00019890285
    """
    double: tl.constexpr = """
        0.5 0.1666666666666667 0.04166666666666667 0.008333333333326112 0.0013888888888884572 0.00019841269874902324
        2.4801587323368154e-05 2.755725529662662e-06 2.7557275962219745e-07 2.510526009475174e-08
        2.0913833152634784e-09
    """
    return intrinsics.polynomial(x, single if x.dtype.is_fp32() else double)


def _expm1_near_zero(r):
    return tl.fma(r * r, _exp_series(r), r)


def _scale(x, n):
    # Two factors, so that the result can overflow or be subnormal.
    n = n.to(_bits(x).dtype)
    return x * _power_of_two(n >> 1, x.dtype) * _power_of_two(n - (n >> 1), x.dtype)


def _clamp_exponent(x):
    limit: tl.constexpr = 160.0 if x.dtype.is_fp32() else 1100.0
    return tl.clamp(x, -limit, limit)


def _exp(x):
    bounded = _clamp_exponent(x)
    n = intrinsics.rint(bounded * 1.4426950408889634)
    return tl.where(x == x, _scale(1 + _expm1_near_zero(_add_ln2_times(bounded, -n)), n), x)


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


def _expm1(x):
    bounded = tl.clamp(x, -50.0, 50.0)
    n = intrinsics.rint(bounded * 1.4426950408889634)
    power = _power_of_two(n.to(_bits(x).dtype), x.dtype)
    result = tl.fma(power, _expm1_near_zero(_add_ln2_times(bounded, -n)), power - 1)
    return tl.where(x == 0, x, tl.where(x <= 50, result, _exp(x)))


def _atanh_series(x):
    # (2 atanh(s) - 2 s) / s**3 in x = s**2, for |s| <= 0.1716
    single: tl.constexpr = """
        0.66666687 0.3998877 0.295804
    """
    double: tl.constexpr = """
        0.6666666666666666 0.4000000000000088 0.28571428570801954 0.22222222392089008 0.18181795600060788
        0.15386241881938825 0.13268714792342884 0.13087236196706833
    """
    return intrinsics.polynomial(x, single if x.dtype.is_fp32() else double)


def _log_parts(x):
    # x = 2**n * (1 + f), with 1 + f between the square roots of a half and of two. Gives n and log(1 + f).
    mantissa: tl.constexpr = x.dtype.fp_mantissa_width
    tiny = x < 2.0**-100
    bits = _bits(tl.where(tiny, x * 2.0**64, x))
    n = (bits - (0x3F3504F3 if x.dtype.is_fp32() else 0x3FE6A09E667F3BCD)) >> mantissa
    f = (bits - (n << mantissa)).to(x.dtype, bitcast=True) - 1
    s = f / (2 + f)
    return tl.where(tiny, n - 64, n).to(x.dtype), f - s * (f - s * s * _atanh_series(s * s))


def _log_or_special(x, result):
    special = tl.where(x == 0, -float("inf"), tl.where(x < 0, float("nan"), x))
    return tl.where((x > 0) & (x < float("inf")), result, special)


def log(x):
    x = intrinsics.wide_float(x)
    n, fraction = _log_parts(x)
    return _log_or_special(x, _add_ln2_times(fraction, n))


def log2(x):
    x = intrinsics.wide_float(x)
    n, fraction = _log_parts(x)
    return _log_or_special(x, intrinsics.fma(fraction, 1.4426950408889634, n))


def _log1p(x):
    rounded = 1 + x
    correction = tl.where((rounded > 0) & (x < 2.0**60), (x - (rounded - 1)) / rounded, 0.0)
    return tl.where(rounded == 1, x, tl.log(rounded) + correction)


def _tanh_series(x):
    # (tanh(t) - t) / t**3 in x = t**2, for |t| <= 0.625
    single: tl.constexpr = """
        -0.33333334 0.13333304 -0.053959258 0.021768918 -0.008343945 0.0022927448
    """
    double: tl.constexpr = """
        -0.3333333333333333 0.13333333333333042 -0.05396825396789699 0.021869488519008305 -0.008863235103240878
        0.0035921217511549622 -0.001455775412047804 0.0005896606577756978 -0.00023759064960553755
        9.257116129553425e-05 -3.120110142576322e-05 6.485163482777922e-06
    """
    return intrinsics.polynomial(x, single if x.dtype.is_fp32() else double)


def _tanh(x):
    size = tl.abs(x)
    near = tl.fma(size * (x * x), _tanh_series(x * x), size)
    far = 1 - 2 / (tl.exp(2 * tl.minimum(size, 20.0)) + 1)
    return _copy_sign(tl.where(size >= 0.625, far, near), x)


def _erf_series(x):
    # erf(t) / t - 1 in x = t**2, for |t| <= 1
    single: tl.constexpr = """
        0.12837917 -0.37612626 0.11283594 -0.026854211 0.0051890872 -0.00080168643 7.875875e-05
    """
    double: tl.constexpr = """
        0.1283791670955126 -0.3761263890318375 0.11283791670954879 -0.026866170645076792 0.0052239776248180145
        -0.000854832698083379 0.0001205533111164271 -1.4925595266831182e-05 1.6461000484121361e-06
        -1.6350312701054618e-07 1.4659775274046955e-08 -1.1372848856789924e-09 5.957176147746114e-11
    """
    return intrinsics.polynomial(x, single if x.dtype.is_fp32() else double)


def _erfc_series(x):
    # exp(t**2) erfc(t) in x = (t - 2) / (t + 2), for t from 1 to 4 (fp32) or 6 (fp64)
    single: tl.constexpr = """
        0.25539568 -0.42718598 0.2416582 -0.07896831 0.0037323718 0.00681114 -0.0008379754
    """
    double: tl.constexpr = """
        0.25539567631050575 -0.4271858474139585 0.24165819424246585 -0.07897858101570611 0.0037328924043978336
        0.006997461736971578 -0.00084714325299195 -0.0009819769411038642 4.355558686575482e-05
        0.00017435947400205157 2.7527175557227246e-05 -2.7562209161129353e-05 -1.3998283772784976e-05
        1.3058577122278017e-06 4.011749647325067e-06 1.272567661840228e-06 -1.1352571477273627e-06
    """
    return intrinsics.polynomial(x, single if x.dtype.is_fp32() else double)


def erf(x):
    x = intrinsics.wide_float(x)
    size = tl.abs(x)
    near = tl.fma(size, _erf_series(x * x), size)
    t = tl.minimum(size, 4.0 if x.dtype.is_fp32() else 6.0)
    far = 1 - tl.exp(-(t * t)) * _erfc_series((t - 2) / (t + 2))
    return _copy_sign(tl.where(size >= 1, far, near), x)
