"""The back ends, under the names that PyTorch looks for."""

from typing import NamedTuple

from .compiler import BaseBackend, CPUBackend, CUDABackend
from .driver import CPUDriver, CudaDriver, DriverBase

__all__ = ["Backend", "BaseBackend", "DriverBase", "backends"]


class Backend(NamedTuple):
    compiler: type[BaseBackend]
    driver: type[DriverBase]


backends = {"nvidia": Backend(CUDABackend, CudaDriver), "cpu": Backend(CPUBackend, CPUDriver)}
