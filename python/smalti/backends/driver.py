"""What libraries ask about the device. The answers steer no launch: a kernel runs where its arrays are."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any, ClassVar

from .. import _native
from .compiler import GPUTarget


class DriverBase:
    #: Its name as a `GPUTarget`'s back end and as PyTorch's device.
    name: ClassVar[str]

    @classmethod
    def is_active(cls) -> bool:
        raise NotImplementedError

    @property
    def utils(self) -> DriverBase:
        """Where Triton keeps `get_device_properties`."""
        return self

    def get_device_properties(self, device: int | None) -> dict[str, int]:
        raise NotImplementedError

    def get_device_interface(self) -> Any:
        import torch

        return getattr(torch, self.name)

    def get_benchmarker(self) -> Callable[..., Any]:
        from ..testing import do_bench

        return do_bench

    def get_empty_cache_for_benchmark(self) -> Any:
        """A tensor larger than the device's caches, for `clear_cache`."""
        import torch

        return torch.empty(64 << 20, dtype=torch.int32, device=self.name)

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()


class CudaDriver(DriverBase):
    name = "cuda"

    @classmethod
    def is_active(cls) -> bool:
        return _vendor() == "cuda"

    def get_current_device(self) -> int:
        return _native.current_gpu() or 0

    def set_current_device(self, device: int) -> None:
        self.get_device_interface().set_device(device)

    def get_current_stream(self, device: int | None = None) -> int:
        return _native.current_stream(self._ordinal(device))

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return divmod(self.get_device_properties(device)["capability"], 10)

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.get_device_properties(None)["capability"], 32)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", self.get_current_device())

    def get_device_properties(self, device: int | None) -> dict[str, int]:
        return _native.gpu_properties(self._ordinal(device))

    def _ordinal(self, device: int | None) -> int:
        return self.get_current_device() if device is None else device


class HIPDriver(CudaDriver):
    """PyTorch calls AMD's devices "cuda" too."""

    @classmethod
    def is_active(cls) -> bool:
        return _vendor() == "hip"

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("hip", _native.gpu_processor(self.get_current_device()), 64)


def _vendor() -> str | None:
    # PyTorch can tell without starting the driver, which a forked process must not do.
    if torch := sys.modules.get("torch"):
        return ("hip" if torch.version.hip else "cuda") if torch.cuda.is_available() else None
    return ("hip" if _native.gpu_processor(0).startswith("gfx") else "cuda") if _native.gpu_count() else None


class CPUDriver(DriverBase):
    """For all the targets that run on host arrays."""

    name = "cpu"

    @classmethod
    def is_active(cls) -> bool:
        # Libraries take it as a broken installation if two drivers are active. This one can still be chosen.
        return not CudaDriver.is_active() and not HIPDriver.is_active()

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: int) -> None:
        """There is one."""

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return 0, 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cpu", os.uname().machine, 32)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_device_properties(self, device: int | None) -> dict[str, int]:
        """The limits are Hopper's, so that libraries choose their usual tiles."""
        limits = {"max_shared_mem": 227 << 10, "max_num_regs": 1 << 16, "warpSize": 32}
        unknown = dict.fromkeys(("sm_clock_rate", "mem_clock_rate", "mem_bus_width"), 0)
        return {"multiprocessor_count": _native.host_processors(), **limits, **unknown}
