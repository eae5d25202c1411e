"""Reads and writes the places inside a container or an object, without running its code."""

import ctypes
import enum
import inspect
import struct
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice, repeat
from operator import attrgetter
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np

from resumable._cpython.looking import class_member, is_a, is_huge, text_of
from resumable._state.base.batches import blocks
from resumable._state.base.thresholds import MAX_DEPTH

T = TypeVar("T")

#: How a place is reached (`name`, `attr`, `cell`, `item` or `nth`), and its name, key or index.
Key = tuple[str, Any]

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_BASES = (OrderedDict, defaultdict, dict, list, deque, set, tuple, float, int, str, types.SimpleNamespace, object)
#: A scan holds this in place of a weak proxy whose object is gone, since even `isinstance` raises for that.
DEAD_PROXY = type("DeadProxy", (), {})()
_POINTER = struct.calcsize("P")


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(maxsize=4096)(function)


@per_class
def _members(cls: type) -> dict[str, Any]:
    """The descriptors of a class's `__slots__`."""
    owners = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return {name: it for own in owners for name, it in own.items() if type(it) is types.MemberDescriptorType}


@per_class
def plain_base(cls: type) -> Any:
    """The built-in type that `cls` extends by attributes alone. None if it has state of its own in C."""
    base = next(base for base in _BASES if issubclass(cls, base))
    pointers = len(_members(cls))
    pointers += cls.__dictoffset__ > 0 and not base.__dictoffset__
    pointers += cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__
    pointers += bool(base.__itemsize__ and cls.__dictoffset__)  # the dictionary of a tuple or an int comes last
    return base if cls.__basicsize__ <= base.__basicsize__ + pointers * _POINTER else None


def bare_instance(cls: type) -> Any:
    """An instance with no attributes, of a class that has a `plain_base`."""
    base = plain_base(cls)
    try:
        return base.__new__(cls)
    except TypeError:
        # A metaclass in C, such as msgspec's, may allow instances only by a call, which would run the class's code.
        if base is not object or type(cls) is type or inspect.isabstract(cls):
            raise
    allocate = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_ssize_t)
    return allocate(("PyType_GenericAlloc", ctypes.pythonapi))(cls, 0)


@per_class
def _hides_dict(cls: type) -> bool:
    return type(class_member(cls, "__dict__")) is property


def namespace_of(value: Any) -> Any:
    """An instance's own dictionary, also if its class has made a property of `__dict__`, as a proxy's may."""
    if not _hides_dict(type(value)):
        return object.__getattribute__(value, "__dict__")
    generic = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
    return generic(("PyObject_GenericGetDict", ctypes.pythonapi))(ctypes.py_object(value), None)


def attributes(value: Any) -> dict[str, Any]:
    cls: Any = type(value)
    found = {}
    if cls.__dictoffset__:
        namespace = namespace_of(value)
        if namespace is not value:  # attribute dicts set `self.__dict__ = self`
            found = dict(namespace)
    for name, member in _members(cls).items():
        with suppress(AttributeError):  # a slot that was never set
            found[name] = member.__get__(value)
    return found


def attributes_of(values: list[Any]) -> list[dict[str, Any]]:
    """`attributes` for many plain objects of one class. The results may be the objects' own `__dict__`s."""
    cls: Any = type(values[0])
    members = _members(cls)
    if cls.__dictoffset__ and not members:
        is_plain = cls.__getattribute__ is object.__getattribute__ and not _hides_dict(cls)
        return list(map(attrgetter("__dict__") if is_plain else attributes, values))
    if members and not cls.__dictoffset__:
        with suppress(AttributeError):  # a slot that was never set
            rows = zip(*(map(member.__get__, values) for member in members.values()))
            return list(map(dict, map(zip, repeat(tuple(members)), rows)))
    return list(map(attributes, values))


def is_plain_key(key: Any, depth: int = 0) -> bool:
    """Whether a dictionary's key can be written in a path. Any other is known by its position."""
    if is_a(key, tuple | frozenset):
        return depth < MAX_DEPTH and all(is_plain_key(item, depth + 1) for item in items(key))
    if type(key) is int:
        return not is_huge(key)
    return type(key) in SCALARS or is_a(key, np.generic | enum.Enum | PurePath)


