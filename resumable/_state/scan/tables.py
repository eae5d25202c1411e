"""A large container of objects, read column by column, so that no Python code runs for each.

Each object that it leads to is either a member (see `members.py`) or loose: left for the scan to make a node of.
"""

from __future__ import annotations

import enum
from collections import OrderedDict, defaultdict, deque
from itertools import chain
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from resumable._arrays import LiveArray
from resumable._cpython.looking import defines, is_a
from resumable._cpython.user_code import is_user_module
from resumable._credentials.known import hide, hiding, to_hash
from resumable._errors import Unstorable
from resumable._plugins import array_of, ask, live_array
from resumable._protocols import Adapter
from resumable._state.base import in_flight, slots
from resumable._state.base.batches import (
    Integers,
    all_same,
    identities,
    labels,
    narrow,
    places_by_label,
    take,
)
from resumable._state.base.nodes import Kind, Node
from resumable._state.base.thresholds import MAX_DEPTH, TABLE_MOST_FIELDS, TABLE_SAMPLED
from resumable._state.codec.rows import Stack, like_arrays, rows_of
from resumable._state.codec.tree import Encoder, is_atom_type
from resumable._state.scan import reading
from resumable._state.scan.members import Members, find_sorted
from resumable._system.collector import collector_paused

_MAPPINGS = (dict, OrderedDict, defaultdict)
_SEQUENCES = (list, deque)


class _Values(NamedTuple):
    """A column of values that the encoder stores, one by one or packed."""

    values: list[Any]


class _Shell(NamedTuple):
    """How to make an empty member like `sample`."""

    sample: Any
    is_needed: bool


