"""When to save and when to stop: timers, requests and signals.

A reason that has to be polled goes in both `wake` and `decide`: a pass asks only when it has been told to.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from resumable._engine.shared.context import Context
from resumable._engine.shared.ranks import Place, Stop, Wishes
from resumable._loops import meter

TIME_IS_UP = 124  # as for timeout(1)


class Schedule:
    def __init__(self, context: Context, is_busy: Callable[[], bool]) -> None:
        """`is_busy` tells whether the last save is still being written."""
        self._context, self._is_busy = context, is_busy
        self._deadline = meter.clock() + context.options.max_time
        self._next_save = meter.clock() + context.options.every
        self._is_requested = False
        #: The program has asked for a save that has not yet begun.
        self.is_owed = False
        #: Set once this process has been told to stop.
        self.stop: Stop | None = None

    def request_save(self, is_owed: bool = True) -> None:
        """Saves at the next save point, even if that must wait for the writer. If it `is_owed`, a failure raises."""
        self._is_requested, self.is_owed = True, self.is_owed or is_owed
        self._context.wake_up()

    def save_soon(self) -> None:
        """As if the timer had run out, so training does not wait for a save that is still being written."""
        self._next_save = meter.clock()
        self._context.wake_up()

    def request_stop(self, stop: Stop) -> None:
        self.stop = self.stop or stop
        self._context.wake_up()

    @property
    def wake(self) -> float:
        """The time by which a pass must next ask the engine."""
        if self._is_requested or self.stop:
            return -math.inf
        return min(self._due, self._deadline)

    @property
    def _due(self) -> float:
        setbacks = self._context.setbacks
        return setbacks.retry_at if setbacks.is_failing else self._next_save

    def decide(self, place: Place, is_run_by_all: bool) -> tuple[bool, Stop | None]:
        """Whether to save at this save point, and why to stop after it."""
        now = meter.clock()
        if now >= self._deadline and self.stop is None:
            self.stop = Stop(TIME_IS_UP, "max_time")
        # A timed save is put off while the previous one is still being written, so that training does not wait.
        is_timed = now >= self._due and not self._is_busy()
        is_requested, self._is_requested = self._is_requested, False
        return self._context.ranks.decide(place, is_run_by_all, Wishes(is_requested, is_timed, self.stop))

    def restart_timer(self) -> None:
        self.is_owed = self._is_requested
        self._next_save = meter.clock() + self._context.options.every
