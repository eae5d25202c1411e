"""Records what replayed code must see: the whole state as an iteration starts, and as each inner loop in it ends."""

from __future__ import annotations

import time

from resumable._engine.saving.forecast import Forecast
from resumable._engine.saving.history import History
from resumable._engine.saving.saver import Saver
from resumable._engine.saving.schedule import Schedule
from resumable._engine.shared.context import Context, Phase
from resumable._engine.shared.levels import Level, Start
from resumable._engine.shared.parts import Taken
from resumable._engine.shared.prospects import Prospects
from resumable._engine.shared.save_points import Obstacle
from resumable._records import SavedState


class Pasts:
    def __init__(
        self, context: Context, history: History, forecast: Forecast, saver: Saver, schedule: Schedule
    ) -> None:
        self._context, self._state = context, context.state
        self._history, self._forecast, self._saver, self._schedule = history, forecast, saver, schedule

    def record_start(self, level: Level, is_being_saved: bool) -> None:
        """Before the iteration's item is fetched. If a checkpoint `is_being_saved` here, it has the same arrays."""
        loop = level.loop
        if not self._may_hold_a_loop(level):
            self._forecast.note_leaf(loop)
        past: Taken | None = None
        if level.parent is None and not loop.step:  # set-up code makes this state again
            past = Taken(SavedState([], is_first=True))
        elif not self._forecast.is_leaf(loop):
            self._forecast.begin_costs(loop)
            past = self._take(level, is_start=True, is_being_saved=is_being_saved)
        if past is not None and (level.parent is None or level.source_problem() is None):
            level.start, level.inner_obstacle = Start(level.record(), past), None
            self._state.begin_past(loop.depth)

    def record_end(self, level: Level, parent: Level) -> None:
        """An inner loop has been left. A replay skips it, and goes on with what it left behind."""
        start, loop = parent.start, level.loop
        if start is None or parent.inner_obstacle is not None or level.obstacle is Obstacle.GUARDED:
            return
        has_failed = loop.driver.is_asking() and not (loop.is_exhausted or loop.is_leaving)  # its source raised
        if not level.had_save_points or has_failed or not loop.driver.is_leaving_plainly():
            parent.inner_obstacle = Obstacle.AFTER_ANOTHER
        elif not self._may_be_followed(level, parent):
            parent.inner_obstacle = Obstacle.UNFORESEEN
        elif (past := self._take(parent, is_start=False, is_being_saved=False)) is not None:
            start.finished[loop.key], start.counts[loop.key] = past, loop.index
            self._state.begin_past(parent.loop.depth, loop.key)

    def note_inner_loop(self, parent: Level) -> None:
        """A loop has begun. If that was not foreseen, the parent's pasts are recorded from now on in any case."""
        if self._forecast.is_leaf(parent.loop) or parent.inner_obstacle is Obstacle.UNFORESEEN:
            self._history.note(parent.loop, has_hidden_loop=True)

    def _may_hold_a_loop(self, level: Level) -> bool:
        history = self._history.of(level.loop)
        return history.has_hidden_loop or bool(history.nested_at) or self._prospects().is_loop_inside(level.loop.driver)

    def _may_be_followed(self, level: Level, parent: Level) -> bool:
        if self._history.of(parent.loop).has_hidden_loop:
            return True
        return self._prospects().is_loop_after(level.loop.driver, parent.loop.driver)

    def _prospects(self) -> Prospects:
        return Prospects(self._state.functions(), self._context.levels, self._context.guards)

    def _take(self, level: Level, is_start: bool, is_being_saved: bool) -> Taken | None:
        """None if there is no room for a copy."""
        shelf, began = self._saver.shelf, time.perf_counter()
        past = self._state.take_past(level.chain(), is_start)
        try:
            shelf.keep(past.saved)
        except (MemoryError, OSError) as error:
            level.inner_obstacle, level.inner_detail = Obstacle.NO_ROOM, str(error)
            return None
        seconds = time.perf_counter() - began
        if shelf.copied_bytes and not is_being_saved and self._context.phase is Phase.TRAINING:
            self._schedule.save_soon()  # later checkpoints link to that one's files, and the copies can go
            seconds += self._saver.last_pause
        self._forecast.note_cost(level.loop, seconds, self._saver.writer.last_seconds if shelf.copied_bytes else 0.0)
        return past
