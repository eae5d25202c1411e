"""What a `State` hands to the engine. The defaults serve a state that has nothing to add."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from resumable._consent import Concern, Lost
from resumable._loops.passes import Pass
from resumable._progress import Progress
from resumable._protocols import Moved, Skip
from resumable._records import EarlierLoop, LoopRecord, Opening, RankRecord, SavedState
from resumable._storage.format.draft import Draft
from resumable._storage.writing.save import Save


@dataclass
class Taken:
    """The state at one moment. Its arrays may be views, which are valid until training goes on."""

    saved: SavedState
    #: Why a resume from it would not be exact, and what else the user should hear of.
    concerns: Sequence[Concern] = ()
    #: The depth of an inner loop whose items a replay could not find again, if there is one.
    unfindable: int | None = None

    def tell(self) -> list[Lost]:
        """The save goes ahead. Tells the user of the concerns, and returns the losses to store with it."""
        return []

    def as_earlier(self, key: str, count: int) -> EarlierLoop:
        """This is what a top-level loop has left. What else a resume needs in order to skip that is added here."""
        return EarlierLoop(key, count, self.saved)

    def to_save(self, record: RankRecord, progress: list[Progress]) -> Save:
        """`record` has this state and the loops. What else a resume needs is added here."""
        return Save(Draft(record), progress)


class Bookmark:
    """Brings a pass's source back to an item. It is made just before the source is opened."""

    #: Its iterator is in the state that a save takes, so `reopen` reads nothing.
    is_stored = False

    def __init__(self, loop: Pass) -> None:
        self._loop = weakref.ref(loop)  # a pass that is never iterated must not be kept alive

    @property
    def loop(self) -> Pass:
        loop = self._loop()
        assert loop is not None
        return loop

    def open(self) -> Iterator[Any]:
        return self.loop.source.open()

    def record(self) -> LoopRecord:
        """Where the pass stands, before its next fetch."""
        loop = self.loop
        opening = Opening(None, [], [], loop.source.shape())
        return LoopRecord(loop.key, loop.index, loop.base, opening, [], loop.total, loop.source.position())

    def reopen(self, saved: LoopRecord, skip: Skip, is_used_up: bool) -> Iterator[Any]:
        """In place of `open`. A source that `is_used_up` need not be read."""
        return iter(()) if is_used_up else self.loop.source.reopen(saved.index, saved.position, skip)

    def moved(self, saved: LoopRecord, ranks: tuple[int, int]) -> Moved | None:
        """See `Source.moved`. Its position is as a record holds it."""
        return None

    def has_other_items(self) -> bool:
        """Whether the items that `reopen` has passed differ from the saved run's."""
        return False

    def problem(self) -> str | None:
        """Why a resume would not come to the same place, if that has turned out."""
        return None

    def fingerprint(self, item: Any, is_outer: bool = False) -> str | None:
        """Something by which `is_same` knows the item again. An outer loop takes one in every iteration."""
        return None

    def is_same(self, fingerprint: str, item: Any) -> bool:
        return True
