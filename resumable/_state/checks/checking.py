"""Checks a restore: compares what is in memory with the records, by a way that shares no code with `restore.py`.

It walks the records and the program side by side. A name stands for the value at which it is first met, and must be
that very value wherever else it is met. So structure and aliases are checked along with content.
"""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Iterator
from typing import Any

from resumable._arrays import Array
from resumable._cpython.looking import is_a
from resumable._plugins import ask, live_array
from resumable._protocols import Adapter, Handler, Role
from resumable._records import (
    ObjectRecord,
    Place,
    Record,
    SavedState,
    ScopeRecord,
    TableRecord,
    Tree,
    ViewRecord,
    WholeRecord,
    whole_of,
)
from resumable._state.base import maps, slots
from resumable._state.base.scopes import Scope
from resumable._state.builtin import files
from resumable._state.changes.matching import Matcher
from resumable._state.changes.self_loading import position_of
from resumable._state.changes.table_matching import TableMatcher
from resumable._state.changes.tracker import Tracker
from resumable._state.codec.tree import Decoder, freeze, is_atom
from resumable._state.scan import reading
from resumable._state.scan.graph import Scan
from resumable._state.scan.members import member_number
from resumable._state.snapshot.capture import WRAPPED, plain_copy

_MISSING = object()


class _Unknown(Exception):
    """A key is an object that the save lost."""


def differences(tracker: Tracker, scan: Scan, saved: SavedState, is_older: bool = False) -> list[str]:
    """The paths at which the program is not as it was saved. `scan` is from after the restore."""
    return list(dict.fromkeys(_Check(tracker, scan, saved).run(is_older)))


