"""`driver.active` describes the GPU if there is one, and otherwise the CPU."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from ..backends import DriverBase, backends


class DriverConfig:
    _chosen: DriverBase | None = None

    @cached_property
    def default(self) -> DriverBase:
        return next(backend.driver for backend in backends.values() if backend.driver.is_active())()

    @property
    def active(self) -> Any:
        return self._chosen or self.default

    def set_active(self, driver: DriverBase) -> None:
        self._chosen = driver

    def reset_active(self) -> None:
        self._chosen = None


driver = DriverConfig()
