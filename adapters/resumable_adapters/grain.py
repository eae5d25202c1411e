"""The adapter for Grain. Its iterators know their position, so a resume jumps there and reads nothing twice."""

from collections.abc import Iterator
from typing import Any

import grain

from resumable import ResumeError
from resumable.adapter import Adapter, Handler, Role, Skip, Source

_DATA = (grain.MapDataset, grain.IterDataset, grain.DataLoader)
_ITERATORS = (grain.DatasetIterator, grain.DataLoaderIterator)


def _set_state(iterator: Any, state: Any) -> None:
    try:
        iterator.set_state(state)
    except ValueError as error:  # it compares its sampler, its source and its workers with the saved ones
        raise ResumeError(
            f"Grain refuses the saved position. Undo the change, or use a new directory.\n{error}", page="data-changed"
        ) from error


class _IteratorHandler(Handler):
    role = Role.DATA

    def state(self) -> dict[str, Any]:
        return {"state_dict": self.target.get_state()}

    def load(self, state: dict[str, Any]) -> None:
        if state != self.state():  # setting it starts the workers anew
            _set_state(self.target, state["state_dict"])


class _Pass(Source):
    def open(self) -> Iterator[Any]:
        self._iterator: Any = super().open()
        self.owned = (self._iterator,)
        return self._iterator

    def position(self) -> Any:
        return self._iterator.get_state()

    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        iterator = self.open()
        _set_state(iterator, position)
        return iterator

    def length(self) -> int | None:
        found = super().length()
        return None if found is not None and found > 1 << 62 else found  # how `repeat()` says that it is endless


class GrainAdapter(Adapter):
    name = "grain"

    def handler(self, value: Any) -> Handler | None:
        return _IteratorHandler(value) if issubclass(type(value), _ITERATORS) else None

    def is_transparent(self, value: Any) -> bool | None:
        return issubclass(type(value), _DATA) or None

    def source(self, iterable: Any) -> Source | None:
        return _Pass(iterable) if isinstance(iterable, (*_DATA, *_ITERATORS)) else None
