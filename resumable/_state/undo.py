"""Puts things back to how they were when tracking began, where no set-up code makes them anew.

A checkpoint holds only what had changed when it was saved. If a notebook cell runs again on the objects
that its last run left half trained, what first changed after the save has to come back from memory.
"""

from collections.abc import Callable
from typing import Any

from resumable._state import slots
from resumable._state.capture import Record, freeze, type_name
from resumable._state.discovery import Kind, Node, Scan
from resumable._state.restore import Restore
from resumable._state.settings import Settings, object_settings
from resumable._state.tracker import Known, Named, Tracker, hold


class Undo:
    def __init__(self, tracker: Tracker, scan: Scan) -> None:
        """Made when tracking begins."""
        self._contents = {
            known.name: freeze(node.value)
            for node in scan.nodes
            if (known := tracker.known(node)) and known.digest and not node.large
        }
        self._records: list[Record] = []
        self._objects: list[tuple[Callable[[], Any], Settings, Settings]] = []

    def moment(self, tracker: Tracker, scan: Scan) -> dict[str, Any]:
        """The first value of every small thing that has changed."""
        tracker.compare(scan, large=False)
        records = []
        for node in scan.nodes:
            known = tracker.known(node)
            if known is not None and known.level == 0 and (first := self._first(node, known, tracker)):
                kind = "scope" if node.kind is Kind.SCOPE else type_name(node.value)
                records.append({"name": known.name, "path": node.path, "type": kind, "old": True} | first)
        return {"nodes": records, "random": None}

    def _first(self, node: Node, known: Known, tracker: Tracker) -> Record:
        changed, marks = tracker.changed[known.name], known.marks or {}
        if None in changed and known.name in self._contents:
            return {"whole": self._contents[known.name]}
        places = [key for key in changed if key and key[0] != "nth"]
        if not places:
            return {}
        kept = [key for key in places if type(marks.get(key, self)) in (*slots.SCALARS, Named)]
        record: Record = {"slots": [[[key[0], freeze(key[1])], _tree(marks[key])] for key in kept]}
        if isinstance(node.value, dict):
            record["gone"] = [[key[0], freeze(key[1])] for key in places if key not in marks]
        elif isinstance(node.value, list):
            record["length"] = len(marks)
        return record

    def keep(self, tracker: Tracker, scan: Scan, settings: Settings) -> None:
        """When the loops are left: remember what the next run in this process would have to undo."""
        self._records, self._contents = self.moment(tracker, scan)["nodes"], {}
        for node in scan.nodes:
            if last := object_settings(node):
                self._objects.append((hold(node.value), {p: settings[p] for p in last if p in settings}, last))

    def apply(self, tracker: Tracker, scan: Scan, settings: Settings) -> None:
        """In the next run. An object that was not set up anew gets back the settings it was made with."""
        scopes = {node.value.name: node.value for node in scan.nodes if node.kind is Kind.SCOPE}
        for record in self._records:
            if record["name"] in scopes:
                record["slots"] = [slot for slot in record["slots"] if scopes[record["name"]].has(slot[0][1])]
            for (how, key), _ in record.get("slots", ()):
                settings.pop(slots.join(record["path"], (how, key)), None)
        records = [record for record in self._records if tracker.named(record["name"])]
        Restore(tracker, scan, {"nodes": records, "random": None}).apply()
        for held, first, last in self._objects:
            if scan.node(held()) is not None:
                settings.update({path: value for path, value in first.items() if settings.get(path) == last[path]})


def _tree(mark: Any) -> Any:
    return {"ref": mark.name} if isinstance(mark, Named) else freeze(mark)
