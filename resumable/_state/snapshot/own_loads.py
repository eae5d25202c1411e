"""When a restore calls the program's own `load_state_dict`, and how it takes up what such a call has made."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

from resumable._cpython.looking import defines
from resumable._protocols import Handler, Role
from resumable._records import ObjectRecord, Record, SavedState
from resumable._state.base import slots
from resumable._state.builtin import files, randomness
from resumable._state.builtin.python import StatefulHandler
from resumable._state.changes.matching import Matcher
from resumable._state.changes.tracker import Tracker
from resumable._state.codec.tree import Decoder, is_atom
from resumable._state.scan.graph import Scan


class Restoring(Protocol):
    """What is needed of `Restore`."""

    records: dict[str, Record]

    def find(self, name: str) -> Any: ...

    def handler(self, name: str, value: Any) -> Handler | None: ...

    def objects(self) -> list[tuple[ObjectRecord, Handler]]: ...

    def load(self, record: ObjectRecord, handler: Handler) -> None: ...

    def rename(self, name: str, value: Any) -> None: ...

    def is_load_asked_for(self, handler: Handler) -> bool: ...

    def is_needed(self, record: Record) -> bool: ...


def comes_back_by_attributes(handler: Handler) -> bool:
    return isinstance(handler, StatefulHandler) and handler.role is Role.PLAIN


def owners(records: Iterable[Record]) -> list[ObjectRecord]:
    """The objects that belong to their `load_state_dict`, in the order in which they are loaded."""
    found = [record for record in records if isinstance(record, ObjectRecord) and record.turn is not None]
    return sorted(found, key=lambda record: record.turn or 0)


class OwnLoads:
    def __init__(self, restore: Restoring, tracker: Tracker) -> None:
        self._restore, self._records, self._tracker = restore, restore.records, tracker

    def call_those_of_owners(self) -> bool:
        """Loads the objects that belong to their `load_state_dict`. Returns whether any was."""
        has_loaded = False
        for record in owners(self._records.values()):
            value = self._restore.find(record.name)
            handler = None if value is None else self._restore.handler(record.name, value)
            # A load that skips forward through a generator works only once, and the arrival needs it.
            if handler is not None and (self._restore.is_needed(record) or _may_be_data(value)):
                self._restore.load(record, handler)
                self._follow(record, value, set(), only_reopened=False)
                has_loaded = True
        return has_loaded

    def call_those_still_needed(self) -> bool:
        """Loads the objects whose attributes have not brought all of their state back. Returns whether any was."""
        has_loaded = False
        for record, handler in self._restore.objects():
            # A file must not choose whose `load_state_dict` is called.
            is_chosen = record.cls is not None or id(handler.target) in self._tracker.made
            if comes_back_by_attributes(handler) and not is_chosen and self._is_needed(record, handler):
                self._restore.load(record, handler)
                self._follow(record, handler.target, set(), only_reopened=True)
                has_loaded = True
        return has_loaded

    def _is_needed(self, record: ObjectRecord, handler: Handler) -> bool:
        if self._restore.is_load_asked_for(handler):
            return True
        try:
            state = handler.state()
        except Exception:  # as from an object that cannot tell its state before it has been loaded
            return True
        return not Matcher(self._tracker.catalog).same_state(record.state, state)

    def _follow(self, record: Record, value: Any, seen: set[str], only_reopened: bool) -> None:
        """Gives the names below an object to what its load has left in their places, such as a new optimizer.

        If the attributes are the truth about the object, that holds only for a file that the load has reopened.
        """
        seen.add(record.name)
        for name, found in self._private_values(record, value):
            if name in seen or not self._is_like(name, found):
                continue
            before = self._restore.find(name)
            if before is not found and only_reopened and not files.is_closed(before):
                continue
            if before is not found:
                self._restore.rename(name, found)
            if name in self._records:
                _give_seeds(self._records[name], found)
                self._follow(self._records[name], found, seen, only_reopened)

    def _private_values(self, record: Record, value: Any) -> list[tuple[str, Any]]:
        """The name that the record has in each place that is not shared, and the value that is there now."""
        handler = self._restore.handler(record.name, value)
        places = {("attr", name): it for name, it in handler.attributes().items()} if handler else slots.read(value)[0]
        return [
            (tree["ref"], places.get((how, key)))
            for (how, key), tree in record.slots
            if type(tree) is dict and "ref" in tree and type(key) in slots.SCALARS
            if (how, key) not in (record.shared or ())
        ]

    def _is_like(self, name: str, value: Any) -> bool:
        if name in self._records:
            return type(value).__qualname__ == self._records[name].type
        known = self._tracker.find(name)
        return known is not None and type(value) is known.cls


def _give_seeds(record: Record, value: Any) -> None:
    """A load sets a NumPy generator's state. That leaves out the seed sequence, from which it spawns others."""
    if isinstance(record, ObjectRecord) and (handler := randomness.handler(value)) is not None:
        handler.load(randomness.with_seeds_of(handler.state(), Decoder().decode(record.state)))


def _may_be_data(value: Any) -> bool:
    return callable(value) or defines(type(value), "__iter__") or defines(type(value), "__getitem__")


def accept_what_loads_left(tracker: Tracker, scan: Scan, saved: SavedState) -> None:
    """A plain value that only a load has changed, such as the step it resumed at, is not the loops' to save."""
    for record in saved.nodes:
        known = tracker.find(record.name) if record.shared is not None and record.old else None
        node = scan.node(known.value()) if known else None
        if known is None or known.places is None or node is None:
            continue
        recorded = [place for place, _ in record.slots]
        for key, value in node.slots.items():
            if is_atom(value) and key not in recorded:
                known.places[key] = value
                tracker.changed.get(known.name, set()).discard(key)
