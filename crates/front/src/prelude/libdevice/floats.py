"""The parts of a float, rounding, and roots."""

import intrinsics
import libdevice

import smalti.language as tl


def _alike(x, y):
    # Both as floats of one type and shape. A number adopts the other's type.
    return intrinsics.wide_float(tl.where(True, x, y)), tl.where(False, x, y)


def _typed(x, *dtypes):
    x = tl.to_tensor(x)
    accepted: tl.constexpr = max(0, *[x.dtype == dtype for dtype in dtypes])
    tl.static_assert(accepted, f"this function takes one of {dtypes}, not {x.dtype}")
    return x


def _is_ordinary(x):
    return (x != 0) & (tl.abs(x) < float("inf"))


def _split(x):
    # m from 1 up to 2 and an int32 n with |x| = m * 2**n, for an ordinary x.
    tiny = tl.abs(x) < 2.0**-100
    normal = tl.abs(tl.where(tiny, x * 2.0**64, x))
    n = (tl._bits(normal) >> x.dtype.fp_mantissa_width) - x.dtype.exponent_bias
    return tl._lower_exponent(normal, n), tl.where(tiny, n - 64, n).to(tl.int32)


def copysign(x, y):
    return tl._copy_sign(*_alike(x, y))


def signbit(x):
    return (tl._bits(intrinsics.wide_float(x)) < 0).to(tl.int32)


def isnan(x):
    return intrinsics.wide_float(x) != x


def isinf(x):
    return tl.abs(intrinsics.wide_float(x)) == float("inf")


def finitef(x):
    return tl.abs(intrinsics.wide_float(x)) < float("inf")


def isfinited(x):
    return finitef(x)


def ilogb(x):
    x = intrinsics.wide_float(x)
    return tl.where(_is_ordinary(x), _split(x)[1], tl.where(isinf(x), 2**31 - 1, -(2**31)))


def logb(x):
    x = intrinsics.wide_float(x)
    return tl.where(_is_ordinary(x), _split(x)[1].to(x.dtype), tl.where(x == 0, -float("inf"), tl.abs(x)))


def ldexp(x, n):
    x, n = intrinsics.wide_float(x), _typed(n, tl.int32)
    m, own = _split(x)
    limit: tl.constexpr = 2 * x.dtype.exponent_bias - 2
    total = tl.maximum(tl.minimum(own + tl.maximum(tl.minimum(n, 4096), -4096), limit), -limit)
    return tl.where(_is_ordinary(x), tl._scale(tl._copy_sign(m, x), total), x)


def scalbn(x, n):
    return ldexp(x, n)


def nextafter(x, y):
    x, y = _alike(x, y)
    start = tl.where(x == 0, tl._copy_sign(x, y), x)
    outward = (x == 0) | ((y > x) == (x > 0))
    stepped = (tl._bits(start) + tl.where(outward, 1, -1)).to(x.dtype, bitcast=True)
    return tl.where((x < y) | (x > y), stepped, tl.where(x == x, y, x))


def trunc(x):
    x = intrinsics.wide_float(x)
    return tl._copy_sign(tl.floor(tl.abs(x)), x)


def round(x):
    x = intrinsics.wide_float(x)
    below = tl.floor(tl.abs(x))
    return tl._copy_sign(tl.where(tl.abs(x) - below >= 0.5, below + 1, below), x)


def llrint(x):
    x = intrinsics.wide_float(x)
    return libdevice.float2ll_rn(x) if x.dtype.is_fp32() else libdevice.double2ll_rn(x)


def llround(x):
    return llrint(round(x))


def saturatef(x):
    return tl.clamp(_typed(x, tl.float32), 0.0, 1.0)


def fdim(x, y):
    x, y = _alike(x, y)
    return tl.where(x <= y, 0.0, x - y)


def fmod(x, y):
    x, y = _alike(x, y)
    return x % y


