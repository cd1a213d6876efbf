"""All that is found out about one kind of launch."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from .. import _native
from ..errors import SmaltiError
from . import launches
from .block import Block
from .launches import Layout, Place


class Argument(NamedTuple):
    name: str
    kind: str
    value: int
    divisor: int
    allocation_bytes: int | None


class Dot(NamedTuple):
    place: Place
    element: str
    #: M, N and K.
    sizes: list[int]
    flops: float


class Stream(NamedTuple):
    """Requests of the simulated block that are alike in all but their addresses."""

    place: Place
    is_shared: bool
    writes: bool
    tensor: int | None
    #: The bytes of a thread, or 0 for TMA.
    width: int
    requests: int
    #: Sectors of global memory or passes over shared memory: those taken, and the fewest that could do.
    cost: list[int]


@dataclass
class Access:
    """The loads, the stores or the atomics of one line on one tensor."""

    place: Place
    verb: str
    tensor: int | None
    operands: list[int]
    shape: list[int]
    element_bytes: int
    requested_bytes: float
    #: The part of the sectors that a tile touches which it uses.
    density: float
    #: The least bytes between two neighbours in a tile.
    step: int | None
    #: What became of it on a GPU, the one that moves most first.
    streams: list[Stream] = field(default_factory=list)

    @property
    def coalescing(self) -> float | None:
        """The part of the sectors that a warp's request touches which it uses."""
        taken, least = (sum(stream.cost[side] for stream in self.streams) for side in (0, 1))
        return least / taken if taken else None


class Timing(NamedTuple):
    device: str
    seconds: float
    runs: int


@dataclass
class Kernel:
    name: str
    grid: tuple[int, int, int]
    arguments: list[Argument]
    layouts: list[Layout | None]
    caller: Place | None
    files: list[str]
    sources: dict[str, list[str]]
    tile_ir: str
    block: Block | None
    #: Of a GPU's code, as are the schedule and the remarks.
    architecture: str | None
    schedule: str
    remarks: list[tuple[Place, str]]
    launches: int = 0
    is_studied: bool = False
    sampled: int = 0
    #: Of float arithmetic outside dots. None if the work could not be counted.
    other_flops: float | None = None
    dots: list[Dot] = field(default_factory=list)
    accesses: list[Access] = field(default_factory=list)
    shared: list[Stream] = field(default_factory=list)
    largest_tile: tuple[Place, list[int], int] | None = None
    timing: Timing | None = None
    #: What could not be found out, and why.
    gaps: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, launch: _native.Observed, layouts: list[Layout | None]) -> Kernel:
        made, arguments = launch.compiled(), [Argument(*argument) for argument in launch.arguments]
        sources = {file: launches.source_lines(file) for file in made["files"]}
        block = Block.of(made) if made.get("ptx") else None
        call = launch.name, launch.grid, arguments, layouts, launches.caller()
        plan = made.get("architecture"), made.get("schedule", ""), made.get("remarks", [])
        return cls(*call, made["files"], sources, made["tile"], block, *plan)

    def study(self, launch: _native.Observed, times: bool) -> None:
        """The launch has not run yet, and nothing here changes its arrays."""
        self.is_studied = True
        if measured := self._attempt("not measured", launch.measure):
            self._take(measured)
        # Work that cannot be counted may wait for something outside the launch.
        if times and self.other_flops is not None and (timed := self._attempt("not timed", launch.time)):
            self.timing = Timing(timed[0], statistics.median(timed[1]), len(timed[1]))

    def _attempt(self, failure: str, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except (SmaltiError, ValueError) as error:
            self.gaps.append(f"{failure}: {error}")
            return None

    def _take(self, measured: dict[str, Any]) -> None:
        self.sampled, failure, dots, other_flops = measured["work"]
        self.dots, self.largest_tile = [Dot(*dot) for dot in dots], measured["largest_tile"]
        if failure:
            self.gaps.append(f"work not counted or timed: {failure}")
        else:
            self.other_flops = other_flops
        rows, cut_short = measured.get("traffic", ([], None))
        streams = sorted(map(Stream._make, rows), key=lambda it: -it.requests * (it.width or 512))
        if cut_short:
            self.gaps.append(f"only the start of a block was simulated: {cut_short}")
        self.shared = [stream for stream in streams if stream.is_shared]
        merged: dict[object, Access] = {}
        for place, (writes, is_atomic), tensor, operands, tile, size, (touched, least), step in measured["sites"]:
            verb = "atomic" if is_atomic else "store" if writes else "load"
            own = [it for it in streams if it[:4] == (place, False, writes, tensor)]
            access = Access(place, verb, tensor, operands, tile[0], tile[1], 0, least / touched, step, own)
            merged.setdefault((place, verb, tensor), access).requested_bytes += size
        self.accesses = sorted(merged.values(), key=lambda access: access.place)

    @property
    def programs(self) -> int:
        return math.prod(self.grid)

    @property
    def flops(self) -> float:
        return (self.other_flops or 0) + sum(dot.flops for dot in self.dots)

    @property
    def requested_bytes(self) -> float:
        return sum(access.requested_bytes for access in self.accesses)

    @cached_property
    def moved_bytes(self) -> float:
        """What memory must deliver and take if the caches are perfect: no tensor is read or written more than once."""
        totals: dict[tuple[int | None, bool], float] = {}
        for access in self.accesses:
            for writes in {"load": [False], "store": [True], "atomic": [False, True]}[access.verb]:
                totals[access.tensor, writes] = totals.get((access.tensor, writes), 0) + access.requested_bytes
        return sum(min(total, self._tensor_bytes(tensor)) for (tensor, _), total in totals.items())

    def _tensor_bytes(self, tensor: int | None) -> float:
        if tensor is None:
            return math.inf
        whole = self.arguments[tensor].allocation_bytes or math.inf
        if layout := self.layouts[tensor]:
            return min(whole, layout.element_bytes * math.prod(size for size, stride in layout.axes if stride))
        return whole

    @property
    def arithmetic(self) -> str | None:
        """The type of the dots that do most of its work, if they do."""
        totals = Counter[str | None]({None: int(self.other_flops or 0)})
        for dot in self.dots:
            totals[dot.element] += int(dot.flops)
        return totals.most_common(1)[0][0]

    def tensor_name(self, access: Access) -> str:
        return "(loaded pointer)" if access.tensor is None else self.arguments[access.tensor].name

    def quote(self, place: Place) -> str:
        return launches.quote(place, self.sources.get(place[0]) or launches.source_lines(place[0]))
