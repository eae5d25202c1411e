"""What a run has learnt about its loops: their step counts, and which of them train."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from resumable._engine.context import Context, Phase
from resumable._engine.levels import Level
from resumable._engine.save_points import Obstacle
from resumable._errors import ResumeError, notify
from resumable._loops.passes import Pass
from resumable._loops.sources import carries_state
from resumable._state.records import LoopHistory
from resumable._state.tracker import hold

_PUT_OUTERMOST = "put loop() outermost, as in `for a, b in resumable.loop(zip(first, second)):`"


class History:
    def __init__(self, context: Context) -> None:
        self._context, self._program = context, context.program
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
        level.trains = self.of(loop).trains
        self.tell_of_obstacle(level)
        if level.obstacle is Obstacle.SHORT:  # earlier passes have been looked at, and this one must cost nothing
            level.weights = level.parent and level.parent.weights
            return
        level.weights = program.weights.stamp()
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
        if obstacle is Obstacle.NO_FOR and loop.driver.feeds_a_for and (level.parent is None or level.parent.can_save):
            detail = _PUT_OUTERMOST
        elif obstacle in (None, Obstacle.NO_FOR, Obstacle.PARENT, Obstacle.LEAVING, Obstacle.SECOND_TOP_LEVEL):
            return
        if obstacle is not None and (loop.driver.where, obstacle) not in self._told:
            self._told.add((loop.driver.where, obstacle))
            which = f"{loop.spec.name} ({loop.driver.where})"
            reason = f"{obstacle.value}: {detail}" if detail else obstacle.value
            notify(f"no save points in {which} this time: {reason}. A save waits for it to end")

    def tell_of_second_top_level(self, level: Level) -> None:
        """Where no framework can tell whether it trains."""
        top = self._context.top
        if level.obstacle is Obstacle.SECOND_TOP_LEVEL and top is not None and self._program.weights.stamp() is None:
            notify(
                f"the loop {level.loop.spec.name!r} has no save points: the run's one top-level loop was "
                f"{top.loop.spec.name!r}. If this one does the work, unwrap that one or move it before the run."
            )

    def trains_inside(self, loop: Pass) -> bool:
        return any(it.trains for key, it in self._program.loops.items() if key.startswith(f"{loop.key}/"))

    def notice_training(self, level: Level) -> None:
        """Learn whether a pass trains, and speak up if it does so without save points."""
        if level.trains or level.obstacle is Obstacle.SHORT or self._context.phase is Phase.REPLAYING:
            return
        if level.weights == self._program.weights.stamp():
            return
        top, driven = self._context.top, [it for it in self._context.levels.values() if it.loop.driver.is_for]
        loop, level.trains = level.loop, True
        self.note(loop, trains=True)
        which = f"the loop {loop.spec.name!r} ({loop.driver.where}) trains"
        if not loop.driver.is_for and not _moves_along(driven[-1] if driven else None, level):
            self._program.warn_once(f"{which} but has no save points, since {Obstacle.NO_FOR.value}: {_PUT_OUTERMOST}.")
        elif level.obstacle is Obstacle.SECOND_TOP_LEVEL and top is not None:
            raise ResumeError(
                f"{which} after the run's top-level loop {top.loop.spec.name!r} has ended. Wrap the loop around both, "
                "or give each phase its own Run."
            )


def _moves_along(innermost: Level | None, floating: Level) -> bool:
    """Whether a loop with save points advances together with one that has none."""
    if innermost is None or not innermost.can_save:
        return False
    return innermost is not floating.parent or innermost.loop.index != floating.parent_index
