"""The loops of a run: which of them have save points, and what happens at one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Protocol

from resumable._errors import Stopped, notify
from resumable._loops import passes
from resumable._loops.agreement import FINISHED, Place
from resumable._loops.history import History
from resumable._loops.nest import Nest
from resumable._loops.passes import Pass, Resumed, Start
from resumable._loops.replay import Replay
from resumable._loops.saver import Saver, owned_by, place_in_data
from resumable._loops.scene import Scene
from resumable._loops.schedule import Schedule
from resumable._loops.sources import END, fingerprint
from resumable._options import Backend, Options
from resumable._progress import Progress, describe
from resumable._state.capture import random_state
from resumable._state.generators import Generators, scan_data
from resumable._state.graph import Scan
from resumable._state.records import Opening
from resumable._state.settings import read_settings, refuse_reuse
from resumable._state.tracker import Tracker
from resumable._storage.store import Store

#: Inner loops in one iteration that can have save points. Each that has finished is held in a checkpoint.
MAX_SIBLINGS = 32


class Host(Protocol):
    """The run's dealings with its directory, as far as the loops need them."""

    @property
    def is_probed(self) -> bool:
        """Whether a drill is watching, which needs each save to be durable at once."""

    def find_replay(self) -> Replay | None:
        """At the first top-level loop."""

    def training_begins(self, scan: Scan, replay: Replay | None) -> None: ...

    def training_ends(self) -> None: ...

    def training_is_left(self) -> None:
        """The top-level loop has closed, by `break` too."""

    def position_is_settled(self) -> None:
        """A resume has arrived, or there is none: the directory may now be changed."""

    def visit(self, chain: list[Pass]) -> bool | None:
        """At each save point. An answer overrides the schedule."""

    def tick(self, now: float) -> float:
        """Whenever a loop looks up from its items. Returns when it next must."""


