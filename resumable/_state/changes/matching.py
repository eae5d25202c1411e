"""Tells whether a live value is what a saved tree says. It builds nothing, so it cannot share a restore's faults."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from resumable._arrays import Array, Bytes, LiveArray
from resumable._errors import Unstorable
from resumable._plugins import ask, live_array
from resumable._protocols import Adapter
from resumable._records import Tree
from resumable._state.base.windows import WINDOWS, as_seen
from resumable._state.builtin.ndarrays import as_numpy
from resumable._state.codec import columns
from resumable._state.codec.catalog import Catalog
from resumable._state.codec.tree import Decoder, Encoder, atom_parts
from resumable._state.iterators import bars
from resumable._state.iterators import live as iterators
from resumable._state.iterators.reentry import NoWayIn

_MAPPINGS = ("dict", "OrderedDict", "Counter")


class _Live(NamedTuple):
    """A value in a tree that has not been encoded yet. The saved tree decides whether it need be."""

    value: Any


class _LiveItems(NamedTuple):
    values: list[Any]


class _OneLevel(Encoder):
    def __init__(self, catalog: Catalog) -> None:
        super().__init__(reference=_Live, catalog=catalog)

    def _at_once(self, pairs: list[tuple[Any, Any]], path: str, depth: int) -> list[Any] | None:
        return None

    def content(self, value: Any, path: str = "", depth: int = 0) -> Any:
        if not iterators.is_live(value) or ask(Adapter.reduce, value) is not None:
            return super().content(value, path, depth)
        try:
            return self.reduced(("python", iterators.as_data(value)), path, depth)
        except NoWayIn as reason:
            raise Unstorable(str(reason)) from None

    def _frozen(self, value: frozenset[Any], path: str, depth: int) -> Any:
        return {"frozenset": self._items(value, path, depth)}

    def _items(self, items: Iterable[Any], path: str, depth: int) -> Any:
        return _LiveItems(list(items))


class Matcher:
    """`refers(name, value)` tells whether a value may be the one that the checkpoint calls by that name.

    If the tree `is_older`, an earlier release wrote it, whose handlers may have given other keys than today's.
    """

    def __init__(
        self, catalog: Catalog, refers: Callable[[str, Any], bool] = lambda name, value: False, is_older: bool = False
    ) -> None:
        self._is_older = is_older
        self._encoder, self._refers = _OneLevel(catalog), refers
        self._hashes: dict[Hashable, tuple[LiveArray, str]] = {}  # holds the arrays, so that no address is reused
        self._is_ordered = True
        #: What is being compared is the data of a library's value, which may hold copies of what it was made from.
        self.is_in_a_library_value = False

    def same(self, tree: Tree, value: Any) -> bool:
        if isinstance(tree, Array) and (array := live_array(value)) is not None:
            return self.same_array(tree, array)
        if type(tree) is dict and "ref" in tree:
            return self._refers(tree["ref"], value)
        if type(tree) is dict and "clock" in tree:  # it has moved on with the clock
            return type(value) is type(Decoder().decode(tree))
        if type(tree) is dict and "laid out" in tree:
            tree = {"frozenset": tree["laid out"][0]}
        if tree == {"tuple": []} and type(value) is type(iter(())):  # how `zip_longest` has a source that has run out
            return not operator.length_hint(value)
        if not isinstance(tree, list | dict | Array):
            return type(tree) is type(value) and repr(tree) == repr(value)
        try:
            return self._same_trees(tree, self._encoder.content(value))
        except Unstorable:  # unlike what was saved
            return False

    def same_state(self, tree: Tree, state: dict[str, Any]) -> bool:
        """For what a handler gives. The order of its keys is the handler's own business."""
        self._is_ordered = False
        try:
            return self.same(tree, state)
        finally:
            self._is_ordered = True

    def same_items(self, tree: Tree, values: list[Any]) -> bool:
        if type(tree) is list:
            return len(tree) == len(values) and all(map(self.same, tree, values))
        if "each" in tree:
            tag, parts = tree["each"]
            found = atom_parts(tag, values)
            return found is not None and self.same_items(parts, found)
        return self._same_trees(tree["columns"], columns.pack(values, _Live, lambda array: array))

    def same_array(self, saved: Array, live: Array) -> bool:
        if isinstance(live, LiveArray) and WINDOWS not in saved.meta:
            live = as_seen(live)
        if saved.dtype != live.dtype:
            return False
        if "shard" in live.meta and "shard" not in saved.meta and saved.shape == live.whole_shape:
            return all(_has_block(saved, *pair) for pair in live.blocks().items())
        if saved.shape != live.shape:
            return False
        return self._hash(saved) == self._hash(live) or _same_but_for_padding(saved, live)

    def _hash(self, array: Array) -> str:
        if not isinstance(array, LiveArray) or array.identity is None:
            return array.stored_hash or array.content_hash()
        if array.identity not in self._hashes:
            self._hashes[array.identity] = array, array.content_hash()
        return self._hashes[array.identity][1]

    def _same_trees(self, saved: Tree, live: Any) -> bool:
        if type(live) is _Live:
            return self.same(saved, live.value)
        if type(live) is _LiveItems:
            is_items = type(saved) is list or (type(saved) is dict and saved.keys() & {"each", "columns"})
            return bool(is_items) and self.same_items(saved, live.values)
        if isinstance(saved, Array):
            return isinstance(live, Array) and self.same_array(saved, live)
        if isinstance(saved, list | tuple):
            is_alike = isinstance(live, list | tuple) and len(saved) == len(live)
            return is_alike and all(map(self._same_trees, saved, live))
        if type(saved) is not dict:
            return type(saved) is type(live) and repr(saved) == repr(live)
        if type(live) is not dict or saved.keys() != live.keys():
            return False
        return all(self._same_payload(tag, saved[tag], live[tag]) for tag in saved)

    def _same_payload(self, tag: str, saved: Any, live: Any) -> bool:
        if tag in ("set", "frozenset") and type(live) is _LiveItems:
            return _same_members(saved, live.values)
        if tag in _MAPPINGS and not self._is_ordered and type(saved[0]) is type(live[0]) is list:
            saved, live = self._by_key(saved, live), self._by_key(live, saved)
        if tag == "foreign" and type(live[1]) is _Live and saved[0] == live[0]:
            return self._same_foreign(saved[0], saved[1], live[1].value)
        return self._same_trees(saved, live)

    def _same_foreign(self, adapter: str, tree: Tree, data: Any) -> bool:
        if adapter == "python" and type(tree) is list and tree[:1] == [bars.TAG] and tree[-1] is None:
            return self.same(tree[:-1], data[:-1])  # its loop was out of reach, and so was not saved
        if adapter == "python":
            return self.same(_from_the_start(tree), _from_the_start(data))
        was_in_one, self.is_in_a_library_value = self.is_in_a_library_value, True
        try:
            return self.same(tree, data)
        finally:
            self.is_in_a_library_value = was_in_one

    def _by_key(self, pairs: list[Any], other: list[Any]) -> list[Any]:
        """Sorts a mapping's keys and values, if the keys are plain."""
        keys, values = pairs
        if len(keys) != len(values) or not all(type(key) in (str, int) for key in (*keys, *other[0])):
            return pairs
        if keys == other[0]:  # as nearly always
            return pairs
        compared = set(other[0] if self._is_older else keys)
        order = sorted(
            (place for place, key in enumerate(keys) if key in compared), key=lambda place: repr(keys[place])
        )
        return [[keys[place] for place in order], [values[place] for place in order]]


