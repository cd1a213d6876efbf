"""A device's roofline, measured with small tile programs that are timed just as the user's are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import smalti
import smalti.language as tl

from .. import _native
from ..errors import SmaltiError
from . import probes
from .facts import Kernel

#: Makes the one launch that its argument would on copies, and gives its least seconds.
Timer = Callable[[Callable[[], object]], float]

_TYPES = {"f16": tl.float16, "bf16": tl.bfloat16, "i8": tl.int8, "f64": tl.float64, "f32": tl.float32}


class Roof(NamedTuple):
    #: Each for a second.
    bytes: float
    flops: float
    #: What `flops` is of.
    arithmetic: str

    def share(self, kernel: Kernel, seconds: float) -> tuple[float, str]:
        """The part of the roofline that the kernel reaches, and the side that bounds it."""
        least, side = max((kernel.moved_bytes / self.bytes, "memory"), (kernel.flops / self.flops, "arithmetic"))
        return least / seconds, side


class Roofline:
    """Measures each limit of one device when it is first needed."""

    def __init__(self, device: str, timer: Timer) -> None:
        self.device, self.timer, self.is_gpu = device, timer, device != "cpu"
        self.known: dict[str | None, float] = {}
        gpu = int(device.partition(":")[2] or 0)
        self.name = _native.gpu_identity(gpu).partition(",")[0] if self.is_gpu else "the CPU"

    def roof(self, kernel: Kernel) -> Roof:
        element = kernel.arithmetic
        # A CPU has one unit for all floats, and its dots come nearest to that unit's limit.
        if not self.is_gpu and element != "f64":
            element = "f32"
        if "memory" not in self.known:
            self.known["memory"] = self._bandwidth()
        if element not in self.known:
            self.known[element] = self._dots(element) if element else self._multiply_adds()
        return Roof(self.known["memory"], self.known[element], f"{element} dots" if element else "f32 multiply-adds")

    def _memory(self, size: int) -> Any:
        import numpy

        # Not zeros, which a system may map to one page.
        return smalti.to_device(numpy.full(size, 0x3C, numpy.uint8), self.device)

    def _bandwidth(self) -> float:
        """The better of reading alone and of copying."""
        size, block = (512 << 20, 4096) if self.is_gpu else (128 << 20, 1024)
        source, grid = self._memory(size), (size // 4 // block // probes.TRIPS,)
        sums, copy = self._memory(4 * grid[0]), self._memory(size // 2)
        reading = self.timer(lambda: probes.read[grid](source, sums, block, probes.TRIPS, num_warps=8))
        copying = self.timer(lambda: probes.copy[(size // 8 // block,)](source, copy, block, num_warps=8))
        return size / min(reading, copying)

    def _multiply_adds(self) -> float:
        programs, block, trips = 8192, 2048, 256
        out = self._memory(4 * programs * block)
        seconds = self.timer(lambda: probes.multiply_add[(programs,)](out, 0.999, trips, block))
        return 2 * 8 * programs * block * trips / seconds

    def _dots(self, element: str) -> float:
        kind = _TYPES.get(element, tl.float32 if element == "tf32" else tl.float8e4nv)
        width, precision = kind.primitive_bitwidth // 8, "tf32" if element == "tf32" else "ieee"
        if not self.is_gpu:
            size, tiles = 1024 if _native.host_processors() <= 8 else 2048, [(128, 128, 64), (128, 64, 128)]
        elif element in ("f32", "f64"):
            size, tiles = 4096, [(128, 128, 16), (64, 64, 16)]
        else:
            size, tiles = 8192, [(128, 256, 128 // width), (128, 128, 128 // width)]
        # Rows a power of two apart would share few sets of a CPU's cache.
        pitch = size if self.is_gpu else size + 16
        a, b, c = (self._memory(size * pitch * each) for each in (width, width, 2))

        def seconds(rows: int, columns: int, depth: int) -> float:
            launch, constants = (
                probes.matmul[(size // rows * size // columns,)],
                (rows, columns, depth, kind, precision),
            )
            return self.timer(lambda: launch(a, b, c, size, pitch, *constants, self.is_gpu, num_warps=8))

        times = [seconds(*tiles[1])]
        # The larger tile may not fit a small card.
        with contextlib.suppress(SmaltiError):
            times.append(seconds(*tiles[0]))
        return 2 * size**3 / min(times)
