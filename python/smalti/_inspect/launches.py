"""What Python knows of an observed launch: its tensors, its caller and its source."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from .. import _native

#: A file, and a line in it.
Place = tuple[str, int]

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


class Layout(NamedTuple):
    element_bytes: int
    #: Each one's size, and its stride in bytes.
    axes: list[tuple[int, int]]


def layouts(launch: _native.Observed) -> list[Layout | None]:
    """By argument. The library's launches have none: what they give as an allocation is already the tensor's span."""
    arrays = dict(launch.arrays)
    return [_layout(arrays.get(index)) for index in range(len(launch.arguments))]


def _layout(array: Any) -> Layout | None:
    if hasattr(array, "element_size") and hasattr(array, "stride") and hasattr(array, "shape"):
        size = array.element_size()
        return Layout(size, [(length, step * size) for length, step in zip(array.shape, array.stride(), strict=True)])
    if hasattr(array, "__array_struct__"):
        return Layout(array.itemsize, list(zip(array.shape, array.strides, strict=True)))
    return None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def caller() -> Place | None:
    """The line outside smalti and PyTorch that made the launch."""
    for frame in _frames():
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if not file.startswith((_PACKAGE, "<")) and module.partition(".")[0] not in ("torch", "runpy", "threading"):
            return file, frame.f_lineno
    return None


def is_trial() -> bool:
    """Whether an autotuner, ours or Inductor's, is timing a candidate."""
    tuners = {
        ("smalti.runtime._trials", "time"),
        ("torch._inductor.runtime.triton_heuristics", "bench"),
        ("torch._inductor.autotune_process", "benchmark"),
    }
    return any((frame.f_globals.get("__name__"), frame.f_code.co_name) in tuners for frame in _frames())


def source_lines(file: str) -> list[str]:
    """With no line ends. There are none if the file is gone."""
    text = _native.library_source(file) or "".join(linecache.getlines(file))
    return text.split("\n") if text else []


def shortened(file: str) -> str:
    with contextlib.suppress(OSError):
        return file.removeprefix(os.getcwd() + os.sep)
    return file


def spell(place: Place) -> str:
    return f"{shortened(place[0])}:{place[1]}"


def quote(place: Place, lines: list[str]) -> str:
    """The place's line, without what a terminal would obey."""
    return printable(lines[place[1] - 1].strip()) if 0 < place[1] <= len(lines) else ""


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)


def put_triton_on_path() -> None:
    """Makes `import triton` mean smalti in every Python that starts from here on."""
    ours = os.path.join(_PACKAGE, "_path")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [ours, os.environ.get("PYTHONPATH")]))
