"""Joining, splitting and sorting tiles. Whatever moves elements is a `gather` with indices known when compiling."""

import intrinsics

import smalti.language as tl


def _pick(x, index, axis):
    # The same one-axis index for every row.
    rank: tl.constexpr = len(x.shape)
    thin: tl.constexpr = [1] * axis + [index.numel] + [1] * (rank - axis - 1)
    shape: tl.constexpr = x.shape[:axis] + index.shape + x.shape[axis + 1 :]
    return tl.gather(x, index.reshape(thin).broadcast_to(shape), axis)


def _positions(x, axis):
    return tl.arange(0, x.shape[axis]).reshape((x.shape[axis],) + (1,) * (len(x.shape) - axis - 1))


def _stack(a, b, axis):
    tl.static_assert(a.dtype == b.dtype, f"the two tiles must have one type, but are {a.dtype} and {b.dtype}")
    is_first = tl.arange(0, 2).reshape((2,) + (1,) * (len(a.shape) - axis)) == 0
    return tl.where(is_first, a.expand_dims(axis), b.expand_dims(axis))


def join(a, b):
    a, b = tl.broadcast(a, b)
    return _stack(a, b, len(a.shape))


def interleave(a, b):
    pairs = tl.join(a, b)
    return pairs if len(pairs.shape) == 1 else pairs.reshape([*pairs.shape[:-2], 2 * pairs.shape[-2]])


def split(a):
    tl.static_assert(a.shape[-1:] == (2,), f"`split` needs a last axis of size 2, not the shape {a.shape}")
    sides: tl.constexpr = [tl.gather(a, tl.full([*a.shape[:-1], 1], side, tl.int32), -1) for side in (0, 1)]
    return sides[0].reshape(a.shape[:-1]), sides[1].reshape(a.shape[:-1])


def cat(input, other, can_reorder=False, dim=0):
    axis: tl.constexpr = intrinsics.axis(input, dim)
    before: tl.constexpr = input.shape[:axis]
    after: tl.constexpr = input.shape[axis + 1 :]
    fits: tl.constexpr = other.shape[:axis] == before and other.shape[axis + 1 :] == after
    tl.static_assert(fits and other.dtype == input.dtype, f"{input} and {other} cannot be put end to end")
    size: tl.constexpr = input.shape[axis] + other.shape[axis]
    if input.shape == other.shape:
        return _stack(input, other, axis).reshape([*before, size, *after])
    index = tl.arange(0, size)
    first = _pick(input, tl.minimum(index, input.shape[axis] - 1), axis)
    second = _pick(other, tl.maximum(index - input.shape[axis], 0), axis)
    return tl.where(_positions(first, axis) < input.shape[axis], first, second)


def flip(x, dim=None):
    axis: tl.constexpr = intrinsics.axis(x, dim)
    size: tl.constexpr = x.shape[axis]
    index = tl.arange(0, size)
    return _pick(x, index ^ (size - 1) if size & (size - 1) == 0 else size - 1 - index, axis)


def _sort_key(x, descending):
    # Integers that ascend as the elements should. Unlike floats they are totally ordered, so no element is lost.
    bits: tl.constexpr = x.dtype.primitive_bitwidth
    if x.dtype.is_floating():
        magnitude: tl.constexpr = (1 << (bits - 1)) - 1
        key = x.to(tl.get_int_dtype(bits, True), bitcast=True)
        key = tl.where(x != x, key & magnitude, key ^ (key >> (bits - 1) & magnitude))
    else:
        key = x
    if bits < 32:
        key = key.to(tl.int32)
    return ~key if descending else key


def _from_sort_key(key, dtype, descending):
    bits: tl.constexpr = dtype.primitive_bitwidth
    if descending:
        key = ~key
    if not dtype.is_floating():
        return key.to(dtype)
    key ^= key >> (bits - 1) & (1 << (bits - 1)) - 1
    return key.to(tl.get_int_dtype(bits, True)).to(dtype, bitcast=True)


def _merge_runs(key, axis, run):
    # Sorts each bitonic run. Every other one descends, so that each two make a longer bitonic run.
    index = tl.arange(0, key.shape[axis])
    position = _positions(key, axis)
    for step in tl.static_range(1, run.bit_length()):
        other = _pick(key, index ^ (run >> step), axis)
        takes_less = ((position ^ position >> step) & (run >> step)) == 0
        key = tl.where(takes_less, tl.minimum(key, other), tl.maximum(key, other))
    return key


def _first_in_order(x, count, axis, descending):
    size: tl.constexpr = x.shape[axis]
    padded: tl.constexpr = 1 << (size - 1).bit_length()
    run: tl.constexpr = 1 << (count - 1).bit_length()
    key = _sort_key(x, descending)
    if padded != size:
        key = _pick(key, tl.minimum(tl.arange(0, padded), size - 1), axis)
        key = tl.where(_positions(key, axis) < size, key, key.dtype.get_int_max_value())
    for level in tl.static_range(1, run.bit_length()):
        key = _merge_runs(key, axis, 1 << level)
    # Of a run that ascends and one that descends, the lesser at each place are the lesser half, and are bitonic.
    for _ in tl.static_range(1, (padded // run).bit_length()):
        index = tl.arange(0, key.shape[axis] // 2)
        index += index & -run
        key = _merge_runs(tl.minimum(_pick(key, index, axis), _pick(key, index + run, axis)), axis, run)
    if run != count:
        key = _pick(key, tl.arange(0, count), axis)
    return _from_sort_key(key, x.dtype, descending)


def sort(x, dim=None, descending=False):
    axis: tl.constexpr = intrinsics.axis(x, dim)
    return _first_in_order(x, x.shape[axis], axis, descending)


def topk(x, k, dim=None, descending=True):
    axis: tl.constexpr = intrinsics.axis(x, dim)
    tl.static_assert(1 <= k and k <= x.shape[axis], f"`k` must be from 1 to {x.shape[axis]}, not {k}")
    top = _first_in_order(x, k, axis, descending)
    # Triton drops elements with `tl.max`, which widens narrow types.
    return top if k == x.shape[axis] else tl._at_least_32_bits(top)


def bitonic_merge(x, dim=None, descending=False):
    axis: tl.constexpr = intrinsics.axis(x, dim)
    size: tl.constexpr = x.shape[axis]
    tl.static_assert(size & (size - 1) == 0, f"`bitonic_merge` needs a power of two of elements, not {size}")
    return _from_sort_key(_merge_runs(_sort_key(x, descending), axis, size), x.dtype, descending)
