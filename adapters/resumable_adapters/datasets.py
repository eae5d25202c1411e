"""The adapter for the streams of Hugging Face `datasets`."""

import re
from collections.abc import Iterator
from typing import Any

from datasets import IterableDataset
from datasets.iterable_dataset import BufferShuffledExamplesIterable

from resumable.adapter import Adapter, Handler, Role, Skip, Source, StatefulSource
from resumable_adapters.stores import is_at_work

#: What `map` and its like keep beside a dataset's own files.
_CACHED = re.compile(r"/cache-[^/]+\.arrow$")


class _Epoch(Handler):
    """Between passes a stream keeps only its epoch. Its `state_dict` would leave the next pass empty."""

    role = Role.DATA

    def state(self) -> dict[str, Any]:
        return {"epoch": self.target.epoch}

    def load(self, state: dict[str, Any]) -> None:
        self.target.set_epoch(state["epoch"])


class _Stream(StatefulSource):
    def reopen(self, index: int, position: Any, skip: Skip) -> Iterator[Any]:
        iterator = super().reopen(index, position, skip)
        return iterator if position is None else self._forgetting(iterator)

    def _forgetting(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Clears the loaded position after the pass, or every later pass of the same epoch would start there too."""
        try:
            yield from iterator
        finally:
            self.owner._starting_state_dict = None

    def position(self) -> Any:
        position = super().position()
        self.owned = ()
        return position


def _has_shuffle_buffer(examples: Any) -> bool:
    inner = [*getattr(examples, "ex_iterables", ()), *filter(None, [getattr(examples, "ex_iterable", None)])]
    return isinstance(examples, BufferShuffledExamplesIterable) or any(map(_has_shuffle_buffer, inner))


class DatasetsAdapter(Adapter):
    name = "datasets"

    def handler(self, value: Any) -> Handler | None:
        return _Epoch(value) if issubclass(type(value), IterableDataset) else None

    def is_left_alone(self, path: str) -> bool | None:
        """Its cache, wherever `cache_dir` has put that. Other jobs may have mapped those files."""
        return bool(_CACHED.search(path)) or is_at_work("datasets.builder", "datasets.download") or None

    def source(self, iterable: Any) -> Source | None:
        if not isinstance(iterable, IterableDataset):
            return None
        # Its `state_dict` leaves out what a shuffle buffer holds, so such a stream is replayed.
        return Source(iterable) if _has_shuffle_buffer(iterable._ex_iterable) else _Stream(iterable, iterable)
