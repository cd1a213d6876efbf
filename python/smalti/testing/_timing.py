"""Timing a function."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _native

Call = Callable[[], object]

# Several times the L2 cache of any supported GPU.
_FLUSH_BYTES = 256 << 20
_MOST_RUNS = 10_000
_REPLAYS = 10
_SUMMARIES: dict[str, Callable[[list[float]], float | list[float]]] = {
    "min": min,
    "max": max,
    "mean": lambda times: sum(times) / len(times),
    "median": lambda times: _quantiles(times, [0.5])[0],
    "all": list,
}


def do_bench(
    fn: Call,
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> float | list[float]:
    """The milliseconds that `fn` takes, after about `warmup` ms of runs and over about `rep` ms of them.

    The result is the `quantiles`, if there are any, and otherwise the "min", "max", "mean", "median" or "all" of the
    times. The tensors of `grad_to_none` lose their gradients before each run.
    """
    summarize = _summary(quantiles, return_mode)
    return summarize(_measure(fn, _dropping_gradients(grad_to_none), warmup, rep))


def do_bench_cudagraph(
    fn: Call,
    rep: float = 20,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> float | list[float]:
    """Like `do_bench`, but it replays a CUDA graph of about `rep` ms of calls, so that launching costs nothing.

    Without a GPU there is nothing to capture, and it is `do_bench`.
    """
    summarize, prepare = _summary(quantiles, return_mode), _dropping_gradients(grad_to_none)
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_available()):
        return summarize(_measure(fn, prepare, 0, rep))

    def calls(count: int) -> None:
        for _ in range(count):
            prepare()
            fn()

    def timed(work: Call) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    # The inputs may still be in the making on the caller's stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        calls(1)
        count = min(max(int(rep / max(timed(lambda: calls(5)) / 5, 1e-3)), 1), _MOST_RUNS)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            calls(count)
        return summarize([timed(graph.replay) / count for _ in range(_REPLAYS)])


def _summary(quantiles: Sequence[float] | None, return_mode: str) -> Callable[[list[float]], float | list[float]]:
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode must be one of {', '.join(_SUMMARIES)}, not {return_mode!r}")
    if quantiles is None:
        return _SUMMARIES[return_mode]
    if not all(0 <= quantile <= 1 for quantile in quantiles):
        raise ValueError(f"quantiles must be from 0 to 1, not {quantiles}")
    return lambda times: _quantiles(times, quantiles)[0] if len(quantiles) == 1 else _quantiles(times, quantiles)


def _dropping_gradients(grad_to_none: Iterable[Any] | None) -> Call:
    tensors = list(grad_to_none or ())

    def drop() -> None:
        for tensor in tensors:
            tensor.grad = None

    return drop


def _quantiles(times: list[float], quantiles: Sequence[float]) -> list[float]:
    ordered = [*sorted(times), max(times)]
    places = (divmod(quantile * (len(times) - 1), 1) for quantile in quantiles)
    return [ordered[int(below)] * (1 - part) + ordered[int(below) + 1] * part for below, part in places]


def _torch_on_gpu() -> Any:
    """PyTorch, if the program uses its CUDA side."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def _measure(fn: Call, prepare: Call, warmup: float, rep: float, gpu: int | None = None) -> list[float]:
    """The milliseconds of each run of `fn`. Each follows a call of `prepare`, which is not timed."""
    prepare()
    fn()
    torch = _torch_on_gpu()

    def runs(count: int) -> list[float]:
        return _by_events(torch, gpu, fn, prepare, count) if torch else _by_clock(fn, prepare, count)

    # The first round may allocate, and so says little of the next.
    runs(1)
    began = time.perf_counter()
    runs(2)
    each = max((time.perf_counter() - began) * 500, 1e-3)
    runs(min(int(warmup / each), _MOST_RUNS))
    return runs(min(max(int(rep / each), 1), _MOST_RUNS))


def _by_clock(fn: Call, prepare: Call, count: int) -> list[float]:
    times = []
    for _ in range(count):
        prepare()
        _native.synchronize()
        began = time.perf_counter()
        fn()
        _native.synchronize()
        times.append((time.perf_counter() - began) * 1e3)
    return times


def _by_events(torch: Any, gpu: int | None, fn: Call, prepare: Call, count: int) -> list[float]:
    with torch.cuda.device(gpu):
        flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in spans:
            prepare()
            # This also keeps the GPU busy while the host launches, so that the launch's own cost is not timed.
            flush.zero_()
            start.record()
            fn()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in spans]
