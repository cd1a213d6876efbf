"""Objects that are passed in the place of arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any


class MockTensor:
    """An aligned array of `dtype` that overlaps no other, for `kernel.warmup` to compile for."""

    def __init__(self, dtype: object, shape: Sequence[int] | None = None) -> None:
        self.dtype = dtype
        self.shape = [1] if shape is None else shape

    @staticmethod
    def wrap_dtype(arg: object) -> object:
        """Among the arguments of `warmup`, a PyTorch dtype stands for a tensor."""
        return MockTensor(arg) if (type(arg).__module__, type(arg).__name__) == ("torch", "dtype") else arg

    def stride(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @staticmethod
    def data_ptr() -> int:
        return 0

    @staticmethod
    def ptr_range() -> int:
        return 0


class TensorWrapper:
    """The memory of `base`, which a kernel sees as elements of `dtype`."""

    def __init__(self, base: Any, dtype: object) -> None:
        self.base = base
        self.dtype = dtype

    def __getattr__(self, name: str) -> Any:
        if name not in ("data", "device", "shape", "data_ptr", "stride", "element_size"):
            raise AttributeError(f"a TensorWrapper has no `{name}`; its tensor is `base`")
        return getattr(self.base, name)

    def cpu(self) -> TensorWrapper:
        return self.to("cpu")

    def to(self, device: object) -> TensorWrapper:
        return TensorWrapper(self.base.to(device), self.dtype)

    def clone(self) -> TensorWrapper:
        return TensorWrapper(self.base.clone(), self.dtype)

    def new_empty(self, sizes: Sequence[int]) -> TensorWrapper:
        return TensorWrapper(self.base.new_empty(sizes), self.dtype)

    def copy_(self, other: TensorWrapper) -> None:
        self.base.copy_(other.base)

    def zero_(self) -> None:
        self.base.zero_()

    def __str__(self) -> str:
        return f"TensorWrapper[{self.dtype}]({self.base})"


def reinterpret(tensor: Any, dtype: object) -> Any:
    """`tensor`, for a kernel to see as elements of `dtype`, which its own library need not have."""
    base = tensor.base if isinstance(tensor, TensorWrapper) else tensor
    if not (hasattr(base, "data_ptr") or hasattr(base, "__dlpack__")):
        raise TypeError(f"only an array can be reinterpreted, not a {type(base).__name__}")
    return base if base is not tensor and base.dtype == dtype else TensorWrapper(base, dtype)
