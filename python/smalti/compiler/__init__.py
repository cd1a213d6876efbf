"""Triton's names for the results of compiling. PyTorch imports them whenever there is a `triton`."""

from ..errors import CompilationError
from .compiler import CompiledKernel

__all__ = ["CompilationError", "CompiledKernel"]
