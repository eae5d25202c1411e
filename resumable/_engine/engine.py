"""The supervisor of a run's loops: what happens as one opens, on the way back into it, and as it closes."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from resumable._engine.resuming.directory import Directory
from resumable._engine.resuming.replay import Replay
from resumable._engine.saving.forecast import Forecast
from resumable._engine.saving.history import History
from resumable._engine.saving.notices import Notices
from resumable._engine.saving.saver import Saver
from resumable._engine.saving.stages import Stages
from resumable._engine.saving.stepper import Stepper
from resumable._engine.shared.context import Context, Phase
from resumable._engine.shared.levels import Level
from resumable._engine.shared.parts import Bookmark
from resumable._engine.shared.ranks import Ranks
from resumable._engine.shared.save_points import Facts, Obstacle, obstacle
from resumable._loops.open_loops import OpenLoops, local, running
from resumable._loops.passes import Pass
from resumable._options import Backend
from resumable._progress import is_time_to_look
from resumable._protocols import END


class _Prepared(NamedTuple):
    """What is noted at `iter`, before it is known whether a `for` statement drives the pass."""

    parent: Pass | None
    bookmark: Bookmark


class Engine:
    def __init__(self, context: Context, bar: Backend, join_ranks: Callable[[], Ranks]) -> None:
        self._context, self._state, self._levels = context, context.state, context.levels
        self._join_ranks: Callable[[], Ranks] | None = join_ranks  # None once the first loop has called it
        self.loops = OpenLoops(self, bar)
        self.saver = Saver(context)
        self.directory = Directory(context, self.saver)
        self._notices = Notices(context)
        self._history = History(context, self._notices)
        self._forecast = Forecast(self._history, context.options.every)
        self.stepper = Stepper(context, self.saver, self._history, self._forecast, self._notices)
        self._pasts = self.stepper.pasts
        self._stages = Stages(context, self._history, self.saver, self.stepper.schedule)
        self._prepared: weakref.WeakKeyDictionary[Pass, _Prepared] = weakref.WeakKeyDictionary()
        # An error from closing a loop, kept until the next point at which it can be raised.
        self._deferred: Exception | None = None
        self.replay: Replay | None = None  # set only in the phase `REPLAYING`

    @contextmanager
    def supervising(self) -> Iterator[None]:
        """Within the block, the loops that this thread begins are this engine's."""
        outside = local.loops
        self.loops.unshown, local.loops = outside.unshown, self.loops
        running.append(self.loops)
        try:
            yield
        finally:
            running.remove(self.loops)
            local.loops = outside

    def raise_deferred(self) -> None:
        error, self._deferred = self._deferred, None
        if error is not None:
            raise error
        self.saver.writer.check()
        self._context.setbacks.tell()

    # Opening a loop

    def opening(self, current: Pass) -> None:
        self.raise_deferred()
        may_be_driven = not (current.driver.suspends or current.driver.is_a_source)
        if may_be_driven and self._join_ranks is not None:
            self._context.ranks, self._join_ranks = self._join_ranks(), None
            self._look_for_checkpoint()
        if self.replay and may_be_driven:
            self._state.before_iter(current)
            if not self.replay.reopens(current) and not self.replay.skips(current):
                current.iterator = current.source.open()
        elif self._obstacle(current, may_be_driven) is None:
            self._state.before_iter(current)
            bookmark = self._state.bookmark(current)
            current.iterator = bookmark.open()
            self._prepared[current] = _Prepared(current.parent, bookmark)
        else:
            current.iterator = current.source.open()

    def _look_for_checkpoint(self) -> None:
        self.replay = self.directory.find_replay()
        if self.replay:
            self._context.phase = Phase.REPLAYING
        else:
            self._start_observers()
            self._start_working()

    def _start_observers(self) -> None:
        for observer in self._context.observers:
            observer.on_start([level.loop for level in self._context.saving_levels()], self._context.ranks.rank)

    def _start_working(self) -> None:
        """A refused resume must change nothing. So the directory is left alone until there is no more to check."""
        self.directory.tidy()
        for observer in self._context.observers:
            observer.on_accepted()

    def _obstacle(self, current: Pass, is_driven: bool, is_apart: bool = False) -> Obstacle | None:
        if current.parent is None:
            return obstacle(Facts(is_driven, is_top_level=True, has_trained=not self._stages.may_begin(current)))
        parent = self._levels[current.parent]
        facts = Facts(
            is_driven,
            parent_can_save=parent.can_save,
            is_parent_leaving=parent.loop.is_leaving,
            is_guarded=is_apart,
            is_unexpected=self.replay is not None,
            lost_past=parent.inner_obstacle,
            finished_siblings=len(parent.start.finished) if parent.start else 0,
        )
        return obstacle(facts)

    def opened(self, current: Pass) -> Any:
        self.loops.add(current)
        level = self._levels[current] = Level.begin(current, self._levels[current.parent] if current.parent else None)
        prepared = self._prepared.pop(current, None)
        outer = level.parent if current.driver.is_for else None
        is_apart = outer is not None and self._context.guards.hide(current.driver, outer.loop.driver)
        if is_apart:
            self.loops.set_apart(current)
        current.base = level.saved_step = self._history.of(current).step
        if outer is not None and not is_apart:
            self._pasts.note_inner_loop(outer)
        if self.replay and self.replay.leads_through(level):
            return self._resume(level, self.replay)
        if current.iterator is None:
            current.iterator = current.source.open()
        level.obstacle = self._obstacle(current, current.driver.is_for, is_apart)
        if level.can_save and prepared is not None and prepared.parent is current.parent:
            level.bookmark = prepared.bookmark
            self._give_save_points(level)
        else:
            # If there is no other obstacle, then `iter` was called somewhere other than at the `for` statement.
            level.obstacle = level.obstacle or Obstacle.NO_FOR
            if current.parent is None and prepared is None:
                self._state.weights_stamp(looks_anew=True)  # so that training in this loop is noticed
                self._notices.of_second_top_level(level)
        return self._first_item(level)

    def _first_item(self, level: Level) -> Any:
        self._history.watch_for_training(level)
        self._notices.of_obstacle(level)
        if level.is_watched:
            self._notices.of_source(level)
        self.loops.show_bar(level.loop)
        return self.before_item(level.loop)

    def _give_save_points(self, level: Level) -> None:
        level.obstacle, level.had_save_points = None, True
        if level.parent is None:
            self._stages.begin(level)
            self._state.begin(level.loop)
            self._context.top = level
            self._context.phase = Phase.REPLAYING if self.replay else Phase.TRAINING
        if (name := self._state.enter(level.loop)) is not None:
            self._history.note(level.loop, data=name)

    # Resuming

    def _resume(self, level: Level, replay: Replay) -> Any:
        """Skip a loop that had finished, or bring one that was open to its item."""
        current = level.loop
        if replay.skips(current):
            self._give_save_points(level)
            replay.skip_finished(level)
            self._history.watch_for_training(level)
            return END
        if not replay.reopens(current):
            raise replay.astray(f"the program began the loop {current.key!r} instead", current)
        if level.parent is None:
            self._give_save_points(level)
            replay.check_program()
        has_reopened = replay.reopen(level, self.loops.skip)
        if level.parent is not None:
            self._give_save_points(level)
        if replay.is_last(current) or not has_reopened:
            if has_reopened:
                replay.take_stock(level)
            replay.arrive(level.chain())
            self._arrived(level)
        else:
            replay.rewind(level)
        if not has_reopened and level.bookmark is not None:
            current.iterator = level.bookmark.open()
        level.is_just_resumed, level.last_nested = True, None
        item = self._first_item(level)
        replay.compare_item(level, item, is_comparable=has_reopened and not current.is_leaving)
        if self.replay is None:
            self._start_working()
            level.ask_next_time()  # for the observers
        current.driver.count_from(current.index)
        return item

    def _arrived(self, level: Level) -> None:
        self.replay, self._context.phase = None, Phase.TRAINING
        self._start_observers()
        self.stepper.schedule.restart_timer()
        # The replay recorded the outer iterations anew for later saves. If that failed, the inner loops cannot save.
        for outer in level.chain()[:-1]:
            if outer.can_save and outer.inner_obstacle is not None:
                level.lose_save_points(outer.inner_obstacle, inside=outer)

    # Handing out an item

    def before_item(self, current: Pass) -> Any:
        level = self._levels.get(current)
        if level is None:  # it was closed, yet something has kept its iterator
            return END
        if self.stepper.try_to_pass_by(level):
            return current.fetch()
        self.raise_deferred()
        if level.can_save and not current.driver.is_asking():
            return current.fetch()  # a `next` in the loop's body
        if self.replay and level.can_save and not level.is_just_resumed:
            raise self.replay.astray(f"an iteration of {current.spec.label!r} ended without it")
        if is_time_to_look(current.index):
            self._history.look_for_training(level)
        self.loops.end_iteration(current)
        if level.has_nested:  # an inner loop may have failed as it was closed just now
            self.raise_deferred()
        return self.stepper.next_item(level)

    # Closing a loop

    def ran_out(self, current: Pass) -> None:
        if (level := self._levels.get(current)) is None:
            return
        self._history.look_for_training(level)
        if level is self._context.top and current.is_exhausted and self.replay is None:
            for observer in self._context.observers:
                observer.on_last_item()
            self._state.refuse_retrace(self._context.steps())
            self.stepper.save_the_end(level)

    def closed(self, current: Pass) -> None:
        level = self._levels.get(current)
        if level is None or level.is_closing:  # closing may free its iterator, which comes here again
            return
        if os.getpid() != self.loops.process:  # a forked child that exits from inside the loop
            return
        level.is_closing = True
        self.loops.end_iteration(current)
        try:
            self._record_end(level)
        except Exception as error:  # this runs as a generator is finalized, which would swallow it
            self._deferred = self._deferred or error
            self._context.wake_up()
        self._levels.pop(current).release()
        self.loops.remove(current)

    def _record_end(self, level: Level) -> None:
        context, current = self._context, level.loop
        self._history.note(current, step=current.step)
        self._history.look_for_training(level)
        if level.has_place:
            context.ranks.go_past(level.last_place())
        if current.driver.is_for and (parent := level.parent) is not None:
            parent.count_finished(level)
            self._forecast.note_inner_loop(current, parent.loop)
            self._pasts.record_end(level, parent)
            self.stepper.make_up_for(level)
        if level is context.top:
            self._leave_the_top(level)
        elif level.had_save_points:
            self._state.leave(current)

    def _leave_the_top(self, top: Level) -> None:
        context = self._context
        is_skipped = self.replay is not None and self.replay.skips(top.loop)
        try:
            if context.phase is Phase.TRAINING or is_skipped:
                self._stages.record_end(top, is_skipped)
        finally:
            context.phase = Phase.AFTER if context.phase is Phase.TRAINING else context.phase
            self._state.leave(top.loop)
        if not is_skipped:
            for observer in context.observers:
                observer.on_loops_left()
            self._state.refuse_retrace(context.steps())
