"""What the parts of the engine share."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from resumable._consent import Ledger, Lost
from resumable._engine.shared.guards import ReplayGuards
from resumable._engine.shared.levels import Level
from resumable._engine.shared.observers import Observer
from resumable._engine.shared.ranks import Ranks, Solo
from resumable._engine.shared.setbacks import Setbacks
from resumable._engine.shared.state import State
from resumable._loops.passes import Pass
from resumable._options import Options
from resumable._records import EarlierLoop, LoopHistory
from resumable._storage.directory.store import Store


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
    ledger: Ledger
    observers: list[Observer]
    setbacks: Setbacks
    #: It is set next, since it may need the context.
    state: State = field(init=False)
    #: By key, what is known of each loop.
    histories: dict[str, LoopHistory] = field(default_factory=dict)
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
    #: The top-level loops before it that a resume skips, and what their ends have lost.
    earlier: list[EarlierLoop] = field(default_factory=list)
    lost_earlier: list[Lost] = field(default_factory=list)
    #: What a resume has found changed since the save, in words.
    changes: list[str] = field(default_factory=list)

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

    def steps(self) -> dict[str, int]:
        """The items that each loop has done."""
        return {key: loop.step for key, loop in self.histories.items()} | {it.key: it.step for it in self.levels}

    def is_retracing(self) -> bool:
        return self.state.is_retracing(self.steps())
