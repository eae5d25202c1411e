"""Encodes the values of a large `state_dict` all at once. The tree is the one that `Encoder` gives one by one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import accumulate, chain, pairwise, repeat
from operator import attrgetter
from typing import Any

from resumable._arrays import MAX_DIMENSIONS, Array, LiveArray
from resumable._cpython.looking import text_of
from resumable._plugins import ask
from resumable._protocols import Adapter
from resumable._state.base import slots
from resumable._state.base.batches import identities
from resumable._state.base.thresholds import MOST_NAMED_PAIRS

#: Fewer entries are as quick one by one.
MANY = 16


def child_path(path: str, key: Any) -> str:
    if type(key) is not str:
        key = text_of(key, str) if type(key) is int else type(key).__name__
    return f"{path}.{key}" if path else str(key)


def arrays_among(values: Iterable[Any]) -> dict[int, LiveArray]:
    """By identity, the views of those values that an adapter takes all at once."""
    by_class: dict[type, list[Any]] = defaultdict(list)
    for value in values:
        by_class[type(value)].append(value)
    found: dict[int, LiveArray] = {}
    for alike in by_class.values():
        if len(alike) >= MANY and (arrays := ask(Adapter.arrays, alike)):
            found.update(zip(identities(alike).tolist(), arrays))
    return found


@lru_cache(maxsize=16)
def _paths(path: str, keys: tuple[str | int, ...], lengths: tuple[int, ...], names: tuple[str, ...]) -> list[str]:
    """The path of each tensor. They are the same from save to save."""
    paths = [child_path(path, key) for key in keys]
    return list(map(child_path, chain.from_iterable(map(repeat, paths, lengths)), names)) if lengths else paths


def encode_values(
    pairs: list[tuple[Any, Any]], path: str, keep: Callable[[LiveArray], Array], reference: Callable[[Any], Any]
) -> list[Any] | None:
    """None unless all are tensors, as in a model; or all are dictionaries of tensors by name, as in an optimizer."""
    values = [value for _, value in pairs]
    is_nested = set(map(type, values)) == {dict}
    lengths, names, tensors = slots.flatten(values) if is_nested else ([], [], values)
    keys = tuple(key for key, _ in pairs)
    if len(tensors) > MOST_NAMED_PAIRS or not {str, int}.issuperset(map(type, keys)):
        return None
    if not {str}.issuperset(map(type, names)):
        return None
    arrays = ask(Adapter.arrays, tensors)
    if not arrays or max(map(len, map(attrgetter("shape"), arrays))) >= MAX_DIMENSIONS:
        return None
    if any(map(reference, chain(values, tensors) if is_nested else values)):
        return None
    kept = list(map(keep, arrays))
    for array, key in zip(kept, _paths(path, keys, tuple(lengths), tuple(names))):
        array.key = key
    if not is_nested:
        return kept
    return [{"dict": [names[start:end], kept[start:end]]} for start, end in pairwise(accumulate(lengths, initial=0))]
