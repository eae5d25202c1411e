"""The iterators that may run the program's code. Each is a node of its own, and never a part of a `state_dict`."""

from __future__ import annotations

from types import GeneratorType, ModuleType
from typing import Any

from resumable._cpython.fields import LAYOUTS
from resumable._state.iterators import bars, dependants, generators, in_c

_BY_TAG: dict[str, ModuleType] = {module.TAG: module for module in (generators, in_c, dependants, bars)}


def _module_for(value: Any) -> ModuleType | None:
    if bars.is_one(value):
        return bars
    if type(value) is GeneratorType:
        return None if value.gi_frame is None else generators
    if type(value) in dependants.CLASSES:
        return dependants
    return in_c if type(value) in LAYOUTS else None


def is_live(value: Any) -> bool:
    return _module_for(value) is not None


def as_data(value: Any) -> list[Any]:
    """For one that `is_live`. Raises `NoWayIn`."""
    module: Any = _module_for(value)
    return list(module.as_data(value))


def is_data(data: Any) -> bool:
    """Also for its tree."""
    return type(data) is list and bool(data) and type(data[0]) is str and data[0] in _BY_TAG


def held_by(data: list[Any], path: str) -> dict[str, Any]:
    return _BY_TAG[data[0]].held_by(data, path)  # type: ignore[no-any-return]


def arguments(data: list[Any]) -> dict[str, Any]:
    """Those of a generator that has not begun."""
    found = generators.Suspension(*data[1:]) if data[0] == generators.TAG else None
    return found.variables if found is not None and found.stop is None else {}


def rebuild(data: list[Any]) -> Any:
    return _BY_TAG[data[0]].rebuild(data)


def refill(value: Any, data: list[Any]) -> bool:
    module = _BY_TAG[data[0]]
    return _module_for(value) is module and bool(module.refill(value, data))
