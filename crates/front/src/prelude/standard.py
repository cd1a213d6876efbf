"""Reductions, scans, and the other conveniences of `tl`."""

import intrinsics

import smalti.language as tl


def cdiv(x, div):
    return (x + (div - 1)) // div


def zeros(shape, dtype):
    return tl.full(shape, 0, dtype)


def zeros_like(input):
    return tl.full(input.shape, 0, input.dtype)


def ravel(x, can_reorder=False):
    return tl.reshape(x, x.numel)


def swizzle2d(i, j, size_i, size_j, size_g):
    linear = i * size_j + j
    band = size_g * size_j
    top = linear // band * size_g
    height = tl.minimum(size_i - top, size_g)
    return top + linear % band % height, linear % band // height


def load_tensor_descriptor(desc, offsets):
    return desc.load(offsets)


def store_tensor_descriptor(desc, offsets, value):
    desc.store(offsets, value)


def clamp(x, min, max, propagate_nan=None):
    return tl.minimum(tl.maximum(x, min, propagate_nan), max, propagate_nan)


def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


def softmax(x, dim=None, keep_dims=False, ieee_rounding=False):
    axis: tl.constexpr = 0 if dim is None else dim
    weight = tl.exp(x - tl.max(x, axis, keep_dims=True))
    return tl.fdiv(weight, tl.sum(weight, axis, keep_dims=True), ieee_rounding)


def _logical_and(a, b):
    return tl.to_tensor(a) and tl.to_tensor(b)


def _logical_or(a, b):
    return tl.to_tensor(a) or tl.to_tensor(b)


def _sum_combine(a, b):
    return a + b


def _prod_combine(a, b):
    return a * b


def _xor_combine(a, b):
    return a ^ b


def _or_combine(a, b):
    return a | b


def _elementwise_max(a, b):
    return tl.maximum(a, b)


def _elementwise_min(a, b):
    return tl.minimum(a, b)


def _without_bf16(x):
    return x.to(tl.float32) if x.dtype.is_bf16() else x


def _at_least_32_bits(x):
    return x if x.dtype.primitive_bitwidth >= 32 else x.to(tl.float32 if x.dtype.is_floating() else tl.int32)


def _summand(x, dtype):
    if dtype is not None:
        return x.to(dtype)
    if x.dtype.is_int() and x.dtype.primitive_bitwidth < 32:
        return x.to(tl.int32 if x.dtype.is_int_signed() else tl.uint32)
    return x


def sum(input, axis=None, keep_dims=False, dtype=None):
    return tl.reduce(_summand(input, dtype), axis, _sum_combine, keep_dims)


def xor_sum(input, axis=None, keep_dims=False):
    return tl.reduce(input, axis, _xor_combine, keep_dims)


def reduce_or(input, axis=None, keep_dims=False):
    return tl.reduce(input, axis, _or_combine, keep_dims)


def cumsum(input, axis=0, reverse=False, dtype=None):
    return tl.associative_scan(_summand(_without_bf16(input), dtype), axis, _sum_combine, reverse)


def cumprod(input, axis=0, reverse=False):
    return tl.associative_scan(_without_bf16(input), axis, _prod_combine, reverse)


def _argmax_combine_tie_break_left(a, i, b, j):
    # A NaN loses to any number, so the result does not depend on the order of combining.
    first = (a > b) | ((a == b) & (i < j)) | ((b != b) & ((a == a) | (i < j)))
    return tl.where(first, a, b), tl.where(first, i, j)


def _argmin_combine_tie_break_left(a, i, b, j):
    first = (a < b) | ((a == b) & (i < j)) | ((b != b) & ((a == a) | (i < j)))
    return tl.where(first, a, b), tl.where(first, i, j)


def _extremum(x, axis, keep_dims, return_indices, of_values, with_indices):
    if return_indices:
        return tl.reduce((_without_bf16(x), intrinsics.indices(x, axis)), axis, with_indices, keep_dims)
    return tl.reduce(_at_least_32_bits(x), axis, of_values, keep_dims)


def max(input, axis=None, return_indices=False, return_indices_tie_break_left=True, keep_dims=False):
    return _extremum(input, axis, keep_dims, return_indices, _elementwise_max, _argmax_combine_tie_break_left)


def min(input, axis=None, return_indices=False, return_indices_tie_break_left=True, keep_dims=False):
    return _extremum(input, axis, keep_dims, return_indices, _elementwise_min, _argmin_combine_tie_break_left)


def argmax(input, axis, tie_break_left=True, keep_dims=False):
    return tl.max(input, axis, return_indices=True, keep_dims=keep_dims)[1]


def argmin(input, axis, tie_break_left=True, keep_dims=False):
    return tl.min(input, axis, return_indices=True, keep_dims=keep_dims)[1]


def _split_tf32(x):
    # Truncating cannot overflow, and the rest is exact.
    high = (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, high, x), x - high


def _split_bf16(x):
    high = x.to(tl.bfloat16)
    return high, x - high.to(tl.float32)


def _dot_with_correction(a, b, correction, acc):
    # An infinite operand leaves NaN in its low part, though the product of the high parts is right.
    return tl.dot(a, b, tl.where(correction == correction, correction, 0.0)) + acc


def _dot_tf32x3(a, b, acc):
    a_high, a_low = _split_tf32(a)
    b_high, b_low = _split_tf32(b)
    return _dot_with_correction(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)), acc)


def _dot_bf16x3(a, b, acc):
    a_high, a_low = _split_bf16(a)
    b_high, b_low = _split_bf16(b)
    correction = tl.dot(a_high, b_low.to(tl.bfloat16), tl.dot(a_low.to(tl.bfloat16), b_high))
    return _dot_with_correction(a_high, b_high, correction, acc)


def _dot_bf16x6(a, b, acc):
    a_high, a_rest = _split_bf16(a)
    b_high, b_rest = _split_bf16(b)
    a_middle, a_low = _split_bf16(a_rest)
    b_middle, b_low = _split_bf16(b_rest)
    correction = tl.dot(a_middle, b_middle)
    correction = tl.dot(a_high, b_low.to(tl.bfloat16), tl.dot(a_low.to(tl.bfloat16), b_high, correction))
    correction = tl.dot(a_high, b_middle, tl.dot(a_middle, b_high, correction))
    return _dot_with_correction(a_high, b_high, correction, acc)
