"""Hashes by which a resume notices that it has been given other data."""

import math
from collections.abc import Iterable, Mapping
from itertools import islice
from operator import itemgetter
from typing import Any

import xxhash

from resumable._cpython.looking import is_a
from resumable._cpython.user_code import is_user_module
from resumable._credentials.known import to_hash
from resumable._plugins import ask, live_array
from resumable._protocols import END, Adapter
from resumable._state.base import slots
from resumable._state.base.thresholds import ITEM_DEPTH, ITEM_MOST_ITEMS, ITEM_MOST_PARTS, ITEM_SMALL_BYTES, LARGE_BYTES
from resumable._state.codec.rewriting import is_text_array, steady_digest
from resumable._state.codec.tree import is_atom


class _Hash:
    """Hashes the plain data in a value. A `quick` hash only samples large arrays, and never waits for a device."""

    def __init__(
        self, quick: bool = False, opens_objects: bool = True, most_bytes: float = math.inf, sorts_keys: bool = False
    ) -> None:
        self._most_bytes, self._sorts_keys = most_bytes, sorts_keys
        self._hasher, self._is_quick, self._opens_objects = xxhash.xxh3_64(), quick, opens_objects
        self._parts_left = ITEM_MOST_PARTS if opens_objects else -1

    def of(self, value: Any) -> str:
        self._add(value, 0)
        return self._hasher.hexdigest()

    def _add(self, value: Any, depth: int) -> None:
        self._parts_left -= 1
        try:
            self._add_content(value, depth)
        except Exception as error:  # the same value fails in the same way on a resume
            self._hasher.update(type(error).__name__.encode())

    def _add_content(self, value: Any, depth: int) -> None:
        if type(value) is int:
            self._hasher.update(ascii(hex(value)).encode())
        elif is_atom(value):
            self._hasher.update(ascii(value).encode() if type(value) is float else to_hash(value))
        elif (array := live_array(value)) is not None:
            self._add_array(array)
        elif is_a(value, Mapping | list | tuple) and depth < ITEM_DEPTH:
            for part in islice(self._values(value) if is_a(value, Mapping) else value, ITEM_MOST_ITEMS):
                if self._parts_left > 0 or not self._opens_objects:
                    self._add(part, depth + 1)
        else:
            self._hasher.update(type(value).__name__.encode())
            for part in self._data_in(value) if self._opens_objects and depth < ITEM_DEPTH else ():
                self._add(part, depth + 1)

    def _values(self, mapping: Mapping[Any, Any]) -> Iterable[Any]:
        """A batch whose keys come from a set has them in another order in each process."""
        is_record = self._sorts_keys and len(mapping) <= ITEM_MOST_ITEMS and all(type(key) is str for key in mapping)
        return [value for _, value in sorted(mapping.items(), key=itemgetter(0))] if is_record else mapping.values()

    def _add_array(self, array: Any) -> None:
        if is_text_array(array) and (steady := steady_digest(array)):
            self._hasher.update(steady.encode())
        elif array.nbytes > self._most_bytes:
            self._hasher.update(str(array).encode())
        elif not self._is_quick:
            self._hasher.update(array.digest().encode())
        elif array.is_on_host:
            self._hasher.update(
                array.bytes().data if array.nbytes <= ITEM_SMALL_BYTES else ascii(array.sample()).encode()
            )

    def _data_in(self, value: Any) -> list[Any]:
        """Returns an object's plain values and arrays. A library object's text is left out: it may hold an address."""
        if ask(Adapter.handler, value) is not None:
            return []  # a model or a loader, which the loops change
        is_users = is_user_module(type(value).__module__)
        held = (it for name, it in slots.attributes(value).items() if is_users or not name.startswith("_"))
        return [
            it
            for it in held
            if type(it) in (slots.SCALARS if is_users else (int, bool))
            or (not is_atom(it) and live_array(it) is not None)
        ]


def fingerprint(item: Any, quick: bool = False, sorts_keys: bool = True) -> str:
    """Before format 3, keys were not sorted."""
    return _Hash(quick, sorts_keys=sorts_keys).of(item)


def outer_item(item: Any) -> str:
    """Hashes only the small, plain data of an outer loop's item. In a replay, the rest may be as at the save."""
    return "end" if item is END else "~" + _Hash(opens_objects=False, most_bytes=LARGE_BYTES).of(item)


def next_item(item: Any, iterable: Any, sorts_keys: bool = True) -> str:
    """Hashes the item that follows a checkpoint, and a sample of all items if they are in a list, tuple or array."""
    if item is END:
        return "end"
    is_at_hand = type(iterable) in (list, tuple) or live_array(iterable) is not None
    others = iterable[:: len(iterable) // ITEM_MOST_ITEMS + 1] if type(iterable) in (list, tuple) else iterable
    rest = fingerprint(others, quick=True, sorts_keys=sorts_keys) if is_at_hand else ""
    return f"{fingerprint(item, sorts_keys=sorts_keys)} {rest}"


def matches(saved: str, item: Any, iterable: Any) -> bool:
    if " " in saved or item is END:
        return saved == next_item(item, iterable) or saved == next_item(item, iterable, sorts_keys=False)
    if saved.startswith("~"):
        return saved == outer_item(item)
    return saved == _Hash(opens_objects=False).of(item)  # as format 1 has it
