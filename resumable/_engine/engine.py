"""The supervisor of a run's loops: what happens as one opens, before its items, and as it closes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

from resumable._bytecode import Site
from resumable._engine.context import Context, Phase
from resumable._engine.directory import Directory
from resumable._engine.forecast import Forecast
from resumable._engine.history import History
from resumable._engine.levels import Level
from resumable._engine.pasts import PastIsLost, Pasts
from resumable._engine.ranks import FINISHED, Ranks, Stop
from resumable._engine.replay import Replay
from resumable._engine.save_points import Facts, Obstacle, obstacle
from resumable._engine.saver import Saver
from resumable._engine.schedule import Schedule
from resumable._errors import Stopped, notify
from resumable._loops import meter
from resumable._loops.fingerprints import next_item, outer_item
from resumable._loops.open_loops import OpenLoops
from resumable._loops.passes import Pass
from resumable._loops.sources import END
from resumable._loops.tape import Tape
from resumable._options import Backend
from resumable._progress import Progress, describe
from resumable._state.generators import Generators, scan_data
from resumable._state.graph import Scan
from resumable._state.records import Opening
from resumable._state.tracker import Tracker
from resumable._storage.writer import Save, Stage


class _Prepared:
    """What is noted at `iter`, before it is known whether a `for` statement drives the pass."""

    def __init__(self, parent: Pass | None) -> None:
        self.parent = parent
        self.baseline: tuple[Tracker, Scan] | None = None
        self.data_generators: Generators | None = None
        self.opening: Opening | None = None
        self.tape: Tape | None = None


class Engine:
    def __init__(self, context: Context, bar: Backend, join_ranks: Callable[[], Ranks]) -> None:
        self._context, self._program, self._join_ranks = context, context.program, join_ranks
        self.loops = OpenLoops(self, bar, context.options.allow_inexact)
        self.saver = Saver(context, self.wake_up)
        self.schedule = Schedule(context, lambda: self.saver.writer.is_busy)
        self.directory = Directory(context, self.saver)
        self._history = History(self._program)
        self._forecast = Forecast(self._history)
        self._pasts = Pasts(self._program, self._history, self._forecast)
        self._is_exacting = any(observer.is_exacting for observer in context.observers)
        self._prepared: weakref.WeakKeyDictionary[Pass, _Prepared] = weakref.WeakKeyDictionary()
        self._levels: dict[Pass, Level] = {}
        self._rehearsed: set[Site] = set()
        self._has_looked = False  # for a checkpoint
        self._deferred: Exception | None = None  # from a loop that closed where nothing can be raised
        self.replay: Replay | None = None
        self.top: Level | None = None  # the top-level training loop
        self.last_scan: Scan | None = None  # taken as that loop was left
        self.is_stopping = False  # the save before a stop is under way
        self.stopped_at: list[Progress] = []

    def chain(self) -> list[Level]:
        """The open loops that have save points, outermost first."""
        return [level for level in self._levels.values() if level.can_save]

    def wake_up(self) -> None:
        """Have every pass ask before its next item. Safe in a signal handler, and in any thread."""
        for level in list(self._levels.values()):
            level.ask_next_time()

    def raise_deferred(self) -> None:
        error, self._deferred = self._deferred, None
        if error is not None:
            raise error
        self.saver.writer.check()

    # Opening a loop

    def opening(self, current: Pass) -> None:
        self.raise_deferred()
        may_be_driven = not current.driver.suspends
        if may_be_driven and not self._has_looked:
            self._look_for_checkpoint()
        prepared = _Prepared(None)
        if self.replay and may_be_driven:
            if self.replay.reopens(current) or self.replay.left_by(current) is not None:
                return
        elif self._obstacle(current, may_be_driven) is None:
            if current.parent is None:  # before `iter`, which may change variables too
                prepared.baseline = self._program.baseline()
            prepared.parent, prepared.data_generators = current.parent, Generators(scan_data(current.spec.iterable))
            prepared.opening = self._program.opening(current, prepared.data_generators)
            prepared.tape, self._prepared[current] = Tape(current.source), prepared
            current.iterator = prepared.tape.open()
            return
        current.iterator = current.source.open()

    def _look_for_checkpoint(self) -> None:
        self._has_looked, self._context.ranks = True, self._join_ranks()
        self.replay = self.directory.find_replay()
        if self.replay:
            self._context.phase = Phase.REPLAYING
        else:
            self._announce_position()

    def _announce_position(self) -> None:
        self.directory.tidy()
        for observer in self._context.observers:
            observer.on_resume([level.loop for level in self.chain()], self._context.ranks.rank)

    def _obstacle(self, current: Pass, is_driven: bool) -> Obstacle | None:
        if current.parent is None:
            top = self.top
            has_trained = top is not None and (top.loop in self._levels or top.trains or top.weights is None)
            return obstacle(Facts(is_driven, is_top_level=True, has_trained=has_trained))
        parent = self._levels[current.parent]
        return obstacle(
            Facts(
                is_driven,
                parent_can_save=parent.can_save,
                is_parent_leaving=parent.loop.is_leaving,
                lost_past=parent.inner_obstacle,
                finished_siblings=len(parent.start.finished) if parent.start else 0,
            )
        )

    def opened(self, current: Pass) -> Any:
        self.loops.add(current)
        level = self._levels[current] = Level(current, self._levels[current.parent] if current.parent else None)
        if level.parent is not None:
            level.parent_index = level.parent.loop.index
            level.parent.has_nested |= current.driver.is_for
            level.parent.ask_next_time()
        current.base = level.saved_step = self._history.of(current).step
        prepared = self._prepared.pop(current, None)
        if self.replay and self.replay.leads_through(level):
            return self._resume(level, self.replay)
        if current.iterator is None:
            current.iterator = current.source.open()
        if level.parent is not None:
            self._pasts.check_foreseen(level, level.parent)
        level.obstacle = self._obstacle(current, current.driver.is_for)
        if level.can_save and prepared is not None and prepared.parent is current.parent:
            level.opening, level.data_generators, level.tape = prepared.opening, prepared.data_generators, prepared.tape
            self._give_save_points(level, prepared.baseline)
        else:
            level.obstacle = level.obstacle or Obstacle.NO_FOR
            if current.parent is None and prepared is None:
                self._program.scan(everything=True)  # to learn of the weights that it must not train
                self._history.tell_of_second_top_level(level, self.top)
        return self._begin(level)

    def _begin(self, level: Level) -> Any:
        self._history.begin(level)
        self.loops.show_bar(level.loop)
        return self.before_item(level.loop)

    def _give_save_points(self, level: Level, baseline: tuple[Tracker, Scan] | None) -> Scan:
        program, level.obstacle, level.is_named = self._program, None, True
        if baseline is None:
            scan = program.scan()
            program.tracker.enter(scan, level.loop.depth)
        else:
            scan = program.begin(*baseline)
            self.top, self.last_scan = level, None
            self._context.phase = Phase.REPLAYING if self.replay else Phase.TRAINING
            self.directory.training_begins(scan)
        if (name := program.name_from_set_up(scan, level.loop.spec.iterable)) is not None:
            self._history.note(level.loop, data=name)
        return scan

    # Resuming

    def _resume(self, level: Level, replay: Replay) -> Any:
        program, current = self._program, level.loop
        if level.parent is not None:
            self._pasts.check_foreseen(level, level.parent)
        if (left := replay.left_by(current)) is not None:
            replay.skip_finished(current, self._give_save_points(level, None), left)
            level.weights, level.trains = program.weights.stamp(), self._history.of(current).trains
            return END
        if not replay.reopens(current):
            raise replay.astray(f"the program began the loop {current.key!r} instead")
        if level.parent is None:
            replay.check(self._give_save_points(level, program.baseline()))
        else:
            program.scan()  # for the generators as they are now
        level.data_generators = Generators(scan_data(current.spec.iterable))
        has_reopened = replay.reopen(level, self.loops.skip)
        scan = self._give_save_points(level, None) if level.parent else program.scan()
        if replay.is_last(current) or not has_reopened:
            if has_reopened:
                replay.look_ahead(level)
            replay.arrive(scan, level.chain())
            self.replay, self._context.phase = None, Phase.TRAINING
            self._announce_position()
            self.schedule.saved()
        else:
            replay.rewind(current, scan)
        del scan
        if not has_reopened:
            level.opening = program.opening(current, level.data_generators)
            level.tape = Tape(current.source)
            current.iterator = level.tape.open()
        level.is_just_resumed = True
        item = self._begin(level)
        if has_reopened and not current.is_leaving:
            replay.compare_item(current, item)
        current.driver.count_from(current.index)
        return item

    # Handing out an item

    def before_item(self, current: Pass) -> Any:
        level = self._levels.get(current)
        if level is None:  # it was closed, yet something has kept its iterator
            return END
        if self._passes_quietly(level):
            return current.fetch()
        self.raise_deferred()
        if level.can_save and not current.driver.is_asking():
            return current.fetch()  # a `next` in the loop's body
        if self.replay and level.can_save and not level.is_just_resumed:
            raise self.replay.astray(f"an iteration of {current.spec.name!r} ended without it")
        if current.index.bit_count() == 1:  # often at first, and ever more rarely
            self._notice_training(level)
        if level.can_save and not current.is_leaving:
            self.loops.end_iteration(current)
            self.raise_deferred()
            self._end_iteration(level)
            self._check_source(level)
        if level.can_save and not current.is_leaving:
            return self._save_point(level)
        if not self.loops.may_go_on(current):
            return END
        self._go_past(level)
        self._plan(level)
        return current.fetch()

    def _passes_quietly(self, level: Level) -> bool:
        """With several ranks, every item comes here to note its place. Mostly that is all there is to do."""
        if meter.clock() >= level.quiet_until or level.loop.index >= level.loop.due or level.loop.is_leaving:
            return False
        return self._context.ranks.pass_by(level.place())

    def _go_past(self, level: Level) -> None:
        """Tell the other ranks that this one will not save here, or anywhere inside this item."""
        if level.has_place:
            self._context.ranks.go_past([*level.place(), math.inf])

    def _end_iteration(self, level: Level) -> None:
        if level.has_nested:
            self._forecast.note_nested_iteration(level)
        level.start, level.inner_obstacle, level.finished, level.has_nested = None, Obstacle.UNRECORDED, (0, 0), False

    def _check_source(self, level: Level) -> None:
        """An inner loop can do without its save points. The top-level one has none to fall back on."""
        if level.tape is None or (problem := level.tape.problem()) is None:
            return
        if level.parent is not None:
            level.obstacle = Obstacle.SOURCE
            self._history.tell_of_obstacle(level, problem)
        else:
            self._program.warn_once(
                f"the loop {level.loop.spec.name!r}: {problem}. A resume replays that source, and may not bring it to "
                "the same place. Loop over a range and fetch in the body, or give the source a state_dict."
            )

    def _save_point(self, level: Level) -> Any:
        is_saving, stop = self._wants_save(level)
        is_first = level.loop.index > 0 and level.loop.driver.site not in self._rehearsed and not self.replay
        try:
            if is_first:  # after its first item, every loop learns what a save in it would lose
                self._rehearsed.add(level.loop.driver.site)
            if is_saving:
                return self._save_and_fetch(level, stop)
            if is_first:
                self.saver.rehearse(level.chain())
        except PastIsLost:
            self._history.tell_of_obstacle(level)
            self.schedule.postpone(is_saving)
            self.is_stopping = False
            return self.before_item(level.loop)
        item = self._fetch(level, None, stop)
        if stop:
            raise self._stopped(stop, has_saved=False)
        return item

    def _save_and_fetch(self, level: Level, stop: Stop | None) -> Any:
        level.saved_step, self.is_stopping = level.loop.step, stop is not None
        in_background = self._context.options.background and not stop
        is_awaited = not in_background or self._is_exacting
        with self.saver.checkpoint(level.chain(), level.place(), in_background, is_awaited) as save:
            self.schedule.saved()
            item = self._fetch(level, save, stop)
        if is_awaited:
            self.schedule.saved()
        if stop and save.stage is Stage.COMMITTED:  # one that the ranks dropped is tried again, and the stop with it
            raise self._stopped(stop, has_saved=True)
        self.is_stopping = False
        return item

    def _wants_save(self, level: Level) -> tuple[bool, Stop | None]:
        current, is_just_resumed, level.is_just_resumed = level.loop, level.is_just_resumed, False
        if is_just_resumed:
            return False, None
        if not self._is_shared(level):
            self._notice_training(level)
        is_due, stop = self.schedule.decide(level.place(), level.is_run_by_all)
        if self._is_shared(level):
            every = current.spec.save_every
            is_due |= every is not None and current.step % every == 0 and current.step != level.saved_step
            for observer in self._context.observers:
                if (override := observer.on_save_point([it.loop for it in level.chain()])) is not None:
                    is_due = override or (is_due and stop is not None)
            is_due |= current.is_at_limit
        return is_due and not self._program.is_retracing(self.loops.passes), stop

    def _is_shared(self, level: Level) -> bool:
        """Whether a save here needs no word with other ranks to be sure that they all make it."""
        return self._context.ranks.size == 1 or level.is_run_by_all

    def _fetch(self, level: Level, save: Save | None, stop: Stop | None) -> Any:
        current = level.loop
        if current.is_at_limit:
            current.leave_with_parents()
            return END
        if self._forecast.begin_iteration(level, is_forced=self._is_exacting or self.replay is not None) and not stop:
            self._pasts.record_start(level)
        level.iteration_began = meter.clock()
        self._plan(level)
        try:
            item = current.fetch()
        except Exception as error:
            if stop is None:
                raise
            self.saver.writer.wait()  # the signal has killed the loader's workers, but the save is whole
            raise self._stopped(stop, has_saved=save is not None) from error
        if save:
            save.next_item = next_item(item, current.spec.iterable)
        if level.start:
            level.start.item = outer_item(item)
        return item

    def _stopped(self, stop: Stop, has_saved: bool) -> Stopped:
        self.stopped_at = [level.loop.progress() for level in self.chain()]
        if self._context.ranks.rank == 0:
            saved = "saved and stopped" if has_saved else "stopped without a new checkpoint"
            notify(f"{stop.reason}: {saved} at {describe(self.stopped_at)}. Run the same command to go on.")
        return Stopped(stop.code)

    def _plan(self, level: Level) -> None:
        """Work out when the pass must next ask."""
        current, now = level.loop, meter.clock()
        current.plan()
        is_watched = not level.trains and level.obstacle is not Obstacle.SHORT
        if is_watched or (level.can_save and (level.tape or current.driver.site not in self._rehearsed)):
            current.due = min(current.due, 1 << current.index.bit_length())
        wishes = [now if it.is_exacting else it.on_tick(self.loops.passes, now) for it in self._context.observers]
        current.wake = min([current.wake, *wishes])
        if level.can_save:
            if (every := current.spec.save_every) is not None:
                current.due = min(current.due, current.index + every - current.step % every)
            next_start = current.step + 1 if level.start else self._forecast.next_start(current, current.step + 1)
            current.due, current.wake = (
                min(current.due, next_start - current.base),
                min(current.wake, self.schedule.wake),
            )
        if self._context.ranks.size > 1 and level.has_place:
            level.quiet_until, current.wake = current.wake if level.can_save else -math.inf, -math.inf
        if level.can_save and self.schedule.wake == -math.inf:  # read again: a signal may have come in between
            level.ask_next_time()

    def _notice_training(self, level: Level) -> None:
        if not self.replay:
            innermost = self.loops.innermost()
            self._history.notice_training(level, self._levels[innermost] if innermost else None, self.top)

    # Closing a loop

    def ran_out(self, current: Pass) -> None:
        if (level := self._levels.get(current)) is None:
            return
        self._notice_training(level)
        if level is not self.top or not current.is_exhausted:
            return
        context, is_alone = self._context, self._context.ranks.size == 1
        for observer in context.observers:
            observer.on_last_item()
        self._program.refuse_retrace(self.loops.passes)
        if not level.was_finished:
            in_background = context.options.background or not is_alone  # no rank may wait for one that trains on
            with self.saver.checkpoint([level], FINISHED, in_background, is_awaited=not in_background):
                pass
        if self.schedule.stop and is_alone:
            self.saver.writer.wait()
            raise self._stopped(self.schedule.stop, has_saved=True)

    def closed(self, current: Pass) -> None:
        if current not in self.loops.passes:
            return
        self.loops.end_iteration(current)
        try:
            self._record_end(self._levels[current])
        except Exception as error:  # this runs as a generator is finalized, which would swallow it
            self._deferred = self._deferred or error
            self.wake_up()
        self._levels.pop(current).release()
        self.loops.remove(current)

    def _record_end(self, level: Level) -> None:
        context, current = self._context, level.loop
        self._history.note(current, step=current.step)
        self._notice_training(level)
        if level.has_place:
            context.ranks.go_past([*level.place()[:-1], math.inf])
        if current.driver.is_for and (parent := level.parent) is not None:
            trained, others = parent.finished
            parent.finished = (trained + 1, 0) if level.is_run_by_all else (trained, others + 1)
            self._forecast.note_inner_loop(current, parent.loop)
            self._pasts.record_end(level, parent)
        if level is self.top:
            context.phase = Phase.AFTER if context.phase is Phase.TRAINING else context.phase
            self.last_scan = self._program.scan(full=not current.is_exhausted)  # for the `final` snapshot
            for observer in context.observers:
                observer.on_loops_left()
            self._program.refuse_retrace(self.loops.passes)
        elif level.is_named:
            self._program.tracker.leave(current.depth)
