"""Puts things back to how they were when tracking began, where no set-up code makes them anew.

A checkpoint holds only what had changed when it was saved. If a notebook cell runs again on the objects
that its last run left half trained, what first changed after the save has to come back from memory.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from resumable._cpython.looking import is_a
from resumable._records import Record, SavedState, ScopeRecord, Settings, WholeRecord
from resumable._state.base import slots
from resumable._state.base.nodes import Kind, Node
from resumable._state.changes.settings import object_settings
from resumable._state.changes.tracker import ORDER, Known, Named, Tracker, hold
from resumable._state.codec.tree import Encoder, freeze, is_atom
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.restore import Restore


class Undo:
    def __init__(self, tracker: Tracker, scan: Scan) -> None:
        """Copies the content of the small values. It is called when tracking begins."""
        self._contents: dict[str, Any] = {}
        self._records: list[Record] = []
        self._objects: list[tuple[Callable[[], Any], Settings, Settings]] = []

        def reference(value: Any) -> Any:
            known = tracker.known(node) if (node := scan.node(value)) else None
            return known and {"ref": known.name}

        encoder = Encoder(lambda array: array.copy(), reference, tracker.catalog)
        for node in scan.nodes:
            known = tracker.known(node)
            if known and known.digest and not node.is_large and node.kind in (Kind.ARRAY, Kind.WHOLE, Kind.REDUCED):
                with suppress(Exception):  # then no checkpoint holds it either, and the run says so
                    is_reduced = node.kind is Kind.REDUCED
                    tree = encoder.reduced(node.content, "") if is_reduced else encoder.content(node.value)
                    self._contents[known.name] = tree

    def first_state(self, tracker: Tracker, scan: Scan) -> SavedState:
        """The first value of every small thing that has changed."""
        tracker.compare(scan)
        known = ((node, tracker.known(node)) for node in scan.nodes)
        return SavedState([self._first(node, it, tracker) for node, it in known if it and tracker.changed.get(it.name)])

    def _first(self, node: Node, known: Known, tracker: Tracker) -> Record:
        changed, before = tracker.changed[known.name], known.places or {}
        record = self._blank(node, known.name, is_whole=None in changed)
        places = [key for key in changed if key and key != ORDER and key[0] != "nth"]
        kept = [key for key in places if _can_be_put_back(before.get(key, self))]
        record.slots = [((key[0], freeze(key[1])), _tree(before[key])) for key in kept]
        if places and is_a(node.value, dict):
            record.gone = [(key[0], freeze(key[1])) for key in places if key not in before]
        elif places and is_a(node.value, list) and known.kind is Kind.SLOTS:
            record.length = len(before)
        return record

    def _blank(self, node: Node, name: str, is_whole: bool) -> Record:
        if node.kind is Kind.SCOPE:
            return ScopeRecord(name, node.path, node.type_name, old=True)
        if is_whole and name in self._contents:
            return WholeRecord(name, node.path, node.type_name, old=True, whole=self._contents[name])
        return Record(name, node.path, node.type_name, old=True)

    def keep(self, tracker: Tracker, scan: Scan, settings: Settings) -> None:
        """When the loops are left: remember what the next run in this process would have to undo."""
        self._records, self._contents = self.first_state(tracker, scan).nodes, {}
        # Where the loops have changed an object's structure, its places cannot be put back one by one.
        objects = {known.name for node in scan.nodes if node.handler and (known := tracker.known(node))}
        for record in self._records:
            if record.name in objects:
                record.slots = [slot for slot in record.slots if not isinstance(slot[1], dict)]
        for node in scan.nodes:
            if last := object_settings(node):
                self._objects.append((hold(node.value), {p: settings[p] for p in last if p in settings}, last))

    def apply(self, tracker: Tracker, scan: Scan, settings: Settings) -> None:
        """Undoes the last run's changes. An object that was not set up anew gets its first settings back."""
        scopes = scan.scopes()
        for record in self._records:
            if record.name in scopes:
                record.slots = [slot for slot in record.slots if scopes[record.name].has(slot[0][1])]
            for place, _ in record.slots:
                settings.pop(slots.join(record.path, place), None)
        Restore(tracker, scan, SavedState([record for record in self._records if tracker.find(record.name)])).apply()
        for held, first, last in self._objects:
            if scan.node(held()) is not None:
                settings.update({path: value for path, value in first.items() if settings.get(path) == last[path]})


def _can_be_put_back(held: Any) -> bool:
    if not is_atom(held):
        return type(held) is Named
    try:
        freeze(held)
    except Exception:  # then no checkpoint holds it either
        return False
    return True


def _tree(held: Any) -> Any:
    return {"ref": held.name} if isinstance(held, Named) else freeze(held)
