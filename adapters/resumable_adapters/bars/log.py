"""Bars for where nobody is watching."""

import math
import sys
import time
from typing import Any, TextIO

from resumable import Progress
from resumable.adapter import write_through
from resumable_adapters.bars import words

CALM = 30.0  # seconds between lines
_last_line: dict[int, float] = {}  # by depth, the time at which the last line was printed


class LogBar:
    """A loop's first and last state, and one line each half minute. Passes that are over sooner share that rate."""

    interval = 1.0

    def __init__(self, depth: int = 0, file: TextIO | None = None, **others: Any) -> None:
        self._depth, self._file = depth, file
        self._shown: int | None = None
        if depth == 0:
            _last_line.clear()

    def draw(self, progress: Progress) -> None:
        when = _last_line.get(self._depth, -math.inf)
        if time.monotonic() - when >= CALM:
            self._print(progress)

    def close(self, progress: Progress) -> None:
        if self._shown != progress.index and (self._depth == 0 or progress.elapsed >= CALM):
            self._print(progress)

    def _print(self, progress: Progress) -> None:
        _last_line[self._depth], self._shown = time.monotonic(), progress.index
        place = f"{words.count(progress)} [{words.times(progress)}]"
        line = f"{words.plain(progress.label)}: {place} {words.details(progress)}"
        write_through(self._file or sys.stderr, "  " * self._depth + line.rstrip() + "\n")


class NoBar:
    interval = math.inf

    def __init__(self, **options: Any) -> None:
        """Takes any option."""

    def draw(self, progress: Progress) -> None:
        """Draws nothing."""

    def close(self, progress: Progress) -> None:
        """Draws nothing."""
