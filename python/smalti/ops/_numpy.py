"""The forward passes on NumPy arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .._native import Operators
from . import _passes
from ._arguments import Array, Shape

_RUN = Operators()


def _is_plain(array: Array) -> bool:
    return (
        array.flags.aligned and array.dtype.isnative and all(s >= 0 and s % array.itemsize == 0 for s in array.strides)
    )


def _plain(value: Any) -> Any:
    """Kernels take aligned arrays in the machine's byte order, with no negative stride."""
    numpy = sys.modules["numpy"]
    if not isinstance(value, numpy.ndarray):
        return value
    if "numpy.ma" in sys.modules and isinstance(value, numpy.ma.MaskedArray):
        raise TypeError("masked arrays are not supported")
    return value if _is_plain(value) else numpy.array(value, value.dtype.newbyteorder("="), order="C")


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: function(_RUN, *map(_plain, arguments))


attention = _operator(_passes.attention)
cdist = _operator(_passes.cdist)
conv2d = _operator(_passes.conv2d)
matmul = _operator(_passes.matmul)
norm = _operator(_passes.norm)
softmax = _operator(_passes.softmax)


def matmul_out(a: Array, b: Array, out: Array, *others: Any) -> None:
    if not out.flags.writeable:
        raise ValueError("out must not be read-only")
    result = _plain(out)
    _operator(_passes.matmul_out)(a, b, result, *others)
    if result is not out:
        out[...] = result


def element_type(name: str, dtype: object) -> Any:
    try:
        return sys.modules["numpy"].dtype(dtype)
    except TypeError:
        raise TypeError(f"{name} must be a NumPy type, not {dtype!r}") from None


def allows_tf32(array: Array) -> bool:
    return False


def repeat_heads(array: Array, heads: int) -> Array:
    return array if array.shape[-3] in (heads, 0) else array.repeat(heads // array.shape[-3], -3)


def seeds(like: Array, shape: Shape) -> Array:
    return sys.modules["numpy"].random.randint(2**62, size=shape, dtype="int64")
