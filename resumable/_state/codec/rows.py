"""Many small arrays as the rows of one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from resumable._arrays import Array, Bytes, LiveArray, Rows, reused_bytes
from resumable._plugins import adapter_named, array_of, live_array
from resumable._state.base.batches import Integers, labels, places_by_label
from resumable._state.base.maps import place_of
from resumable._state.base.thresholds import TABLE_ROW_BYTES
from resumable._state.base.windows import WINDOWS

_CHUNK = 1 << 16  # bytes that are joined at a time, which stay in the cache


class Stack(LiveArray):
    """Arrays of one shape and dtype, as the rows of one array. They are joined only when hashed, copied or written."""

    def __init__(self, values: list[Any], first: LiveArray) -> None:
        super().__init__(first.kind, first.dtype, (len(values), *first.shape), first.meta)
        self._values, self._row_bytes, self._rows = values, first.nbytes, rows_of(first)

    @property
    def nbytes(self) -> int:
        return len(self._values) * self._row_bytes

    def chunks(self) -> Iterator[Bytes]:
        step = _CHUNK // max(self._row_bytes, 1) + 1
        for start in range(0, len(self._values) if self._row_bytes else 0, step):
            yield self._rows.join(self._values[start : start + step])

    def bytes(self) -> Bytes:
        return self.copy().bytes()

    def copy(self, spare: Array | None = None) -> Array:
        data, end = reused_bytes(spare, self.nbytes), 0
        for chunk in self.chunks():
            data[end : (end := end + chunk.nbytes)] = chunk
        return Array(self.kind, self.dtype, self.shape, self.meta, data)


class _OneByOne(Rows):
    """Handles rows one array at a time, for an adapter that has no faster `Rows` of its own."""

    def traits(self, values: list[Any]) -> list[Any]:
        return [range(len(values))]

    def sharing(self, values: list[Any], others: list[LiveArray]) -> list[int]:
        storages = {other.storage for other in others} - {None}
        return [place for place, value in enumerate(values) if array_of(value).storage in storages]

    def join(self, values: list[Any]) -> Bytes:
        return np.concatenate([array_of(value).bytes() for value in values])


def rows_of(array: LiveArray) -> Rows:
    adapter = adapter_named(array.kind)
    return (adapter and adapter.rows(array)) or _OneByOne()


class Like(NamedTuple):
    places: Integers
    first: LiveArray | None  # None if they cannot be rows


def like_arrays(values: list[Any], sample: LiveArray) -> list[Like]:
    """Groups values of one type, of which `sample` is one, by what they would have in common as rows."""
    found = np.zeros(len(values), np.int64)
    for trait in rows_of(sample).traits(values):
        if (more := labels(trait)).any():
            found = np.unique(found * len(values) + more, return_inverse=True)[1]
    # Merge the groups that are alike: an adapter may split more finely than needed, and differently in each process.
    groups: dict[Hashable, tuple[list[Integers], LiveArray | None]] = {}
    for places in sorted(places_by_label(found), key=lambda places: places[0]):
        array = live_array(values[places[0]])
        row = array if array is not None and _can_be_row(array) else None
        likeness = row and (row.kind, row.dtype, row.shape, repr(row.meta), row.mutable)
        groups.setdefault(likeness, ([], row))[0].append(places)
    return [Like(np.sort(np.concatenate(parts), kind="stable"), first) for parts, first in groups.values()]


def _can_be_row(array: LiveArray) -> bool:
    if WINDOWS in array.meta or "shard" in array.meta:
        return False
    is_special = array.attributes() or array.structure() or array.subclass or place_of(array) or array.concerns()
    return not is_special and (array.nbytes <= TABLE_ROW_BYTES or not array.mutable)