def _has_block(whole: Array, offset: tuple[int, ...], block: Bytes) -> bool:
    found = np.empty_like(block)
    return whole.copy_block(offset, found) and np.array_equal(found, block)


def _same_members(saved: Tree, members: list[Any]) -> bool:
    """Hashes, and with them the order, may differ between processes. So members that are objects are only counted."""
    decoder = Decoder()
    items = decoder.decode(saved)
    is_plain = all(type(it) in (str, int, bool, bytes) for it in members)
    return len(items) == len(members) and (not is_plain or set(items) == set(members))


def _from_the_start(data: Any) -> Any:
    """An iterator over what is left of a dictionary has no index. The one that is rebuilt from it has index 0."""
    is_at_start = type(data) is list and len(data) == 4 and data[0] == "call" and type(data[3]) is int and not data[3]
    return [*data[:3], None] if is_at_start else data


def _same_but_for_padding(saved: Array, live: Array) -> bool:
    """A copy need not keep the unused bytes between the fields of a record, or those of a long double."""
    if saved.kind != "numpy" or live.kind != "numpy":
        return False
    first, second = as_numpy(saved), as_numpy(live)
    if first.dtype.names is None:
        return first.dtype.char in "gG" and np.array_equal(first, second, equal_nan=True)
    return first.dtype == second.dtype and all(first[it].tobytes() == second[it].tobytes() for it in first.dtype.names)
