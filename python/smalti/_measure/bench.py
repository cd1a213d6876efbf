"""Times an operator beside PyTorch's and beside its naive formula, over a sweep of sizes.

`smalti bench gemm --help` describes the benchmark of the FP8 GEMMs, and `smalti bench serve --help` that of a
language model's server.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..runtime._progress import Progress
from . import cases, check, timing

CONTENDERS = "smalti", "PyTorch", "naive"
#: A contender that took longer is left out of the larger sizes.
PATIENCE_MICROSECONDS = 1e6

Times = dict[str, float | None]


def _has_room(case: cases.Case, dtype: torch.dtype, device: str) -> bool:
    """With its gradients, the naive formula holds several temporaries."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = min(memory // 4, 4 << 30) if device == "cpu" else torch.cuda.mem_get_info(device)[0]
    return 8 * case.naive_elements * dtype.itemsize < room


def _measure(case: cases.Case, dtype: str, device: str, backward: bool, wanted: set[str]) -> Times:
    inputs = case.inputs(cases.DTYPES[dtype], device)
    result = case.ours(*inputs)
    gradient = torch.randn_like(result) if backward else None
    times: Times = dict.fromkeys(CONTENDERS)
    if not _has_room(case, cases.DTYPES[dtype], device):
        wanted = wanted - {"naive"}
    for who, function in zip(CONTENDERS, (case.ours, case.peer, case.naive), strict=True):
        if who not in wanted:
            continue
        run = functools.partial(cases.results, function, inputs, gradient)
        try:
            # Both sides round, so this only guards against timing two different things.
            if who == "PyTorch" and not (off := check.error(result, run()[0].double())) < 0.05:
                raise ValueError(f"smalti and PyTorch differ by {off:.2g}: try smalti check with these settings")
            times[who] = timing.microseconds(run, device)
        except (torch.OutOfMemoryError, NotImplementedError):
            if who == "smalti":
                raise
    return times


def _sweep(options: argparse.Namespace, device: str, dtype: str) -> Iterator[tuple[int, Times]]:
    operator, wanted = cases.OPERATORS[options.operator], set(CONTENDERS)
    sizes = sorted(options.sizes or (operator.least << step for step in range(5 if device == "cpu" else 7)))
    with Progress(f"{options.operator} on {device}") as progress:
        for size in progress.through("size", sizes):
            case = operator.case(**operator.settings(options.settings) | dict.fromkeys(operator.swept, size))
            times = _measure(case, dtype, device, options.backward, wanted)
            wanted -= {who for who in CONTENDERS[1:] if (times[who] or 0) > PATIENCE_MICROSECONDS}
            progress.clear()
            yield size, times


def _row(size: int, times: Times) -> str:
    cells = [f"{'-':>12}" if time is None else f"{time:12.1f}" for time in times.values()]
    ours, *peers = times.values()
    ratios = [f"{time / ours:11.2f}x" if ours and time else f"{'-':>12}" for time in peers]
    return f"{size:>10}{''.join(cells + ratios)}"


def _plot(report: dict[str, Any], path: pathlib.Path) -> None:
    figure = importlib.import_module("matplotlib.figure").Figure(
        (5.5 * len(report["devices"]), 4.4), layout="constrained"
    )
    figure.suptitle(f"{report['operator']}{' with gradients' * report['backward']}\n{report['settings']}", fontsize=10)
    for axes, run in zip(figure.subplots(1, len(report["devices"]), squeeze=False)[0], report["devices"], strict=True):
        for who, marker in zip(CONTENDERS, "os^", strict=True):
            points = [(row["size"], row["microseconds"][who] / 1e3) for row in run["rows"] if row["microseconds"][who]]
            axes.loglog([size for size, _ in points], [time for _, time in points], marker=marker, label=who)
        sizes = [row["size"] for row in run["rows"]]
        axes.set_xticks(sizes, map(str, sizes))
        axes.set_xticks([], minor=True)
        axes.set(title=f"{run['name']}, {run['dtype']}", xlabel=" = ".join(report["swept"]), ylabel="milliseconds")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)


def _sizes(text: str) -> list[int]:
    if not all(size.isdecimal() and int(size) for size in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text} is not a list of positive sizes, such as 128,256")
    return [int(size) for size in text.split(",")]


def main(arguments: Sequence[str]) -> int:
    parser = cases.parser("bench", __doc__)
    parser.add_argument("--sizes", type=_sizes, help="such as 128,256,512")
    parser.add_argument("--json", type=pathlib.Path, metavar="FILE", help="default: bench-OP.json")
    parser.add_argument("--plot", nargs="?", const="", metavar="FILE", help="draw the curves (default: bench-OP.png)")
    options = parser.parse_intermixed_args(arguments)
    operator = cases.OPERATORS[options.operator]
    fixed = {name: value for name, value in operator.settings(options.settings).items() if name not in operator.swept}
    if any(word.partition("=")[0] in operator.swept for word in options.settings):
        parser.error(f"--sizes sets {' and '.join(operator.swept)}")
    if options.plot is not None and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib")
    table, picture = (
        options.json or pathlib.Path(f"bench-{options.operator}.json"),
        options.plot or f"bench-{options.operator}.png",
    )
    for path in (table, pathlib.Path(picture)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")

    report = {"operator": options.operator, "settings": cases.spell(fixed), "swept": operator.swept}
    report |= {"backward": options.backward, "devices": []}
    for device, name in cases.devices(options.device).items():
        dtype, rows = options.dtype or ("float32" if device == "cpu" else operator.gpu_dtype), []
        print(f"{options.operator} {report['settings']}, {dtype}, on {device} ({name}); times in microseconds")
        print(f"{'size':>10}" + "".join(f"{it:>12}" for it in (*CONTENDERS, "vs PyTorch", "vs naive")), flush=True)
        for size, times in _sweep(options, device, dtype):
            print(_row(size, times), flush=True)
            rows.append({"size": size, "microseconds": times})
        report["devices"].append({"device": device, "name": name, "dtype": dtype, "rows": rows})
    table.write_text(json.dumps(report, indent=1) + "\n")
    print(f"wrote {table}")
    if options.plot is not None:
        _plot(report, pathlib.Path(picture))
        print(f"wrote {picture}")
    return 0
