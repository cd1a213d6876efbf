"""The name under which PyTorch asks which compiler made its cached kernels."""

from .._native import __version__


def triton_key() -> str:
    return f"smalti-{__version__}"
