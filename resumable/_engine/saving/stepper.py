"""What happens before each item at which a pass asks the engine: saving, stopping, and planning the next time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from resumable._cpython.bytecode import Site
from resumable._engine.saving.forecast import Forecast
from resumable._engine.saving.history import History
from resumable._engine.saving.notices import Notices
from resumable._engine.saving.pasts import Pasts
from resumable._engine.saving.saver import Manner, PutOff, Saver
from resumable._engine.saving.schedule import Schedule
from resumable._engine.shared.context import Context, Phase
from resumable._engine.shared.levels import Level
from resumable._engine.shared.ranks import Stop
from resumable._engine.shared.save_points import Obstacle
from resumable._errors import Stopped, notify, stopped
from resumable._loops import meter
from resumable._progress import Progress, describe, next_time_to_look
from resumable._protocols import END
from resumable._storage.writing.save import Save

_NOT_YET: Any = object()


class Stepper:
    def __init__(self, context: Context, saver: Saver, history: History, forecast: Forecast, notices: Notices) -> None:
        self._context, self._saver, self._history = context, saver, history
        self._forecast, self._notices = forecast, notices
        self._sees_every_item = any(observer.sees_every_item for observer in context.observers)
        self._rehearsed: set[Site] = set()
        self.schedule = Schedule(context, lambda: saver.writer.is_busy)
        self.pasts = Pasts(context, history, forecast, saver, self.schedule)
        self.is_stopping = False  # the save before a stop is under way
        #: Set once `Stopped` has been raised. A program that catches it has skipped work, and must not be saved.
        self.exit_code: int | None = None
        self.stopped_at: list[Progress] = []

    def try_to_pass_by(self, level: Level) -> bool:
        """The fast path for several ranks: notes the place, and returns True if nothing else is due at this item."""
        if meter.clock() >= level.quiet_until or level.loop.index >= level.loop.ask_at_index or level.loop.is_leaving:
            return False
        return self._context.ranks.pass_by(level.place())

    def next_item(self, level: Level) -> Any:
        """Saves or stops if that is due, and returns the next item. The previous iteration's inner loops are closed."""
        self._stay_stopped()
        if level.can_save and not level.loop.is_leaving:
            if level.has_nested:
                self._forecast.note_nested_iteration(level)
            elif level.start is not None:
                self._forecast.note_plain_iteration(level.loop)
            level.forget_iteration()
            self._context.state.end_pasts(level.loop.depth)
            self._check_source(level)
            self._check_earlier_passes(level)
        if level.can_save and not level.loop.is_leaving:
            try:
                return self._save_point(level)
            except PutOff:
                if level.can_save:
                    return self._fetch(level, None, None)
                self._notices.of_obstacle(level, self._saver.waiting.reason_at(level) or "")
        if level.loop.must_leave():
            return END
        if level.has_place:  # the other ranks must not wait for a save here, or anywhere inside this item
            self._context.ranks.go_past([*level.place(), math.inf])
        self._plan(level)
        return level.loop.fetch()

    def _check_earlier_passes(self, level: Level) -> None:
        if self._saver.waiting.reason_at(level) is not None:
            level.lose_save_points(Obstacle.UNSAVABLE)

    def _check_source(self, level: Level) -> None:
        """If the source could not be replayed, an inner loop loses its save points, and the top-level loop warns."""
        if (problem := level.source_problem()) is None:
            return
        if level.parent is not None:
            level.lose_save_points(Obstacle.SOURCE)
            self._notices.of_obstacle(level, problem)
        else:
            self._notices.of_replay_problem(level, problem)

    def _save_point(self, level: Level) -> Any:
        is_saving, stop = self._wants_save(level)
        site = level.loop.driver.site
        # After its first item, each loop learns what a save in it would lose.
        if level.loop.index and site not in self._rehearsed and self._context.phase is not Phase.REPLAYING:
            self._rehearsed.add(site)
            if not is_saving:
                self._rehearse(level)
        if is_saving:
            return self._save_and_fetch(level, stop)
        item = self._fetch(level, None, stop)
        if stop:
            raise self._stopped(stop, has_saved=False)
        return item

    def _rehearse(self, level: Level) -> None:
        try:
            self._saver.rehearse(level.chain())
            self._check_source(level)  # which may have turned out not to be savable
            if not level.can_save:
                raise PutOff
        except PutOff:
            if not level.can_save:
                raise
            self._rehearsed = {it.loop.driver.site for it in level.chain()}  # so that the inner loops look again

    def _wants_save(self, level: Level) -> tuple[bool, Stop | None]:
        context, current = self._context, level.loop
        is_just_resumed, level.is_just_resumed = level.is_just_resumed, False
        if is_just_resumed:
            return False, None
        if context.ranks.may_skip_loops and not level.is_run_by_all:
            self._history.look_for_training(level)
        is_run_by_all = not context.ranks.may_skip_loops or level.is_run_by_all
        is_due, stop = self.schedule.decide(level.place(), is_run_by_all)
        if is_run_by_all:  # these reasons are the same on every rank, so they need no agreement
            every = current.spec.save_every
            is_due |= every is not None and current.step % every == 0 and current.step != level.saved_step
            loops = [it.loop for it in level.chain()]
            answers = [observer.on_save_point(loops) for observer in context.observers]
            is_due = any(answers) or (is_due and (stop is not None or not self._sees_every_item))
            is_due |= current.is_at_limit
        return is_due and not context.is_retracing(), stop

    def _save_and_fetch(self, level: Level, stop: Stop | None) -> Any:
        level.saved_step, self.is_stopping = level.loop.step, stop is not None
        in_background = self._context.options.background and not stop
        is_awaited = not in_background or self._sees_every_item
        is_required = is_awaited or self.schedule.is_owed or level.loop.is_at_limit
        manner = Manner(in_background, is_awaited, is_required, is_urgent=stop is not None)
        item = _NOT_YET
        try:
            with self._saver.checkpoint(level.chain(), level.place(), manner) as save:
                self.schedule.restart_timer()
                # A source that is read again is checked by its next item. A stored one may do a step's work for that.
                if level.bookmark is None or not level.bookmark.is_stored:
                    item = self._fetch(level, save, stop)
        except PutOff:
            self.schedule.request_save(is_owed=False)  # at the next save point that there is
            self.is_stopping = False
            raise
        if is_awaited:
            self.schedule.restart_timer()
        if stop and save and save.name:  # if the ranks dropped the save, both it and the stop are tried again
            raise self._stopped(stop, has_saved=True)
        self.is_stopping = False
        return self._fetch(level, save, None) if item is _NOT_YET else item

    def _fetch(self, level: Level, save: Save | None, stop: Stop | None) -> Any:
        current = level.loop
        self._context.ranks.leave_save_point()
        if current.must_leave():
            return END
        is_forced = self._sees_every_item or self._context.phase is Phase.REPLAYING
        if self._forecast.begin_iteration(level, is_forced) and not stop:
            self.pasts.record_start(level, is_being_saved=save is not None)
        self._plan(level)
        try:
            item = current.fetch()
        except Exception as error:
            if stop is None:
                raise
            self._saver.writer.wait()  # the signal has killed the loader's workers, but the save is whole
            raise self._stopped(stop, has_saved=save is not None) from error
        assert level.bookmark is not None
        if save and not level.bookmark.is_stored:
            save.next_item = level.bookmark.fingerprint(item)
        if level.start:
            level.start.item = level.bookmark.fingerprint(item, is_outer=True) or ""
        return item

    def _plan(self, level: Level) -> None:
        """Work out when the pass must next ask: by the first index or time at which anything is due."""
        context, current, now = self._context, level.loop, meter.clock()
        current.plan()
        indices = [current.ask_at_index, *self._indices_due(level)]
        times = [current.ask_at_time] + [it.on_tick(list(context.levels), now) for it in context.observers]
        can_save = level.can_save
        times += [self.schedule.wake] if can_save else []
        current.ask_at_index, current.ask_at_time = min(indices), now if self._sees_every_item else min(times)
        if context.ranks.needs_every_place and level.has_place:
            level.quiet_until = current.ask_at_time if can_save else -math.inf
            current.ask_next_time()
        if can_save and self.schedule.wake == -math.inf:  # read again: a signal may have come in between
            level.ask_next_time()

    def _indices_due(self, level: Level) -> Iterator[float]:
        current = level.loop
        may_train, can_save = not level.trains and level.is_watched, level.can_save
        if may_train or can_save:
            yield next_time_to_look(current.index)
        if not can_save:
            return
        if (every := current.spec.save_every) is not None:
            yield current.index + every - current.step % every
        yield current.index + 1 if level.start else self._forecast.next_start(current, current.step + 1) - current.base

    def make_up_for(self, level: Level) -> None:
        """An inner pass has ended. If its `save_every` fell where it had no save point, the next one is used."""
        current, every = level.loop, level.loop.spec.save_every
        is_missed = every is not None and not level.can_save and current.step // every > current.base // every
        if is_missed and self._context.phase is Phase.TRAINING:
            self.schedule.request_save(is_owed=False)

    def save_the_end(self, top: Level) -> None:
        """Saves the end of the top-level loop once it has run out, and then stops if that was asked for."""
        self._stay_stopped()
        may_wait = self._context.ranks.may_wait_at_the_end
        if not top.was_finished:
            in_background = self._context.options.background or not may_wait
            with self._saver.checkpoint([top], top.last_place(), Manner(in_background, is_awaited=not in_background)):
                pass
        if self.schedule.stop and may_wait:
            self._saver.writer.wait()
            raise self._stopped(self.schedule.stop, has_saved=True)

    def _stay_stopped(self) -> None:
        if self.exit_code is not None and self._context.phase is Phase.TRAINING:
            raise stopped(self.exit_code)

    def _stopped(self, stop: Stop, has_saved: bool) -> Stopped:
        self.exit_code = stop.code
        self.stopped_at = [level.loop.progress() for level in self._context.saving_levels()]
        if self._context.ranks.rank == 0:
            saved = "saved and stopped" if has_saved else "stopped without a new checkpoint"
            notify(f"{stop.reason}: {saved} at {describe(self.stopped_at)}. Run the same command to go on.")
        return stopped(stop.code)
