"""A compiler for Triton kernels, for Hopper GPUs and for CPUs."""

from . import language, testing, tools
from ._device import DeviceArray, to_device
from ._native import CompiledKernel, __version__
from .errors import CompilationError, DeviceError, KernelFault, OutOfResources, SmaltiError, ToolchainError, TritonError
from .runtime.autotuner import Config, autotune, heuristics
from .runtime.jit import JITFunction, KernelInterface, constexpr_function, jit

__all__ = [
    "CompilationError",
    "CompiledKernel",
    "Config",
    "DeviceArray",
    "DeviceError",
    "JITFunction",
    "KernelFault",
    "KernelInterface",
    "OutOfResources",
    "SmaltiError",
    "ToolchainError",
    "TritonError",
    "__version__",
    "autotune",
    "cdiv",
    "constexpr_function",
    "heuristics",
    "jit",
    "language",
    "next_power_of_2",
    "set_allocator",
    "testing",
    "to_device",
    "tools",
]


def cdiv(x: int, y: int) -> int:
    """`x / y`, rounded up."""
    return (x + y - 1) // y


def next_power_of_2(n: int) -> int:
    """The smallest power of two that is at least `n`; 0 for 0."""
    return 1 << int(n - 1).bit_length() if n > 0 else 0


def set_allocator(allocator: object) -> None:
    """Triton needs scratch memory for descriptors made in a kernel. smalti needs none, and never calls `allocator`."""
