"""What the user is told about loops: which have no save points and why, and which have data that will not resume."""

from resumable._consent import Concern, warn_of_loss
from resumable._engine.shared.context import Context
from resumable._engine.shared.levels import Level
from resumable._engine.shared.save_points import Obstacle
from resumable._errors import notify

_PUT_OUTERMOST = "put loop() outermost, as in `for a, b in resumable.loop(zip(first, second)):`"
#: These obstacles get no notice: the user already knows of them, or is told of them for another loop.
_UNTOLD = (None, Obstacle.NO_FOR, Obstacle.PARENT, Obstacle.LEAVING, Obstacle.SECOND_TOP_LEVEL)
#: Nobody has asked for save points in such a loop, where the library has chosen the loops.
_NOT_WORTH_IT = (Obstacle.SHORT, Obstacle.UNRECORDED)


class Notices:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._told: set[tuple[str, Obstacle]] = set()
        self._lost: set[tuple[str, str]] = set()

    def of_obstacle(self, level: Level, detail: str = "") -> None:
        """Tells the user why a pass has no save points, once for each loop and reason."""
        loop, obstacle = level.loop, level.obstacle
        if obstacle is Obstacle.NO_FOR and loop.driver.feeds_a_for and (level.parent is None or level.parent.can_save):
            detail = _PUT_OUTERMOST
        elif obstacle in _UNTOLD or (level.chain()[0].loop.spec.is_chosen and obstacle in _NOT_WORTH_IT):
            return
        elif obstacle is Obstacle.NO_ROOM and level.parent is not None:
            detail = level.parent.inner_detail
        if obstacle is not None and (loop.driver.where, obstacle) not in self._told:
            self._told.add((loop.driver.where, obstacle))
            which = f"{loop.spec.label} ({loop.driver.where})"
            reason = f"{obstacle.value}: {detail}" if detail else obstacle.value
            notify(
                f"no save points in {which} this time, so a save waits for it to end: {reason}", page="no-save-points"
            )

    def of_second_top_level(self, level: Level) -> None:
        """Tells of a second top-level loop, if no weights are known by which to see whether it trains."""
        if level.obstacle is Obstacle.SECOND_TOP_LEVEL and self._context.state.weights_stamp() is None:
            label = level.loop.spec.label
            notify(f"the loop {label!r} has no save points: {Obstacle.SECOND_TOP_LEVEL.value}", page="second-loop")

    def of_training(self, level: Level) -> None:
        """A pass has been seen to train. Speak up if it does so where nothing saves."""
        loop, top = level.loop, self._context.top
        trains = f" ({loop.driver.where}) trains"
        if not loop.driver.is_for and not self._moves_with_a_saving_loop(level):
            rest = f"{trains} but has no save points, since {Obstacle.NO_FOR.value}: {_PUT_OUTERMOST}."
            cause, message = f"the loop {loop.key}{rest}", f"the loop {loop.spec.label!r}{rest}"
            self._context.ledger.tell(Concern(cause, message, None, "no-save-points", touches_results=False))
        elif level.obstacle is Obstacle.SECOND_TOP_LEVEL and top is not None:
            rest = (
                f"{trains} but has no save points, since a resume could not skip the loop {top.loop.spec.label!r} "
                "before it. Wrap the loop around both, or give each phase its own Run."
            )
            cause, message = f"the loop {loop.key}{rest}", f"the loop {loop.spec.label!r}{rest}"
            self._context.ledger.tell(Concern(cause, message, None, "second-loop", touches_results=False))

    def _moves_with_a_saving_loop(self, level: Level) -> bool:
        driven = [it for it in self._context.levels.values() if it.loop.driver.is_for]
        if not driven or not driven[-1].can_save:
            return False
        return driven[-1] is not level.parent or driven[-1].loop.index != level.parent_index

    def of_source(self, level: Level) -> None:
        """As a pass begins, warns if its source will not resume exactly."""
        for reason in self._context.state.source_concerns(level.loop):
            self._lose_order(level, reason)

    def of_replay_problem(self, top: Level, problem: str) -> None:
        self._lose_order(top, f"{problem}. A resume reads that source again, and may not come to the same place.")

    def _lose_order(self, level: Level, reason: str) -> None:
        """Once for each loop. Its label does not tell loops apart, as it may hold the epoch's number."""
        if (level.loop.key, reason) not in self._lost:
            self._lost.add((level.loop.key, reason))
            warn_of_loss(f"the loop {level.loop.spec.label!r}: {reason}", page="data-order")
