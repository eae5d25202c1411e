"""Reads and writes the places inside a container or an object, without running its code."""

import enum
import types
from collections import OrderedDict, deque
from collections.abc import MutableMapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from resumable._state.classes import is_user_module

#: How a place is reached (`name`, `attr`, `cell`, `item` or `nth`), and its name, key or index.
Key = tuple[str, Any]

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


def attributes(value: Any) -> dict[str, Any]:
    found = {}
    if type(value).__dictoffset__:
        namespace = object.__getattribute__(value, "__dict__")
        if namespace is not value:  # attribute dicts set `self.__dict__ = self`
            found.update(namespace)
    for cls in type(value).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(member, types.MemberDescriptorType):
                with suppress(AttributeError):  # a slot that was never set
                    found[name] = member.__get__(value)
    return {name: item for name, item in found.items() if not str(name).startswith("__")}


def _is_plain_key(key: Any) -> bool:
    if type(key) in (tuple, frozenset):
        return all(map(_is_plain_key, key))
    return type(key) in SCALARS or isinstance(key, np.generic | enum.Enum | PurePath)


def read(value: Any) -> dict[Key, Any]:
    if isinstance(value, types.FunctionType):
        return {("attr", name): item for name, item in attributes(value).items()} | _cells(value)
    if isinstance(value, type):
        names = [name for name in vars(value) if not name.startswith(("__", "_abc_"))]
        return {("attr", name): vars(value)[name] for name in names}
    slots: dict[Key, Any] = {}
    if isinstance(value, dict):
        # A key that cannot be stored, such as a parameter, is known by its place.
        for place, (key, item) in enumerate(list(_dict_base(value).items(value))):
            slots[("item", key) if _is_plain_key(key) else ("nth", place)] = item
    elif isinstance(value, list | deque):
        slots = {("item", place): item for place, item in enumerate(value)}
    held = attributes(value)
    if isinstance(value, dict | list | deque) and not is_user_module(type(value).__module__):
        # A library's container may mirror its keys as attributes; any others are its own machinery.
        held = {name: item for name, item in held.items() if ("item", name) in slots}
    return slots | {("attr", name): item for name, item in held.items()}


def _cells(function: types.FunctionType) -> dict[Key, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # an empty cell
            found["cell", name] = cell.cell_contents
    return found


def _dict_base(value: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(value, OrderedDict) else dict


def write(value: Any, key: Key, item: Any) -> None:
    how, name = key
    if how == "cell":
        value.__closure__[value.__code__.co_freevars.index(name)].cell_contents = item
    elif how == "attr":
        set_attribute(value, name, item)
    elif isinstance(value, dict):
        _dict_base(value).__setitem__(value, list(value)[name] if how == "nth" else name, item)
    elif isinstance(value, list | deque | MutableMapping):
        value[name] = item


def set_attribute(value: Any, name: str, item: Any) -> None:
    if name.startswith("__"):
        raise ValueError(f"a checkpoint may not set {name}")
    if isinstance(value, type):
        type.__setattr__(value, name, item)
    elif isinstance(getattr(type(value), name, None), types.MemberDescriptorType | types.GetSetDescriptorType):
        object.__setattr__(value, name, item)
    else:
        object.__getattribute__(value, "__dict__")[name] = item


def drop(value: Any, key: Key) -> None:
    how, name = key
    if how == "item" and isinstance(value, dict) and name in value:
        _dict_base(value).__delitem__(value, name)
    elif how == "attr" and name in attributes(value):
        object.__delattr__(value, name)


def resize(sequence: list[Any] | deque[Any], length: int) -> None:
    while len(sequence) > length:
        sequence.pop()
    sequence.extend([None] * (length - len(sequence)))


def reorder(mapping: dict[Any, Any], keys: list[Any]) -> None:
    base = _dict_base(mapping)
    for key in keys:
        if key in mapping:
            base.__setitem__(mapping, key, base.pop(mapping, key))


def replace_content(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in content.items():
            _dict_base(container).__setitem__(container, key, item)
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)


def join(path: str, key: Key) -> str:
    """The path of a place, as the user would write it."""
    how, name = key
    if how == "name":
        return f"{path}:{name}" if path else str(name)
    return f"{path}.{name}" if how in ("attr", "cell") else f"{path}[{name!r}]"
