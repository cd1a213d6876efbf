"""The most that a GPU can do. Inductor estimates its kernels' times from these."""

from __future__ import annotations

from collections.abc import Iterable

from .. import _native
from .._utils import canonicalize_dtype


def _properties(device: int | None) -> dict[str, int]:
    return _native.gpu_properties((_native.current_gpu() or 0) if device is None else device)


def get_dram_gbps(device: int | None = None) -> float:
    gpu = _properties(device)
    # Two transfers a cycle, and the clock is in kHz.
    return 2 * gpu["mem_clock_rate"] * gpu["mem_bus_width"] / 8e6


def _tflops(operations: dict[str, int], dtype: object, kilohertz: float, device: int | None) -> float:
    """`operations` are those of a quarter of a multiprocessor in a cycle."""
    if (count := operations.get(canonicalize_dtype(dtype))) is None:
        raise ValueError(f"no peak is known for {dtype}")
    return 4 * _properties(device)["multiprocessor_count"] * count * kilohertz * 1e-9


def get_max_tensorcore_tflops(dtype: object, clock_rate: float, device: int | None = None) -> float:
    """Triton's estimate, which takes every card for an Ampere. `clock_rate` is in kHz."""
    widths = {"fp32 i32": 256, "fp16 bf16 i16": 512, "i8 fp8e4nv fp8e4b15 fp8e5": 1024}
    return _tflops(
        {name: count for names, count in widths.items() for name in names.split()}, dtype, clock_rate, device
    )


def get_max_simd_tflops(dtype: object, clock_rate: float, device: int | None = None) -> float:
    """The same without tensor cores."""
    return _tflops({"fp32": 32, "fp16": 64, "bf16": 64}, dtype, clock_rate, device)


def nvsmi(attrs: Iterable[str]) -> list[int]:
    """Asks nvidia-smi for numbers of the first GPU, such as "clocks.max.sm"."""
    import subprocess

    command = ["nvidia-smi", "--id=0", f"--query-gpu={','.join(attrs)}", "--format=csv,noheader,nounits"]
    return [int(number) for number in subprocess.check_output(command, text=True).split(",")]
