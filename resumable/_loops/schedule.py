"""When to save and when to stop: timers, requests and signals, agreed between ranks if there are several."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from resumable._loops import passes
from resumable._loops.agreement import Agreement, Place
from resumable._options import Options

TIME_IS_UP = 124  # as for timeout(1)


class Schedule:
    def __init__(self, options: Options, is_busy: Callable[[], bool]) -> None:
        self._every, self._is_busy = options.every, is_busy
        self._deadline = passes.clock() + options.max_time
        self._next_save = passes.clock() + options.every
        self.agreement: Agreement | None = None
        self.is_requested = False
        #: `[exit code, reason]`, once this process has been told to stop.
        self.stop: list[Any] | None = None
        self._is_stop_told = False

    @property
    def wake(self) -> float:
        """When a loop must next ask."""
        if self.is_requested or self.stop:
            return -math.inf
        return min(self._next_save, self._deadline)

    def decide(self, place: Place) -> tuple[bool, list[Any] | None]:
        """Whether to save at this save point, and why to stop after it."""
        now = passes.clock()
        if now >= self._deadline and self.stop is None:
            self.stop = [TIME_IS_UP, "max_time"]
        # A timer does not make training wait for the save before it.
        is_timed = now >= self._next_save and not self._is_busy()
        is_requested, self.is_requested = self.is_requested, False
        team = self.agreement
        if team is None:
            return is_timed or is_requested or self.stop is not None, self.stop
        if team.broken:
            return is_timed or is_requested, self.stop or team.stop
        if self.stop and not self._is_stop_told:
            self._is_stop_told = True
            team.ask(self.stop)
        is_due, stop = team.arrive(place)
        if not is_due and (is_requested or (is_timed and team.is_idle)):
            team.ask()
        return is_due, stop

    def saved(self) -> None:
        self._next_save = passes.clock() + self._every
