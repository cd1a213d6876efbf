"""The back ends, under the names that PyTorch looks for."""

from typing import NamedTuple

from .compiler import BaseBackend, CPUBackend, CUDABackend, HIPBackend
from .driver import CPUDriver, CudaDriver, DriverBase, HIPDriver

__all__ = ["Backend", "BaseBackend", "DriverBase", "backends"]


class Backend(NamedTuple):
    compiler: type[BaseBackend]
    driver: type[DriverBase]


backends = {
    "nvidia": Backend(CUDABackend, CudaDriver),
    "amd": Backend(HIPBackend, HIPDriver),
    "cpu": Backend(CPUBackend, CPUDriver),
}
