"""A library's loader that holds a `DataLoader`, and hands on its batches from a generator.

That generator has work of its own to redo, such as setting an epoch or talking to other ranks. So a resume runs it
again, but feeds it a stand-in for each batch that is finished. Only those that it had read ahead are loaded.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

from resumable.adapter import Moved, Skip, Source, source_for
from resumable_adapters.patch import replaced
from resumable_adapters.torch.data import loaders


class _Detour:
    """Stands in the place of the inner loader while a pass begins."""

    def __init__(self, loader: Any, open_batches: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._open_batches = loader, open_batches

    def __iter__(self) -> Iterator[Any]:
        return self._open_batches()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class WrappedLoader(Source):
    """`attribute` holds the inner loader. A *pull* is a batch that the generator takes from that."""

    #: Whether it pulls the next item's batches before it hands one out.
    reads_ahead = False

    def __init__(self, iterable: Any, attribute: str) -> None:
        super().__init__(iterable)
        self._attribute, self._loader = attribute, getattr(iterable, attribute)
        self._inner = source_for(self._loader)
        self._is_open = False
        self._pulls = 0
        #: Where the inner loader stood before it gave what has been read ahead.
        self._mark: dict[str, Any] = {"pulls": 0, "inner": None}

    def stand_in(self, pull: int) -> Any:
        return None

    def note(self, pull: int, batch: Any) -> None:
        """Called with each batch that is really loaded, and not with stand-ins."""

    @property
    def loads_everything(self) -> bool:
        return loaders.is_read_again(self._inner)

    def open(self) -> Iterator[Any]:
        return self._items(self._mark)

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        # A checkpoint of release 1.0 has no position.
        items = self._items(self._mark if position is None or self.loads_everything else position)
        skip(items, index)
        return items

    def _items(self, start: dict[str, Any]) -> Iterator[Any]:
        items, detour = iter(self.iterable), _Detour(self._loader, lambda: self._open_inner(start))
        with replaced(self.iterable, self._attribute, detour):
            first = next(items, self)
        if first is self:
            return
        yield first
        del first
        while True:
            if self.reads_ahead and self._pulls >= start["pulls"]:
                self._mark = self._where()
            try:
                yield next(items)
            except StopIteration:
                return

    def _open_inner(self, start: dict[str, Any]) -> Iterator[Any]:
        """The inner loader's skipping is spread over the replay, so that each step of it gets its random draws."""
        skipped: list[Iterator[Any]] = []
        if start["pulls"]:
            batches = self._inner.reopen(start["pulls"], start["inner"], lambda items, count: skipped.append(items))
        else:
            batches = self._inner.open()
        self._is_open = True
        return self._feed(batches, skipped, start["pulls"])

    def _feed(self, batches: Iterator[Any], skipped: list[Iterator[Any]], finished: int) -> Iterator[Any]:
        while self._pulls < finished:
            for items in skipped:
                next(items, None)
            self._pulls += 1
            yield self.stand_in(self._pulls - 1)
        while (batch := next(batches, self)) is not self:
            self.note(self._pulls, batch)
            self._pulls += 1
            yield batch

    def _where(self) -> dict[str, Any]:
        position = self._inner.position() if self._is_open else None
        return {"pulls": self._pulls, "inner": position if loaders.is_indexed(self._inner) else deepcopy(position)}

    def position(self) -> Any:
        now, self.owned = self._where(), self._inner.owned
        return self._mark if self.reads_ahead else now

    def replayed(self) -> list[Any]:
        return [self.iterable if self.loads_everything else self._loader]

    def drift(self) -> str | None:
        return self._inner.drift() if self._is_open else None

    def shape(self) -> dict[str, Any]:
        return self._inner.shape() | super().shape()

    def moved(self, shape: dict[str, Any], index: int, position: Any, ranks: tuple[int, int]) -> Moved | None:
        if position is None or self.loads_everything or shape["length"] is None:
            return None
        found = self._inner.moved(shape, index, position["inner"], ranks)
        return found and found._replace(position={"pulls": found.done, "inner": found.position})
