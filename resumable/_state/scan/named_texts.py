"""Finds the settings that may be credentials: texts in a variable, an attribute, a dictionary or a config."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from resumable._credentials.known import Named
from resumable._credentials.rule import is_named_like_one
from resumable._plugins import ask
from resumable._protocols import Adapter
from resumable._state.base import slots
from resumable._state.base.nodes import Kind, Node
from resumable._state.base.thresholds import LARGE_ITEMS
from resumable._state.scan import reading
from resumable._state.scan.graph import Scan

_LAST_NAME = re.compile(r"([\w-]+)\W*$")
#: A name with more values than this is a field of the data, and a longer list is data too.
_MOST_ALIKE = 16
_MOST_PLACES = 10_000

#: A path, the name at its end, and the value there.
_Entry = tuple[str, str, Any]


def named_texts(scan: Scan) -> list[Named]:
    found = [Named(path, name, text) for path, name, value in _entries(scan) if (text := _text(value))]
    counts = Counter(name for name, _ in {(it.name, it.text) for it in found})
    return [it for it in found if counts[it.name] <= _MOST_ALIKE]


def _text(value: Any) -> str | None:
    if type(value) is bytes and value.isascii():
        return value.decode()
    return value if type(value) is str else None


def _entries(scan: Scan) -> Iterator[_Entry]:
    yield from _by_path(scan.ignored)
    for node in scan.nodes:
        if node.kind is Kind.SCOPE and not (node.value.holds_settings or node.is_bystander):
            continue
        yield from _in_places(node.path, node.slots)
        if node.kind is Kind.TABLE or node.is_deferred:
            yield from _in_large_config(node)
        elif node.kind is Kind.SLOTS and type(node.value) not in reading.CONTAINERS:
            config = ask(Adapter.settings, node.value) or {}
            yield from _by_path({f"{node.path}.{name}": value for name, value in config.items()})


def _in_places(path: str, places: dict[slots.Key, Any]) -> Iterator[_Entry]:
    for key, value in places.items():
        if type(value) in (str, bytes) and type(key[1]) is str and is_named_like_one(key[1]):
            yield slots.join(path, key), key[1], value


def _by_path(values: dict[str, Any]) -> Iterator[_Entry]:
    for path, value in values.items():
        if (name := _LAST_NAME.search(path)) and is_named_like_one(name[1]):
            yield path, name[1], value


def _in_large_config(node: Node) -> Iterator[_Entry]:
    """A config with many sections is read as a table, so its sections have no nodes."""
    waiting, allowance = [(node.path, node.value)], _MOST_PLACES
    for path, value in waiting:
        if allowance > 0 and _may_be_a_section(value):
            places = slots.read(value)[0]
            allowance -= len(places)
            yield from _in_places(path, places)
            waiting += [(slots.join(path, key), it) for key, it in places.items() if _may_be_a_section(it)]


def _may_be_a_section(value: Any) -> bool:
    if issubclass(type(value), dict):
        return dict.__len__(value) <= LARGE_ITEMS and set(map(type, dict.keys(value))) == {str}
    return type(value) is list and len(value) <= _MOST_ALIKE
