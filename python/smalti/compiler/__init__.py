"""Compiling ahead of a launch, under Triton's names."""

from ..errors import CompilationError
from .compiler import ASTSource, CompiledKernel, LazyDict, compile, make_backend

__all__ = ["ASTSource", "CompilationError", "CompiledKernel", "LazyDict", "compile", "make_backend"]
