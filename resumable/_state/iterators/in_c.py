"""`map`, `filter` and `itertools` as data. What a checkpoint says is checked here before it reaches their memory."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from resumable._cpython import fields
from resumable._cpython.fields import LAYOUTS
from resumable._cpython.looking import defines

TAG = "fields"
_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in LAYOUTS}
#: The fields that are null at times, and the arguments for a blank one, where those are not a function and a source.
_MAY_BE_NULL = {
    **{"accumulate": (0, 2), "chain": (0, 1), "count": (1,), "cycle": (0,), "islice": (0,), "pairwise": (0, 1)},
    **{"batched": (0,), "combinations": (2,), "combinations_with_replacement": (2,), "permutations": (3,)},
    "groupby": (2, 3, 4),
    "product": (2,),
}
_BLANK: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["accumulate", "chain", "cycle", "groupby", "pairwise", "repeat"], ((),)),
    **{"batched": ((), 1), "compress": ((), ()), "count": (), "islice": ((), 0)},
}


def as_data(value: Any) -> list[Any]:
    return [TAG, type(value).__name__, fields.read(value)]


def held_by(data: list[Any], path: str) -> dict[str, Any]:
    """By path, what a scan goes on to."""
    layout = LAYOUTS[_CLASSES[data[1]]]
    objects = [field if letter == "H" else [field] for letter, field in zip(layout, data[2]) if letter.isupper()]
    return {f"{path}.<{place}>": held[0] for place, held in enumerate(itertools.chain(*objects)) if held}


def rebuild(data: list[Any]) -> Any:
    _, name, values = data
    if name not in _CLASSES:
        raise ValueError(f"this Python has no {name!r:.40}")
    values = _fitted(name, values)
    made = _blank(name, values)
    if not _is_sound(name, values, fields.read(made)):
        raise ValueError(f"malformed {name}")
    fields.write(made, values)
    return made


def refill(value: Any, data: list[Any]) -> bool:
    if type(value) is not type(made := rebuild(data)) or not _is_alike(fields.read(value), fields.read(made)):
        return False
    fields.write(value, fields.read(made))
    return True


def _fitted(name: str, values: list[Any]) -> list[Any]:
    """Only the last field, a flag, comes and goes with the version of Python."""
    count = len(LAYOUTS[_CLASSES[name]])
    return [*values, False][:count]


def _blank(name: str, values: list[Any]) -> Any:
    """One whose arrays have the right lengths."""
    cls = _CLASSES[name]
    if name == "zip_longest":
        return cls(*[()] * len(values[2]))
    if name == "product":
        return cls(*[()] * len(values[1]))
    if "a" in LAYOUTS[cls]:
        return cls(range(len(values[1]) if name == "permutations" else 0), len(values[-4]))
    return cls(*_BLANK.get(name, (len, ())))


def _is_alike(values: list[Any], others: list[Any]) -> bool:
    return all(len(value) == len(other) for value, other in zip(values, others) if type(other) is list)


def _is_sound(name: str, values: list[Any], blank: list[Any]) -> bool:
    layout = LAYOUTS[_CLASSES[name]]
    for place, (letter, value) in enumerate(zip(layout, values, strict=True)):
        is_null = letter.isupper() and type(value) is tuple and not value
        if not (place in _MAY_BE_NULL.get(name, ()) if is_null else _has_type(letter, value)):
            return False
    return _is_alike(values, blank) and _is_in_range(name, values)


def _has_type(letter: str, value: Any) -> bool:
    if letter in "nb":
        return type(value) is (int if letter == "n" else bool) and abs(value) <= sys.maxsize
    if letter == "a":
        return type(value) is list and all(type(index) is int and 0 <= index <= sys.maxsize for index in value)
    if letter == "H":
        return type(value) is list and all(item == () or _has_type("I", item) for item in value)
    if letter == "x":
        return True
    if type(value) is not tuple or len(value) != 1:
        return False
    kind = type(value[0])
    return {"O": True, "I": defines(kind, "__next__"), "T": kind is tuple, "L": kind is list}[letter]


def _is_in_range(name: str, values: list[Any]) -> bool:
    """What each one's C code takes for granted."""
    match name, values:
        case "map", [(sources,), *_]:
            return all(defines(type(source), "__next__") for source in sources)
        case "count", [number, long_number, _]:
            return number != sys.maxsize or bool(long_number)
        case "cycle", [source, (saved,), index, *_]:
            if sys.version_info >= (3, 14):  # which has -1 during the first lap, and reads its source only then
                return bool(source) if index == -1 else index == 0 or 0 < index < len(saved)
            return index == 0 or (0 < index < len(saved) and not source)
        case "batched", [source, size, *_]:
            if sys.version_info >= (3, 14):  # which marks its end by a size of -1, and never checks its source
                return bool(size == -1 or (size > 0 and source))
            return bool(size > 0)
        case "zip_longest", [count, _, sources, *_]:
            return bool(count == len(sources))
        case "product", [(pools,), indices, result, is_over]:
            is_each = len(pools) == len(indices) and all(type(pool) is tuple for pool in pools)
            return is_each and (is_over or _fits(result, len(pools), zip(indices, map(len, pools))))
        case "permutations", [(pool,), indices, cycles, result, size, is_over]:
            is_sized = len(indices) == len(pool) and len(cycles) == size
            pairs = [*((index, len(pool)) for index in indices), *((cycle, len(pool) + 1) for cycle in cycles)]
            can_go_on = size <= len(pool) and all(cycles) and _fits(result, size, iter(pairs), True)
            return is_sized and (is_over or can_go_on)
        case "combinations" | "combinations_with_replacement", [(pool,), indices, result, size, is_over]:
            step = name == "combinations"
            limits = (len(pool) - step * (size - 1 - place) for place in range(len(indices)))
            return len(indices) == size and (is_over or _fits(result, size, zip(indices, limits), True))
    return True


def _fits(result: tuple[Any, ...], size: int, indices: Iterator[tuple[int, int]], is_always: bool = False) -> bool:
    """A product that has not begun may have an empty pool, and so an index that is past its end."""
    is_within = all(index < limit or not (index or result or is_always) for index, limit in indices)
    return is_within and (not result or len(result[0]) == size)
