"""Merges an edit three ways: set-up as it was, the checkpoint, and set-up as it is now.

A restore puts back all that was saved. Then what only the user has changed gets their value again. What the loops have
changed too is combined by an adapter, or else it is a conflict.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from resumable._plugins import adapters, ask
from resumable._protocols import ANEW, Adapter, Edit, Edits, Role
from resumable._state.base import slots
from resumable._state.base.ignoring import Ignored
from resumable._state.base.nodes import Kind, Node, reachable
from resumable._state.changes.settings import (
    ATTRIBUTE,
    OBJECT,
    SETTING,
    SHAPE,
    Difference,
    as_a_number,
    as_a_value,
    is_same,
    shown,
)
from resumable._state.scan.graph import Scan

Write = Callable[[Node, slots.Key, Any], None]


@dataclass
class Merged:
    #: What has taken effect, each with anything more to say of it.
    taken: list[tuple[Difference, str]] = field(default_factory=list)
    #: What the user has changed, but could not take effect.
    conflicts: list[Difference] = field(default_factory=list)
    #: What differs for no reason that can be seen, and has the saved value.
    kept: list[Difference] = field(default_factory=list)


class Merger:
    def __init__(
        self,
        scan: Scan,
        differences: list[Difference],
        is_edited: bool,
        ignore: Ignored,
        anew: dict[Node, dict[str, int]],
    ) -> None:
        """`scan` is of the program as set-up code has made it. `is_edited` says that its code or arguments differ."""
        self._is_deliberate = is_edited or any(it.kind == SETTING for it in differences)
        self._differences = {it.path: it for it in differences}
        # An optimizer's groups are its handler's to merge, by whatever path the program reads them.
        optimizers = [node for node, handler in scan.objects() if differences and handler.role is Role.OPTIMIZER]
        self._of_optimizers = reachable(optimizers, lambda node: _containers_in(node, scan))
        self._places = {path: (node, key, _kept(value)) for path, node, key, value in self._places_in(scan)}
        self._edits = (
            {node: self._edits_of(node, ignore) for node, _ in scan.objects()} if differences or ignore or anew else {}
        )
        for node, counts in anew.items():
            self._edits[node][ANEW] = Edit(counts, None, is_deliberate=True, is_ignored=True)
        edits: Edits = [(node.handler, found) for node, found in self._edits.items() if node.handler]
        has_any = any(self._edits.values())
        self._merges = [merge for it in adapters() if has_any and (merge := it.merge(edits)) is not None]

    def __bool__(self) -> bool:
        return bool(self._differences or self._merges)

    def _places_in(self, scan: Scan) -> Iterator[tuple[str, Node, slots.Key, Any]]:
        for node in scan.nodes if self._differences else ():
            for key, value in node.slots.items():
                if (path := slots.join(node.path, key)) in self._differences:
                    yield path, node, key, value

    def _edits_of(self, node: Node, ignore: Ignored) -> dict[str, Edit]:
        found = {}
        for name, value in node.handler.settings().items() if node.handler else ():
            change = self._differences.get(path := f"{node.path}.{name}")
            if ignore.matches(path):
                found[name] = Edit(value, value, is_deliberate=True, is_ignored=True)
            elif change is not None and change.kind == OBJECT:
                found[name] = Edit(as_a_value(change.saved), value, self._is_deliberate)
        return found

    def apply(self, scan: Scan, write: Write, stretch: Callable[[int], int]) -> Merged:
        """`scan` is from after the restore."""
        merged = Merged()
        for change in self._differences.values():
            if change.kind != OBJECT:
                self._merge_place(change, scan, write, merged)
        for merge in self._merges:
            merge(stretch)
        for node, edits in self._edits.items():
            settings = node.handler.settings() if node.handler and edits else {}
            for name, edit in edits.items():
                if not edit.is_ignored:
                    _sort_edit(self._differences[f"{node.path}.{name}"], edit, settings.get(name), merged)
        return merged

    def _merge_place(self, change: Difference, scan: Scan, write: Write, merged: Merged) -> None:
        node, key, fresh = self._places.get(change.path, (None, ("", ""), None))
        if node in self._of_optimizers and node is not None and node.handler is None:
            return
        holder = _after_the_restore(node, scan)
        if holder is None or key not in holder.slots or change.kind == SHAPE:
            restored = change.found
        else:
            restored = shown(as_a_number(holder.slots[key]))
        if is_same(restored, change.found):
            merged.taken += [(change, "")] if change.kind != ATTRIBUTE or self._is_deliberate else []
        elif not self._is_deliberate:
            merged.kept.append(change)
        elif holder is not None and _is_equal(restored, change.saved) and not ask(Adapter.is_gone, fresh):
            write(holder, key, fresh)
            merged.taken.append((change, ""))
        elif change.kind == ATTRIBUTE or (_is_measured(change.saved) and _is_measured(change.found)):
            merged.taken.append((change, f"{change.plainly()} at set-up, but goes on as saved"))
        else:
            merged.conflicts.append(change)


def _sort_edit(change: Difference, edit: Edit, restored: Any, merged: Merged) -> None:
    if edit.is_merged or is_same(shown(restored), change.found):
        merged.taken.append((change, edit.outcome))
    elif edit.is_deliberate:
        merged.conflicts.append(change)
    else:
        merged.kept.append(change)


def _containers_in(node: Node, scan: Scan) -> Iterator[Node]:
    return (child for child in scan.children(node.slots.values()) if type(child.value) in (list, dict))


def _is_equal(first: Any, second: Any) -> bool:
    """A library may turn an 8 into an 8.0 as it first uses it."""
    return is_same(first, second) or bool(as_a_value(first) == as_a_value(second))


def _is_measured(setting: Any) -> bool:
    """Whether it has more digits than anyone types, as a timing or a random number has."""
    value = as_a_value(setting)
    return (
        type(value) is float and math.isfinite(value) and not math.isclose(value, float(f"{value:.6g}"), rel_tol=1e-12)
    )


def _kept(value: Any) -> Any:
    """A restore fills a list in place."""
    return copy(value) if type(value) is list else value


def _after_the_restore(node: Node | None, scan: Scan) -> Node | None:
    if node is None:
        return None
    if node.kind is Kind.SCOPE:
        return next((it for it in scan.nodes if it.kind is Kind.SCOPE and it.value.name == node.value.name), None)
    return scan.node(node.value) or scan.paths.get(node.path)  # a pytree is replaced, not filled
