"""Where Triton keeps the errors of launching."""

from ..errors import OutOfResources

__all__ = ["OutOfResources"]
