"""`smalti explain`: runs a script, studies the first launch of each kind, and reports when the script has ended."""

from __future__ import annotations

import argparse
import importlib
import os
import runpy
import shutil
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable

from .. import _native
from ..errors import OutOfResources, SmaltiError
from . import launches, page, report
from .facts import Kernel
from .roofline import Roofline

_MOST_KINDS, _MOST_KINDS_OF_ONE_CODE = 200, 8


class Recorder:
    def __init__(self, times: bool) -> None:
        self.times = times
        self.kernels: dict[object, Kernel] = {}
        self.kinds = Counter[object]()
        self.left_out = 0
        self.lock = threading.RLock()
        self.probes = threading.local()

    def __call__(self, launch: _native.Observed) -> None:
        if (times := getattr(self.probes, "times", None)) is not None:
            times += launch.time()[1]
            return
        if not launches.is_trial():
            with self.lock:
                self._record(launch)
        launch.run()

    def _record(self, launch: _native.Observed) -> None:
        layouts, code = launches.layouts(launch), (launch.name, launch.code)
        sizes = [
            layout.axes if layout else whole for layout, (*_, whole) in zip(layouts, launch.arguments, strict=True)
        ]
        key = code, launch.grid, repr(sizes)
        if key not in self.kernels:
            if len(self.kernels) == _MOST_KINDS or self.kinds[code] == _MOST_KINDS_OF_ONE_CODE:
                self.left_out += 1
                return
            self.kernels[key] = Kernel.of(launch, layouts)
            self.kinds[code] += 1
        kernel = self.kernels[key]
        kernel.launches += 1
        if not kernel.is_studied and not launch.is_captured:
            kernel.study(launch, self.times)

    def time_probe(self, launch: Callable[[], object]) -> float:
        self.probes.times = []
        try:
            launch()
            return float(min(self.probes.times))
        finally:
            self.probes.times = None

    def sections(self) -> list[report.Section]:
        """The kernels that took longest come first."""
        rooflines: dict[str, Roofline] = {}
        sections = []
        with self.lock:
            kernels = sorted(
                self.kernels.values(), key=lambda it: -it.launches * (it.timing.seconds if it.timing else 0)
            )
        for kernel in kernels:
            device, roof = "", None
            if timing := kernel.timing:
                if timing.device not in rooflines:
                    rooflines[timing.device] = Roofline(timing.device, self.time_probe)
                device = rooflines[timing.device].name
                try:
                    roof = rooflines[timing.device].roof(kernel)
                except (SmaltiError, ImportError, MemoryError, ValueError) as error:
                    kernel.gaps.append(f"no roofline: {error}")
            sections.append(report.section(kernel, device, roof))
        return sections


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        "smalti explain",
        usage="%(prog)s [OPTIONS] FILE [ARGUMENTS]...\n       %(prog)s [OPTIONS] -m MODULE [ARGUMENTS]...",
        description="Runs a Python program, and says what each of its kernels got from the compiler and why it is no "
        "faster. The options may also follow FILE; whatever follows `--` is the program's.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--arch",
        choices=["sm_80", "sm_89", "sm_90", "gfx90a", "gfx942", "cpu"],
        help="what kernels on host tensors are compiled for (default: sm_90, or cpu if there is a GPU)",
    )
    parser.add_argument("--html", metavar="FILE", help="also write one self-contained page")
    parser.add_argument("--no-time", action="store_true", help="time nothing, and measure no roofline")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options, program = parser.parse_known_args(arguments[:end])
    program += arguments[end + 1 :]
    if program in ([], ["-m"]):
        parser.error("name a file or a module to run")
    if program[0] != "-m" and not os.path.exists(program[0]):
        parser.error(f"there is no {'option' if program[0].startswith('-') else 'file'} {program[0]}")
    if options.html is not None:
        # The program may change the working folder.
        options.html = os.path.abspath(options.html)
        if os.path.isdir(options.html) or not os.access(os.path.dirname(options.html), os.W_OK):
            parser.error(f"cannot write {options.html}")
        if options.html.endswith(".py"):
            parser.error(f"--html takes the page to write, and {options.html} is a program")
    return options, program


def _run(program: list[str]) -> int:
    """As `python` would."""
    try:
        if program[0] == "-m":
            sys.argv = program[1:]
            runpy.run_module(program[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = program, os.path.dirname(os.path.realpath(program[0]))
            runpy.run_path(os.path.abspath(program[0]), run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        if isinstance(error, OutOfResources) and os.environ.get("SMALTI_TARGET", "").startswith("sim:"):
            print("note: kernels were compiled for a GPU; `--arch cpu` explains them for the CPU", file=sys.stderr)
        return 1
    return 0


def main(arguments: list[str]) -> int:
    options, program = _parse(arguments)
    if options.arch:
        os.environ["SMALTI_TARGET"] = "cpu" if options.arch == "cpu" else f"sim:{options.arch}"
    elif not os.environ.get("SMALTI_TARGET") and not _native.gpu_count():
        os.environ["SMALTI_TARGET"] = "sim:sm_90"
    launches.put_triton_on_path()
    importlib.import_module("smalti.as_triton")
    recorder = Recorder(not options.no_time)
    _native.observe(recorder, False)
    # Child processes are not explained, but must not crawl through the simulator either.
    os.environ["SMALTI_OBSERVER"] = "run"
    folder = os.getcwd()
    status = _run(program)
    os.chdir(folder)

    sections, width = recorder.sections(), min(shutil.get_terminal_size((120, 0)).columns, 120)
    notes = [] if sections else ["The program launched no kernel."]
    if any(it.kernel.architecture and it.kernel.timing and it.kernel.timing.device == "cpu" for it in sections):
        notes.append("No GPU ran these kernels. Their times are the CPU's, for the same tiles.")
    if recorder.left_out:
        notes.append(
            f"{recorder.left_out:,} launches are left out: the limits are {_MOST_KINDS} kinds of launch, "
            f"and {_MOST_KINDS_OF_ONE_CODE} sizes for one kernel."
        )
    print("", *(report.as_text(section, width) + "\n" for section in sections), *notes, sep="\n")
    if options.html:
        try:
            with open(options.html, "w", encoding="utf-8", errors="replace") as file:
                file.write(page.as_html(" ".join(program), sections, notes))
        except OSError as error:
            sys.exit(f"error: cannot write {options.html}: {error.strerror}")
    return status
