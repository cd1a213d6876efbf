"""`smalti run --sanitize`.

The command starts Python and waits for it. Every process below it that imports smalti checks its own launches, and
appends what it finds to a log. So findings outlive a crash, and neither pytest's capture nor a worker can hide them.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from typing import Any

from .. import _native
from ..errors import KernelFault
from . import launches
from .launches import Place


def install(reach: str, log: str) -> None:
    """`reach` is what a pointer may reach: its "tensor", or that one's "storage"."""

    def check(launch: _native.Observed) -> None:
        findings, error = launch.sanitize(launches.layouts(launch) if reach == "tensor" else [])
        records = [_record(launch.name, *finding) for finding in findings]
        # One write to a file that is open for appending does not mix with another process's.
        with open(log, "ab", buffering=0) as file:
            file.write(json.dumps(records).encode() + b"\n")
        if error:
            raise KernelFault(error)

    _native.observe(check, True)


def _record(kernel: str, kind: str, place: Place, message: str, related: Place | None, count: int) -> dict[str, Any]:
    places = [place, *([related] if related and related != place else [])]
    lines = [f"{launches.spell(place)}: {kind} in {kernel}(): {message}"]
    lines += [f"  {at[1]:>5} | {text}" for at in places if (text := launches.quote(at, launches.source_lines(at[0])))]
    if caller := launches.caller():
        lines.append(f"  launched from {launches.spell(caller)}")
    return {"key": repr((kind, kernel, place)), "text": launches.printable("\n".join(lines)), "count": count}


def supervise(reach: str, arguments: list[str]) -> int:
    launches.put_triton_on_path()
    with tempfile.NamedTemporaryFile("r", prefix="smalti-sanitizer-") as log:
        # A program that chooses its device finds no GPU, and so makes host tensors.
        settings = {"SMALTI_OBSERVER": f"{reach}:{log.name}", "SMALTI_TARGET": "interp", "CUDA_VISIBLE_DEVICES": ""}
        with subprocess.Popen([sys.executable, *arguments], env=os.environ | settings) as program:
            # The terminal interrupts the program too, and what was found so far is still worth printing.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, lambda *_: program.terminate())
        checked = [json.loads(line) for line in log if line.endswith("\n")]
    texts: dict[str, str] = {}
    elements, times = Counter[str](), Counter[str]()
    for records in checked:
        times.update({record["key"] for record in records})
        for record in records:
            texts.setdefault(record["key"], record["text"])
            elements[record["key"]] += record["count"]
    for key, text in texts.items():
        extent = f"{_count(elements[key], 'element', 's')} in {_count(times[key], 'launch', 'es')}"
        print(f"{text}\n  {extent}\n", file=sys.stderr)
    if texts:
        print(
            f"sanitizer: {_count(len(texts), 'fault', 's')} in {_count(len(checked), 'launch', 'es')}", file=sys.stderr
        )
    elif not checked and program.returncode == 0:
        print("sanitizer: the program launched no kernel, so nothing was checked", file=sys.stderr)
    return 128 - program.returncode if program.returncode < 0 else program.returncode or int(bool(texts))


def _count(number: int, noun: str, plural: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"
