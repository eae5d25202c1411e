"""Works on many values at once, in C. A Python loop over a million of them would stall training for seconds."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import count
from operator import countOf
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Key = Callable[[Any], Hashable]
_BLOCK = 512


def identities(values: list[Any]) -> Integers:
    """The `id` of each value, read from an array of objects, which stores exactly those addresses."""
    return np.frombuffer(np.fromiter(values, object, len(values)).tobytes(), np.intp).astype(np.int64, copy=False)


def take(values: list[Any], places: Integers) -> list[Any]:
    if len(places) == len(values) and (places[:-1] < places[1:]).all():
        return values
    if len(places) < len(values) // 4:
        return list(map(values.__getitem__, places.tolist()))
    return np.fromiter(values, object, len(values))[places].tolist()  # type: ignore[no-any-return]


def all_same(key: Key, values: list[Any]) -> bool:
    return countOf(map(key, values), key(values[0])) == len(values)


def blocks(values: list[Any]) -> Iterator[list[Any]]:
    """Splits `values` into blocks, so that several passes over a block find its objects in the CPU's cache."""
    return (values[start : start + _BLOCK] for start in range(0, len(values), _BLOCK))


def varied(keys: Iterable[Key], values: list[Any]) -> list[Key]:
    """The key functions that do not give the same result for all of `values`."""
    firsts = {key: key(values[0]) for key in keys}
    same = list(firsts)
    for block in blocks(values):
        same = [key for key in same if countOf(map(key, block), firsts[key]) == len(block)]
    return [key for key in firsts if key not in same]


def labels(keys: Iterable[Hashable]) -> Integers:
    """Numbers the distinct keys in the order in which they first come."""
    found = list(keys)
    return np.fromiter(map(dict(zip(dict.fromkeys(found), count())).__getitem__, found), np.int64, len(found))


def places_by_label(found: Integers) -> list[Integers]:
    """For each label, from the lowest up, the indices at which it occurs."""
    if not found.any():
        return [np.arange(len(found))]
    order = np.argsort(found, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(found[order])) + 1)


def narrow(counts: Integers) -> NDArray[Any]:
    """Converts the counts to the smallest integer type that holds them."""
    return counts.astype(np.min_scalar_type(counts.max(initial=0)))


def interleave(tags: list[int], parts: list[list[Any]]) -> list[Any]:
    """Undoes a split by label."""
    waiting = [part[::-1] for part in parts]
    return [waiting[tag].pop() for tag in tags]
