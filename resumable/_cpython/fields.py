"""The C structures of `map`, `filter` and `itertools`, whose positions no function tells from Python 3.14 on.

`has_known_layout` tries each of them out as a run begins. Nothing here checks what it is given to write.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_ITEMS_IN_A_BLOCK = 57
#: What stands for a null pointer, since a field may hold `None`.
ABSENT: tuple[()] = ()

#: One letter for each field, in order. A capital is an object that may be null, and `read` gives it in a tuple:
#: I an iterator, O any object, T a tuple, L a list, H a tuple of iterators with holes.
#: The others are n for a size, b for a flag, x for a pointer that is left alone, and a for an array of indices.
LAYOUTS: dict[type, str] = {
    map: "TO" + "b" * (sys.version_info >= (3, 14)),
    filter: "OI",
    itertools.accumulate: "OIOO",
    itertools.chain: "II",
    itertools.combinations: "TaTnb",
    itertools.combinations_with_replacement: "TaTnb",
    itertools.compress: "II",
    itertools.count: "nOO",
    itertools.cycle: "ILn" + "b" * (sys.version_info < (3, 14)),
    itertools.dropwhile: "OIn",
    itertools.filterfalse: "OI",
    itertools.groupby: "IOOOO",
    itertools.islice: "Innnn",
    itertools.pairwise: "IO",
    itertools.permutations: "TaaTnb",
    itertools.product: "TaTb",
    itertools.repeat: "On",
    itertools.starmap: "OI",
    itertools.takewhile: "OIn",
    itertools.zip_longest: "nnHxO",
}
if sys.version_info >= (3, 12):
    LAYOUTS[itertools.batched] = "In" + "b" * (sys.version_info >= (3, 13))


def _address(value: Any, place: int) -> int:
    return id(value) + object.__basicsize__ + place * _WORD


def _object_at(address: int) -> tuple[Any, ...]:
    return (ctypes.py_object.from_address(address).value,) if ctypes.c_void_p.from_address(address).value else ABSENT


def _put_object(address: int, held: tuple[Any, ...]) -> None:
    before = _object_at(address)
    for item in held:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
    ctypes.c_void_p.from_address(address).value = id(held[0]) if held else None
    for item in before:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(item))


def _items_of(holed: tuple[Any, ...]) -> list[int]:
    return [id(holed) + tuple.__basicsize__ + place * _WORD for place in range(len(holed))]


def _indices(value: Any, place: int) -> Any:
    """Its own array, whose length was settled as it was made."""
    cls = type(value)
    if cls is itertools.product or (cls is itertools.permutations and place == 1):
        length = len(_object_at(_address(value, 0))[0])
    else:
        length = ctypes.c_ssize_t.from_address(_address(value, LAYOUTS[cls].index("n"))).value
    return (ctypes.c_ssize_t * length).from_address(ctypes.c_void_p.from_address(_address(value, place)).value or 0)


def read(value: Any) -> list[Any]:
    layout = LAYOUTS[type(value)]
    found = [_read_one(value, place, letter) for place, letter in enumerate(layout)]
    if "a" in layout and found[-1]:  # it is over, and may have left its last result half filled
        found[layout.rindex("T")] = ABSENT
    return found


def _read_one(value: Any, place: int, letter: str) -> Any:
    address = _address(value, place)
    match letter:
        case "n":
            return ctypes.c_ssize_t.from_address(address).value
        case "b":
            return bool(ctypes.c_bool.from_address(address).value)
        case "a":
            return list(_indices(value, place))
        case "x":
            return None
        case "H":
            return [_object_at(item) for item in _items_of(_object_at(address)[0])]
    return _object_at(address)


def write(value: Any, fields: list[Any]) -> None:
    """Its arrays, and its tuple with holes, must have the right lengths already."""
    for place, (letter, field) in enumerate(zip(LAYOUTS[type(value)], fields, strict=True)):
        address = _address(value, place)
        if letter == "n":
            ctypes.c_ssize_t.from_address(address).value = field
        elif letter == "b":
            ctypes.c_bool.from_address(address).value = field
        elif letter == "a":
            _indices(value, place)[:] = field
        elif letter == "H":
            for item, held in zip(_items_of(_object_at(address)[0]), field, strict=True):
                _put_object(item, held)
        elif letter != "x":
            _put_object(address, field)


def read_group(group: Any) -> tuple[Any, Any] | None:
    """The `groupby` and the key of one of its groups. None if that has moved on to another."""
    (parent,), (key,) = _object_at(_address(group, 0)), _object_at(_address(group, 1))
    is_current = ctypes.c_void_p.from_address(_address(parent, 5)).value == id(group)
    return (parent, key) if is_current else None


def read_branch(branch: Any) -> tuple[Any, int]:
    """One of the iterators of a `tee`: the block of items that it is in, and its index there."""
    return _object_at(_address(branch, 0))[0], ctypes.c_int.from_address(_address(branch, 1)).value


def write_branch(branch: Any, block: Any, index: int) -> None:
    _put_object(_address(branch, 0), (block,))
    ctypes.c_int.from_address(_address(branch, 1)).value = index


def read_block(block: Any) -> tuple[Any, list[Any], Any]:
    """A `tee`'s source, the items in this block, and the next block or None."""
    count = ctypes.c_int.from_address(_address(block, 1)).value
    first = (type(block).__basicsize__ - object.__basicsize__) // _WORD - _ITEMS_IN_A_BLOCK
    items = [_object_at(_address(block, first + place))[0] for place in range(count)]
    return _object_at(_address(block, 0))[0], items, next(iter(_object_at(_address(block, first - 1))), None)


def has_known_layout() -> bool:
    """A structure may end in fields that are left alone, such as its module's state."""
    if sys.byteorder != "little":
        return False
    sizes = ((cls.__basicsize__ - object.__basicsize__) // _WORD - len(layout) for cls, layout in LAYOUTS.items())
    if not all(extra in (0, 1, 2) for extra in sizes):
        return False
    source = iter(range(99))
    sample = itertools.islice(source, 3, 50, 7)
    next(sample)
    numbers = [ctypes.c_ssize_t.from_address(_address(sample, place)).value for place in range(5)]
    return numbers == [id(source), 10, 50, 7, 4]
