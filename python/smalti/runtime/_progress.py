"""A line on the terminal for work that turns out to be long."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")

_QUIET_SECONDS = 1.0
_BAR = 20


class Progress:
    """Shows nothing for its first second, or if standard error is no terminal, and leaves nothing behind."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.began = time.monotonic()
        self.shown = False

    def through(self, activity: str, items: Sequence[_Item]) -> Iterator[_Item]:
        for number, item in enumerate(items, 1):
            self.show(activity, number, len(items))
            yield item

    def show(self, activity: str, number: int, count: int) -> None:
        if time.monotonic() - self.began >= _QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            self.shown = True
            bar = ("#" * (_BAR * (number - 1) // count)).ljust(_BAR, ".")
            print(
                f"\r[{bar}] {self.subject}: {activity} {number} of {count}\x1b[K", end="", file=sys.stderr, flush=True
            )

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *error: object) -> None:
        self.clear()

    def clear(self) -> None:
        if self.shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
