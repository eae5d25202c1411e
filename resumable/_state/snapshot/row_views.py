"""The arrays in tables that share memory. Those that the loops made come back as views of one buffer again."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from resumable._arrays import Array, LiveArray, Span
from resumable._errors import Unstorable
from resumable._plugins import adapter_named, array_of
from resumable._state.base.batches import Integers, labels, places_by_label, take
from resumable._state.codec.rows import rows_of
from resumable._state.scan.members import Members

_NUMBER, _ADDRESS, _START, _END, _LAYOUT = range(5)


def find_row_views(members: Members) -> list[Any] | None:
    """Returns a row for each such array, and the strides to which those rows refer. None if there are none.

    A row has the member's number, that of the member at the start of its buffer, the buffer's size, its offset in
    that buffer, and the place of its strides.
    """
    if not members.has_new or not any(rows_of(first).may_share(values) for _, values, first in members.arrays):
        return None
    layouts: list[list[int]] = []
    by_device: dict[str, list[Integers]] = defaultdict(list)
    for numbers, values, first in members.arrays:
        if (span := first.span()) is not None:
            by_device[span.device] += _placed(numbers, values, first, layouts)
    found = [_overlapping(np.concatenate(parts)) for parts in by_device.values()]
    return [np.concatenate(found), layouts] if any(map(len, found)) else None


def _span(array: LiveArray) -> Span:
    span = array.span()
    assert span is not None  # only arrays that have one are looked at
    return span


def _placed(numbers: Integers, values: list[Any], first: LiveArray, layouts: list[list[int]]) -> list[Integers]:
    rows, found = rows_of(first), []
    for places in places_by_label(labels(rows.strides(values))):
        alike = take(values, places)
        sample = array_of(alike[0])
        _, start, end = _span(sample)
        addresses = np.array(rows.addresses(alike) or [_span(array_of(it)).start for it in alike], np.int64)
        starts = addresses - addresses[0] + start
        firsts = starts - sum(min((size - 1) * step, 0) for size, step in zip(sample.shape, sample.strides()))
        columns = (numbers[places], firsts, starts, starts + (end - start), np.full_like(starts, len(layouts)))
        found.append(np.stack(columns, axis=1))
        layouts.append(sample.strides())
    return found


def _overlapping(placed: Integers) -> Integers:
    # At one start, an array from set-up comes first, and then the longest.
    placed = placed[np.lexsort((-placed[:, _END], placed[:, _NUMBER] < 0, placed[:, _START]))]
    reach = np.maximum.accumulate(placed[:, _END])
    begins = np.concatenate([[True], placed[1:, _START] >= reach[:-1]])
    cluster, firsts = np.cumsum(begins) - 1, np.flatnonzero(begins)
    heads, ends = placed[firsts][cluster], np.maximum.reduceat(placed[:, _END], firsts)[cluster]
    is_view = (np.bincount(cluster)[cluster] > 1) & (placed[:, _NUMBER] < 0)
    has_old = np.maximum.reduceat(placed[:, _NUMBER], firsts)[cluster] > 0
    if (is_view & has_old & ((heads[:, _NUMBER] < 0) | (placed[:, _END] > heads[:, _END]))).any():
        raise Unstorable(
            "an array in a large container overlaps several that were there before the loops",
            "Put a copy in the container",
            page="shared-memory",
        )
    offsets = placed[:, _ADDRESS] - heads[:, _START]
    columns = (placed[:, _NUMBER], heads[:, _NUMBER], ends - heads[:, _START], offsets, placed[:, _LAYOUT])
    found: Integers = np.stack(columns, axis=1)[is_view]
    return found


class RowViews:
    """Makes the members that `find_row_views` has listed. They are still to be filled."""

    def __init__(self, found: list[Any] | None, members: dict[int, Any]) -> None:
        rows = found[0].tolist() if found else []
        self._layouts: list[list[int]] = found[1] if found else []
        self._rows = {number: rest for number, *rest in rows}
        self._members = members
        self._buffers: dict[int, Any] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._rows

    def make(self, number: int, like: Array) -> Any:
        head, size, offset, layout = self._rows[number]
        adapter = adapter_named(like.kind)
        assert adapter is not None
        if head not in self._buffers and head > 0:
            self._buffers[head] = array_of(self._members[head]).memory()
        elif head not in self._buffers:
            meta = {key: it for key, it in like.meta.items() if key == "device"}
            empty = Array(like.kind, "uint8", (size,), meta, np.zeros(size, np.uint8))
            self._buffers[head] = adapter.make_array(empty, borrow=False)
        return adapter.make_view(self._buffers[head], offset, self._layouts[layout], like)
