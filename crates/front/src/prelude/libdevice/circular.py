"""The circular functions and their inverses."""

import intrinsics
import libdevice

import smalti.language as tl


def sin(x):
    return tl.sin(x)


def cos(x):
    return tl.cos(x)


def tan(x):
    return tl.div_rn(tl.sin(x), tl.cos(x))


def _half_turns(x):
    # pi x = quadrant * pi / 2 + angle, with |angle| <= pi / 4.
    turn = x - 2 * intrinsics.rint(0.5 * x)
    quadrant = intrinsics.rint(2 * turn)
    rest = turn - 0.5 * quadrant
    low: tl.constexpr = -8.742278000372485e-08 if x.dtype.is_fp32() else 1.2246467991473532e-16
    return quadrant.to(tl.int32), intrinsics.fma(rest, 3.141592653589793, rest * low)


def sinpi(x):
    x = intrinsics.wide_float(x)
    result = tl._sine_from(*_half_turns(x))
    return tl.where(result == 0, x * 0.0, result)


def cospi(x):
    quadrant, angle = _half_turns(intrinsics.wide_float(x))
    return tl._sine_from(quadrant + 1, angle) + 0.0


def _quarter_turns_less(count, angle):
    # count * pi / 2 - angle
    low: tl.constexpr = -4.3711390001862426e-08 if angle.dtype.is_fp32() else 6.123233995736766e-17
    count = tl.full((), count, angle.dtype)
    return intrinsics.fma(count, 1.5707963267948966, count * low - angle)


def _asin_parts(x):
    # Whether |x| is near 1, and then asin(sqrt((1 - |x|) / 2)); otherwise asin(|x|).
    far = tl.abs(x) > 0.57
    square = tl.where(far, 0.5 - 0.5 * tl.abs(x), x * x)
    t = tl.where(far, tl.sqrt_rn(square), tl.abs(x))
    return far, tl.fma(t * square, tl._asin_series(square), t)


def asin(x):
    x = intrinsics.wide_float(x)
    far, angle = _asin_parts(x)
    return tl._copy_sign(tl.where(far, _quarter_turns_less(1, 2 * angle), angle), x)


def acos(x):
    x = intrinsics.wide_float(x)
    far, angle = _asin_parts(x)
    near_end = tl.where(x < 0, _quarter_turns_less(2, 2 * angle), 2 * angle)
    return tl.where(far, near_end, _quarter_turns_less(1, tl._copy_sign(angle, x)))


def _first_quadrant(slope, steep):
    # atan(slope), or atan(1 / slope) where `steep` holds, for a slope from 0 to 1.
    square = slope * slope
    angle = tl.fma(slope * square, tl._atan_series(square), slope)
    return tl.where(steep, _quarter_turns_less(1, angle), angle)


def atan(x):
    x = intrinsics.wide_float(x)
    size = tl.abs(x)
    return tl._copy_sign(_first_quadrant(tl.where(size > 1, 1 / size, size), size > 1), x)


def atan2(y, x):
    y, x = libdevice._alike(y, x)
    rise, run = tl.abs(y), tl.abs(x)
    steep = rise > run
    slope = tl.div_rn(tl.where(steep, run, rise), tl.where(steep, rise, run))
    # Two zeros, or two infinities.
    angle = _first_quadrant(tl.where(rise == run, tl.where(run == 0, run, 1.0), slope), steep)
    return tl._copy_sign(tl.where(tl._bits(x) < 0, _quarter_turns_less(2, angle), angle), y)
