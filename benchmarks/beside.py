"""Runs a benchmark's cases in two processes, under Triton and under smalti, and compares them."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

#: By case: its milliseconds, and the seconds that its first run took. A case that fails has the reason instead.
Figures = dict[str, tuple[float, float] | str]
_REPORT = "BENCHMARK_REPORT"


def milliseconds(work: Callable[[], object], device: str) -> float:
    """The median of five rounds of about 100 ms. The host's share counts wherever the GPU has to wait for it."""

    def round_of(calls: int) -> float:
        getattr(torch, device).synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        getattr(torch, device).synchronize()
        return (time.perf_counter() - began) * 1e3 / calls

    round_of(2)
    calls = max(int(100 / round_of(2)), 1)
    return statistics.median(round_of(calls) for _ in range(5))


def compare(names: list[str], measure: Callable[[str], tuple[float, float]], device: str) -> None:
    """Starts this script again for each compiler, with empty caches. There it calls `measure` for each name."""
    if report := os.environ.get(_REPORT):
        figures: Figures = {}
        for name in names:
            try:
                figures[name] = measure(name)
            except Exception as error:
                figures[name] = f"{type(error).__name__}: {error}"[:300]
        with open(report, "w") as file:
            json.dump(figures, file)
        return
    ours = _figures("-m", "smalti", "run")
    theirs = _figures() if device == "cuda" else dict.fromkeys(names, "it needs a GPU")
    ratios = []
    for name in names:
        sides = {"smalti": ours[name], "Triton": theirs[name]}
        cells = [
            f"{who}: {it}" if isinstance(it, str) else f"{who} {it[0]:8.3f} ms (first run {it[1]:5.1f} s)"
            for who, it in sides.items()
        ]
        if not any(isinstance(it, str) for it in sides.values()):
            ratios.append(theirs[name][0] / ours[name][0])
            cells.append(f"{ratios[-1]:.2f}x")
        print(f"{name:28}", *cells, sep="  ")
    if ratios:
        mean, least = statistics.geometric_mean(ratios), min(ratios)
        print(f"Triton's time over smalti's, {len(ratios)} of {len(names)}: mean {mean:.2f}, least {least:.2f}")


def _figures(*launcher: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        places = (_REPORT, "SMALTI_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
        variables = {name: os.path.join(folder, name) for name in places}
        subprocess.run([sys.executable, *launcher, *sys.argv], env=os.environ | variables, check=True)
        with open(variables[_REPORT]) as file:
            return json.load(file)
