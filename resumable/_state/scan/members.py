"""The members of tables: the containers, plain objects and arrays that a large container leads to.

Each has a number, so aliases stay aliases and a member that set-up code made is filled in place.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from resumable._arrays import LiveArray
from resumable._state.base.batches import Integers
from resumable._state.base.nodes import Node


def member_name(number: int) -> str:
    return f"<member {number}>"


def member_number(name: str) -> int | None:
    return int(name[8:-1]) if name.startswith("<member ") else None


def find_sorted(known: Integers, wanted: Integers) -> tuple[Integers, Any]:
    """Where each of `wanted` is in `known`, which is not empty, and whether it is there at all."""
    places = np.minimum(known.searchsorted(wanted), len(known) - 1)
    return places, known[places] == wanted


class Numbering:
    """Maps identities to member numbers, in sorted arrays. A dictionary of a million costs ten times as much."""

    def __init__(self) -> None:
        self._runs: list[tuple[Integers, Integers]] = []  # each at most half as long as the one before
        self._held: list[tuple[Integers, list[Any]]] = []  # keeps the members alive, so that no `id` is reused
        #: The numbers of the arrays that could not be written to.
        self.constants: list[Integers] = []

    def add(self, ids: Integers, numbers: Integers) -> None:
        """Gives each of `ids`, which must be sorted, its number."""
        while self._runs and len(self._runs[-1][0]) < 2 * len(ids):
            ids, numbers = (np.concatenate(pair) for pair in zip(self._runs.pop(), (ids, numbers)))
            order = np.argsort(ids, kind="stable")
            ids, numbers = ids[order], numbers[order]
        self._runs += [(ids, numbers)] if len(ids) else []

    def hold(self, numbers: Integers, values: list[Any]) -> None:
        self._held.append((numbers, values))

    def find(self, ids: Integers) -> Integers:
        """The number of each of `ids`, or 0 where it has none."""
        found = np.zeros(len(ids), np.int64)
        for known, numbers in self._runs:
            places, is_there = find_sorted(known, ids)
            found[is_there] = numbers[places[is_there]]
        return found

    def get(self, value: Any) -> int | None:
        for known, numbers in self._runs:
            place = known.searchsorted(id(value))
            if place < len(known) and known[place] == id(value):
                return int(numbers[place])
        return None

    def least(self) -> int:
        return min((int(numbers.min()) for _, numbers in self._runs), default=0)

    def by_number(self) -> dict[int, Any]:
        return dict(chain.from_iterable(zip(numbers.tolist(), values) for numbers, values in self._held))


class Members:
    """The table members of one scan. Those from before the loops have positive numbers, and newer ones negative.

    `old` is None for the first scan.
    """

    def __init__(self, old: Numbering | None, nodes: Mapping[int, Node], named: Mapping[int, Any]) -> None:
        self.old, self.nodes, self.named = old, nodes, named
        self.now = Numbering()
        self.classes: set[type] = set()
        #: The members that are arrays which can be written to, in like groups: numbers, values, and the first's view.
        self.arrays: list[tuple[Integers, list[Any], LiveArray]] = []

    @property
    def has_new(self) -> bool:
        return self.now.least() < 0

    def number(self, value: Any) -> int | None:
        return self.now.get(value) or (self.old.get(value) if self.old else None)