class _Check:
    def __init__(self, tracker: Tracker, scan: Scan, saved: SavedState) -> None:
        self._tracker, self._scan = tracker, scan
        self._records = {it.name: it for it in saved.nodes if not scan.ignore.covers(it.path)}
        self._values: dict[str, Any] = {}
        self._members: dict[int, Any] = {}
        self._names: dict[int, str] = {}  # of the mutable values, by identity
        self._waiting: deque[tuple[Record, Any, bool]] = deque()
        #: The walk is below an object that belongs to its load, which may have made new values in place of set-up's.
        self._is_inside = False

    def run(self, is_older: bool) -> Iterator[str]:
        self._matcher = Matcher(self._tracker.catalog, self._refers, is_older)
        try:
            old = [record for record in self._records.values() if record.old and not isinstance(record, ScopeRecord)]
            yield from self._walk_from([record for record in self._records.values() if _belongs_to_its_load(record)])
            yield from self._walk_scopes()
            # A restore may replace an array or an adapter's value. So these come last, if no holder has led to them.
            yield from self._walk_from([it for it in old if not _may_be_replaced(it)])
            yield from self._walk_from(old)
            yield from self._walk_members()
        finally:
            del self._matcher  # it refers back here, and the cycle would keep tensors alive

    def _walk_scopes(self) -> Iterator[str]:
        scopes = self._scan.scopes()
        for name, record in self._records.items():
            if isinstance(record, ScopeRecord) and name in scopes:
                self._waiting.append((record, scopes[name], False))
        yield from self._drain()

    def _walk_from(self, records: list[Record]) -> Iterator[str]:
        self._is_inside = False
        for record in records:
            known = self._tracker.find(record.name)
            if record.name not in self._values and known is not None and not _is_gone(known.value()):
                self._refers(record.name, known.value())
        yield from self._drain()

    def _walk_members(self) -> Iterator[str]:
        for name in self._records:
            if name not in self._values and (number := member_number(name)) in self._members:
                self._refers(name, self._members[number or 0])
        yield from self._drain()

    def _drain(self) -> Iterator[str]:
        while self._waiting:
            record, value, self._is_inside = self._waiting.popleft()
            yield from self._compare(record, value)

    def _refers(self, name: str, value: Any) -> bool:
        """Whether `value` can be the thing of that name. From now on it is."""
        name = name.removesuffix(WRAPPED)
        record = self._records.get(name)
        if self._matcher.is_in_a_library_value:
            whole = record and whole_of(record)
            return not isinstance(whole, Array) or self._matcher.same(whole, value)
        if (node := self._scan.node(value)) is not None:
            value = node.value  # without its wrapper
        if name in self._values:
            return self._values[name] is value
        if (number := member_number(name)) is not None and self._members.setdefault(number, value) is not value:
            return False
        if self._displaces_set_ups(name, value):
            return self._is_reopened(name, value)
        if record is None:
            return True  # it has not changed, the save lost it, or it is harmless
        if type(value) in (list, dict, set, deque) and self._names.setdefault(id(value), name) != name:
            return False
        self._values[name] = value
        self._waiting.append((record, value, self._is_inside))
        return True

    def _displaces_set_ups(self, name: str, value: Any) -> bool:
        """Whether another object stands where the one that set-up code made should have been filled in place."""
        known, record = self._tracker.find(name), self._records.get(name)
        if known is None or known.depth or self._is_inside or known.value() is value:
            return False
        return known.value() is not None if record is None else not _may_be_replaced(record)

    def _is_reopened(self, name: str, value: Any) -> bool:
        """As by `self.log = open(self.path, "a")` in a `load_state_dict`."""
        known = self._tracker.find(name)
        return known is not None and _is_gone(known.value()) and is_a(value, io.IOBase)

    def _compare(self, record: Record, value: Any) -> Iterator[str]:
        handler = self._handler(value)
        if handler is not None and (handler.role is Role.LOG or handler.is_pending()):
            return
        if not self._same_content(record, value, handler) and not self._lies_in_a_left_file(value, handler):
            yield record.path
        elif record.slots or record.gone or record.length is not None or record.keys is not None:
            yield from self._compare_places(record, value, handler)

    def _lies_in_a_left_file(self, value: Any, handler: Handler | None) -> bool:
        return any(map(maps.is_left_as_it_is, handler.parts().values() if handler else [value]))

    def _handler(self, value: Any) -> Handler | None:
        if (node := self._scan.node(value)) is not None:
            return node.handler
        return None if is_a(value, Scope) or type(value) in reading.CONTAINERS else ask(Adapter.handler, value)

    def _same_content(self, record: Record, value: Any, handler: Handler | None) -> bool:
        if record.position is not None:
            known = self._tracker.find(record.name)
            is_remade = known is None or known.value() is not value
            return is_remade or position_of(value) == record.position
        if isinstance(record, TableRecord):
            is_container = is_a(value, reading.CONTAINERS)
            return is_container and TableMatcher(self._matcher, self._members).same(record.table, value)
        if isinstance(record, WholeRecord):
            is_subclass = is_a(value, dict | list | deque | set) and type(value) not in reading.CONTAINERS
            is_plain = record.old and is_subclass and not isinstance(record.whole, Array)
            return self._matcher.same(record.whole, plain_copy(value) if is_plain else value)
        return not isinstance(record, ObjectRecord) or (handler is not None and self._same_state(record, handler))

    def _same_state(self, record: ObjectRecord, handler: Handler) -> bool:
        if handler.is_complete and handler.role is Role.PLAIN and record.turn is None:
            return True  # its attributes are the truth about it, and they are compared
        state = handler.state()
        kept = {key: it for key, it in state.items() if key not in handler.unchecked}
        if self._matcher.same_state(_without(record.state, handler.unchecked), kept):
            return True
        # A state that has the time in it cannot be compared.
        return record.turn is not None and not self._matcher.same_state(freeze(handler.state()), handler.state())

    def _compare_places(self, record: Record, value: Any, handler: Handler | None) -> Iterator[str]:
        places, is_inside = _places(value, handler), self._is_inside
        if record.length is not None and (not is_a(value, list | deque) or slots.length(value) != record.length):
            yield record.path
            return
        if is_a(value, dict) and not self._same_keys(record.keys or record.order, value):
            yield record.path
            return
        for place, tree in record.slots:
            self._is_inside = is_inside or (record.shared is not None and place not in record.shared)
            yield from self._compare_place(record, place, tree, places)
        self._is_inside = is_inside
        for place in record.gone:
            yield from self._compare_place(record, place, _MISSING, places)

    def _same_keys(self, saved: list[Place], mapping: dict[Any, Any]) -> bool:
        keys = [key for how, key in saved if how == "item"]
        if not saved or (self._scan.ignore and len(keys) != slots.length(mapping)):
            return True
        return self._matcher.same_items(keys, [key for key, _ in slots.pairs(mapping)])

    def _compare_place(self, record: Record, place: Place, tree: Tree, places: dict[Any, Any]) -> Iterator[str]:
        try:
            key = place[0], Decoder(self._tracker.catalog, resolve=self._named).decode(place[1])
        except _Unknown:
            return
        path = slots.join(record.path, key if slots.is_plain_key(key[1]) else ("attr", "<key>"))
        found = places.get(key, _MISSING)
        if self._scan.ignore.matches(path) or (found is _MISSING and self._may_be_missing(record, key, tree)):
            return
        if found is not _MISSING and tree is not _MISSING and self._matcher.same(tree, found):
            return
        if not self._is_left_for_later(record, key, tree):
            yield path

    def _may_be_missing(self, record: Record, key: slots.Key, tree: Tree) -> bool:
        if tree is _MISSING or (key[0] == "attr" and "." in key[1]):  # format 1 has a child's attributes on its model
            return True
        name = tree.get("ref") if type(tree) is dict else None
        known = self._tracker.find(name) if name else None
        return name is not None and name not in self._records and (known is None or bool(known.depth))

    def _is_left_for_later(self, record: Record, key: slots.Key, tree: Tree) -> bool:
        """A load may change a value that is as set-up made it. So it leaves work for the next step, such as a skip."""
        known = self._tracker.find(record.name)
        if record.shared is None or known is None or tree is _MISSING or isinstance(tree, dict | list | Array):
            return False
        return is_atom(tree) and known.had(key, tree)

    def _named(self, name: str) -> Any:
        known = self._tracker.find(name)
        found = self._values.get(name, known.value() if known and not known.depth else None)
        if found is None:
            raise _Unknown
        return found


def _is_gone(value: Any) -> bool:
    return value is None or files.is_closed(value)


def _without(state: Tree, unchecked: frozenset[str]) -> Tree:
    if not unchecked:
        return state
    pairs = [(key, tree) for key, tree in zip(*state["dict"]) if key not in unchecked]
    return {"dict": [[key for key, _ in pairs], [tree for _, tree in pairs]]}


def _may_be_replaced(record: Record) -> bool:
    whole = whole_of(record)
    is_foreign = isinstance(whole, dict) and "foreign" in whole
    return is_foreign or isinstance(whole, Array) or isinstance(record, ViewRecord) or record.position is not None


def _belongs_to_its_load(record: Record) -> bool:
    return isinstance(record, ObjectRecord) and record.turn is not None


def _places(value: Any, handler: Handler | None) -> dict[Any, Any]:
    if is_a(value, Scope):
        return {("name", name): it for name, it in {**value.namespace, **value.read()}.items()}
    if handler is not None:
        return {("attr", name): it for name, it in handler.attributes().items()}
    if (array := live_array(value)) is not None:
        return {("attr", name): it for name, it in (array.attributes() | array.structure()).items()}
    return slots.read_by_key(value)
