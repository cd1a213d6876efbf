"""`TRITON_INTERPRET` changes nothing: kernels run on the CPU as they are, and `SMALTI_TARGET=interp` checks them."""

from .jit import JITFunction


class InterpretedFunction(JITFunction):
    """Libraries test for this class. `jit` never makes one."""
