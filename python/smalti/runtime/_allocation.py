"""Triton's names for scratch memory. smalti needs none, so it calls no allocator."""

from typing import Protocol

from .. import set_allocator

__all__ = ["Allocator", "Buffer", "NullAllocator", "set_allocator"]


class Buffer(Protocol):
    def data_ptr(self) -> int: ...


class Allocator(Protocol):
    def __call__(self, size: int, alignment: int, stream: int | None) -> Buffer: ...


class NullAllocator:
    """Stands for no allocator, as in `set_allocator(NullAllocator())`."""

    def __call__(self, size: int, alignment: int, stream: int | None) -> Buffer:
        raise RuntimeError("no allocator is set")
