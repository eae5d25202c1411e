"""Records what replayed code must see: each iteration's start, and what its finished inner loops left behind.

Small values are always recorded. Weights and large values are copied only if the code that follows reads them.
"""

from __future__ import annotations

import time

from resumable._arrays import LiveArray
from resumable._engine.files.keeper import Files
from resumable._engine.forecast import Forecast
from resumable._engine.history import History
from resumable._engine.levels import Level, Start, owned_by
from resumable._engine.program import Program
from resumable._engine.save_points import MAX_PAST_BYTES, Obstacle
from resumable._lookahead import reads
from resumable._lookahead.reach import nodes_read
from resumable._lookahead.reads import EVERYTHING, Reads
from resumable._plugins import ask
from resumable._protocols import Role
from resumable._state import digests
from resumable._state.capture import Captured
from resumable._state.graph import Scan
from resumable._state.nodes import Kind, Node
from resumable._state.selections import holds_unnamed_members


class PutOff(Exception):
    """A save has found that a resume from this save point would not be exact, and waits for a later one."""


class Pasts:
    def __init__(self, program: Program, history: History, forecast: Forecast, files: Files) -> None:
        self._program, self._history, self._forecast, self._files = program, history, forecast, files

    def record_start(self, level: Level) -> None:
        """Before the iteration's item is fetched."""
        loop, driver, began = level.loop, level.loop.driver, time.perf_counter()
        found = reads.in_iteration(driver.frame, driver.site, loop.spec.iterable)
        if self._history.of(loop).is_opaque:
            found.values.append(EVERYTHING)
        is_first = level.parent is None and not loop.step
        if not (found.sites or found.is_everything or is_first):
            self._forecast.note_leaf(loop)
            return
        record = level.record()
        if (captured := self._capture(level, found, skip=owned_by(level.chain()))) is not None:
            level.start = Start(record, captured, found, is_first)
            self._files.begin_past(loop.depth)
        self._forecast.note_cost(loop, time.perf_counter() - began)

    def record_end(self, level: Level, parent: Level) -> None:
        """An inner loop has been left. A replay skips it, and goes on with what it left behind."""
        start, driver = parent.start, level.loop.driver
        if start is None or parent.inner_obstacle is not None or level.obstacle is Obstacle.GUARDED:
            return
        has_failed = driver.is_asking() and not (level.loop.is_exhausted or level.loop.is_leaving)  # its source raised
        if not level.had_save_points or has_failed or not driver.is_leaving_plainly():
            parent.inner_obstacle = Obstacle.AFTER_ANOTHER
            return
        start.is_first = False
        found = reads.after_loop(driver.frame, driver.site, parent.loop.driver.frame, parent.loop.driver.site)
        if self._history.of(parent.loop).is_opaque:
            found.values.append(EVERYTHING)
        start.reads.guarded = found.guarded
        if not (found.sites or found.is_everything):
            parent.inner_obstacle = Obstacle.UNFORESEEN
            return
        found.values += start.reads.values  # the code may still hold what it made of those, in no variable
        start.reads = found
        if (captured := self._capture(parent, found)) is not None:
            start.finished[level.loop.key], start.counts[level.loop.key] = captured, level.loop.index
            self._files.begin_past(parent.loop.depth, level.loop.key)

    def check_foreseen(self, level: Level, parent: Level) -> None:
        """A loop has begun. If the look ahead did not find it, the way here may have read anything."""
        start, driver = parent.start, level.loop.driver
        if driver.is_for and self._forecast.is_leaf(parent.loop):
            self._history.note(parent.loop, is_opaque=True)
        if start is None or start.reads.is_everything or parent.inner_obstacle not in (None, Obstacle.UNFORESEEN):
            return
        was_foreseen = parent.inner_obstacle is None and driver.site in start.reads.sites
        if was_foreseen == driver.is_for:
            return
        self._history.note(parent.loop, is_opaque=True)
        if start.is_first:  # nothing has trained yet, so set-up code itself recreates this start
            start.captured.saved.is_first, start.reads.values = True, [EVERYTHING]
        else:
            parent.inner_obstacle = Obstacle.UNFORESEEN

    def _capture(self, level: Level, found: Reads, skip: set[int] | None = None) -> Captured | None:
        scan, read = self._scan(found)
        if self._program.wait_for_work(read):
            scan, read = self._scan(found)
        found.values = [it for it in found.values if id(it) not in scan.resized]
        pasts = level.start.captures() if level.start else []
        spent = sum(it.nbytes for it in {it for past in pasts for it in past.copies.values()})
        if spent + self._size(scan, read) > MAX_PAST_BYTES:
            level.inner_obstacle = Obstacle.TOO_LARGE
            return None
        level.inner_obstacle = None
        earlier = {key: it for past in pasts for key, it in past.copies.items()}
        return self._program.capture(scan, skip or (), read, earlier)

    def _scan(self, found: Reads) -> tuple[Scan, set[Node]]:
        """Scans, and finds the nodes that the code reads. Opening a large container may reveal more, so this repeats.

        A few large values are hashed, to tell whether they are still what set-up code made. The others are only
        sampled, and the save checks that they have not changed.
        """
        opened, allowance, tracker = set[int](), digests.CHEAP_BYTES, self._program.tracker
        while True:
            scan = self._program.scan(defers=lambda node: id(node.value) not in opened)
            read, count = nodes_read(found.values, scan), len(opened)
            for node in sorted(filter(_is_left_unread, read), key=tracker.cost):
                if tracker.may_have_changed(node) or (allowance := allowance - tracker.cost(node)) >= 0:
                    opened.add(id(node.value))
            if len(opened) == count or self._size(scan, read) > MAX_PAST_BYTES:
                return scan, read

    def _size(self, scan: Scan, read: set[Node]) -> int:
        """About how many bytes of arrays would be copied."""
        tracker = self._program.tracker
        arrays = (node for node in read if node.array and tracker.may_have_changed(node))
        sizes = {it.identity or node: it.nbytes for node in arrays if (it := node.array) and _needs_copy(it)}
        for owner, _, part in scan.parts():
            is_copied = owner in read and owner.handler is not None and owner.handler.role is not Role.LOG
            if is_copied and (array := ask("array", part)) is not None:
                sizes[array.identity or owner] = array.nbytes
        return sum(sizes.values())


def verify(chain: list[Level], program: Program, scan: Scan) -> None:
    """Raises `PutOff`, and turns off the inner save points, if a full scan shows that a replay would go wrong."""
    for level in chain[:-1]:
        assert level.start is not None
        trusted = {name for captured in level.start.captures() for name in captured.trusted}
        if any(None in program.tracker.changed.get(name, ()) for name in trusted):
            level.inner_obstacle = Obstacle.CHANGED_LATE
            chain[-1].lose_save_points(Obstacle.CHANGED_LATE, inside=level)
            raise PutOff
    for level in chain[1:]:
        if holds_unnamed_members(level.loop.spec.iterable, scan):
            chain[-1].lose_save_points(Obstacle.SELECTION, inside=level.parent)
            raise PutOff


def _needs_copy(array: LiveArray) -> bool:
    return array.mutable or array.is_transient


def _is_left_unread(node: Node) -> bool:
    return node.is_deferred and (digests.is_mutable(node) or node.kind is Kind.REDUCED)
