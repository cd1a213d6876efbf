"""Number formats and roundings that the IR does not have, and the product of block-scaled matrices."""

import smalti.language as tl


def _toward_zero(x, dtype):
    # Rounds to nearest, and takes one step back if that went outward.
    nearest = x.to(dtype)
    bits = nearest.to(tl.get_int_dtype(dtype.primitive_bitwidth, False), bitcast=True)
    bits = tl.where(tl.abs(nearest.to(x.dtype)) > tl.abs(x), bits - 1, bits)
    if dtype == tl.float8e5:
        # Rounding to nearest saturates.
        bits = tl.where(tl.abs(x) == float("inf"), bits & 0x80 | 0x7C, bits)
    if dtype == tl.float8e4b8 or dtype == tl.float8e5b16:
        # A step back from the least negative number would be NaN.
        bits = tl.where((bits == 0x80) & (x == x), 0, bits)
    return bits.to(dtype, bitcast=True)


def _from_fp8e4b15(x):
    # It has the bias of fp16, and neither infinities nor NaN.
    byte = x.to(tl.uint8, bitcast=True).to(tl.uint16)
    return ((byte & 0x80) << 8 | (byte & 0x7F) << 7).to(tl.float16, bitcast=True)


def _to_fp8e4b15(x):
    # As in Triton, ties round away from zero, and all that is not below 1.75 becomes 1.75.
    half = x.to(tl.float32).to(tl.float16, fp_downcast_rounding="rtz").to(tl.uint16, bitcast=True).to(tl.int32)
    byte = (tl.minimum(half & 0x7FFF, 0x3F00) + 0x40) >> 7 | half >> 8 & 0x80
    return byte.to(tl.uint8).to(tl.float8e4b15, bitcast=True)


def _from_e2m1(packed, axis):
    # Two to a byte, the low one first. Set into an fp16's lowest exponent bits, each is 2^14 times too small.
    byte = tl._pick(packed, tl.arange(0, 2 * packed.shape[axis]) >> 1, axis).to(tl.int32)
    nibble = byte >> (tl._positions(byte, axis) & 1) * 4
    return ((nibble & 8) << 12 | (nibble & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


def _scale_factors(scale, fast_math):
    if scale.dtype.is_floating():
        return scale.to(tl.float32)
    tl.static_assert(scale.dtype.primitive_bitwidth == 8, f"a scale must be a byte or a float, not {scale.dtype}")
    # A bare exponent: 0 is 2^-127, and 255 is NaN.
    exponent = scale.to(tl.uint8).to(tl.int32)
    factor = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
    return factor if fast_math else tl.where(exponent == 255, float("nan"), factor)


def _decoded(x, format, packed_axis):
    formats: tl.constexpr = ("e2m1", "e4m3", "e5m2", "bf16", "fp16")
    tl.static_assert(format in formats, f"the format {format} is not one of {formats}")
    dtypes: tl.constexpr = (tl.uint8, tl.float8e4nv, tl.float8e5, tl.bfloat16, tl.float16)
    dtype: tl.constexpr = [dtypes[at] for at in range(len(formats)) if formats[at] == format][0]  # noqa: RUF015
    tl.static_assert(x.dtype == dtype or x.dtype.is_int(), f"the format {format} cannot be read from {x.dtype}")
    x = x.to(dtype, bitcast=True)
    return _from_e2m1(x, packed_axis) if format == "e2m1" else x


def _scaled_operand(x, scale, format, k_pack, k_axis, dtype, fast_math):
    other_axis: tl.constexpr = 2 * len(x.shape) - 3 - k_axis
    tl.static_assert(k_pack or format == "e2m1", "only e2m1 can be packed along another axis than K")
    x = _decoded(x, format, k_axis if k_pack else other_axis)
    if scale is None:
        return x.to(dtype)
    group: tl.constexpr = 16 if scale.dtype == tl.float8e4nv else 32
    shape: tl.constexpr = (*x.shape[:-2], x.shape[other_axis], x.shape[k_axis] // group)
    fits: tl.constexpr = scale.shape == shape and x.shape[k_axis] % group == 0
    tl.static_assert(fits, f"one scale for each {group} elements along K makes the shape {shape}, not {scale.shape}")
    factors = _scale_factors(scale if k_axis > other_axis else scale.T, fast_math)
    grouped: tl.constexpr = (*factors.shape[: k_axis + 1], group, *factors.shape[k_axis + 1 :])
    return (x.to(tl.float32) * factors.expand_dims(k_axis + 1).broadcast_to(grouped).reshape(x.shape)).to(dtype)


def dot_scaled(
    lhs,
    lhs_scale,
    lhs_format,
    rhs,
    rhs_scale,
    rhs_format,
    acc=None,
    fast_math=False,
    lhs_k_pack=True,
    rhs_k_pack=True,
    out_dtype=tl.float32,
):
    rank: tl.constexpr = len(lhs.shape)
    tl.static_assert(rank >= 2 and len(rhs.shape) == rank, f"{lhs} and {rhs} are not two matrices of one rank")
    tl.static_assert(out_dtype == tl.float32, f"`dot_scaled` gives fp32, not {out_dtype}")
    dtype: tl.constexpr = tl.float16 if "fp16" in (lhs_format, rhs_format) else tl.bfloat16
    a = _scaled_operand(lhs, lhs_scale, lhs_format, lhs_k_pack, rank - 1, dtype, fast_math)
    b = _scaled_operand(rhs, rhs_scale, rhs_format, rhs_k_pack, rank - 2, dtype, fast_math)
    return tl.dot(a, b, acc)
