"""Compares a live container with the table that `tables.py` wrote of it, column by column."""

from __future__ import annotations

from itertools import chain
from operator import is_
from typing import Any

import numpy as np

from resumable._cpython.looking import is_a
from resumable._plugins import live_array
from resumable._state.base import slots
from resumable._state.base.batches import all_same, places_by_label, take
from resumable._state.builtin.ndarrays import as_numpy
from resumable._state.changes.matching import Matcher
from resumable._state.codec.rows import Stack
from resumable._system.collector import collector_paused


class TableMatcher:
    """`members` holds the live value of each member, by its number, as far as one has been met."""

    def __init__(self, matcher: Matcher, members: dict[int, Any]) -> None:
        self._matcher, self._members = matcher, members

    @collector_paused()
    def same(self, table: Any, container: Any) -> bool:
        root, groups = table
        holder = container if is_a(container, dict) else slots.items(container)
        if not self._same_contents(root, [holder]):
            return False
        # Holders come first, since they lead to the arrays.
        return all(self._same_group(*group) for group in sorted(groups, key=lambda group: group[0] == "array"))

    def _same_group(self, form: str, tree: Any, made_from: Any, contents: Any = None) -> bool:
        numbers = as_numpy(tree).tolist()
        if not all(map(self._members.__contains__, numbers)):
            return False
        values = list(map(self._members.__getitem__, numbers))
        if not all_same(type, values):
            return False
        if form != "array":
            return self._same_contents(contents, slots.attributes_of(values) if form == "instance" else values)
        if made_from is None:  # they are constants
            return True
        first = live_array(values[0])
        return first is not None and self._matcher.same_array(made_from, Stack(values, first))

    def _same_contents(self, contents: Any, holders: list[Any]) -> bool:
        lengths, keys, column = contents
        if keys is None:
            return self._same_sequences(lengths, column, holders)
        if not isinstance(holders[0], dict):
            return False
        found_lengths, found_keys, values = slots.flatten(holders)
        if found_lengths != as_numpy(lengths).tolist():
            return False
        if keys[0] == "repeated":
            return self._same_records(keys[1], column, holders, found_keys, values)
        return self._same_column(keys, found_keys) and self._same_column(column, values)

    def _same_records(self, names: Any, column: Any, holders: list[Any], keys: list[Any], values: list[Any]) -> bool:
        first = keys[: len(keys) // len(holders)]
        is_keyed_alike = self._matcher.same_items(names, first) and keys == first * len(holders)
        return is_keyed_alike and self._same_column(column, values)

    def _same_sequences(self, lengths: Any, column: Any, holders: list[Any]) -> bool:
        if list(map(len, holders)) != as_numpy(lengths).tolist():
            return False
        return self._same_column(column, list(chain.from_iterable(holders)))

    def _same_column(self, column: Any, values: list[Any]) -> bool:
        match column:
            case ["values", tree]:
                return self._matcher.same_items(tree, values)
            case ["indexed", places, tree]:
                return self._same_indexed(as_numpy(places), tree, values)
            case ["members", tree]:
                numbers = as_numpy(tree).tolist()
                return len(numbers) == len(values) and all(
                    map(is_, map(self._members.setdefault, numbers, values), values)
                )
            case ["tuples", kind, lengths, inner]:
                return self._same_tuples(kind, lengths, inner, values)
            case ["mixed", tags, parts]:
                labels = as_numpy(tags)
                if len(labels) != len(values):
                    return False
                groups = (it for it in places_by_label(labels) if len(it))
                return all(self._same_column(parts[labels[it[0]]], take(values, it)) for it in groups)
            case ["fields", parts]:
                return all(self._same_column(part, values[field :: len(parts)]) for field, part in enumerate(parts))
        return False

    def _same_indexed(self, places: Any, tree: Any, values: list[Any]) -> bool:
        if len(places) != len(values):
            return False
        distinct = take(values, np.unique(places, return_index=True)[1])
        expected = take(distinct, places.astype(np.int64))
        is_repeated = values == expected if type(values[0]) is str else all(map(is_, values, expected))
        return is_repeated and self._matcher.same_items(tree, distinct)

    def _same_tuples(self, kind: Any, lengths: Any, inner: Any, values: list[Any]) -> bool:
        cls = type(values[0])
        if not (issubclass(cls, tuple) and all_same(type, values) and self._matcher.same_items(kind, [cls])):
            return False
        is_plain = cls.__iter__ is tuple.__iter__ and cls.__len__ is tuple.__len__
        return self._same_sequences(lengths, inner, values if is_plain else list(map(slots.items, values)))
