"""What the engine keeps about an open pass."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from resumable._engine.shared.parts import Bookmark, Taken
from resumable._engine.shared.ranks import PLACES_OF_A_LOOP, Place
from resumable._engine.shared.save_points import Obstacle
from resumable._loops import meter
from resumable._loops.passes import Pass
from resumable._records import LoopRecord


@dataclass
class Start:
    """An iteration's start, recorded because an inner loop may be resumed in it."""

    record: LoopRecord  # where the pass stood
    past: Taken
    item: str = ""  # the fingerprint of the iteration's item
    #: What each inner loop that has finished left behind, and how many items it did, by key.
    finished: dict[str, Taken] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def pasts(self) -> list[Taken]:
        return [self.past, *self.finished.values()]


@dataclass(eq=False)
class Level:
    loop: Pass
    parent: Level | None
    #: Why it has no save points. None if it has.
    obstacle: Obstacle | None = Obstacle.NO_FOR
    #: Why a loop that begins now, inside its present iteration, would have none.
    inner_obstacle: Obstacle | None = Obstacle.UNRECORDED
    inner_detail: str = ""
    start: Start | None = None

    has_nested: bool = False  # an inner loop has begun in its present iteration
    nested_at: int | None = None  # the last step in which an inner loop began
    #: When the pass began, or its last iteration with an inner loop ended. None in an iteration that was resumed.
    last_nested: float | None = field(default_factory=lambda: meter.clock())
    had_save_points: bool = False  # it had save points when it began, so the state has entered it
    bookmark: Bookmark | None = None

    weights_stamp: Hashable = None  # when the pass began
    trains: bool = False
    parent_index: int = 0  # when the pass began
    #: In its present iteration: the inner loops that have trained, and the others that have ended since.
    inner_counts: tuple[int, int] = (0, 0)
    first_place: int = 0  # of a top-level loop
    saved_step: int = 0
    is_closing: bool = False
    is_just_resumed: bool = False  # its next save point is the one that was restored
    was_finished: bool = False  # the checkpoint that was restored is of its end
    quiet_until: float = -math.inf  # with several ranks every item asks, so this holds the real `ask_at_time`

    @classmethod
    def begin(cls, loop: Pass, parent: Level | None) -> Level:
        if parent is not None:
            parent.has_nested |= loop.driver.is_for
            parent.ask_next_time()
        return cls(loop, parent, parent_index=parent.loop.index if parent else 0)

    def lose_save_points(self, obstacle: Obstacle, inside: Level | None = None) -> None:
        """Turns off save points for the rest of the pass. With `inside`, also in the loops between that and this."""
        for level in self.chain()[inside.loop.depth + 1 :] if inside else [self]:
            level.obstacle = obstacle

    def count_finished(self, inner: Level) -> None:
        trained, others = self.inner_counts
        self.inner_counts = (trained + 1, 0) if inner.is_run_by_all else (trained, others + 1)

    def forget_iteration(self) -> None:
        self.start, self.inner_obstacle, self.inner_counts, self.has_nested = None, Obstacle.UNRECORDED, (0, 0), False

    @property
    def can_save(self) -> bool:
        return self.obstacle is None

    @property
    def is_watched(self) -> bool:
        """Whether to check the pass for training and for faults of its source. Short iterations cannot afford it."""
        return self.obstacle is not Obstacle.SHORT

    def ask_next_time(self) -> None:
        self.quiet_until = -math.inf
        self.loop.ask_next_time()

    def release(self) -> None:
        """Let go of the copies."""
        self.start = self.bookmark = None

    def chain(self) -> list[Level]:
        """From the top-level loop down to this one."""
        return [*(self.parent.chain() if self.parent else ()), self]

    def place(self) -> Place:
        """Returns the loops' indices, and between each two which inner loop this is. Some ranks may skip a loop that
        does not train, so loops that train are counted separately and sort after those that do not."""
        if self.parent is None:
            return [self.first_place + self.loop.index]
        trained, others = self.parent.inner_counts
        return [*self.parent.place(), trained, math.inf if self.is_run_by_all else others, self.loop.index]

    def last_place(self) -> Place:
        """After all of its save points."""
        return [*self.place()[:-1], math.inf] if self.parent else [self.first_place + PLACES_OF_A_LOOP - 1]

    @property
    def has_place(self) -> bool:
        """Whether another rank might save in this pass, so that this one must tell how far it has come."""
        return self.loop.driver.is_for and (self.parent.can_save if self.parent else self.had_save_points)

    @property
    def is_run_by_all(self) -> bool:
        """Whether every rank can be trusted to run this loop."""
        return self.parent is None or (self.parent.is_run_by_all and (self.trains or self.weights_stamp is None))

    def source_problem(self) -> str | None:
        return None if self.bookmark is None else self.bookmark.problem()

    def record(self) -> LoopRecord:
        """Where the pass stands, before its next fetch."""
        assert self.bookmark is not None
        return self.bookmark.record()