class Table:
    def __init__(self, node: Node, members: Members) -> None:
        self._path, self._is_given, self._members = node.path, node.is_given, members
        self._next_number = ((xxhash.xxh32_intdigest(to_hash(node.path)) >> 1) << 32) + 1
        self._forms: dict[type, str] = {}
        self._waiting: deque[tuple[Integers, list[Any]]] = deque()
        self._named = np.sort(np.fromiter(chain(members.nodes, members.named, [0]), np.int64))
        self._arrays = [node.array for node in members.nodes.values() if node.array] if members.old else []
        self._new_arrays = _new_arrays(members)
        self._loose_ids: set[int] = set()
        self._groups: list[Any] = []
        #: By path, the values that are not members and are left to the scan.
        self.loose: dict[str, Any] = {}
        #: How much it has read: values, and bytes of arrays.
        self.size, self.nbytes = 0, 0
        with collector_paused():
            is_mapping = is_a(node.value, dict)
            self._root = self._mappings([node.value]) if is_mapping else self._sequences([slots.items(node.value)])
            while self._waiting:
                self._add_holders(*self._waiting.popleft())
        del self._members, self._arrays, self._new_arrays, self._named

    def _form(self, sample: Any) -> str:
        cls = type(sample)
        if cls not in self._forms:
            self._forms[cls] = _form_of(sample)
            if is_user_module(cls.__module__):
                self._loosen([cls])  # its methods lead to globals
        return self._forms[cls]

    def _loosen(self, values: list[Any]) -> None:
        for value in values:
            if id(value) not in self._loose_ids:
                self._loose_ids.add(id(value))
                self.loose[f"{self._path}[...]<{len(self.loose)}>"] = value

    # What holders hold: the length of each, their keys if they have any, and their items

    def _sequences(self, holders: list[Any], depth: int = 0) -> list[Any]:
        # In one call, since another thread may be adding to them.
        found = list(chain(map(len, holders), chain.from_iterable(holders)))
        lengths = np.fromiter(found, np.int64, len(holders))
        del found[: len(holders)]
        return [narrow(lengths), None, self._fields(found, lengths, depth)]

    def _mappings(self, holders: list[Any]) -> list[Any]:
        lengths, keys, values = slots.flatten(holders)
        counts = np.array(lengths, np.int64)
        names = keys[: lengths[0]]
        is_repeated = _width(counts) and type(keys[0]) is str and all_same(type, keys) and keys == names * len(holders)
        if self._members.old is None and keys and not is_repeated:
            self._name_by_key(keys, values)
        return [
            narrow(counts),
            ["repeated", _Values(names)] if is_repeated else self._column(keys, 0),
            self._fields(values, counts, 0),
        ]

    def _name_by_key(self, keys: list[Any], values: list[Any]) -> None:
        """Numbers the values in key order. A dictionary filled from a set has another order in each process."""
        if type(keys[0]) not in (str, bytes, tuple) or all(map(is_atom_type, set(map(type, values)))):
            return
        if hiding() and type(keys[0]) is str and all_same(type, keys) and hiding().occurs_in("\0".join(keys)):
            keys = list(map(hide, keys))  # or a new credential would change the order
        try:
            order = sorted(range(len(keys)), key=keys.__getitem__)
        except (TypeError, ValueError):  # the keys cannot be sorted, so their own order has to do
            return
        self._column(list(map(values.__getitem__, order)), 0)

    def _fields(self, values: list[Any], lengths: Integers, depth: int) -> list[Any]:
        if (width := _width(lengths)) < 2:
            return self._column(values, depth)
        return ["fields", [self._column(values[field::width], depth) for field in range(width)]]

    # Columns

    def _column(self, values: list[Any], depth: int) -> list[Any]:
        self.size += len(values)
        if not values:
            return ["values", _Values(values)]
        if all_same(type, values):
            return self._of_one_type(values, depth)
        tags = labels(map(type, values))
        return ["mixed", narrow(tags), [self._of_one_type(take(values, it), depth) for it in places_by_label(tags)]]

    def _of_one_type(self, values: list[Any], depth: int) -> list[Any]:
        form = "loose" if depth > MAX_DEPTH else self._form(values[0])
        if form == "atom":
            return ["values", _Values(values)]
        if form == "constant":
            return _by_identity(values)
        if form == "text":
            sample = values[:: len(values) // TABLE_SAMPLED + 1]
            is_varied = len(set(sample)) > len(sample) * 0.9
            return ["values", _Values(values)] if is_varied else _indexed(values, labels(values))
        if form == "loose":
            return self._loose(values)
        if form == "tuple":
            is_apart = find_sorted(self._named, identities(values))[1]
            rest = take(values, np.flatnonzero(~is_apart))
            cls = type(values[0])
            is_plain = cls.__iter__ is tuple.__iter__ and cls.__len__ is tuple.__len__
            lengths, _, inner = self._sequences(rest if is_plain else list(map(slots.items, rest)), depth + 1)
            column = ["tuples", _Values([cls]), lengths, inner]
        else:
            numbers = self._number(values, form)
            is_apart, column = numbers == 0, ["members", numbers[numbers != 0]]
        if not is_apart.any():
            return column
        return ["mixed", is_apart.astype(np.uint8), [column, self._loose(take(values, np.flatnonzero(is_apart)))]]

    def _loose(self, values: list[Any]) -> list[Any]:
        column = _by_identity(values)
        self._loosen(column[2].values)
        return column

    # Members

    def _number(self, values: list[Any], form: str) -> Integers:
        """The member number of each value. It is 0 for a value that has, or needs, a name of its own."""
        members = self._members
        ids, firsts, inverse = np.unique(identities(values), return_index=True, return_inverse=True)
        numbers = members.now.find(ids)
        is_fresh = numbers == 0
        old = members.old.find(ids) if members.old else np.zeros_like(numbers)
        made = (self._next_number + firsts) * (-1 if members.old else 1)
        self._next_number += len(values)
        numbers = np.where(is_fresh, np.where(old > 0, old, made * ~find_sorted(self._named, ids)[1]), numbers)
        # Store the members in the order of their numbers, so that shuffling the container does not change them.
        fresh = np.flatnonzero(is_fresh & (numbers != 0))
        fresh = fresh[np.argsort(numbers[fresh])]
        fresh = np.concatenate([fresh[numbers[fresh] > 0], fresh[numbers[fresh] < 0][::-1]])
        if len(fresh):
            found = take(values, firsts[fresh])
            members.classes.add(type(values[0]))
            if form == "array":
                numbers[fresh] = self._add_rows(numbers[fresh], found)
            else:
                members.now.hold(numbers[fresh], found)
                self._waiting.append((numbers[fresh], found))
            is_added = is_fresh & (numbers != 0)
            members.now.add(ids[is_added], numbers[is_added])
        return numbers[inverse]

    def _add_rows(self, numbers: Integers, values: list[Any]) -> Integers:
        """Returns the numbers, with 0 for what is no row: one with a gradient, say, or a new view of another array."""
        members, kept = self._members, np.zeros_like(numbers)
        sample = next(filter(None, (live_array(value) for value in values)), None)
        for places, first in like_arrays(values, sample) if sample else ():
            if first is None:
                continue
            if self._arrays and len(new := np.flatnonzero(numbers[places] < 0)):
                places = np.delete(places, new[rows_of(first).sharing(take(values, places[new]), self._arrays)])
            if self._new_arrays and first.mutable:
                places = np.delete(places, _under(take(values, places), first, self._new_arrays))
            kept[places] = numbers[places]
            members.now.hold(numbers[places], take(values, places))
            if first.mutable and len(places) and "scalar" not in first.meta:
                members.arrays.append((numbers[places], take(values, places), first))
            if not (first.mutable or self._is_given):
                places = places[~self._add_constants(numbers[places])]
            if len(places):
                self._groups.append(["array", numbers[places], stack := Stack(take(values, places), first)])
                self.nbytes += stack.nbytes
        return kept

    def _add_constants(self, numbers: Integers) -> Any:
        """Which of these read-only arrays were so from the start. Set-up code makes them, so they are not even read."""
        old = self._members.old
        is_constant = np.isin(numbers, np.concatenate([[0], *old.constants])) if old else numbers > 0
        self._members.now.constants.append(numbers[is_constant])
        self._groups += [["array", numbers[is_constant], None]] if is_constant.any() else []
        return is_constant

    def _add_holders(self, numbers: Integers, values: list[Any]) -> None:
        """`values` are new to this scan, and all of one type."""
        form, cls = self._forms[type(values[0])], type(values[0])
        for places in places_by_label(_made_with(values)):
            group = take(values, places)
            if cls is defaultdict:
                self._loosen([group[0].default_factory])
            holders = slots.attributes_of(group) if form == "instance" else group
            contents = self._sequences(holders) if form == "sequence" else self._mappings(holders)
            self._groups.append([form, numbers[places], _Shell(group[0], bool(numbers[places].min() < 0)), contents])

    def encode(self, encoder: Encoder, with_shells: bool = True) -> list[Any]:
        def encode(part: Any) -> Any:
            if type(part) is list:
                return list(map(encode, part))
            if isinstance(part, Stack):
                return encoder.keep(part)
            if isinstance(part, _Shell):
                return _encode_shell(part, encoder, f"{self._path}[...]") if with_shells else type(part.sample).__name__
            return encoder.content(part.values, self._path) if isinstance(part, _Values) else encoder.encode(part)

        return [encode(self._root), encode(self._groups)]


def _new_arrays(members: Members) -> list[LiveArray]:
    """The new arrays that share no storage with an older node. They may be views of a table's rows."""
    if members.old is None:
        return []
    arrays = {key: node for key, node in members.nodes.items() if node.array is not None}
    old = [
        node for key, node in arrays.items() if node.owner or (key in members.named and not members.named[key].depth)
    ]
    taken = {node.array.storage for node in old if node.array}
    new = (node for node in arrays.values() if members.old.get(node.value) is None)
    return [node.array for node in new if node.array and node.array.storage not in taken]


def _under(rows: list[Any], first: LiveArray, arrays: list[LiveArray]) -> list[int]:
    """The places of the rows that one of `arrays` is a view of."""
    places = rows_of(first).sharing(rows, arrays)
    spans = [span for array in arrays if (span := array.span())] if places else []
    found = ((place, array_of(rows[place]).span()) for place in places)
    return [place for place, own in found if own and any(it.start < own.end and own.start < it.end for it in spans)]


def _width(lengths: Integers) -> int:
    """The number of fields, if these are the lengths of records. Else 0."""
    width = int(lengths[0]) if len(lengths) > 1 else 0
    return width if width <= TABLE_MOST_FIELDS and (lengths == width).all() else 0


def _indexed(values: list[Any], places: Integers) -> list[Any]:
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(places), prepend=-1))
    return ["indexed", narrow(places), _Values(take(values, firsts))]


