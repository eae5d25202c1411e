"""What a run has learnt about its loops, and keeps in its checkpoints: their step counts, and which of them train."""

from typing import Any

from msgspec.structs import replace

from resumable._engine.saving.notices import Notices
from resumable._engine.shared.context import Context, Phase
from resumable._engine.shared.levels import Level
from resumable._loops.passes import Pass
from resumable._records import LoopHistory


class History:
    def __init__(self, context: Context, notices: Notices) -> None:
        self._context, self._state, self._notices = context, context.state, notices

    def of(self, loop: Pass) -> LoopHistory:
        return self._context.histories.get(loop.key, LoopHistory())

    def note(self, loop: Pass, **facts: Any) -> None:
        if loop.driver.is_for:
            self._context.histories[loop.key] = replace(self.of(loop), **facts)

    def trains_inside(self, loop: Pass) -> bool:
        return any(it.trains for key, it in self._context.histories.items() if key.startswith(f"{loop.key}/"))

    def may_have_trained(self, level: Level) -> bool:
        return level.trains or level.weights_stamp is None or self.trains_inside(level.loop)

    def watch_for_training(self, level: Level) -> None:
        """Stamps the weights as a pass begins, so that `look_for_training` can tell whether it changes them."""
        parent = None if level.is_watched else level.parent
        level.weights_stamp = parent.weights_stamp if parent else self._state.weights_stamp()
        level.trains = self.of(level.loop).trains

    def look_for_training(self, level: Level) -> None:
        """Notes whether the pass has changed the weights."""
        if level.trains or not level.is_watched or self._context.phase is Phase.REPLAYING:
            return
        if level.weights_stamp != self._state.weights_stamp():
            level.trains = True
            self.note(level.loop, trains=True)
            self._notices.of_training(level)
