"""Tables and plots of a function's figures over a range of inputs."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any


@dataclass
class Benchmark:
    """One plot. The function gets `x_names` set to each of `x_vals`, `line_arg` set to each of `line_vals`, and `args`.

    An entry of `x_vals` is a value for each name, or one for all. `styles` has a colour and a line style for each line.
    """

    x_names: Sequence[str]
    x_vals: Iterable[Any]
    line_arg: str
    line_vals: Sequence[Any]
    line_names: Sequence[str]
    plot_name: str
    args: Mapping[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Sequence[tuple[str, str]] | None = None


@dataclass
class _Results:
    benchmark: Benchmark
    inputs: list[Sequence[Any]]
    #: By input and then by line: the figure, and its lowest and highest or None.
    figures: list[list[tuple[Any, Any, Any]]]

    def table(self, diff_col: bool) -> tuple[list[str], list[list[Any]]]:
        it = self.benchmark
        columns = [*it.x_names, *(f"{name} ({it.ylabel})" if it.ylabel else name for name in it.line_names)]
        rows = [[*x, *(figure[0] for figure in row)] for x, row in zip(self.inputs, self.figures, strict=True)]
        if diff_col and len(it.line_vals) == 2:
            return [*columns, "Diff"], [[*row, row[-1] - row[-2]] for row in rows]
        return columns, rows

    def plot(self, show: bool, folder: str) -> bool:
        it = self.benchmark
        try:
            pyplot = importlib.import_module("matplotlib.pyplot")
        except ImportError:
            warnings.warn(f"{it.plot_name} is not plotted: matplotlib is not installed", stacklevel=3)
            return False
        figure, axes = pyplot.subplots()
        x = [inputs[0] for inputs in self.inputs]
        for line, name in enumerate(it.line_names):
            middle, low, high = ([row[line][part] for row in self.figures] for part in range(3))
            colour, style = it.styles[line] if it.styles else (None, None)
            (drawn,) = axes.plot(x, middle, label=name, color=colour, linestyle=style)
            if None not in low + high:
                axes.fill_between(x, low, high, alpha=0.15, color=drawn.get_color())
        axes.set(xlabel=it.xlabel or it.x_names[0], ylabel=it.ylabel)
        axes.set(**{name: "log" for name, is_log in (("xscale", it.x_log), ("yscale", it.y_log)) if is_log})
        axes.legend()
        if folder:
            figure.savefig(os.path.join(folder, f"{it.plot_name}.png"))
        if show:
            pyplot.show()
        pyplot.close(figure)
        return True


class Mark:
    """A function under `perf_report`."""

    def __init__(self, fn: Callable[..., Any], benchmarks: Benchmark | Sequence[Benchmark]) -> None:
        self.fn = fn
        self.benchmarks = benchmarks

    def run(
        self,
        show_plots: bool = False,
        print_data: bool = False,
        save_path: str = "",
        return_df: bool = False,
        diff_col: bool = False,
        save_precision: int = 6,
        **kwargs: object,
    ) -> Any:
        """Measures every point. Plots need matplotlib, and `return_df` needs pandas. Other keywords go to the function.

        In the folder `save_path` it leaves a CSV file and a picture for each benchmark, and `results.html`.
        """
        pandas = importlib.import_module("pandas") if return_df else None
        if save_path:
            os.makedirs(save_path, exist_ok=True)
        frames, pictures = [], []
        for benchmark in [self.benchmarks] if isinstance(self.benchmarks, Benchmark) else self.benchmarks:
            results = self._measure(benchmark, kwargs)
            columns, rows = results.table(diff_col)
            if print_data:
                print(f"{benchmark.plot_name}:", _aligned([columns, *_spelled(rows, 6)]), sep="\n")
            if benchmark.plot_name and (show_plots or save_path) and results.plot(show_plots, save_path):
                pictures.append(f"{benchmark.plot_name}.png")
            if save_path:
                _save(save_path, benchmark.plot_name, [columns, *_spelled(rows, save_precision)], pictures)
            if pandas:
                frames.append(pandas.DataFrame(rows, columns=columns))
        return None if not return_df else frames[0] if isinstance(self.benchmarks, Benchmark) else frames

    def _measure(self, benchmark: Benchmark, extra: Mapping[str, object]) -> _Results:
        results, names = _Results(benchmark, [], []), benchmark.x_names
        for x in benchmark.x_vals:
            inputs = x if isinstance(x, list | tuple) else [x] * len(names)
            if len(inputs) != len(names):
                raise ValueError(f"x_vals needs a value for each of {names}, and has {x}")
            given = {**dict(zip(names, inputs, strict=True)), **benchmark.args, **extra}
            answers = (self.fn(**given, **{benchmark.line_arg: line}) for line in benchmark.line_vals)
            results.inputs.append(inputs)
            results.figures.append([_with_range(answer) for answer in answers])
        return results


def _with_range(answer: Any) -> tuple[Any, Any, Any]:
    try:
        figure, low, high = answer
    except TypeError:
        return answer, None, None
    return figure, low, high


def _spelled(rows: list[list[Any]], digits: int) -> list[list[str]]:
    return [
        [f"{cell:.{digits}f}" if isinstance(cell, Real) and not isinstance(cell, int) else str(cell) for cell in row]
        for row in rows
    ]


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _save(folder: str, name: str, rows: list[list[str]], pictures: list[str]) -> None:
    import csv
    from urllib.parse import quote

    with open(os.path.join(folder, f"{name}.csv"), "w", newline="") as file:
        csv.writer(file).writerows(rows)
    with open(os.path.join(folder, "results.html"), "w") as file:
        print("<!DOCTYPE html>", *(f'<img src="{quote(picture)}">' for picture in pictures), sep="\n", file=file)


def perf_report(benchmarks: Benchmark | Sequence[Benchmark]) -> Callable[[Callable[..., Any]], Mark]:
    """Marks a function that gives a figure, or a figure with its lowest and highest. Call `.run()` on the result."""
    return lambda fn: Mark(fn, benchmarks)
