"""Tensor descriptors made on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class TensorDescriptor:
    """An array with a shape, and strides in elements, that a kernel loads and stores in blocks of `block_shape`.

    Outside `shape`, loads give zero (NaN with `padding="nan"`) and stores do nothing.
    """

    def __init__(
        self,
        base: object,
        shape: Sequence[int],
        strides: Sequence[int],
        block_shape: Sequence[int],
        padding: str = "zero",
    ) -> None:
        if not len(shape) == len(strides) == len(block_shape) > 0:
            raise ValueError(f"shape {shape}, strides {strides} and block_shape {block_shape} need one entry an axis")
        if padding not in ("zero", "nan"):
            raise ValueError(f"padding must be 'zero' or 'nan', not {padding!r}")
        self.base = base
        self.shape = shape
        self.strides = strides
        self.block_shape = block_shape
        self.padding = padding

    @staticmethod
    def from_tensor(tensor: Any, block_shape: Sequence[int], padding: str = "zero") -> TensorDescriptor:
        """Describes all of a PyTorch tensor or a NumPy array."""
        strides = tensor.stride() if hasattr(tensor, "stride") else [step // tensor.itemsize for step in tensor.strides]
        return TensorDescriptor(tensor, tensor.shape, strides, block_shape, padding)
