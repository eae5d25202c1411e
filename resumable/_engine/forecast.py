"""Which iterations are worth recording: those in which an inner loop is expected, unless they are over in no time."""

from __future__ import annotations

import math

from resumable._bytecode import Site
from resumable._engine.history import History
from resumable._engine.levels import Level
from resumable._engine.save_points import SHORT_SECONDS, Obstacle
from resumable._loops import meter
from resumable._loops.passes import Pass

#: A loop of at most this many steps in all has every one recorded, and any other at least its first two.
FEW_STEPS = 64
#: An iteration is short only if recording its start takes more than this share of it.
_SHARE = 0.005


class Forecast:
    def __init__(self, history: History) -> None:
        self._history = history
        self._leaves: set[Site] = set()  # no loop can begin inside these
        self._costs: dict[Site, float] = {}  # the seconds that recording a start last took
        self._short: set[Site] = set()  # loops whose last iteration with an inner loop was short
        self._wanted: set[Site] = set()  # loops whose next iteration may reach an inner `save_every` or `stop_at`

    def is_leaf(self, loop: Pass) -> bool:
        return loop.driver.site in self._leaves

    def note_leaf(self, loop: Pass) -> None:
        self._leaves.add(loop.driver.site)

    def note_cost(self, loop: Pass, seconds: float) -> None:
        self._costs[loop.driver.site] = seconds

    def note_inner_loop(self, inner: Pass, outer: Pass) -> None:
        """As an inner loop ends, notes whether its next pass may reach its `save_every` or `stop_at`."""
        self._leaves.discard(outer.driver.site)
        every, stop_at, reach = inner.spec.save_every, inner.spec.stop_at, inner.step + max(inner.index, 1)
        if (every and reach // every > inner.step // every) or (stop_at is not None and reach >= stop_at):
            self._wanted.add(outer.driver.site)

    def note_nested_iteration(self, level: Level) -> None:
        """Notes whether an iteration that held an inner loop was short. `loop.step` already counts that iteration."""
        loop, site = level.loop, level.loop.driver.site
        cost = self._costs.get(site, 0.0)
        if meter.clock() - level.iteration_began < min(SHORT_SECONDS, cost / _SHARE) and self._was_just_nested(level):
            self._short.add(site)
        else:
            self._short.discard(site)
            self._history.note(loop, nested_at=[*self._history.of(loop).nested_at, loop.step - 1][-2:])
        level.nested_at = loop.step - 1

    def _was_just_nested(self, level: Level) -> bool:
        """Whether inner loops come in consecutive steps. Only those are costly to record; a rare one is not."""
        return level.nested_at == level.loop.step - 2 or level.loop.driver.site in self._short

    def next_start(self, loop: Pass, step: int) -> float:
        """The first step from this one whose start is to be recorded."""
        site = loop.driver.site
        if site in self._leaves:
            return math.inf
        if step < 2 or site in self._wanted or (loop.total is not None and loop.base + loop.total <= FEW_STEPS):
            return step
        if site not in self._short and self._history.trains_inside(loop):
            return step
        return min((it for it in _expected(self._history.of(loop).nested_at) if it >= step), default=math.inf)

    def begin_iteration(self, level: Level, is_forced: bool) -> bool:
        """Returns whether to record this iteration, and sets the obstacle that inner loops get if it is not."""
        loop, site = level.loop, level.loop.driver.site
        is_due = (is_forced and site not in self._leaves) or self.next_start(loop, loop.step) == loop.step
        self._wanted.discard(site)
        level.inner_obstacle = Obstacle.SHORT if site in self._short else Obstacle.UNRECORDED
        return is_due


def _expected(nested_at: list[int]) -> list[int]:
    """Predicts the steps with an inner loop from the last two: the very next step, and the next at a fixed period."""
    if not nested_at:
        return []
    first, last = nested_at[0], nested_at[-1]
    return [last + 1, 2 * last - first, *([2 * last, 2 * last + 1] if first == last or first < 2 else [])]
