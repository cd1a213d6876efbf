"""Sine and cosine, for fp32 and fp64 of any size, with no branches."""

import intrinsics

import smalti.language as tl


def _turns(x):
    # The fraction of |x| / (2 pi) as two unsigned words, for |x| >= 1 / 2. The mantissa is multiplied by just those
    # three words of 1 / (2 pi) that the exponent puts right after the binary point.
    single: tl.constexpr = (
        0x00000000,
        0x28BE60DB,
        0x9391054A,
        0x7F09D5F4,
        0x7D4D3770,
        0x36D8A566,
        0x4F10E410,
        0x7F9458EA,
    )
    double: tl.constexpr = (
        0x0000000000000000,
        0x28BE60DB9391054A,
        0x7F09D5F47D4D3770,
        0x36D8A5664F10E410,
        0x7F9458EAF7AEF158,
        0x6DC91B8E909374B8,
        0x01924BBA82746487,
        0x3F877AC72C4A69CF,
        0xBA208D7D4BAED121,
        0x3A671C09AD17DF90,
        0x4E64758E60D4CE7D,
        0x272117E2EF7E4A0E,
        0xC7FE25FFF7816603,
        0xFBCBC462D6829B47,
        0xDB4D9FB3C9F2C26D,
        0xD3D18FD9A797FA8B,
        0x5D49EEB1FAF97C5E,
        0xCF41CE7DE294A4BA,
        0x9AFED7EC47E35742,
        0x1580CC11BF1EDAEA,
    )
    table: tl.constexpr = single if x.dtype.is_fp32() else double
    width: tl.constexpr = x.dtype.primitive_bitwidth
    digits: tl.constexpr = x.dtype.fp_mantissa_width
    bits = tl.abs(x).to(tl.get_int_dtype(width, False), bitcast=True)
    mantissa = (bits & ((1 << digits) - 1)) | (1 << digits)
    position = (bits >> digits) - (x.dtype.exponent_bias + digits - width)
    first, shift = position >> tl._log2(width), position & (width - 1)
    words = [tl.full((), word, bits.dtype) for word in table[:4]]
    for start in tl.static_range(1, len(table) - 3):
        words = [tl.where(first == start, table[start + i], words[i]) for i in (0, 1, 2, 3)]
    a, b, c = [(words[i] << shift) | (words[i + 1] >> 1 >> (width - 1 - shift)) for i in (0, 1, 2)]
    low = mantissa * b + tl.umulhi(mantissa, c)
    return mantissa * a + tl.umulhi(mantissa, b) + (low < mantissa * b), low


def _quadrant_and_angle(x):
    # |x| = quadrant * pi / 2 + angle, with |angle| <= pi / 4. The angle is NaN unless x is finite.
    width: tl.constexpr = x.dtype.primitive_bitwidth
    signed: tl.constexpr = tl.get_int_dtype(width, True)
    high, low = _turns(x)
    quadrant = (high + (1 << (width - 3))) >> (width - 2)
    # With the low word read as signed, the two cannot cancel.
    high = (high - (quadrant << (width - 2)) + (low >> (width - 1))).to(signed)
    head = high.to(x.dtype)
    tail = (high - head.to(signed)).to(x.dtype) + low.to(signed).to(x.dtype) * 2.0**-width
    turn_high: tl.constexpr = 6.2831854820251465 if x.dtype.is_fp32() else 6.283185307179586
    turn_low: tl.constexpr = -1.748455600074497e-07 if x.dtype.is_fp32() else 2.4492935982947064e-16
    angle = intrinsics.fma(head, turn_high, intrinsics.fma(head, turn_low, tail * turn_high)) * 2.0**-width
    small = tl.abs(x) < 0.75
    return tl.where(small, 0, quadrant), tl.where(small, tl.abs(x), tl.where(tl.abs(x) < float("inf"), angle, x - x))


def _sine_from(quadrant, angle):
    square = angle * angle
    sine = tl.fma(angle * square, tl._sin_series(square), angle)
    cosine = intrinsics.fma(square, tl._cos_series(square), 1.0)
    value = tl.where((quadrant & 1) == 0, sine, cosine)
    return tl.where((quadrant & 2) == 0, value, intrinsics.negate(value))


def sin(x):
    x = intrinsics.wide_float(x)
    quadrant, angle = _quadrant_and_angle(x)
    return _sine_from(tl.where(tl._bits(x) < 0, quadrant + 2, quadrant), angle)


def cos(x):
    quadrant, angle = _quadrant_and_angle(intrinsics.wide_float(x))
    return _sine_from(quadrant + 1, angle)
