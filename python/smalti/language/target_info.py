"""Questions about the active driver's device, which a kernel may ask at compile time."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def current_target() -> Any:
    from ..runtime import driver

    return driver.active.get_current_target()


def is_cuda() -> bool:
    return bool(current_target().backend == "cuda")


def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    return is_cuda() and bool(current_target().arch >= 10 * major + minor)


def is_hip() -> bool:
    return bool(current_target().backend == "hip")


def is_hip_cdna3() -> bool:
    return bool(current_target().arch == "gfx942")


def is_hip_cdna4() -> bool:
    return bool(current_target().arch == "gfx950")
