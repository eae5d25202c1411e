"""Positions in the iterables that need no framework."""

from collections.abc import Iterable, Iterator
from typing import Any

from resumable._plugins import ask
from resumable._protocols import END, Adapter, Skip, Source


def source_for(iterable: Iterable[Any]) -> Source:
    if isinstance(iterable, range):
        return _Range(iterable)
    if type(iterable) in (list, tuple):
        return _Sequence(iterable)
    if type(iterable) is enumerate:
        return _Enumerated(iterable)
    source: Source | None = ask(Adapter.source, iterable)
    return Source(iterable) if source is None else source


class _Range(Source):
    """Resumes by value: a rerun may start the range elsewhere, as in `range(clock.epoch, n)`."""

    iterable: range

    def position(self) -> Any:
        return self.iterable.start

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        self.iterable = range(position, self.iterable.stop, self.iterable.step)
        return iter(self.iterable[index:])

    def length(self) -> int | None:
        try:
            return len(self.iterable)
        except OverflowError:  # a range used as an endless counter
            return None

    def shape(self) -> dict[str, Any]:
        return {"step": self.iterable.step}


class _Sequence(Source):
    """Resumes by index. The loop's body may add to a list, so nothing is looked up until that has been restored."""

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        iterator: Any = self.open()
        iterator.__setstate__(index)
        yield from iterator


class _Enumerated(Source):
    """`loop(enumerate(data))`: the pass has begun, so it can only be replayed. Its length is still known."""

    def __init__(self, iterable: Any) -> None:
        super().__init__(iterable)
        inner = iterable.__reduce__()[1][0]
        self._length: int | None = getattr(inner, "__length_hint__", Source(inner).length)()

    def length(self) -> int | None:
        return self._length


def prepend(item: Any, iterator: Any) -> Iterator[Any]:
    """Give back an item that was fetched early."""
    while item is not END:
        yield item
        item = next(iterator, END)