def remainder(x, y):
    x, y = _alike(x, y)
    size = tl.abs(y)
    rest = tl.abs(x) % (2 * size)
    odd = rest >= size
    rest = tl.where(odd, rest - size, rest)
    rest = tl.where((2 * rest > size) | (odd & (2 * rest == size)), rest - size, rest)
    return tl.where(tl._bits(x) < 0, intrinsics.negate(rest), rest)


def add_rn(x, y):
    # As an fma it cannot be fused with a product that feeds it.
    x, y = _alike(x, y)
    return intrinsics.fma(x, 1.0, y)


def sub_rn(x, y):
    x, y = _alike(x, y)
    return intrinsics.fma(y, -1.0, x)


def mul_rn(x, y):
    return tl._product(*_alike(x, y))


def rcp_rn(x):
    return tl.div_rn(1.0, intrinsics.wide_float(x))


def rsqrt_rn(x):
    return tl.div_rn(1.0, tl.sqrt_rn(_typed(x, tl.float32).to(tl.float64))).to(tl.float32)


def _norm(sides, inverse):
    largest = tl.abs(sides[0])
    for i in tl.static_range(1, len(sides)):
        largest = tl.maximum(largest, tl.abs(sides[i]))
    # Scaled by a power of two, the squares that matter neither overflow nor underflow.
    dtype: tl.constexpr = largest.dtype
    edge: tl.constexpr = 40 if dtype.is_fp32() else 400
    shift: tl.constexpr = 90 if dtype.is_fp32() else 700
    n = tl.where(largest > 2.0**edge, -shift, tl.where(largest < 2.0**-edge, shift, 0)).to(tl._bits(largest).dtype)
    scale = tl._power_of_two(n, dtype)
    total = (sides[0] * scale) * (sides[0] * scale)
    for i in tl.static_range(1, len(sides)):
        total = tl.fma(sides[i] * scale, sides[i] * scale, total)
    total = tl.where(largest == float("inf"), largest, total)
    return tl.rsqrt(total) * scale if inverse else tl.sqrt_rn(total) * tl._power_of_two(-n, dtype)


def hypot(x, y):
    return _norm(_alike(x, y), False)


def rhypot(x, y):
    return _norm(_alike(x, y), True)


def norm3d(x, y, z):
    return _norm(_alike(x, y) + _alike(x, z)[1:], False)


def rnorm3d(x, y, z):
    return _norm(_alike(x, y) + _alike(x, z)[1:], True)


def norm4d(x, y, z, w):
    return _norm(_alike(x, y) + _alike(z, w), False)


def rnorm4d(x, y, z, w):
    return _norm(_alike(x, y) + _alike(z, w), True)


def _cube_root_parts(x):
    # m from 1 up to 8 and n with |x| = m * 8**n, and 1 / cbrt(m) to over half the digits, for an ordinary x.
    m, exponent = _split(x)
    n = (exponent + 1200) // 3 - 400
    left = exponent - 3 * n
    r = tl._rcbrt_series(m.to(tl.float32)) * tl.where(left == 0, 1.0, tl.where(left == 1, 0.7937005, 0.6299605))
    m, r = m * (1 << left).to(x.dtype), r.to(x.dtype)
    for _ in tl.static_range(1 if x.dtype.is_fp32() else 2):
        r = _refine_inverse_cube_root(m, r)
    return m, n.to(tl._bits(x).dtype), r


def _refine_inverse_cube_root(m, r):
    return tl.fma(r * (1 / 3), intrinsics.fma(m * r, intrinsics.negate(r * r), 1.0), r)


def cbrt(x):
    x = intrinsics.wide_float(x)
    m, n, r = _cube_root_parts(x)
    root = m * r * r
    root = tl.fma(tl.fma(root * root, intrinsics.negate(root), m), r * r * (1 / 3), root)
    return tl.where(_is_ordinary(x), tl._copy_sign(root * tl._power_of_two(n, x.dtype), x), x)


def rcbrt(x):
    x = intrinsics.wide_float(x)
    m, n, r = _cube_root_parts(x)
    root = _refine_inverse_cube_root(m, r) * tl._power_of_two(-n, x.dtype)
    return tl.where(_is_ordinary(x), tl._copy_sign(root, x), 1 / x)
