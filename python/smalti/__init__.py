"""A compiler for Triton kernels, for Hopper GPUs and for CPUs."""

from .runtime.jit import JITFunction, jit

__all__ = ["JITFunction", "cdiv", "jit", "next_power_of_2"]


def cdiv(x: int, y: int) -> int:
    """`x / y`, rounded up."""
    return (x + y - 1) // y


def next_power_of_2(n: int) -> int:
    """The smallest power of two that is at least `n`; 0 for 0."""
    return 1 << (n - 1).bit_length() if n > 0 else 0
