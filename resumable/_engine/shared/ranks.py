"""The processes of a job, as the engine sees them. `_ranks/` has the form for several."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from resumable._storage.writing.save import Save

#: Where the open loops stand. Later save points compare greater.
Place = list[float]
#: Each top-level loop has so many places, after those of the one before it.
PLACES_OF_A_LOOP = 1 << 44


class Stop(NamedTuple):
    code: int
    reason: str


class Wishes(NamedTuple):
    """One rank's reasons to save."""

    is_requested: bool
    is_timed: bool
    stop: Stop | None


class Ranks(Protocol):
    rank: int
    size: int
    #: Whether `pass_by` or `decide` must hear of every item.
    needs_every_place: bool
    #: Whether a rank that has ended its loops may wait for its save. Not if another might train on.
    may_wait_at_the_end: bool
    #: Whether a loop that does not train may be run by only some of them.
    may_skip_loops: bool

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, once all have given theirs. Only for a resume, which all ranks make together."""

    def pass_by(self, place: Place) -> bool:
        """Go past a place with no wish to save. False if the others have one, so that `decide` must be asked."""

    def decide(self, place: Place, is_run_by_all: bool, wishes: Wishes) -> tuple[bool, Stop | None]:
        """Whether all save here, and why they then stop. `is_run_by_all` is false for a loop that others may skip."""

    def leave_save_point(self) -> None:
        """After `decide`: this rank has shared its checkpoint by now, or makes none here."""

    def go_past(self, place: Place) -> None:
        """Tells the other ranks that this one will not save at `place` or before it."""

    def share_checkpoint(self, save: Save, place: Place) -> None:
        """Make `save` this rank's part of one that is kept only if all ranks reach `place`."""

    def share_snapshot(self, save: Save) -> None: ...

    def hurry(self) -> None:
        """Shortens every later wait for the other ranks. The run is ending by an error, and one may have died."""

    def leave_run(self) -> None: ...


class Solo:
    """One process, which has nobody to ask or to tell."""

    rank, size = 0, 1
    needs_every_place, may_wait_at_the_end, may_skip_loops = False, True, False

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def pass_by(self, place: Place) -> bool:
        return True

    def decide(self, place: Place, is_run_by_all: bool, wishes: Wishes) -> tuple[bool, Stop | None]:
        return any(wishes), wishes.stop

    def leave_save_point(self) -> None: ...

    def go_past(self, place: Place) -> None: ...

    def share_checkpoint(self, save: Save, place: Place) -> None: ...

    def share_snapshot(self, save: Save) -> None: ...

    def hurry(self) -> None: ...

    def leave_run(self) -> None: ...
