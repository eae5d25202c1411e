"""Finds compiled functions that keep outside values from their first call. A resume would compile in later ones."""

from __future__ import annotations

import types
from collections.abc import Iterator

from resumable._cpython.bytecode import all_names, operands
from resumable._cpython.looking import is_a
from resumable._cpython.user_code import is_user_module
from resumable._plugins import ask
from resumable._protocols import Adapter
from resumable._state.base import slots
from resumable._state.base.nodes import Kind, Node
from resumable._state.changes.tracker import Tracker, same
from resumable._state.codec.tree import is_atom
from resumable._state.scan.graph import Scan


def stale_reads(scan: Scan, tracker: Tracker) -> Iterator[tuple[Node, str]]:
    """Each function from set-up that has been compiled, with the path of a value that it reads and that has changed."""
    for node in scan.nodes:
        inner = ask(Adapter.traced, node.value) if node.kind is Kind.HARMLESS and tracker.is_old(node.value) else None
        if inner and (path := _changed_read(scan, tracker, list(scan.children([inner])))) is not None:
            yield node, path


def _changed_read(scan: Scan, tracker: Tracker, waiting: list[Node]) -> str | None:
    """The path of a changed value that these functions may read, if there is one."""
    modules = {node.value.module: node for node in scan.nodes if node.kind is Kind.SCOPE}
    seen, names = set(waiting), set[str]()
    for node in waiting:
        held = list(node.links.values()) if node.kind in (Kind.HARMLESS, Kind.REDUCED) else []
        for holder, key in _places_read(node, modules, names):
            is_changed = key in holder.slots and key in tracker.changed.get(tracker.name(holder, scan) or "", ())
            if is_changed and not _is_a_librarys_function(holder.value) and not _is_set_once(holder, key, tracker):
                return str(key[1]) if key[0] == "cell" else slots.join(holder.path, key)
            held.append(holder.slots.get(key))
        for child in scan.children(held):
            if child not in seen and tracker.is_old(child.value):
                seen.add(child)
                waiting.append(child)
    return None


def _is_set_once(holder: Node, key: slots.Key, tracker: Tracker) -> bool:
    """Whether set-up code left it unbound, and it has had one plain value at every look since."""
    known, value = tracker.known(holder), holder.slots[key]
    if known is None or key in (known.places or {}) or not is_atom(value):
        return False
    return same(tracker.first_values.setdefault((known.name, key), value), value)


def _places_read(node: Node, modules: dict[str, Node], names: set[str]) -> Iterator[tuple[Node, slots.Key]]:
    """A function's globals and cells; an object's attributes that code has named. It adds to those `names`."""
    function = node.value
    if type(function) is types.FunctionType and is_user_module(function.__globals__.get("__name__")):
        names |= all_names(function.__code__)
        if scope := modules.get(function.__globals__["__name__"]):
            yield from ((scope, ("name", name)) for name in sorted(operands(function.__code__, "LOAD_GLOBAL")))
    if node.handler is None and not is_a(node.value, type):
        yield from ((node, key) for key in node.slots if key[0] != "attr" or key[1] in names)


def _is_a_librarys_function(value: object) -> bool:
    """Tracing it may change its own cells, as when one of Optax's schedules turns a count into a float."""
    return type(value) is types.FunctionType and not is_user_module(value.__globals__.get("__name__"))
