"""What one block of a kernel takes of an NVIDIA multiprocessor."""

from __future__ import annotations

import functools
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

_REGISTERS = 65536
_PTXAS_SECONDS = 120


class Registers(NamedTuple):
    #: For each thread, as are the spilled bytes.
    used: int
    spilled_bytes: int
    origin: str


class Occupancy(NamedTuple):
    blocks: int
    warps: int
    most_warps: int
    limit: str


@dataclass
class Block:
    multiprocessors: int
    chip_shared_bytes: int
    threads: int
    #: Those that compute, and are not the producer's.
    warps: int
    shared_bytes: int
    #: In the hardware's grid.
    blocks: int
    ptx: str
    live_registers: int
    loaded: tuple[int, int] | None

    @classmethod
    def of(cls, made: dict[str, Any]) -> Block:
        rest = (made[name] for name in ("blocks", "ptx", "live_registers", "loaded"))
        return cls(*made["chip"], *made["block"], *rest)

    @cached_property
    def registers(self) -> Registers:
        if self.loaded:
            # `printf` takes its arguments on the stack, which the driver does not tell from spills.
            return Registers(self.loaded[0], 0 if "vprintf" in self.ptx else self.loaded[1], "the driver")
        return _assemble(self.ptx) or self._estimate()

    def _estimate(self) -> Registers:
        def stated(directive: str, default: int) -> int:
            return int(found[1]) if (found := re.search(rf"{directive} (\d+)", self.ptx)) else default

        at_start = min(_REGISTERS // self.threads // stated(r"\.minnctapersm", 1) // 8 * 8, stated(r"\.maxnreg", 255))
        most = stated(r"setmaxnreg\.inc\S*", at_start)
        used = at_start if most != at_start else min(self.live_registers + 8, at_start)
        return Registers(used, 4 * max(self.live_registers - most, 0), "an estimate, for want of ptxas")

    @property
    def occupancy(self) -> Occupancy:
        # The cards with little shared memory (sm_86, sm_89, sm_120) also hold fewer warps.
        most_warps, most_blocks = (64, 32) if self.chip_shared_bytes > 100 << 10 else (48, 24)
        warps = self.threads // 32
        # Each quarter of a multiprocessor gives a warp its registers, 8 a thread at a time. The system keeps 1 KiB of
        # shared memory for each block.
        warps_by_registers = _REGISTERS // 4 // (32 * _round_up(max(self.registers.used, 1), 8)) * 4
        limits = {
            "warps": most_warps // warps,
            "blocks": most_blocks,
            "shared memory": (self.chip_shared_bytes + 1024) // (_round_up(self.shared_bytes, 128) + 1024),
            "registers": warps_by_registers // warps,
        }
        limit = min(limits, key=limits.__getitem__)
        blocks = max(limits[limit], 1)
        return Occupancy(blocks, blocks * warps, most_warps, limit)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def _ptxas() -> str | None:
    if "SMALTI_PTXAS" in os.environ:
        return shutil.which(os.environ["SMALTI_PTXAS"])
    patterns = "nvidia/cu*/bin/ptxas", "torch/bin/ptxas", "triton/backends/nvidia/bin/ptxas"
    in_wheels = (str(path) for pattern in patterns for root in sys.path for path in pathlib.Path(root).glob(pattern))
    return shutil.which("ptxas") or next(in_wheels, None) or shutil.which("/usr/local/cuda/bin/ptxas")


@functools.cache
def _assemble(ptx: str) -> Registers | None:
    if not (ptxas := _ptxas()) or not (target := re.search(r"\.target (\w+)", ptx)):
        return None
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
        command = [os.path.abspath(ptxas), f"--gpu-name={target[1]}", "--verbose", "kernel.ptx"]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_PTXAS_SECONDS)
        except (OSError, subprocess.TimeoutExpired):
            return None
    log = done.stdout + done.stderr
    used, spills = (
        re.search(r"Used (\d+) registers", log),
        re.search(r"(\d+) bytes stack frame, (\d+) bytes spill", log),
    )
    if not used or not spills:
        return None
    return Registers(int(used[1]), int(spills[1]) if int(spills[2]) else 0, "ptxas")
