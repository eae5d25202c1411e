"""Packs a long list of like values into arrays, so that a replay buffer does not become JSON."""

from collections.abc import Callable, Hashable
from itertools import chain, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from resumable._arrays import Array, LiveArray
from resumable._cpython.looking import defines, is_a
from resumable._plugins import live_array
from resumable._state.base import slots
from resumable._state.base.batches import all_same, interleave, labels, narrow, places_by_label, take
from resumable._state.base.thresholds import PACKED_LEAST_ROWS, PACKED_ROW_BYTES
from resumable._state.base.windows import WINDOWS
from resumable._state.codec.rows import Stack, like_arrays

_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}

Encode = Callable[[Any], Any]


def pack(values: list[Any], encode: Encode, keep: Callable[[LiveArray], Array]) -> list[Any] | None:
    """Packs `values` as `[kind of packing, data...]`. Returns None if they are too few or too different."""
    if len(values) < PACKED_LEAST_ROWS:
        return None
    if not all_same(type, values):
        tags = labels(map(type, values))
    elif type(values[0]) is dict and set(map(type, chain.from_iterable(values))) != {str}:
        return None
    elif is_a(values[0], dict | tuple | list) and not all_same(shape := _shape(values[0]), values):
        tags = labels(map(shape, values))
    else:
        return _alike(values, encode, keep)
    if tags.max() >= len(values) // PACKED_LEAST_ROWS:
        return None
    return ["mixed", encode(narrow(tags)), [encode(take(values, places)) for places in places_by_label(tags)]]


def _shape(sample: Any) -> Callable[[Any], Hashable]:
    """What containers of one type must have in common to be packed together."""
    return tuple if type(sample) is dict else len


def _alike(values: list[Any], encode: Encode, keep: Callable[[LiveArray], Array]) -> list[Any] | None:
    first = values[0]
    cls: Any = type(first)
    if first is None:
        # One byte per item, or a forged count could exhaust the reader's memory.
        return ["nones", encode(np.zeros(len(values), np.uint8))]
    if cls in _NUMBERS:
        try:
            return ["numbers", encode(np.fromiter(values, _NUMBERS[cls], len(values)))]
        except OverflowError:
            return None
    if is_a(first, Path) or cls in (str, bytes):
        return _texts(values, encode)
    if cls is dict and first:
        return ["records", list(first), [encode(list(map(itemgetter(key), values))) for key in first]]
    if cls in (tuple, list) or (is_a(first, tuple) and defines(cls, "_fields") and not slots.attributes(first)):
        if 0 < len(first) < PACKED_LEAST_ROWS:
            return ["rows", encode(first), [encode(list(column)) for column in zip(*values)]]
        return None
    array = live_array(first)
    if array is None or not 0 < array.nbytes <= PACKED_ROW_BYTES:
        return None
    (_, row), *others = like_arrays(values, array)
    return None if others or row is None else ["arrays", keep(Stack(values, row))]


def _texts(values: list[Any], encode: Encode) -> list[Any]:
    cls: Any = type(values[0])
    how = {str: "strings", bytes: "bytes"}.get(cls, "paths")
    texts: list[Any] = list(map(str, values)) if how == "paths" else values
    ends = np.fromiter(chain([0], map(len, texts)), np.int64, len(texts) + 1).cumsum()
    joined = b"".join(texts) if how == "bytes" else "".join(texts).encode("utf-8", "surrogatepass")
    return [how, encode(joined), encode(ends)]


def _split_texts(how: str, joined: Any, cuts: list[int]) -> list[Any]:
    whole = joined if how == "bytes" else joined.decode("utf-8", "surrogatepass")
    if cuts != sorted(cuts) or cuts[0] != 0 or type(whole) not in (str, bytes):
        raise ValueError("strings overlap")
    pieces = [whole[start:end] for start, end in pairwise(cuts)]
    return list(map(Path, pieces)) if how == "paths" else pieces


def unpack(packed: Any, decode: Callable[[Any], Any], make_array: Callable[[Array], Any]) -> list[Any]:
    def columns(trees: list[Any]) -> list[list[Any]]:
        decoded = list(map(decode, trees))
        if not all(isinstance(column, list) for column in decoded):
            raise ValueError("columns are not lists")
        return decoded

    if any(isinstance(part, Array) and WINDOWS in part.meta for part in packed):  # they could exhaust memory
        raise ValueError("a column is not stored whole")
    match packed:
        case ["nones", Array(shape=[_]) as marks]:
            return [None] * marks.nbytes
        case ["numbers", Array(shape=[_]) as numbers]:
            return list(decode(numbers).tolist())
        case ["strings" | "paths" | "bytes" as how, text, Array(shape=[_]) as ends]:
            return _split_texts(how, decode(text), decode(ends).tolist())
        case ["rows", first, list(fields)]:
            cls: Any = type(decode(first))
            if not {list, tuple} & set(cls.__mro__):
                raise ValueError("rows are not sequences")
            return [list(row) if cls is list else tuple.__new__(cls, row) for row in zip(*columns(fields), strict=True)]
        case ["records", list(keys), list(fields)]:
            return [dict(zip(keys, row, strict=True)) for row in zip(*columns(fields), strict=True)]
        case ["mixed", Array(shape=[_]) as tags, list(parts)]:
            return interleave(decode(tags).tolist(), columns(parts))
        case ["arrays", Array(shape=[count, *shape]) as stack] if 0 < count <= stack.nbytes:
            rows = stack.bytes().reshape(count, -1)
            return [make_array(Array(stack.kind, stack.dtype, tuple(shape), stack.meta, row)) for row in rows]
    raise ValueError("malformed columns")
