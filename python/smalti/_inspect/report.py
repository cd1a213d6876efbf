"""The words and figures of a report, which the terminal and the page both show."""

from __future__ import annotations

import math
import textwrap
from typing import NamedTuple

from .advice import Advice, advise
from .block import Block
from .facts import Access, Kernel
from .launches import Place, printable, shortened, spell
from .roofline import Roof

_SCHEDULE = {
    "warps": "{} computing warp{s}",
    "specialized": "a producer warpgroup loads ahead",
    "wgmma-dots": "{} dot{s} on WGMMA",
    "mma-dots": "{} dot{s} on mma.sync",
    "stages": "{} stage{s}",
    "tma-loads": "{} load{s} by TMA",
    "tested-tma-loads": "{} load{s} by TMA but for edge tiles",
    "gathered-loads": "{} load{s} gathered without TMA",
    "tma-stores": "{} store{s} by TMA",
    "split-k": "K split among {} blocks",
    "persistent": "persistent blocks",
}

ACCESS_COLUMNS = "line", "access", "tile", "requested", "each thread", "coalescing"


class Section(NamedTuple):
    kernel: Kernel
    title: str
    facts: list[tuple[str, str]]
    #: Under `ACCESS_COLUMNS`.
    accesses: list[tuple[Place, list[str]]]
    advice: list[Advice]
    device: str
    roof: Roof | None


def section(kernel: Kernel, device: str, roof: Roof | None) -> Section:
    title = f"{kernel.name}: {kernel.launches:,} launch{'' if kernel.launches == 1 else 'es'}"
    title += f" on a grid of {kernel.grid}" + (f", from {spell(kernel.caller)}" if kernel.caller else "")
    facts = [("source", ", ".join(map(shortened, kernel.files)))]
    if kernel.architecture:
        words = (word.partition("=") for word in kernel.schedule.split() if not word.startswith("shared-bytes"))
        schedule = ", ".join(_SCHEDULE.get(name, name).format(n, s="" if n == "1" else "s") for name, _, n in words)
        facts.append(("schedule", f"for {kernel.architecture}: {schedule}"))
        unknown = "note", "registers, occupancy, vector widths and bank conflicts are found for NVIDIA's chips only"
        facts += _block(kernel, kernel.block) if kernel.block else [unknown]
    if kernel.other_flops is not None:
        counted = "all" if kernel.sampled == kernel.programs else f"{kernel.sampled} of the"
        work = (
            f"{scaled(kernel.flops, 'FLOP')} and {scaled(kernel.moved_bytes, 'B')} "
            f"({scaled(kernel.requested_bytes, 'B')} requested), counted on {counted} programs"
        )
        facts.append(("work", work))
    if timing := kernel.timing:
        flops, size = (_figure(total / timing.seconds) for total in (kernel.flops / 1e12, kernel.moved_bytes / 1e9))
        rates = f"{flops} TFLOP/s, {size} GB/s"
        facts.append(("time", f"{_time(timing.seconds)} on {device} (median of {timing.runs}): {rates}"))
        if roof:
            share, side = roof.share(kernel, timing.seconds)
            limits = f"{_figure(roof.bytes / 1e9)} GB/s, {_figure(roof.flops / 1e12)} TFLOP/s in {roof.arithmetic}"
            facts.append(("roofline", f"{_figure(100 * share, 2)}%, bound by {side} (measured: {limits})"))
    gaps = kernel.gaps if kernel.is_studied else ["not measured: it was only ever launched into a CUDA graph"]
    facts += [("note", gap) for gap in gaps]
    accesses = [(access.place, _access(kernel, access)) for access in kernel.accesses]
    return Section(kernel, title, facts, accesses, advise(kernel), device, roof)


def _block(kernel: Kernel, block: Block) -> list[tuple[str, str]]:
    registers, occupancy = block.registers, block.occupancy
    spilled = f"{registers.spilled_bytes:,} bytes spilled" if registers.spilled_bytes else "no spill"
    shared = f"{block.shared_bytes:,} bytes"
    if kernel.shared:
        taken, least = (sum(stream.cost[side] for stream in kernel.shared) for side in (0, 1))
        worst = max(kernel.shared, key=lambda stream: stream.cost[0] - stream.cost[1])
        conflicts = f"bank conflicts add {taken / least - 1:.0%} to its {least:,} passes, most on line {worst.place[1]}"
        shared += f", {conflicts if taken > least else 'no bank conflict'}"
    return [
        ("registers", f"{registers.used} a thread, {spilled} ({registers.origin})"),
        ("shared", shared),
        (
            "occupancy",
            f"{occupancy.warps} of {occupancy.most_warps} warps, limited by {occupancy.limit}; the grid has "
            f"{block.blocks:,} blocks, and the chip holds {block.multiprocessors} x {occupancy.blocks}",
        ),
    ]


def _access(kernel: Kernel, access: Access) -> list[str]:
    widths = " or ".join(f"{stream.width} B" if stream.width else "TMA" for stream in access.streams)
    coalescing = access.coalescing or access.density
    tile = "x".join(map(str, access.shape)) or "1"
    what = f"{access.verb} {kernel.tensor_name(access)}"
    return [str(access.place[1]), what, tile, scaled(access.requested_bytes, "B"), widths or "-", f"{coalescing:.0%}"]


def _figure(value: float, digits: int = 3) -> str:
    """With that many digits at least, and no exponent."""
    if value >= 10 ** (digits - 1) or value <= 0:
        return f"{value:,.0f}"
    return f"{value:.{digits - 1 - math.floor(math.log10(value))}f}".rstrip("0").rstrip(".")


def scaled(value: float, unit: str) -> str:
    power = sum(value >= 1000**step for step in range(1, 6))
    return f"{_figure(value / 1000**power)} {' kMGTP'[power].strip()}{unit}"


def _time(seconds: float) -> str:
    return f"{_figure(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{_figure(seconds * 1e6)} us"


def as_text(section: Section, width: int) -> str:
    def wrapped(lead: str, text: str) -> str:
        indent = " " * len(lead)
        return textwrap.TextWrapper(width, lead, indent, break_long_words=False, break_on_hyphens=False).fill(text)

    lines = [section.title, *(wrapped(f"  {name:<11}", text) for name, text in section.facts)]
    if section.accesses:
        rows = [list(ACCESS_COLUMNS), *(cells for _, cells in section.accesses)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    for cause, place, evidence, remedy in section.advice:
        lines += ["", f"  {spell(place)}: {cause}" if place else f"  {cause}"]
        if place and (source := section.kernel.quote(place)):
            lines.append(f"    | {source}")
        lines += [wrapped("    why: ", evidence), wrapped("    try: ", remedy)]
    return printable("\n".join(lines))
