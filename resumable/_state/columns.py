"""Packs a long list of like values into arrays, so that a replay buffer does not become JSON."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from resumable._arrays import Array
from resumable._plugins import ask
from resumable._state import slots

MIN_ROWS = 64
_MAX_ROW_BYTES = 1 << 16
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}


def pack(values: list[Any], encode: Callable[[Any], Any]) -> list[Any] | None:
    """`[how, ...]`, or None if the values are few or unlike."""
    if len(values) < MIN_ROWS or len(set(map(type, values))) > 1:
        return None
    first = values[0]
    cls: Any = type(first)
    if cls in _NUMBERS:
        if cls is int and not -(2**63) <= min(values) <= max(values) < 2**63:
            return None
        return ["numbers", encode(np.array(values, _NUMBERS[cls]))]
    if isinstance(first, Path) or cls is str:
        texts = list(map(str, values))
        text = "".join(texts).encode("utf-8", "surrogatepass")
        return ["strings" if cls is str else "paths", encode(text), encode(np.cumsum([0, *map(len, texts)]))]
    if cls in (tuple, list) or (isinstance(first, tuple) and hasattr(cls, "_fields") and not slots.attributes(first)):
        if 0 < len(first) < MIN_ROWS and len(set(map(len, values))) == 1:
            return ["rows", encode(first), [encode(list(column)) for column in zip(*values)]]
        return None
    return _stack(values)


def _stack(values: list[Any]) -> list[Any] | None:
    first = ask("array", values[0])
    if first is None or not 0 < first.nbytes <= _MAX_ROW_BYTES:
        return None
    data = np.empty((len(values), first.nbytes), np.uint8)
    for row, value in zip(data, values):
        array = ask("array", value)
        if array is None or (array.dtype, array.shape, array.meta) != (first.dtype, first.shape, first.meta):
            return None
        row[:] = array.bytes()
    shape = (len(values), *first.shape)
    return ["arrays", Array(first.kind, first.dtype, shape, first.meta, data.reshape(-1))]


def unpack(packed: Any, decode: Callable[[Any], Any], make_array: Callable[[Array], Any]) -> list[Any]:
    match packed:
        case ["numbers", Array(shape=[_]) as numbers]:
            return list(decode(numbers).tolist())
        case ["strings" | "paths" as how, text, Array(shape=[_]) as ends]:
            whole, cuts = decode(text).decode("utf-8", "surrogatepass"), decode(ends).tolist()
            if cuts != sorted(cuts) or cuts[0] != 0:
                raise ValueError("strings overlap")
            return [(str if how == "strings" else Path)(whole[start:end]) for start, end in pairwise(cuts)]
        case ["rows", first, list(fields)]:
            cls: Any = type(decode(first))
            decoded = [decode(field) for field in fields]
            if not {list, tuple} & set(cls.__mro__) or not all(isinstance(field, list) for field in decoded):
                raise ValueError("rows are not sequences")
            return [list(row) if cls is list else tuple.__new__(cls, row) for row in zip(*decoded, strict=True)]
        case ["arrays", Array(shape=[count, *shape]) as stack] if 0 < count <= stack.nbytes:
            rows = stack.bytes().reshape(count, -1)
            return [make_array(Array(stack.kind, stack.dtype, tuple(shape), stack.meta, row)) for row in rows]
    raise ValueError("malformed columns")
