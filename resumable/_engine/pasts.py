"""Records what replayed code must see: each iteration's start, and what its finished inner loops left behind."""

from __future__ import annotations

from resumable._engine.levels import Level, Start, owned_by
from resumable._engine.program import Program
from resumable._engine.save_points import Obstacle


class Pasts:
    def __init__(self, program: Program) -> None:
        self._program = program

    def record_start(self, level: Level) -> None:
        program = self._program
        scan, place = program.scan(), level.place_in_data()
        captured = program.capture(scan, skip=owned_by(level.chain()))
        program.tracker.watch_large(scan)
        level.start, level.inner_obstacle = Start(place, captured, program.weights.stamp()), None

    def lost(self, parent: Level) -> Obstacle | None:
        """What would keep a replay of the present iteration of `parent` from getting here."""
        has_trained = parent.start is not None and parent.start.weights != self._program.weights.stamp()
        return parent.inner_obstacle or (Obstacle.TRAINED_ABOVE if has_trained else None)

    def record_end(self, level: Level, parent: Level) -> None:
        if parent.start is None:
            return
        if level.can_save and self.lost(parent) is None and level.loop.driver.is_leaving_plainly():
            parent.start.finished[level.loop.key] = self._program.capture(self._program.scan())
        else:
            parent.inner_obstacle = Obstacle.AFTER_ANOTHER
