"""Timing, reports and comparisons, under Triton's names."""

from __future__ import annotations

from typing import Any

from ._peaks import get_dram_gbps, get_max_simd_tflops, get_max_tensorcore_tflops, nvsmi
from ._report import Benchmark, Mark, perf_report
from ._timing import do_bench, do_bench_cudagraph

__all__ = [
    "Benchmark",
    "Mark",
    "assert_close",
    "do_bench",
    "do_bench_cudagraph",
    "get_dram_gbps",
    "get_max_simd_tflops",
    "get_max_tensorcore_tflops",
    "nvsmi",
    "perf_report",
]


def assert_close(x: Any, y: Any, atol: Any = None, rtol: Any = None, err_msg: str = "") -> None:
    """Asserts that `|x - y| <= atol + rtol * |y|`, with NaN equal to NaN.

    The tolerances are 0.01 and 0 unless given, and either may be a function of `x`'s dtype.
    """
    import numpy

    def array(value: Any) -> Any:
        if hasattr(value, "detach"):
            # NumPy lacks PyTorch's narrow floats.
            value = value.detach().cpu()
            return (value.double() if value.is_floating_point() else value).numpy()
        return numpy.asarray(value)

    dtype = x.dtype if hasattr(x, "dtype") else array(x).dtype
    absolute, relative = (given(dtype) if callable(given) else given for given in (atol, rtol))
    absolute = 1e-2 if absolute is None else absolute
    numpy.testing.assert_allclose(array(x), array(y), rtol=relative or 0, atol=absolute, err_msg=err_msg)
