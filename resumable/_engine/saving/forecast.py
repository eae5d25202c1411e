"""Which iterations are worth recording: those that may hold an inner loop, and are long beside what recording costs."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from resumable._cpython.bytecode import Site
from resumable._engine.saving.history import History
from resumable._engine.shared.levels import Level
from resumable._engine.shared.save_points import Obstacle
from resumable._loops import meter
from resumable._loops.passes import Pass

#: The share of an iteration's time for which recording it may hold training up.
SHARE = 0.005
#: A loop of at most so many steps in all is recorded whatever its share, until that has taken so many seconds.
FEW_STEPS, FREE_SECONDS = 64, 2.0
#: Beyond that share, how long iterations may be recorded in vain before only the expected ones are.
WASTED_SECONDS = 0.25


@dataclass
class _Costs:
    """In seconds, for one `for` statement."""

    #: How long training waited for the pasts of the last recorded iteration, and how long it takes to write them.
    pause: float = 0.0
    writing: float = 0.0
    all_pauses: float = 0.0
    #: The pauses for iterations that had no inner loop after all, and when the first was recorded.
    wasted: float = 0.0
    began: float = field(default_factory=lambda: meter.clock())

    @property
    def is_wasteful(self) -> bool:
        return self.wasted > WASTED_SECONDS + SHARE * (meter.clock() - self.began)

    def shortest_worthwhile(self) -> float:
        """The writer must have time to spare too, or a slow bucket would fall behind."""
        return max(self.pause / SHARE, 2 * self.writing)


class Forecast:
    def __init__(self, history: History, every: float) -> None:
        self._history, self._every = history, every
        self._leaves: set[Site] = set()  # no loop can begin inside these
        self._costs: defaultdict[Site, _Costs] = defaultdict(_Costs)
        self._short: set[Site] = set()  # loops whose last iteration with an inner loop was short
        self._wanted: set[Site] = set()  # loops whose next iteration may reach an inner `save_every` or `stop_at`

    def is_leaf(self, loop: Pass) -> bool:
        return loop.driver.site in self._leaves

    def note_leaf(self, loop: Pass) -> None:
        self._leaves.add(loop.driver.site)

    def begin_costs(self, loop: Pass) -> None:
        costs = self._costs[loop.driver.site]
        costs.pause = costs.writing = 0.0

    def note_cost(self, loop: Pass, pause: float, writing: float) -> None:
        costs = self._costs[loop.driver.site]
        costs.pause += pause
        costs.all_pauses += pause
        costs.writing += writing

    def note_inner_loop(self, inner: Pass, outer: Pass) -> None:
        """As an inner loop ends, notes whether its next pass may reach its `save_every` or `stop_at`."""
        self._leaves.discard(outer.driver.site)
        every, stop_at, reach = inner.spec.save_every, inner.spec.stop_at, inner.step + max(inner.index, 1)
        if (every and reach // every > inner.step // every) or (stop_at is not None and reach >= stop_at):
            self._wanted.add(outer.driver.site)

    def note_nested_iteration(self, level: Level) -> None:
        """An iteration that held an inner loop has ended. `loop.step` already counts it.

        The steps since the one before count towards its length, as with a validation loop in every 1,000th step.
        """
        loop, now = level.loop, meter.clock()
        is_periodic = level.nested_at != loop.step - 2 and loop.driver.site not in self._short
        is_asked_for = is_periodic and loop.driver.site in self._wanted
        if level.last_nested is not None and not is_asked_for and self._is_short(loop, now - level.last_nested):
            self._short.add(loop.driver.site)
        else:
            self._short.discard(loop.driver.site)
            self._history.note(loop, nested_at=[*self._history.of(loop).nested_at, loop.step - 1][-2:])
        level.last_nested, level.nested_at = now, loop.step - 1

    def note_plain_iteration(self, loop: Pass) -> None:
        """A recorded iteration has ended without an inner loop, as most do where an agent learns only now and then."""
        costs = self._costs[loop.driver.site]
        costs.wasted += costs.pause

    def _is_short(self, loop: Pass, seconds: float) -> bool:
        """One that outlasts the time between saves never is, since the user has asked for a save in it."""
        if self._is_free(loop):
            return False
        return seconds < min(self._costs[loop.driver.site].shortest_worthwhile(), self._every)

    def _is_free(self, loop: Pass) -> bool:
        has_few_steps = loop.total is not None and loop.base + loop.total <= FEW_STEPS
        return has_few_steps and self._costs[loop.driver.site].all_pauses < FREE_SECONDS

    def next_start(self, loop: Pass, step: int) -> float:
        """The first step from this one whose start is to be recorded."""
        site = loop.driver.site
        if site in self._leaves:
            return math.inf
        if step == 0 or site in self._wanted:
            return step
        if site not in self._short and self._history.trains_inside(loop) and not self._costs[site].is_wasteful:
            return step
        if self._is_free(loop):
            return step
        return min((it for it in _expected(self._history.of(loop).nested_at) if it >= step), default=math.inf)

    def begin_iteration(self, level: Level, is_forced: bool) -> bool:
        """Returns whether to record this iteration, and sets the obstacle that inner loops get if it is not."""
        loop, site = level.loop, level.loop.driver.site
        is_due = (is_forced and site not in self._leaves) or self.next_start(loop, loop.step) == loop.step
        is_due &= loop.index != loop.total  # this fetch is to find the end
        self._wanted.discard(site)
        level.inner_obstacle = Obstacle.SHORT if site in self._short else Obstacle.UNRECORDED
        return is_due


def _expected(nested_at: list[int]) -> list[int]:
    """Predicts the steps with an inner loop from the last two: the very next step, and the next at a fixed period."""
    if not nested_at:
        return []
    first, last = nested_at[0], nested_at[-1]
    return [last + 1, 2 * last - first, *([2 * last, 2 * last + 1] if first == last or first < 2 else [])]
