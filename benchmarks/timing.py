"""Times contenders side by side, and only those whose result is right."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Operands = Sequence[torch.Tensor]
Contender = Callable[[Operands], Any]
Timer = Callable[[], float]


def graph_timer(call: Contender, sets: Sequence[Operands]) -> Timer:
    """Replays a CUDA graph of about 4 ms that goes round the sets, so that neither the host nor L2 is measured."""

    def capture(calls: int) -> Timer:
        graph, begin, end = torch.cuda.CUDAGraph(), torch.cuda.Event(True), torch.cuda.Event(True)
        with torch.cuda.graph(graph):
            for number in range(calls):
                call(sets[number % len(sets)])

        def microseconds() -> float:
            torch.cuda.synchronize()
            time.sleep(0.02)  # lets the power limiter recover from the last contender
            begin.record()
            graph.replay()
            end.record()
            end.synchronize()
            return begin.elapsed_time(end) * 1e3 / calls

        microseconds()
        return microseconds

    return capture(max(len(sets), min(256, int(4000 / capture(len(sets))()))))


def loop_timer(call: Contender, sets: Sequence[Operands]) -> Timer:
    def microseconds() -> float:
        time.sleep(0.05)  # lets the last contender's threads stop spinning
        call(sets[0])
        begin, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - begin) < 0.05:
            call(sets[0])
            calls += 1
        return elapsed * 1e6 / calls

    return microseconds


def best_times(
    contenders: Mapping[str, Sequence[Contender]], sets: Sequence[Operands], want: torch.Tensor, tolerance: float
) -> dict[str, float]:
    """For each name, the median microseconds of its best configuration.

    A contender returns its result, or leaves it in the last operand.
    """
    timers = []
    for name, configurations in contenders.items():
        for call in configurations:
            sets[0][-1].fill_(float("nan"))
            try:
                returned = call(sets[0])
            except Exception as error:
                if type(error).__name__ != "OutOfResources":
                    raise
                continue
            got = returned if isinstance(returned, torch.Tensor) else sets[0][-1]
            if not (got.float() - want).norm() <= tolerance * want.float().norm():
                raise SystemExit(f"{name} gave a wrong result")
            timers.append((name, (graph_timer if want.is_cuda else loop_timer)(call, sets)))
    rounds = [[timer() for _, timer in timers] for _ in range(5)]
    medians = [(name, statistics.median(times)) for (name, _), *times in zip(timers, *rounds, strict=True)]
    return {name: min(median for who, median in medians if who == name) for name, _ in medians}
