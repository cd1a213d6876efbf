"""Checks and spells out what users pass. Types, devices and the remaining shapes are checked in Rust."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

#: A PyTorch tensor or a NumPy array.
Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def are_numpy(arrays: dict[str, Array]) -> bool:
    """The first array decides, and all others must be of its library."""
    first, *others = arrays
    if is_tensor(arrays[first]):
        kind, wanted = sys.modules["torch"].Tensor, f"a tensor, as {first} is"
    elif "numpy" in sys.modules and isinstance(arrays[first], sys.modules["numpy"].ndarray):
        kind, wanted = sys.modules["numpy"].ndarray, f"a NumPy array, as {first} is"
    else:
        raise TypeError(f"{first} must be a tensor or a NumPy array, not {type(arrays[first]).__name__}")
    for name in others:
        is_optional = name in ("attn_mask", "bias", "out", "weight")
        if not isinstance(arrays[name], kind) and not (arrays[name] is None and is_optional):
            raise TypeError(f"{name} must be {wanted}, not {type(arrays[name]).__name__}")
        if is_tensor(arrays[name]) and arrays[name].device != arrays[first].device:
            raise ValueError(f"{name} must be on {arrays[first].device}, as {first} is, not on {arrays[name].device}")
    if not is_tensor(arrays[first]):
        return True
    for name, tensor in arrays.items():
        if tensor is not None and (tensor.layout != sys.modules["torch"].strided or tensor.is_nested):
            raise TypeError(f"{name} must be a dense tensor, not {'nested' if tensor.is_nested else tensor.layout}")
    return False


def number(name: str, value: float) -> float:
    if isinstance(value, float):
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def optional_number(name: str, value: float | None) -> float | None:
    return None if value is None else number(name, value)


def count(name: str, value: int, least: int) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= value < 2**31:
        raise ValueError(f"{name} must be at least {least} and below 2**31, not {value}")
    return int(value)


def expect_name(name: str, value: str | None) -> None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} must be a string or None, not {type(value).__name__}")


def expect_axes(least: int, **arrays: Array) -> None:
    for name, array in arrays.items():
        if array.ndim < least:
            raise ValueError(f"{name} must have {least} or more axes, not the shape {list(array.shape)}")


def batch(own_axes: int, **arrays: Array) -> Shape:
    """What the arrays' shapes broadcast to, without their last `own_axes`."""
    expect_axes(own_axes, **arrays)
    common: list[int] = []
    for name, array in arrays.items():
        sizes = list(array.shape[: array.ndim - own_axes])
        rank = max(len(common), len(sizes))
        pairs = list(zip([1] * (rank - len(common)) + common, [1] * (rank - len(sizes)) + sizes, strict=True))
        if any(known != 1 and size != 1 and known != size for known, size in pairs):
            raise ValueError(f"the batch axes of {name}, {sizes}, must broadcast with {common}")
        common = [size if known == 1 else known for known, size in pairs]
    return tuple(common)


def attention_batch(query: Array, key: Array, value: Array) -> Shape:
    """The batch axes and the heads."""
    return (*batch(3, query=query, key=key, value=value), query.shape[-3])


def common_heads(query: Array, key: Array, value: Array) -> int:
    """Without grouping, heads broadcast as batch axes do."""
    heads: int = query.shape[-3]
    for name, array in (("key", key), ("value", value)):
        heads = array.shape[-3] if heads == 1 else heads
        if array.shape[-3] != 1 and array.shape[-3] != heads:
            raise ValueError(f"{name} must have 1 or {heads} heads unless enable_gqa is set, not {array.shape[-3]}")
    return heads


def _pair(name: str, value: int | Sequence[int], least: int) -> list[int]:
    values: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be one integer or two, not {value}")
    return [count(name, values[0], least), count(name, values[-1], least)]


def windows(
    input: Array,
    weight: Array,
    stride: int | Sequence[int],
    padding: int | Sequence[int] | str,
    dilation: int | Sequence[int],
) -> list[int]:
    """The stride, the padding before and after, and the dilation: down, and then across."""
    if weight is None or weight.ndim != 4:
        raise ValueError("weight must have the shape [output channels, channels / groups, height, width]")
    if input.ndim not in (3, 4):
        raise ValueError(f"input must have the shape [batch, channels, height, width], not {list(input.shape)}")
    strides, dilations = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    if not isinstance(padding, str):
        totals = [2 * side for side in _pair("padding", padding, 0)]
    elif padding == "valid":
        totals = [0, 0]
    elif padding == "same" and strides == [1, 1]:
        totals = [dilations[axis] * max(weight.shape[2 + axis] - 1, 0) for axis in (0, 1)]
    else:
        raise ValueError(f'padding must be integers, "valid", or with a stride of 1 "same", not {padding!r}')
    return [n for i in (0, 1) for n in (strides[i], totals[i] // 2, totals[i] - totals[i] // 2, dilations[i])]


def as_rows(input: Array, normalized_shape: int | Sequence[int], **factors: Array | None) -> list[Array]:
    """The input and each factor with the normalised axes as one."""
    shape = list(normalized_shape) if isinstance(normalized_shape, list | tuple) else [normalized_shape]
    if not shape or list(input.shape[-len(shape) :]) != shape:
        raise ValueError(f"normalized_shape must be the last sizes of input's {list(input.shape)}, not {shape}")
    for name, factor in factors.items():
        if factor is not None and list(factor.shape) != shape:
            raise ValueError(f"{name} must have the shape {shape}, not {list(factor.shape)}")
    if len(shape) == 1:
        return [input, *factors.values()]
    width = math.prod(input.shape[-len(shape) :])
    rows = input.reshape(*input.shape[: -len(shape)], width)
    return [rows, *(None if factor is None else factor.reshape(width) for factor in factors.values())]