def pairs(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """A dictionary's items, read in one call, since another thread may be adding to it."""
    return list(_dict_base(mapping).items(mapping))


def first_pairs(mapping: dict[Any, Any], count: int) -> tuple[list[Any], list[Any]]:
    """The first `count` keys and values of a dictionary, read in one call as in `pairs`."""
    found = list(islice(chain.from_iterable(map(_dict_base(mapping).items, [mapping])), count))
    return [key for key, _ in found], [item for _, item in found]


def flatten(mappings: list[Any]) -> tuple[list[int], list[Any], list[Any]]:
    """For many dictionaries of one class: the length of each, all keys, and all values. Thread-safe like `pairs`."""
    base = _dict_base(mappings[0])
    lengths, keys, values = [], [], []
    for block in blocks(mappings):
        is_plain = set(map(type, block)) == {dict}  # then no method of a subclass is in the way
        sizes, names = (map(len, block), block) if is_plain else (map(dict.__len__, block), map(base.keys, block))
        found = list(chain(sizes, chain.from_iterable(names), chain.from_iterable(map(base.values, block))))
        middle = (len(block) + len(found)) // 2
        lengths += found[: len(block)]
        keys += found[len(block) : middle]
        values += found[middle:]
    return lengths, keys, values


def items(sequence: Any) -> list[Any]:
    """The items of a sequence or a set, read in one call as in `pairs`, and without a subclass's `__iter__`."""
    base = next(base for base in (list, deque, tuple, set, frozenset) if is_a(sequence, base))
    return list(chain.from_iterable(map(base.__iter__, [sequence])))


def length(container: Any) -> int:
    """`len`, without a subclass's `__len__`."""
    base: Any = next(base for base in (tuple, list, dict, deque, set, frozenset, bytearray) if is_a(container, base))
    return int(base.__len__(container))


def read(value: Any) -> tuple[dict[Key, Any], dict[int, Any]]:
    """Returns what each place holds, and by position the dictionary keys that are objects (the `nth` places)."""
    if is_a(value, type):
        return {("attr", name): it for name, it in vars(value).items() if not name.startswith(("__", "_abc_"))}, {}
    places: dict[Key, Any] = {}
    keys = {}
    if is_a(value, dict):
        for position, (key, item) in enumerate(pairs(value)):
            if type(key) is str or is_plain_key(key):
                places["item", key] = item
            else:
                places["nth", position], keys[position] = item, key
    elif is_a(value, list | deque):
        places = {("item", position): item for position, item in enumerate(items(value))}
    places |= {("attr", name): item for name, item in attributes(value).items()}
    if type(value) is types.FunctionType:
        for name, cell in cells(value).items():
            with suppress(ValueError):  # an empty cell
                places["cell", name] = cell.cell_contents
    return places, keys


def read_any(value: Any) -> dict[Key, Any]:
    """What each place holds, as from `read`, but for a tuple too."""
    return {("item", place): it for place, it in enumerate(items(value))} if is_a(value, tuple) else read(value)[0]


def cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def _dict_base(value: dict[Any, Any]) -> Any:
    return OrderedDict if is_a(value, OrderedDict) else dict


def _sequence_base(value: Any) -> Any:
    return deque if is_a(value, deque) else list


def write(value: Any, key: Key, item: Any) -> None:
    how, name = key
    if how == "cell":
        cells(value)[name].cell_contents = item
    elif how == "attr":
        set_attribute(value, name, item)
    elif is_a(value, dict):
        _dict_base(value).__setitem__(value, name, item)
    else:
        _sequence_base(value).__setitem__(value, name, item)


def set_attribute(value: Any, name: str, item: Any) -> None:
    cls: Any = type(value)
    descriptor: Any = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    is_builtin = isinstance(descriptor, types.MemberDescriptorType | types.GetSetDescriptorType)
    if str(name).startswith("__") and (is_a(value, type) or (is_builtin and name not in _members(cls))):
        raise ValueError(f"a checkpoint may not set {name}")
    if is_a(value, type):
        type.__setattr__(value, name, item)
    elif is_builtin:
        descriptor.__set__(value, item)
    else:
        namespace_of(value)[name] = item


def drop(value: Any, key: Key) -> None:
    how, name = key
    if how == "item" and is_a(value, dict):
        _dict_base(value).pop(value, name, None)
    elif how == "attr" and is_a(value, type):
        if name in vars(value) and not name.startswith("__"):
            type.__delattr__(value, name)
    elif how == "attr" and name in attributes(value):
        cls: Any = type(value)
        if name in _members(cls):
            _members(cls)[name].__delete__(value)
        else:
            del namespace_of(value)[name]


def resize(sequence: list[Any] | deque[Any], length: int) -> None:
    base = _sequence_base(sequence)
    while base.__len__(sequence) > length:
        base.pop(sequence)
    base.extend(sequence, [None] * (length - base.__len__(sequence)))


def reorder(mapping: dict[Any, Any], keys: list[Any]) -> None:
    base = _dict_base(mapping)
    for key in keys:
        if dict.__contains__(mapping, key):
            base.__setitem__(mapping, key, base.pop(mapping, key))


def replace_pairs(mapping: dict[Any, Any], content: Iterable[tuple[Any, Any]]) -> None:
    base = _dict_base(mapping)
    base.clear(mapping)
    for key, item in content:
        base.__setitem__(mapping, key, item)


def replace_content(container: Any, content: Any) -> None:
    if not is_a(content, dict | list | deque | set | bytearray):  # iterating anything else could run code
        raise ValueError(f"a {type(content).__name__} is not the content of a container")
    if is_a(container, dict):
        replace_pairs(container, pairs(content))
        return
    base: Any = next(base for base in (list, deque, set, bytearray) if is_a(container, base))
    base.clear(container)
    (base.update if base is set else base.extend)(container, content)


def join(path: str, key: Key) -> str:
    """The path of a place, as the user would write it."""
    how, name = key
    if how == "name":
        return f"{path}:{name}" if path else str(name)
    return f"{path}.{name}" if how in ("attr", "cell") else f"{path}[{text_of(name)}]"


def is_proxy(value: Any) -> bool:
    return type(value) in weakref.ProxyTypes


def proxied(proxy: Any) -> Any:
    """What a weak proxy stands for. None if that is gone."""
    try:
        return proxy.__repr__.__self__  # a proxy hands on every attribute
    except ReferenceError:
        return None


def read_by_key(value: Any) -> dict[Key, Any]:
    """As `read`, but an item whose key is an object stands under that object, not under its number."""
    places, keys = read(value)
    return {("item", keys[key[1]]) if key[0] == "nth" else key: item for key, item in places.items()}
