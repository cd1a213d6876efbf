"""A compiler for Triton kernels, for Hopper GPUs and for CPUs."""

import importlib
import os
from typing import TYPE_CHECKING

from . import _C as _C
from . import backends, compiler, knobs, language, runtime, testing, tools
from ._device import DeviceArray, to_device
from ._native import __version__
from .compiler import CompiledKernel, compile
from .errors import (
    CompilationError,
    DeviceError,
    InterpreterError,
    KernelFault,
    ModelError,
    OutOfResources,
    SmaltiError,
    ToolchainError,
    TritonError,
)
from .language.core import must_use_result
from .runtime._async_compile import AsyncCompileMode, FutureKernel
from .runtime.autotuner import Config, autotune, heuristics
from .runtime.jit import JITFunction, KernelInterface, MockTensor, TensorWrapper, constexpr_function, jit, reinterpret

if TYPE_CHECKING:
    from ._engine import Engine as Engine

__all__ = [
    "AsyncCompileMode",
    "CompilationError",
    "CompiledKernel",
    "Config",
    "DeviceArray",
    "DeviceError",
    "FutureKernel",
    "InterpreterError",
    "JITFunction",
    "KernelFault",
    "KernelInterface",
    "MockTensor",
    "ModelError",
    "OutOfResources",
    "SmaltiError",
    "TensorWrapper",
    "ToolchainError",
    "TritonError",
    "__version__",
    "autotune",
    "backends",
    "cdiv",
    "compile",
    "compiler",
    "constexpr_function",
    "heuristics",
    "jit",
    "knobs",
    "language",
    "must_use_result",
    "next_power_of_2",
    "reinterpret",
    "runtime",
    "set_allocator",
    "testing",
    "to_device",
    "tools",
]


def __getattr__(name: str) -> object:
    """These import PyTorch, ONNX or NumPy, which are slow and may be absent, so they wait for their first use."""
    if name == "Engine":
        return importlib.import_module(f"{__name__}._engine").Engine
    if name in ("deep_gemm", "onnx_backend", "ops"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def cdiv(x: int, y: int) -> int:
    """`x / y`, rounded up."""
    return (x + y - 1) // y


def next_power_of_2(n: int) -> int:
    """The smallest power of two that is at least `n`; 0 for 0."""
    return 1 << int(n - 1).bit_length() if n > 0 else 0


def set_allocator(allocator: object) -> None:
    """Triton needs scratch memory for descriptors made in a kernel. smalti needs none, and never calls `allocator`."""


if _order := os.environ.get("SMALTI_OBSERVER"):
    importlib.import_module(f"{__name__}._inspect").observe_as_told(_order)
