"""Arrays that stay on a device between launches, for programs that have NumPy alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import _native

if TYPE_CHECKING:
    from numpy import dtype
    from numpy.typing import ArrayLike, NDArray


class DeviceArray(_native.DeviceArray):
    """A row-major array on `device`, made by `to_device`. `synchronize()` waits for that device's kernels."""

    shape: tuple[int, ...]
    dtype: dtype[Any]

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, taken when the kernels launched so far have finished."""
        import numpy

        array = numpy.empty(self.shape, self.dtype)
        self._copy_to(array)
        return array

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on {self.device}>"


def to_device(array: ArrayLike, device: str | None = None) -> DeviceArray:
    """Copies `array`, in row-major order, to a target such as "cuda:1" or "cpu".

    The default is the target that `SMALTI_TARGET` names, else the first GPU that can be used, else the CPU.
    """
    import numpy

    host = numpy.asarray(array, order="C")
    copy = DeviceArray(host, device)
    copy.shape, copy.dtype = host.shape, host.dtype
    return copy
