"""Finds data that comes in few items, each of which holds more: 900 lists of records, a history by epoch.

A scan reads it as a table, as it does a long container. The answer depends on the content alone, since a rerun must
give things the same names.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from resumable._cpython.looking import is_a
from resumable._cpython.user_code import is_user_module
from resumable._plugins import ask, live_array
from resumable._protocols import Adapter
from resumable._state.base import slots
from resumable._state.base.thresholds import (
    BULK_DEPTH,
    BULK_LEAST_ITEMS,
    BULK_MOST_CONTAINERS,
    BULK_MOST_LOOKED_AT,
    LARGE_ITEMS,
)
from resumable._state.codec.tree import is_atom

_MAPPINGS = (dict, OrderedDict, defaultdict)


class _NotData(Exception):
    """The container leads to something that needs a name of its own, or is too deep or too varied to judge."""


def is_bulky(container: Any, ignore: Collection[str] = ()) -> bool:
    """Whether a short container holds enough to be read as a table, judged by a few of its items.

    One that holds a name in `ignore` is not bulky, since the members of a table have no paths to match.
    """
    if type(container) not in (*_MAPPINGS, list, deque) or not BULK_LEAST_ITEMS <= len(container) <= LARGE_ITEMS:
        return False
    items = _items(container)
    if is_atom(items[0]) or not _are_alike(items):
        return False
    census = _Census(ignore)
    try:
        census.add(container, 1, 0)
    except _NotData:
        return False
    return census.things > (BULK_MOST_CONTAINERS if census.is_plain else LARGE_ITEMS)


def _items(container: Any) -> list[Any]:
    return slots.flatten([container])[2] if is_a(container, dict) else slots.items(container)


def _few(items: list[Any]) -> list[Any]:
    return [items[0], items[len(items) // 2], items[-1]]


def _are_alike(items: list[Any]) -> bool:
    if len(set(map(type, items))) > 1:
        return False
    first, *others = _few(items)
    has_fields = is_a(first, dict) and type(next(iter(first), None)) is str
    return not has_fields or any(it.keys() == first.keys() for it in others)


class _Census:
    def __init__(self, ignore: Collection[str]) -> None:
        self._ignore = ignore
        self._seen: set[int] = set()
        #: About how many nodes a scan would make of the container.
        self.things = 0.0
        self.is_plain = True

    def add(self, value: Any, weight: float, depth: int) -> None:
        """Counts `value` and what it holds, as a sample that represents `weight` similar values."""
        if is_atom(value) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if depth > BULK_DEPTH or len(self._seen) > BULK_MOST_LOOKED_AT:
            raise _NotData
        self.things += weight
        held = self._held(value)
        looked_at = _few(held) if len(held) >= BULK_LEAST_ITEMS and len(set(map(type, held))) == 1 else held
        for item in looked_at[:BULK_MOST_LOOKED_AT]:
            self.add(item, weight * len(held) / len(looked_at), depth + 1)

    def _held(self, value: Any) -> list[Any]:
        cls = type(value)
        if cls in (list, deque) or issubclass(cls, tuple):
            return slots.items(value) if len(value) <= LARGE_ITEMS else [value[0]]
        if cls in _MAPPINGS:
            return self._values(value)
        self.is_plain = False
        if ask(Adapter.handler, value) is not None or callable(value):
            raise _NotData
        if (array := live_array(value)) is not None and not (array.attributes() or array.structure()):
            return []
        if cls is SimpleNamespace or (is_user_module(cls.__module__) and slots.plain_base(cls) is object):
            return self._values(slots.attributes(value))
        raise _NotData

    def _values(self, mapping: dict[Any, Any]) -> list[Any]:
        keys, values = slots.first_pairs(mapping, LARGE_ITEMS)
        is_ignored = any(name.endswith((it, f"[{it!r}]")) for name in self._ignore for it in keys if type(it) is str)
        if is_ignored or not all(map(slots.is_plain_key, keys[:1])):
            raise _NotData
        return values
