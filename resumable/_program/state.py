"""Answers the engine's questions about a real program, mostly by handing them on. Start here."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from resumable._arrays import Array
from resumable._cpython.calls import Function
from resumable._cpython.looking import is_a
from resumable._engine.shared.context import Context, Phase
from resumable._engine.shared.levels import Level
from resumable._engine.shared.parts import Bookmark, Taken
from resumable._engine.shared.state import Resume, State
from resumable._loops.passes import Pass
from resumable._migration.resuming import OlderResume
from resumable._program import warm_start
from resumable._program.bookmark import TapedBookmark, may_be_stored
from resumable._program.earlier_runs import EarlierRuns
from resumable._program.files.keeper import Files
from resumable._program.passes import TOP_SOURCE, PassIterators
from resumable._program.program import Program
from resumable._program.resuming import ProgramResume
from resumable._program.taking import Taker
from resumable._records import Ending, RankRecord, SavedState
from resumable._state.base.scopes import Reach
from resumable._state.changes.settings import refuse_reuse
from resumable._state.changes.tracker import Tracker, hold
from resumable._state.scan.graph import Scan
from resumable._state.scan.selections import selections
from resumable._state.snapshot.generators import carries_state
from resumable._storage.reading.checkpoint import Checkpoint

_OUT_OF_REACH = "its data keeps state from pass to pass, but is out of discovery's reach. Name it in state=."


class ProgramState(State):
    def __init__(self, context: Context, reach: Callable[[], Reach]) -> None:
        self._context = context
        self._top_source: dict[str, Any] = {}
        self.program = Program(context.options, reach, context.ledger, self._iterators)
        self.files = Files(context.store, self.program, context.options.keep, context.wake_up)
        self.taker = Taker(context, self.program, self.files)
        self.earlier_runs = EarlierRuns(context, self.program)
        #: Taken as the top-level loop was left, for the `final` snapshot.
        self.last_scan: Scan | None = None
        self._resume: Callable[[], ProgramResume | None] = lambda: None  # weakly, since it keeps files mapped
        self._baselines: weakref.WeakKeyDictionary[Pass, tuple[Tracker, Scan]] = weakref.WeakKeyDictionary()
        self._selections: weakref.WeakKeyDictionary[Pass, list[Any]] = weakref.WeakKeyDictionary()
        self._sources: dict[str, Callable[[], Any]] = {}

    def _iterators(self) -> PassIterators:
        return PassIterators(list(self._context.levels.values()), self._top_source)

    def take(self, chain: list[Level]) -> Taken:
        return self.taker.for_checkpoint(chain)

    def take_past(self, chain: list[Level], is_start: bool) -> Taken:
        return self.taker.for_past(chain, is_start)

    def take_end(self, top: Level) -> Taken:
        return self.taker.for_end(top)

    def rehearse(self, chain: list[Level]) -> Taken:
        return self.taker.for_rehearsal(chain)

    def is_misused(self) -> bool:
        return bool(self._context.options.state) and not self.program.tracker.has_checked_given

    def restore(self, saved: SavedState, chain: list[Level]) -> None:
        """For a state outside a resume, which has its own checks and its own order."""
        for handler in self.program.restore(self.program.scan(), saved).apply():
            handler.settle()

    def resume(self, checkpoint: Checkpoint, record: RankRecord, ending: Ending | None) -> Resume:
        kind = ProgramResume if record.format is None else OlderResume
        resume = kind(self._context, self.program, self.files, checkpoint, record, ending)
        self._resume, self.taker.has_earlier_losses = weakref.ref(resume), bool(resume.losses())
        return resume

    def _resuming(self) -> ProgramResume | None:
        return self._resume() if self._context.phase is Phase.REPLAYING else None

    def start_from(self, checkpoint: Checkpoint | None) -> None:
        warm_start.take_objects(self._context, self.program, checkpoint)

    def own_arrays(self) -> Iterable[Array]:
        return self.program.own_arrays()

    def weights_stamp(self, looks_anew: bool = False) -> Hashable | None:
        if looks_anew:
            self.program.refresh(as_at_set_up=True)
        return self.program.weights_stamp()

    def is_retracing(self, steps: Mapping[str, int]) -> bool:
        if self.program.retrace is not None and self.program.retrace.is_passed(steps):
            self.program.retrace = None
        return self.program.retrace is not None

    def refuse_retrace(self, steps: Mapping[str, int]) -> None:
        """Refuses a run with changed settings whose loops ended without getting further than the finished job's."""
        if self.is_retracing(steps) and self.program.retrace is not None:
            changes, self.program.retrace = self.program.retrace.changes, None
            refuse_reuse(self._context.options.directory, changes)

    def before_iter(self, loop: Pass) -> None:
        if loop.parent is not None:
            self._selections[loop] = selections(loop.spec.iterable)
            return
        self._top_source.clear()
        if may_be_stored(loop) and is_a(loop.spec.iterable, Iterator):
            self._top_source[TOP_SOURCE] = loop.spec.iterable
        if self._resuming() is None:
            self._baselines[loop] = self.program.baseline()

    def bookmark(self, loop: Pass) -> Bookmark:
        return TapedBookmark(loop, self.program)

    def source_concerns(self, loop: Pass) -> list[str]:
        iterable, concerns = loop.spec.iterable, list(loop.source.concerns())
        is_hidden = loop.parent is not None and id(iterable) not in self.program.in_reach
        is_reused = loop.key in self._sources and self._sources[loop.key]() is iterable
        if is_hidden and is_reused and carries_state(iterable):
            concerns.append(_OUT_OF_REACH)
        if type(iterable).__weakrefoffset__:
            self._sources[loop.key] = hold(iterable)
        return concerns

    def begin(self, top: Pass) -> None:
        if (resume := self._resuming()) is not None:
            self._baselines[top] = resume.baseline(top.key)
        self.program.begin(*self._baselines[top])
        self.last_scan = None

    def enter(self, loop: Pass) -> str | None:
        program = self.program
        if loop.parent is None:
            _, scan = self._baselines.pop(loop)
            program.replacements.watch(scan)
            if self._context.earlier:
                self.earlier_runs.forget_how_to_undo()
                self.files.begin_again(scan)
            else:
                self.earlier_runs.training_begins(scan)
                self.files.begin(scan, loop, self._context.ranks)
        else:
            scan = program.scan(held=self._selections.pop(loop, ()))
            program.tracker.enter(scan, loop.depth)
            self.files.end_stretch()
            program.replacements.watch(scan)
        program.note_devices(loop.depth)
        if (resume := self._resuming()) is not None:
            resume.scan = scan
        return program.name_from_set_up(scan, loop.spec.iterable)

    def leave(self, loop: Pass) -> None:
        self._baselines.pop(loop, None)
        if self._context.top is None or loop is not self._context.top.loop:
            self.program.tracker.leave(loop.depth)
            return
        self.program.weights_stamp()  # a last look at the weights, while the loop's function is still running
        self._top_source.clear()
        self.last_scan = self.program.scan(full=not loop.is_exhausted)

    def begin_past(self, depth: int, key: str = "") -> None:
        self.files.begin_past(depth, key)

    def end_pasts(self, depth: int) -> None:
        self.files.end_pasts(depth)

    def functions(self) -> Iterable[Function]:
        return self.program.code

    def make_room(self, needed: int) -> bool:
        return self.files.make_room(needed)
