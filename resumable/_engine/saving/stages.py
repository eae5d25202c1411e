"""Top-level loops in a row. A resume skips each that had ended, and goes on from the state that it left.

    for batch in loop(corpus): ...              # its end is kept in the later checkpoints
    optimizer = SGD(head.parameters())          # runs again, as the next loop's set-up
    for epoch in loop(range(3)): ...

A loop that only evaluates is not one of them. Before training it is set-up, and after training it has no save points.
"""

from __future__ import annotations

from resumable._engine.saving.history import History
from resumable._engine.saving.saver import Saver
from resumable._engine.saving.schedule import Schedule
from resumable._engine.shared.context import Context
from resumable._engine.shared.levels import Level
from resumable._engine.shared.parts import Taken
from resumable._engine.shared.prospects import Prospects
from resumable._engine.shared.ranks import PLACES_OF_A_LOOP
from resumable._engine.shared.save_points import MAX_SIBLINGS
from resumable._errors import notify
from resumable._loops.passes import Pass


class Stages:
    def __init__(self, context: Context, history: History, saver: Saver, schedule: Schedule) -> None:
        self._schedule = schedule
        self._context, self._history, self._saver = context, history, saver
        #: What the last top-level loop has left, until another begins.
        self._end: Taken | None = None
        self._guard_reads = 0  # by then

    def may_begin(self, loop: Pass) -> bool:
        """Whether a top-level loop can have save points. At `iter` its `for` is not known yet, so this is a guess."""
        top = self._context.top
        if top is None:
            return True
        if top.loop in self._context.levels:
            return False
        if not self._is_a_stage(top):
            return True
        if self._context.guards.reads != self._guard_reads:  # a resume would leave out some of this loop's set-up
            return False
        return self._end is not None and (not loop.driver.is_for or self._may_train(loop, top))

    def begin(self, level: Level) -> None:
        context, end, self._end = self._context, self._end, None
        if end is not None and context.top is not None:
            context.earlier.append(end.as_earlier(context.top.loop.key, context.top.loop.index))
            context.lost_earlier += end.tell()
            if not context.top.loop.is_exhausted:  # no checkpoint has that end yet
                self._schedule.save_soon()
        level.first_place = len(context.earlier) * PLACES_OF_A_LOOP

    def record_end(self, top: Level, is_skipped: bool) -> None:
        if not is_skipped and not self._is_worth_recording(top):
            return
        if self._context.ranks.may_wait_at_the_end:
            self._saver.writer.wait()  # so that the arrays of its last checkpoint need no copy
        end = self._context.state.take_end(top)
        try:
            self._saver.shelf.keep(end.saved)
        except (MemoryError, OSError) as error:
            notify(f"there is no room for a copy of what the loop {top.loop.spec.label!r} has left: {error}")
            return
        self._end, self._guard_reads = end, self._context.guards.reads
        self._context.state.begin_past(-1, top.loop.key)

    def _is_worth_recording(self, top: Level) -> bool:
        loop = top.loop
        has_failed = loop.driver.is_asking() and not loop.is_exhausted  # its source raised
        if loop.is_leaving or has_failed or not loop.driver.is_leaving_plainly():
            return False
        if not self._is_a_stage(top) or len(self._context.earlier) >= MAX_SIBLINGS:
            return False
        if not self._prospects().is_loop_after(loop.driver, None):
            return False
        return top.weights_stamp is None or self._prospects().trains_after(loop.driver)

    def _is_a_stage(self, top: Level) -> bool:
        return bool(self._context.earlier) or top.was_finished or self._history.may_have_trained(top)

    def _may_train(self, loop: Pass, top: Level) -> bool:
        return top.weights_stamp is None or self._prospects().trains_inside(loop.driver)

    def _prospects(self) -> Prospects:
        return Prospects(self._context.state.functions(), self._context.levels, self._context.guards)