class Session(Nest):
    def __init__(self, options: Options, store: Store, bar: Backend, host: Host) -> None:
        super().__init__(bar)
        self._options, self._host = options, host
        self.allows_inexact = options.allow_inexact
        self.scene = Scene(options)
        self.saver = Saver(options, store, self.scene, self.wake_up)
        self.timer = Schedule(options, lambda: self.saver.writer.is_busy)
        self.replay: Replay | None = None
        self.top: Pass | None = None  # the top-level training loop
        self.last_scan: Scan | None = None  # taken as that loop was left
        self.deferred: Exception | None = None  # from a loop that closed where nothing can be raised
        self.last_progress: list[Progress] = []  # where the run stopped
        self._has_looked = False
        self._rehearsed: set[int] = set()  # levels
        self._baselines: dict[Pass, tuple[Tracker, Scan]] = {}
        self._history = History(self.scene)

    def wake_up(self) -> None:
        for current in list(self.open):
            current.rouse()

    @property
    def can_save(self) -> bool:
        return self.top is not None and not self.top.is_closed and not self.top.is_leaving and not self.replay

    def chain(self) -> list[Pass]:
        return [current for current in self.open if current.is_protected]

    def raise_deferred(self) -> None:
        error, self.deferred = self.deferred, None
        if error is not None:
            raise error
        self.saver.writer.check()

    # Opening a loop

    def prepare(self, current: Pass) -> Iterator[Any]:
        self.raise_deferred()
        if not self._has_looked and not current.driver.suspends:
            self._has_looked, self.replay = True, self._host.find_replay()
        if self.replay and not current.driver.suspends:
            if self.replay.reopens(current) or self.replay.left_by(current) is not None:
                return Resumed(current)
        elif self._may_protect(current):
            if current.parent is None:  # before `iter`, which may change variables too
                self._baselines = {current: self.scene.baseline()}
            current.data_generators = Generators(scan_data(current.spec.iterable))
            current.opening = self._opening(current)
        return super().prepare(current)

    def _opening(self, current: Pass) -> Opening:
        assert current.data_generators is not None
        iterable, generators = current.spec.iterable, self.scene.generators.capture()
        stop = iterable.stop if isinstance(iterable, range) else None
        return Opening(random_state(), generators, current.data_generators.capture(), current.source.shape(), stop)

    def _may_protect(self, current: Pass) -> bool:
        parent = current.parent
        if current.driver.suspends:
            return False
        if parent is None:  # a loop that only evaluated, before training began, gives way to the next
            top = self.top
            return top is None or (top.is_closed and top.mark is not None and not top.trains)
        start = parent.start
        if start is None or parent.is_leaving or not start.is_replayable or len(start.finished) >= MAX_SIBLINGS:
            return False
        return start.mark == self.scene.weights.mark()

    def begin(self, current: Pass) -> Any:
        planned = current.parent
        self.register(current)
        current.base = current.saved_step = self._history.steps_before(current)
        baseline = self._baselines.pop(current, None)
        if self.replay and current.is_driven and self._is_on_the_way(current, self.replay):
            return self._resume(current, self.replay)
        if current.iterator is None:
            current.iterator = current.source.open()
        if current.is_driven and current.opening and current.parent is planned:
            self._protect(current, baseline)
            if current.parent is not None and self.scene.tracker.has_missed_a_rewrite:
                current.is_protected = False  # for this iteration: the next one's start will hold a copy
                self.scene.tracker.leave(current.level)
        elif current.parent is None and baseline is None:
            self.scene.scan(everything=True)  # to learn of the weights that it must not train
            if current.is_driven and self.top is not None and self.scene.weights.mark() is None:
                notify(
                    f"the loop {current.spec.name!r} has no save points: the run's one top-level loop was "
                    f"{self.top.spec.name!r}. If this one does the work, unwrap that one or move it before the run."
                )
        self._history.begin(current)
        self.show_bar(current)
        return self.advance(current)

    def _protect(self, current: Pass, baseline: tuple[Tracker, Scan] | None) -> Scan:
        current.is_protected = True
        if baseline is None:
            scan = self.scene.scan()
            self.scene.tracker.enter(scan, current.level)
        else:
            self.scene.tracker, scan = baseline
            self.scene.settings, warnings = read_settings(scan, self.scene.tracker)
            for message in warnings:
                self.scene.warn_once(message)
            self.top, self.last_scan = current, None
            self._host.training_begins(scan, self.replay)
        node = scan.node(current.spec.iterable)
        if node is not None and (known := self.scene.tracker.known(node)) is not None and known.level == 0:
            self._history.note(current, data=known.name)
        return scan

    # Resuming

    def _is_on_the_way(self, current: Pass, replay: Replay) -> bool:
        if current.parent is not None:
            return current.parent.is_protected
        return replay.reopens(current) or not replay.is_set_up(current)

    def _resume(self, current: Pass, replay: Replay) -> Any:
        scene = self.scene
        if (left := replay.left_by(current)) is not None:
            replay.restore_left(self._protect(current, None), left)
            current.is_exhausted, current.mark = True, scene.weights.mark()
            assert current.parent is not None and current.parent.start is not None
            current.parent.start.mark = current.mark
            return END
        if not replay.reopens(current):
            raise replay.astray(f"the program began the loop {current.key!r} instead")
        if current.parent is None:
            replay.check(self._protect(current, self.scene.baseline()))
        else:
            scene.scan()  # for the generators as they are now
        current.data_generators = Generators(scan_data(current.spec.iterable))
        has_reopened = replay.reopen(current, self.skip)
        scan = self._protect(current, None) if current.parent else scene.scan()
        is_there = replay.is_last(current) or not has_reopened
        if is_there:
            if has_reopened:
                replay.look_ahead(current)
            replay.arrive(scan, self.chain())
            self.replay = None
            self._host.position_is_settled()
            self._after_arrival()
        else:
            replay.rewind(current, scan)
        del scan
        if not has_reopened:
            current.opening = self._opening(current)
            current.iterator = current.source.open()
        self._history.begin(current)
        self.show_bar(current)
        current.skips_save = True
        item = self.advance(current)
        if has_reopened and not current.is_leaving:
            replay.compare_item(current, item)
        return item

    def _after_arrival(self) -> None:
        """The restore has touched the weights, but that was no training."""
        self.scene.scan()
        mark = self.scene.weights.mark()
        for current in self.chain():
            current.mark = mark
            if current.start is not None:
                current.start.mark = mark
        self.timer.saved()

    # Handing out an item

    def advance(self, current: Pass) -> Any:
        if self._passes_quietly(current):
            return current.fetch()
        self.raise_deferred()
        if current.is_protected and not current.driver.is_asking():
            return current.fetch()  # a `next` in the loop's body
        if self.replay and current.start is not None:
            raise self.replay.astray(f"an iteration of {current.spec.name!r} ended without it")
        if current.index.bit_count() == 1:  # often at first, and ever more rarely
            self._notice_training(current)
        if not current.is_protected or current.is_leaving:
            return super().advance(current)
        self.end_iteration(current)
        self.raise_deferred()
        current.start = None
        return self._save_point(current)

    def _passes_quietly(self, current: Pass) -> bool:
        """With several ranks, every item comes here to note its place. Mostly that is all there is to do."""
        team = self.timer.agreement
        if team is None or current.index >= current.due or passes.clock() >= current.quiet_until:
            return False
        return team.pass_by(self._place())

    def _save_point(self, current: Pass) -> Any:
        spec, writer = current.spec, self.saver.writer
        is_at_limit = spec.stop_at is not None and current.step >= spec.stop_at
        is_saving, stop = self._wants_save(current, is_at_limit)
        if is_saving:
            current.saved_step = current.step
            self.saver.checkpoint(self.chain(), self._place(), self._options.background and not stop)
            self.timer.saved()
        # After the first step, and after the first epoch.
        if current.index and current.level not in self._rehearsed and not self.replay:
            self._rehearsed.add(current.level)
            if not is_saving:
                self.saver.rehearse(self.chain())
        if is_at_limit:
            writer.finish()
            self.leave_all(current)
            item = END
        else:
            self.schedule(current)
            item = self._fetch(current, is_saving, stop)
        if is_saving and (stop or not self._options.background or self._host.is_probed):
            writer.wait()
            self.timer.saved()
        # A save that the ranks could not agree on is tried again, and the stop with it.
        if stop and (not is_saving or (self.saver.latest and self.saver.latest.name)):
            raise self._stopped(stop, is_saving)
        return item

    def _wants_save(self, current: Pass, is_at_limit: bool) -> tuple[bool, list[Any] | None]:
        is_first, current.skips_save = current.skips_save, False
        if is_first:  # the checkpoint that was just restored is this very point
            return False, None
        if self.timer.agreement and not self._is_shared(current):
            self._notice_training(current)
            if not self._is_shared(current):
                return False, None
        is_due, stop = self.timer.decide(self._place())
        every = current.spec.save_every
        is_due |= every is not None and current.step % every == 0 and current.step != current.saved_step
        override = self._host.visit(self.chain())
        if self.scene.is_retracing(self.open):
            return False, stop
        return (is_due if override is None else override) or is_at_limit or (is_due and bool(stop)), stop

    def _is_shared(self, current: Pass) -> bool:
        """Whether every rank can be trusted to run this loop. Only one may validate."""
        return current.parent is None or current.trains or current.mark is None

    def _place(self) -> Place:
        return [current.index for current in self.open if current.is_protected]

    def _fetch(self, current: Pass, is_saving: bool, stop: list[Any] | None) -> Any:
        if self._history.needs_start(current):
            scan, place = self.scene.scan(), place_in_data(current)
            captured = self.scene.capture(scan, skip=owned_by(self.chain()))
            self.scene.tracker.watch_large(scan)
            current.start = Start(place, captured, self.scene.weights.mark())
            current.rouse()
            del scan
        try:
            item = current.fetch()
        except Exception as error:
            self.saver.writer.finish()
            if stop is None:
                raise
            self.saver.writer.wait()  # the signal has killed the loader's workers, but the save is whole
            raise self._stopped(stop, is_saving) from error
        if is_saving or current.start is not None:
            mark = fingerprint(item)
            if is_saving:
                self.saver.writer.finish(mark)
            if current.start is not None:
                current.start.item = mark
        return item

    def _stopped(self, stop: list[Any], has_saved: bool) -> Stopped:
        self.last_progress = [current.progress() for current in self.chain()]
        where = describe(self.last_progress)
        if self.saver.rank == 0:
            saved = "saved and stopped" if has_saved else "stopped without a new checkpoint"
            notify(f"{stop[1]}: {saved} at {where}. Run the same command to go on.")
        return Stopped(stop[0])

    def schedule(self, current: Pass) -> None:
        super().schedule(current)
        if not current.trains or current.level not in self._rehearsed:
            current.due = min(current.due, 1 << current.index.bit_length())
        current.wake = min(current.wake, self._host.tick(passes.clock()))
        if current.is_protected:
            if (every := current.spec.save_every) is not None:
                current.due = min(current.due, current.index + every - current.step % every)
            current.wake = min(current.wake, self.timer.wake)
            if self.timer.agreement is not None:
                current.quiet_until, current.wake = current.wake if self._is_shared(current) else -math.inf, -math.inf
            if self.timer.wake == -math.inf:  # read again: a signal may have come in between
                current.rouse()

    def _notice_training(self, current: Pass) -> None:
        if not self.replay:
            self._history.notice_training(current, self.innermost(), self.top)

    # Closing a loop

    def end(self, current: Pass) -> None:
        self._notice_training(current)
        if current is self.top and current.is_exhausted:
            self._host.training_ends()
            self._refuse_retrace()
            if not current.was_finished:
                is_shared = self.timer.agreement is not None  # a rank must not wait here for one that trains on
                self.saver.checkpoint([current], FINISHED, self._options.background or is_shared)
                self.saver.writer.finish()
                if not (self._options.background or is_shared):
                    self.saver.writer.wait()
            if self.timer.stop and self.timer.agreement is None:
                self.saver.writer.wait()
                raise self._stopped(self.timer.stop, has_saved=True)

    def _refuse_retrace(self) -> None:
        if self.scene.is_retracing(self.open) and self.scene.retrace is not None:
            changes, self.scene.retrace = self.scene.retrace.changes, None
            refuse_reuse(self._options.directory, changes)

    def closing(self, current: Pass) -> None:
        try:
            self._record_end(current)
        except Exception as error:  # this runs as a generator is finalized, which would swallow it
            self.deferred = self.deferred or error
            self.wake_up()

    def _record_end(self, current: Pass) -> None:
        scene, start = self.scene, current.parent.start if current.parent else None
        self._history.note(current, step=current.step)
        self._notice_training(current)
        if current.is_driven and start is not None:
            is_untrained = start.mark == scene.weights.mark()
            if current.is_protected and is_untrained and current.driver.is_leaving_plainly():
                start.finished[current.key] = scene.capture(scene.scan())
            else:
                start.is_replayable = False
        if current.is_protected:
            if self.timer.agreement is not None and self._is_shared(current):
                self.timer.agreement.arrive([*self._place()[:-1], math.inf], is_save_point=False)
            if current is self.top:
                self.last_scan = scene.scan(full=not current.is_exhausted)  # for the `final` snapshot
                self._host.training_is_left()
                self._refuse_retrace()
            else:
                scene.tracker.leave(current.level)
