"""Where Triton keeps `CompiledKernel`."""

from .._native import CompiledKernel

__all__ = ["CompiledKernel"]
