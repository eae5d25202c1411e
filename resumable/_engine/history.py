"""What a run has learnt about its loops: their step counts, which of them train, and which nest."""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from resumable._bytecode import Site
from resumable._engine.levels import Level
from resumable._engine.program import Program
from resumable._engine.save_points import Obstacle
from resumable._errors import ResumeError, notify
from resumable._loops.passes import Pass
from resumable._loops.sources import carries_state
from resumable._state.records import LoopHistory
from resumable._state.tracker import hold

#: Seconds that a run may spend on recording iterations in which an inner loop is possible, but not expected.
_GUESSING = 1.0


class History:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._leaves: set[Site] = set()  # no loop can begin inside these
        self._time_for_guesses = _GUESSING
        self._told: set[tuple[str, Obstacle]] = set()
        self._sources: dict[str, Callable[[], Any]] = {}

    def of(self, loop: Pass) -> LoopHistory:
        return self._program.loops.get(loop.key, LoopHistory())

    def note(self, loop: Pass, **facts: Any) -> None:
        if loop.driver.is_for:
            self._program.loops[loop.key] = replace(self.of(loop), **facts)

    def begin(self, level: Level) -> None:
        program, loop = self._program, level.loop
        name, iterable = loop.spec.name, loop.spec.iterable
        level.weights, level.trains = program.weights.stamp(), self.of(loop).trains
        if level.parent is not None:
            self._note_nesting(level.parent.loop, loop)
            self.tell_of_obstacle(level)
        for reason in loop.source.concerns():
            program.warn_once(f"the loop {name!r}: {reason}")
        is_hidden = level.parent is not None and id(iterable) not in program.in_reach
        is_reused = loop.key in self._sources and self._sources[loop.key]() is iterable
        if is_hidden and is_reused and carries_state(iterable):
            program.warn_once(
                f"the data of the loop {name!r} keeps state from pass to pass, but is out of discovery's reach. "
                "Name it in state=."
            )
        if type(iterable).__weakrefoffset__:
            self._sources[loop.key] = hold(iterable)

    def tell_of_obstacle(self, level: Level, detail: str = "") -> None:
        loop, obstacle = level.loop, level.obstacle
        if obstacle in (None, Obstacle.NO_FOR, Obstacle.PARENT, Obstacle.LEAVING):
            return
        if (loop.driver.where, obstacle) not in self._told and obstacle is not None:
            self._told.add((loop.driver.where, obstacle))
            which = f"{loop.spec.name} ({loop.driver.where})"
            reason = f"{obstacle.value}: {detail}" if detail else obstacle.value
            notify(f"no save points in {which} this time: {reason}. A save waits for it to end")

    def tell_of_second_top_level(self, level: Level, top: Level | None) -> None:
        """Where no framework can tell whether it trains."""
        if level.obstacle is Obstacle.SECOND_TOP_LEVEL and top is not None and self._program.weights.stamp() is None:
            notify(
                f"the loop {level.loop.spec.name!r} has no save points: the run's one top-level loop was "
                f"{top.loop.spec.name!r}. If this one does the work, unwrap that one or move it before the run."
            )

    def _note_nesting(self, outer: Pass, inner: Pass) -> None:
        if inner.driver.is_for:
            self._leaves.discard(outer.driver.site)
            self.note(outer, nested_at=sorted({*self.of(outer).nested_at, outer.step})[-2:])

    def has_nested(self, loop: Pass) -> bool:
        return bool(self.of(loop).nested_at)

    def note_leaf(self, loop: Pass) -> None:
        self._leaves.add(loop.driver.site)

    def note_wrong_guess(self, seconds: float) -> None:
        self._time_for_guesses -= seconds

    def next_start(self, loop: Pass, step: int, is_free: bool) -> float:
        """The first step from this one whose start is worth recording, since an inner loop may begin in it."""
        if loop.driver.site in self._leaves:
            return math.inf
        if is_free or self._time_for_guesses > 0 or not step:
            return step
        if any(it.trains for key, it in self._program.loops.items() if key.startswith(f"{loop.key}/")):
            return step
        return min((it for it in _expected(self.of(loop).nested_at) if it >= step), default=math.inf)

    def notice_training(self, level: Level, innermost: Level | None, top: Level | None) -> None:
        """Learn whether a pass trains, and speak up if it does so without save points."""
        if level.trains or level.weights == self._program.weights.stamp():
            return
        loop, level.trains = level.loop, True
        self.note(loop, trains=True)
        which = f"the loop {loop.spec.name!r} ({loop.driver.where}) trains"
        if not loop.driver.is_for and not _moves_along(innermost, level):
            self._program.warn_once(
                f"{which} but has no save points, since {Obstacle.NO_FOR.value}. Put loop() "
                "outermost, as in `for a, b in resumable.loop(zip(first, second)):`."
            )
        elif level.obstacle is Obstacle.SECOND_TOP_LEVEL and top is not None:
            raise ResumeError(
                f"{which} after the run's top-level loop {top.loop.spec.name!r} has ended. Wrap the loop around both, "
                "or give each phase its own Run."
            )


def _expected(nested_at: list[int]) -> list[int]:
    """After steps in which an inner loop began: the next step, and the next of a validation at a fixed period."""
    if not nested_at:
        return []
    last = nested_at[-1]
    return [last, last + 1, 2 * last - nested_at[0]] if len(nested_at) > 1 else [last, last + 1, 2 * last, 2 * last + 1]


def _moves_along(innermost: Level | None, floating: Level) -> bool:
    """Whether a loop with save points advances together with one that has none."""
    if innermost is None or not innermost.can_save:
        return False
    return innermost is not floating.parent or innermost.loop.index != floating.parent_index