def _by_identity(values: list[Any]) -> list[Any]:
    ids = identities(values)
    return _indexed(values, labels(ids.tolist()) if (ids != ids[0]).any() else np.zeros_like(ids))


def _made_with(values: list[Any]) -> Integers:
    """Labels containers by what an empty one is made with besides its class: its `default_factory` or its `maxlen`."""
    if type(values[0]) is defaultdict:
        return labels(map(id, map(attrgetter("default_factory"), values)))
    return labels(map(attrgetter("maxlen"), values)) if type(values[0]) is deque else np.zeros(len(values), np.int64)


def _encode_shell(shell: _Shell, encoder: Encoder, path: str) -> Any:
    try:
        return encoder.shell(shell.sample, path)
    except Unstorable:
        if shell.is_needed:
            raise
        return None


def _form_of(sample: Any) -> str:
    cls = type(sample)
    if cls is str:
        return "text"
    if sample is None or issubclass(cls, enum.Enum):
        return "constant"
    if is_atom_type(cls):
        return "atom"
    if issubclass(cls, tuple) and slots.plain_base(cls) and not slots.attributes(sample):
        return "tuple"
    if cls in _MAPPINGS + _SEQUENCES:
        return "mapping" if cls in _MAPPINGS else "sequence"
    if ask(Adapter.handler, sample) is not None:
        return "loose"
    if live_array(sample) is not None:
        return "array"
    if slots.plain_base(cls) not in (object, SimpleNamespace) or defines(cls, "__del__") or in_flight.is_future(sample):
        return "loose"
    reading.read(node := Node("", sample), lambda node: True)
    return "instance" if node.kind is Kind.SLOTS else "loose"
