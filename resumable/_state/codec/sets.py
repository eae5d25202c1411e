"""The order of a set, which depends on all that it ever held. This file alone knows its layout in C."""

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resumable._cpython.looking import is_a

_EMPTY, _VACATED, _USED = range(3)
_SMALLEST = 8
_ENTRY_BYTES = 2 * ctypes.sizeof(ctypes.c_ssize_t)  # a key and its hash


class _Header(ctypes.Structure):
    """CPython's `PySetObject`, after the head that every object has."""

    _fields_ = [
        *((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask")),
        ("table", ctypes.POINTER(ctypes.c_char)),
        *((name, ctypes.c_ssize_t) for name in ("hash", "finger")),
    ]


def _header(items: set[Any] | frozenset[Any]) -> _Header:
    return _Header.from_address(id(items) + object.__basicsize__)


def _type_field(items: set[Any]) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_address(id(items) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p))


def has_known_layout() -> bool:
    """Checks `_Header` on a small set, whose table lies inside it. No pointer is followed until it is seen to."""
    probe = {1, 2, 5}
    probe.discard(2)
    inside = object.__basicsize__ + ctypes.sizeof(_Header)
    if not inside + _SMALLEST * _ENTRY_BYTES <= set.__basicsize__ == frozenset.__basicsize__:
        return False
    if _type_field(probe).value != id(set):
        return False
    header = _header(probe)
    table = ctypes.cast(header.table, ctypes.c_void_p).value
    if (header.fill, header.used, header.mask, table) != (3, 2, _SMALLEST - 1, id(probe) + inside):
        return False
    probe.pop()
    uses, finger = read_layout(probe)
    return (uses.tolist(), finger) == ([_EMPTY, _VACATED, _VACATED, _EMPTY, _EMPTY, _USED, _EMPTY, _EMPTY], 2)


def read_layout(items: set[Any] | frozenset[Any]) -> list[Any]:
    """The use of each place in the hash table, and where `pop` looks next."""
    header = _header(items)
    # A slice makes no call, during which another thread could resize the set.
    table = header.table[: (header.mask + 1) * _ENTRY_BYTES]
    keys, hashes = np.frombuffer(table, np.intp).reshape(-1, 2).T
    return [np.select([keys == 0, hashes == -1], [_EMPTY, _VACATED], _USED).astype(np.uint8), header.finger]


class _Enough(Exception):
    pass


class _Filler:
    """A placeholder that occupies one chosen place in the hash table, by having that place as its hash."""

    def __init__(self, place: int) -> None:
        self.place = place

    def __hash__(self) -> int:
        return self.place


class _Brake(_Filler):
    __hash__ = _Filler.__hash__

    def __eq__(self, other: object) -> bool:
        if type(other) is _Brake:
            raise _Enough
        return False


def fill(target: set[Any], items: list[Any], uses: NDArray[np.uint8], finger: int) -> None:
    """Give `target` these items, each in the place it had. If their hashes differ now, only the order does."""
    set.clear(target)
    _header(target).finger = finger  # any value is safe: it is masked before use
    used, vacated = (np.flatnonzero(uses == use).tolist() for use in (_USED, _VACATED))
    if len(used) != len(items) or not used + vacated:
        set.update(target, items)
        return
    fillers = {place: _Filler(place) for place in used + vacated}
    first = next(iter(fillers))
    if len(uses) > _SMALLEST:
        # `update` makes room for all that it is given before it adds any. The brake then stops it.
        fillers[first] = _Brake(first)
        set.add(target, fillers[first])
        with suppress(_Enough):
            set.update(target, dict.fromkeys([_Brake(first), *range(-len(uses) // 2 + 3, 0)]))
    for filler in fillers.values():
        set.add(target, filler)
    for place, item in zip(used, items):  # an item takes the one place that is vacant on its path
        set.discard(target, fillers[place])
        set.add(target, item)
    for place in vacated:
        set.discard(target, fillers[place])


def needs_layout(items: frozenset[Any]) -> bool:
    """Whether a frozenset that is made from these items would not have their hash table."""
    if not items or any(is_a(item, str | bytes) for item in items):
        return False
    in_order = list(items)
    made = frozenset(in_order)
    return list(made) != in_order or not np.array_equal(read_layout(made)[0], read_layout(items)[0])


def frozen(items: list[Any], uses: NDArray[np.uint8], finger: int) -> frozenset[Any]:
    """A frozenset with this hash table. It is filled as a set, which differs in nothing but its type."""
    made: Any = set()
    fill(made, items, uses, finger)
    _type_field(made).value = id(frozenset)
    return made  # type: ignore[no-any-return]
