"""Each pass of each operator: it allocates its outputs, and has `run` fill them.

With a `run` that does nothing, the same functions give PyTorch the outputs' shapes.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from .._native import Operators
from ._arguments import Array, attention_batch, batch, is_tensor


def _empty(like: Array, shape: Sequence[int], dtype: Any = None) -> Array:
    """`dtype` may be a name."""
    if is_tensor(like):
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype) if isinstance(dtype, str) else dtype)
    return sys.modules["numpy"].empty(shape, like.dtype if dtype is None else dtype)


def _if(is_wanted: bool, like: Array, shape: Sequence[int]) -> tuple[Array, Array | None]:
    """An output, and what the kernel is given of it. PyTorch's operators return a tensor even if none is wanted."""
    output = _empty(like, shape if is_wanted else [0])
    return output, output if is_wanted else None


def cdist(run: Operators, x: Array, y: Array, p: float, eps: float) -> Array:
    out = _empty(x, (*batch(2, x=x, y=y), x.shape[-2], y.shape[-2]))
    run.cdist((x, y, out), p, eps)
    return out


def cdist_backward(
    run: Operators, x: Array, y: Array, result: Array, gradient: Array, p: float, eps: float, wanted: Sequence[bool]
) -> tuple[Array, Array]:
    dx, into_dx = _if(wanted[0], x, (*result.shape[:-2], *x.shape[-2:]))
    dy, into_dy = _if(wanted[1], y, (*result.shape[:-2], *y.shape[-2:]))
    run.cdist_backward((x, y, result, gradient, into_dx, into_dy), p, eps)
    return dx, dy


def attention(
    run: Operators, query: Array, key: Array, value: Array, mask: Array | None, seeds: Array | None, *settings: Any
) -> tuple[Array, Array]:
    heads, queries = attention_batch(query, key, value), query.shape[-2]
    out = _empty(query, (*heads, queries, value.shape[-1]))
    rows = 1 if mask is None or mask.itemsize == 1 else 2
    statistics = _empty(query, (*heads, rows, queries), "float64" if query.itemsize == 8 else "float32")
    run.attention((query, key, value, out, mask, seeds, statistics), settings)
    return out, statistics


def attention_backward(
    run: Operators,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    seeds: Array | None,
    result: Array,
    statistics: Array,
    gradient: Array,
    wants_mask: bool,
    *settings: Any,
) -> tuple[Array, Array, Array, Array]:
    dq, dk, dv = (_empty(it, (*result.shape[:-3], *it.shape[-3:])) for it in (query, key, value))
    dmask, into_dmask = _if(wants_mask, query if mask is None else mask, (*result.shape[:-1], key.shape[-2]))
    if wants_mask and settings[0]:
        dmask.zero_()
    arrays = query, key, value, result, statistics, gradient, dq, dk, dv, mask, seeds, into_dmask
    run.attention_backward(arrays, settings)
    return dq, dk, dv, dmask


def matmul(
    run: Operators, a: Array, b: Array, bias: Array | None, activation: str | None, dtype: Any, allow_tf32: bool
) -> Array:
    if dtype is None and a.itemsize == 1:
        dtype = "bfloat16" if "float" in str(a.dtype) else "int32"
    out = _empty(a, (*batch(2, a=a, b=b), a.shape[-2], b.shape[-1]), dtype)
    matmul_out(run, a, b, out, bias, activation, allow_tf32)
    return out


def matmul_out(
    run: Operators, a: Array, b: Array, out: Array, bias: Array | None, activation: str | None, allow_tf32: bool
) -> None:
    run.matmul((a, b, out, bias), activation, allow_tf32)


def _image(like: Array, shape: Sequence[int]) -> Array:
    """It has its channels last in memory if `like` has."""
    is_channels_last = (like.stride(1) if is_tensor(like) else like.strides[1] // like.itemsize) == 1
    if not is_channels_last or like.shape[1] == 1:
        return _empty(like, shape)
    image = _empty(like, (shape[0], shape[2], shape[3], shape[1]))
    return image.permute(0, 3, 1, 2) if is_tensor(image) else image.transpose(0, 3, 1, 2)


def conv2d(
    run: Operators,
    input: Array,
    weight: Array,
    bias: Array | None,
    windows: Sequence[int],
    groups: int,
    activation: str | None,
    allow_tf32: bool,
) -> Array:
    shape, axes = [input.shape[0], weight.shape[0]], (windows[:4], windows[4:])
    for axis, (stride, before, after, dilation) in enumerate(axes, 2):
        room = input.shape[axis] + before + after - dilation * (weight.shape[axis] - 1) - 1
        if room < 0:
            raise ValueError(f"weight, of the shape {list(weight.shape)}, does not fit in the padded input")
        shape.append(room // stride + 1)
    out = _image(input, shape)
    run.conv2d((input, weight, out, bias), (axes, groups, allow_tf32), activation)
    return out


def conv2d_backward(
    run: Operators,
    input: Array,
    weight: Array,
    gradient: Array,
    windows: Sequence[int],
    groups: int,
    allow_tf32: bool,
    wanted: Sequence[bool],
) -> tuple[Array, Array]:
    outputs = [
        _image(it, it.shape) if want else _empty(it, [0]) for it, want in zip((input, weight), wanted, strict=True)
    ]
    into = [it if want else None for it, want in zip(outputs, wanted, strict=True)]
    run.conv2d_backward((input, weight, gradient, *into), ((windows[:4], windows[4:]), groups, allow_tf32))
    return outputs[0], outputs[1]


def softmax(run: Operators, input: Array, axis: int) -> Array:
    out = _empty(input, input.shape)
    run.softmax((input, out), axis)
    return out


def softmax_backward(run: Operators, result: Array, gradient: Array, axis: int) -> Array:
    out = _empty(result, result.shape)
    run.softmax_backward((result, gradient, out), axis)
    return out


def norm(run: Operators, input: Array, weight: Array | None, bias: Array | None, eps: float, centers: bool) -> Array:
    out = _empty(input, input.shape)
    run.norm((input, out, weight, bias), eps, centers)
    return out


def norm_backward(
    run: Operators,
    input: Array,
    weight: Array | None,
    bias: Array | None,
    gradient: Array,
    eps: float,
    centers: bool,
    wanted: Sequence[bool],
) -> tuple[Array, Array, Array]:
    dinput = _empty(input, input.shape)
    dweight, into_dweight = _if(wanted[0], input if weight is None else weight, input.shape[-1:])
    dbias, into_dbias = _if(wanted[1], input if bias is None else bias, input.shape[-1:])
    run.norm_backward((input, gradient, dinput, weight, into_dweight, into_dbias), eps, centers)
    return dinput, dweight, dbias
