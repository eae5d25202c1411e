"""What the parts of the engine share."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from resumable._engine.observers import Observer
from resumable._engine.program import Program
from resumable._engine.ranks import Ranks, Solo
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
    #: Known from the first loop, by when the program has joined its processes.
    ranks: Ranks = field(default_factory=Solo)
    phase: Phase = Phase.SET_UP
