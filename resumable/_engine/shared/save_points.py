"""Decides whether a pass has save points as it opens.

`forecast.py` and `pasts.py` supply the `lost_past`. A pass can also lose its save points later, through
`Level.lose_save_points`, for the reasons `SOURCE`, `SELECTION`, `LOST_PAST` and `UNSAVABLE`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

#: Inner loops in one iteration that can have save points. Each that has finished is held in a checkpoint.
MAX_SIBLINGS = 32


class Obstacle(enum.Enum):
    """Why a pass has no save points, in the words that the user is told."""

    NO_FOR = "no `for` statement drives it directly"
    SECOND_TOP_LEVEL = "it follows the run's training loop, and a resume could not skip that one"
    PARENT = "the loop around it has none"
    LEAVING = "a stop_at limit has been reached"
    UNRECORDED = "no inner loop was expected in this iteration"
    SHORT = "the iterations around it are too short to be worth recording"
    TOO_MANY = f"{MAX_SIBLINGS} loops came before it in this iteration"
    AFTER_ANOTHER = "an earlier loop in this iteration had none, or was left by more than a plain `break`"
    UNFORESEEN = "no further loop was expected in this iteration"
    NO_ROOM = "there is no room for a copy of the state, which a replay of the code above it needs"
    LOST_PAST = "the checkpoint's file that holds the start of this iteration is damaged or gone"
    GUARDED = "it is under `if not run.replaying:`, so a resume would not come back to it"
    UNEXPECTED = "the saved run did not begin it in the iteration that is being replayed"
    SELECTION = (
        "it goes over a selection from a large container, whose items a resume could not find again. Loop over their "
        "indices instead"
    )
    SOURCE = "a replay would not bring its data to the same place"
    UNSAVABLE = "a save inside it would not be exact (allow_inexact=True saves there all the same)"


@dataclass(frozen=True)
class Facts:
    is_driven_by_for: bool = True
    is_top_level: bool = False
    #: A top-level loop came before, and this one cannot follow on from it. See `saving/stages.py`.
    has_trained: bool = False
    parent_can_save: bool = True
    is_parent_leaving: bool = False
    is_guarded: bool = False  # it is under `if not run.replaying:`
    is_unexpected: bool = False  # it began during a replay that does not lead through it
    #: What keeps the parent's iteration from being replayed up to here.
    lost_past: Obstacle | None = None
    finished_siblings: int = 0


def obstacle(facts: Facts) -> Obstacle | None:
    """None if the pass has save points."""
    if not facts.is_driven_by_for:
        return Obstacle.NO_FOR
    if facts.is_top_level:
        return Obstacle.SECOND_TOP_LEVEL if facts.has_trained else None
    if not facts.parent_can_save:
        return Obstacle.PARENT
    if facts.is_guarded:
        return Obstacle.GUARDED
    if facts.is_unexpected:
        return Obstacle.UNEXPECTED
    if facts.is_parent_leaving:
        return Obstacle.LEAVING
    if facts.finished_siblings >= MAX_SIBLINGS:
        return Obstacle.TOO_MANY
    return facts.lost_past
