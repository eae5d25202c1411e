"""What the parts of the engine share."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from resumable._engine.files.keeper import Files
from resumable._engine.guards import ReplayGuards
from resumable._engine.levels import Level
from resumable._engine.observers import Observer
from resumable._engine.program import Program
from resumable._engine.ranks import Ranks, Solo
from resumable._engine.setbacks import Setbacks
from resumable._loops.passes import Pass
from resumable._options import Options
from resumable._storage.store import Store


class Phase(enum.Enum):
    SET_UP = "the top-level loop has not begun"
    REPLAYING = "on the way back to a checkpoint's save point"
    TRAINING = "inside the top-level loop"
    AFTER = "the top-level loop has been left"
    CLOSED = "the run's block is being left"


@dataclass
class Context:
    options: Options
    store: Store
    program: Program
    observers: list[Observer]
    setbacks: Setbacks
    files: Files = field(init=False)
    guards: ReplayGuards = field(default_factory=ReplayGuards)
    #: This is `Solo` until the first loop, by when the program has connected its processes.
    ranks: Ranks = field(default_factory=Solo)
    phase: Phase = Phase.SET_UP
    #: Whether the run goes on from a checkpoint. A guess until the first loop.
    is_resumed: bool = False
    #: Every open pass, oldest first.
    levels: dict[Pass, Level] = field(default_factory=dict)
    #: The top-level training loop, also once it has closed.
    top: Level | None = None

    def __post_init__(self) -> None:
        self.files = Files(self.store, self.program, self.options.keep, self.wake_up)

    @property
    def is_replaying(self) -> bool:
        return self.is_resumed and self.phase in (Phase.SET_UP, Phase.REPLAYING)

    def saving_levels(self) -> list[Level]:
        """The open loops that have save points, outermost first."""
        return [level for level in self.levels.values() if level.can_save]

    def wake_up(self) -> None:
        """Makes every open pass call the engine before its next item. It is safe in a signal handler or any thread."""
        for level in list(self.levels.values()):
            level.ask_next_time()

    def is_retracing(self) -> bool:
        """Whether the run may yet turn out to be another job in a finished one's directory. It saves nothing then."""
        return self.program.is_retracing(self.levels)
