"""What the engine keeps about an open pass."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from resumable._engine.save_points import Obstacle
from resumable._loops.passes import Pass
from resumable._state.capture import Captured
from resumable._state.generators import Generators
from resumable._state.records import LoopRecord, Opening
from resumable._state.tree import freeze


@dataclass
class Start:
    """An iteration's start, recorded because an inner loop may be resumed in it."""

    place: LoopRecord
    captured: Captured
    weights: Hashable
    item: str = ""  # its fingerprint
    #: What each inner loop that has finished left behind, by key.
    finished: dict[str, Captured] = field(default_factory=dict)


@dataclass(eq=False)
class Level:
    loop: Pass
    parent: Level | None
    #: Why it has no save points. None if it has.
    obstacle: Obstacle | None = Obstacle.NO_FOR
    #: Why a loop that begins now, inside its present iteration, would have none.
    inner_obstacle: Obstacle | None = Obstacle.UNRECORDED
    start: Start | None = None

    opening: Opening | None = None
    data_generators: Generators | None = None

    weights: Hashable = None  # their stamp when the pass began
    trains: bool = False
    parent_index: int = 0  # when the pass began
    saved_step: int = 0
    is_just_resumed: bool = False  # its next save point is the one that was restored
    was_finished: bool = False  # the checkpoint that was restored is of its end
    quiet_until: float = -math.inf  # with several ranks, in place of the pass's `wake`

    @property
    def can_save(self) -> bool:
        return self.obstacle is None

    def ask_next_time(self) -> None:
        self.quiet_until = -math.inf
        self.loop.ask_next_time()

    def release(self) -> None:
        """Let go of the copies."""
        self.start = self.opening = self.data_generators = None

    def chain(self) -> list[Level]:
        """From the top-level loop down to this one."""
        return [*(self.parent.chain() if self.parent else ()), self]

    def place_in_data(self) -> LoopRecord:
        """Where the pass stands, before its next fetch."""
        loop = self.loop
        assert self.data_generators is not None and self.opening is not None
        generators, position = self.data_generators.capture(), freeze(loop.source.position())
        return LoopRecord(loop.key, loop.index, loop.base, self.opening, generators, loop.total, position)


def owned_by(chain: Iterable[Level]) -> set[int]:
    """The objects that these loops' sources restore themselves."""
    return {id(owned) for level in chain for owned in level.loop.source.owned}
