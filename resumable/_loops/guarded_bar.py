"""A bar whose failure is not the job's."""

from __future__ import annotations

import math
from collections.abc import Callable

from resumable._progress import Progress
from resumable._protocols import Bar


class GuardedBar:
    """Stands between a loop and its backend. At the first error the bar is dropped, and `on_failure` is told."""

    def __init__(self, make: Callable[[], Bar], on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._bar: Bar | None = None
        try:
            self._bar = make()
        except Exception as error:
            on_failure(error)

    @property
    def interval(self) -> float:
        """Seconds between draws."""
        return math.inf if self._bar is None else getattr(self._bar, "interval", 0.1)

    def draw(self, progress: Progress) -> None:
        if self._bar is None:
            return
        try:
            self._bar.draw(progress)
        except Exception as error:
            self._on_failure(error)
            self.close(progress)  # so that it lets go of the screen

    def close(self, progress: Progress) -> None:
        bar, self._bar = self._bar, None
        if bar is None:
            return
        try:
            bar.close(progress)
        except Exception as error:
            self._on_failure(error)
