"""A position in the data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

#: What a fetch gives when the source is exhausted.
END: Any = object()


Skip = Callable[[Iterator[Any], int], None]


class Moved(NamedTuple):
    """Where a saved position lies in a source of another shape."""

    done: int
    position: Any = None
    #: Each step still has the same samples, over all ranks.
    keeps_steps: bool = True
    #: They come again, since the position lies inside a batch now.
    samples_again: int = 0


class Source:
    """One pass over an iterable. The defaults resume by replay: iterate again and discard."""

    #: Objects whose state `position` holds, so that the core must not load it a second time.
    owned: tuple[Any, ...] = ()
    #: False if a pass that this process has already opened cannot be opened a second time.
    can_reopen = True

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.iterable = iterable

    def open(self) -> Iterator[Any]:
        """Start the pass, just as `iter` would."""
        return iter(self.iterable)

    def position(self) -> Any:
        """What `reopen` needs besides the index, as storable data."""
        return None

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        """Start the pass with `index` items done. `skip(iterator, n)` discards items under a bar."""
        iterator = self.open()
        skip(iterator, index)
        return iterator

    def replayed(self) -> list[Any]:
        """Returns the objects that `reopen` runs again through `skip`, or none if it jumps. The pass is open by then.

        The run keeps the random draws of these objects for the replay, and checks that the loop leaves them alone.
        """
        return [self.iterable] if type(self).reopen is Source.reopen else []

    def may_know_its_position(self) -> bool:
        """True if `reopen` will jump, or may once a second item has shown that it can. The loop may then steer it."""
        return False

    def drift(self) -> str | None:
        """The name of a setting that has changed since the pass was opened, and that `reopen` would get wrong."""
        return None

    def length(self) -> int | None:
        try:
            return len(self.iterable)  # type: ignore[arg-type]
        except TypeError:  # how Python, and a loader over a stream, say that there is none
            return None

    def shape(self) -> dict[str, Any]:
        """What must be unchanged for a position to mean the same, by name."""
        return {"length": self.length()}

    def moved(self, shape: dict[str, Any], index: int, position: Any, ranks: tuple[int, int]) -> Moved | None:
        """For one that was saved with another `shape`, or other `ranks` (then, now). None if it has no such place."""
        is_as_long = self.length() is not None and shape == self.shape()
        return Moved(index) if is_as_long and position is None else None

    def concerns(self) -> list[str]:
        """Reasons why this pass will not resume exactly, each with its remedy."""
        return []
