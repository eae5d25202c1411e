"""Lets a notebook cell run again on the objects that its last run left half trained.

A checkpoint holds only what had changed when it was saved. What first changed after it has to be put
back from memory, since no set-up code makes it anew.
"""

from collections.abc import Callable
from typing import Any

from resumable._state import slots
from resumable._state.capture import freeze, type_name
from resumable._state.discovery import Kind, Scan, is_atom
from resumable._state.restore import Restore
from resumable._state.settings import Settings, object_settings
from resumable._state.tracker import Named, Tracker, hold


class Undo:
    def __init__(self, tracker: Tracker, scan: Scan) -> None:
        """Made when the top-level loop begins."""
        self._contents = {
            known.name: freeze(node.value)
            for node in scan.nodes
            if (known := tracker.known(node)) and known.digest and not node.large
        }
        self._records: list[dict[str, Any]] = []
        self._objects: list[tuple[Callable[[], Any], Settings, Settings]] = []

    def finish(self, tracker: Tracker, scan: Scan, settings: Settings) -> None:
        """When the loop is left: keep the first value of whatever has changed."""
        tracker.compare(scan, large=False)
        for node in scan.nodes:
            known = tracker.known(node)
            if known is None or known.level:
                continue
            changed, marks = tracker.changed[known.name], known.marks or {}
            kind = "scope" if node.kind is Kind.SCOPE else type_name(node.value)
            record = {"name": known.name, "path": node.path, "type": kind, "old": True}
            if None in changed and known.name in self._contents:
                record["whole"] = self._contents[known.name]
            elif places := [key for key in changed if key]:
                kept = {key: marks[key] for key in places if key in marks and key[0] != "nth"}
                record["slots"] = [[[key[0], freeze(key[1])], _tree(mark)] for key, mark in kept.items() if _fits(mark)]
                if isinstance(node.value, dict):
                    record["gone"] = [[key[0], freeze(key[1])] for key in places if key not in marks]
                elif isinstance(node.value, list):
                    record["length"] = len(marks)
            if len(record) > 4:
                self._records.append(record)
            if last := object_settings(node):
                self._objects.append((hold(node.value), {p: settings[p] for p in last if p in settings}, last))
        self._contents = {}

    def apply(self, tracker: Tracker, scan: Scan, settings: Settings) -> None:
        """In the next run. An object that was not set up anew gets back the settings it was made with."""
        scopes = {node.value.name: node.value for node in scan.nodes if node.kind is Kind.SCOPE}
        for record in self._records:
            if record["name"] in scopes:
                record["slots"] = [slot for slot in record["slots"] if scopes[record["name"]].has(slot[0][1])]
            for (how, key), _ in record.get("slots", ()):
                settings.pop(slots.join(record["path"], (how, key)), None)
        Restore(tracker, scan, {"nodes": self._records, "random": None}).apply()
        for held, first, last in self._objects:
            if scan.node(held()) is not None:
                settings.update({path: value for path, value in first.items() if settings.get(path) == last[path]})


def _fits(mark: Any) -> bool:
    return isinstance(mark, Named) or (is_atom(mark) and type(mark) in slots.SCALARS)


def _tree(mark: Any) -> Any:
    return {"ref": mark.name} if isinstance(mark, Named) else freeze(mark)
