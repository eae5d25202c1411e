"""Records which places a value has: its length, its keys, their order and the removed ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

from resumable._cpython.looking import is_a
from resumable._records import Place, Record
from resumable._state.base import slots
from resumable._state.base.nodes import Kind, Node
from resumable._state.base.slots import Key
from resumable._state.changes.tracker import ORDER
from resumable._state.codec.tree import Encoder


def encode_place(node: Node, key: Key, encoder: Encoder) -> Place:
    how, name = ("item", node.keys[key[1]]) if key[0] == "nth" else key
    return how, encoder.encode(name)


def note_places(
    record: Record, node: Node, before: Collection[Key], changed: set[Any], is_whole: bool, encoder: Encoder
) -> None:
    """`before` are the places that set-up code gave it."""

    def encoded(keys: Iterable[Key]) -> list[Place]:
        return [encode_place(node, key, encoder) for key in keys]

    keys = [key for key in changed if key and key != ORDER]
    is_container = node.kind is Kind.SLOTS
    is_reordered = is_container and (ORDER in changed or _has_object_keys(keys))
    if is_container and is_a(node.value, list | deque):
        record.length = slots.length(node.value)
    if is_whole and record.length is None and _shows_all_places(node):
        record.keys = encoded(node.slots)
    elif is_reordered and (node.keys or _has_object_keys(before)):
        # After `del steps[layer]`, the key that has gone may no longer exist to be named.
        record.keys = encoded(node.slots)
    else:
        record.gone = encoded(sorted((key for key in keys if _is_removed(node, key)), key=repr))
        record.order = encoded(node.slots if is_reordered else ())
    if not is_whole:
        record.had = _attributes([key for key in keys if key in before])


def _attributes(keys: Iterable[Key]) -> list[str]:
    return sorted(name for how, name in keys if how == "attr")


def _has_object_keys(keys: Iterable[Key]) -> bool:
    return any(how == "nth" for how, _ in keys)


def _shows_all_places(node: Node) -> bool:
    return node.kind is Kind.SLOTS or (node.handler is not None and node.handler.is_complete)


def _is_removed(node: Node, key: Key) -> bool:
    """The items that a list has lost follow from its length."""
    if not node.has_lost(key):
        return False
    return key[0] in ("attr", "name") or (node.kind is Kind.SLOTS and is_a(node.value, dict))
