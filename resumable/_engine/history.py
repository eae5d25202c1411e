"""What a run has learnt about its loops, and keeps in its checkpoints: their step counts, and which of them train."""

from typing import Any

from msgspec.structs import replace

from resumable._engine.context import Context, Phase
from resumable._engine.levels import Level
from resumable._engine.notices import Notices
from resumable._engine.save_points import Obstacle
from resumable._loops.passes import Pass
from resumable._state.records import LoopHistory


def is_time_to_look(index: int) -> bool:
    """After 1, 2, 4, 8 items and so on: often at first, and ever more rarely."""
    return index.bit_count() == 1


def next_time_to_look(index: int) -> int:
    return 1 << index.bit_length()


class History:
    def __init__(self, context: Context, notices: Notices) -> None:
        self._context, self._program, self._notices = context, context.program, notices

    def of(self, loop: Pass) -> LoopHistory:
        return self._program.histories.get(loop.key, LoopHistory())

    def note(self, loop: Pass, **facts: Any) -> None:
        if loop.driver.is_for:
            self._program.histories[loop.key] = replace(self.of(loop), **facts)

    def trains_inside(self, loop: Pass) -> bool:
        return any(it.trains for key, it in self._program.histories.items() if key.startswith(f"{loop.key}/"))

    def watch_for_training(self, level: Level) -> None:
        """As a pass begins. Among short iterations that would cost too much, and earlier passes have been watched."""
        is_short = level.obstacle is Obstacle.SHORT
        level.weights_stamp = level.parent.weights_stamp if is_short and level.parent else self._program.weights.stamp()
        level.trains = self.of(level.loop).trains

    def look_for_training(self, level: Level) -> None:
        """This raises if the pass trains after the top-level loop has ended."""
        if level.trains or level.obstacle is Obstacle.SHORT or self._context.phase is Phase.REPLAYING:
            return
        if level.weights_stamp != self._program.weights.stamp():
            level.trains = True
            self.note(level.loop, trains=True)
            self._notices.of_training(level)
