"""How long a call takes."""

import statistics
import time
from collections.abc import Callable

import torch


def microseconds(run: Callable[[], object], device: str) -> float:
    """The median of five samples, after the first call.

    On a GPU a sample replays a CUDA graph of about 2 ms, so the host's time does not count.
    """
    run()
    if device == "cpu":
        first = _by_the_clock(run)
        return first if first > 5e5 else statistics.median(_by_the_clock(run) for _ in range(5))
    sample = _from_a_graph(run, 1, device)
    if (calls := min(int(2000 / sample()), 100)) > 1:
        sample = _from_a_graph(run, calls, device)
    return statistics.median(sample() for _ in range(5))


def _by_the_clock(run: Callable[[], object]) -> float:
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < 0.02 or not calls:
        run()
        calls += 1
    return elapsed * 1e6 / calls


def _from_a_graph(run: Callable[[], object], calls: int, device: str) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):  # type: ignore[no-untyped-call]
        for _ in range(calls):
            run()

    def sample() -> float:
        start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
        time.sleep(0.005)  # The power limiter recovers.
        with torch.cuda.device(device):
            graph.replay()  # It keeps the GPU busy while the timed one is submitted.
            start.record()
            graph.replay()
            end.record()
        end.synchronize()
        return max(float(start.elapsed_time(end)), 1e-3) * 1e3 / calls

    return sample
