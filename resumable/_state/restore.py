"""Puts a captured moment back into the live program."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from resumable._errors import Mismatch, ResumeError
from resumable._plugins import adapter_named, ask
from resumable._protocols import Handler, Role
from resumable._state import slots
from resumable._state.arrays import Array
from resumable._state.capture import WRAPPED, Record, type_name
from resumable._state.discovery import Kind, Node, Scan, is_ignored
from resumable._state.tracker import Tracker
from resumable._state.tree import Decoder

_REFILLABLE = (list, dict, set, deque, bytearray)


class _Absent(Exception):
    """A thing that was lost at the save. The place that held it keeps what it has."""


def set_random_state(tree: Any) -> None:
    for name, state in Decoder().decode(tree).items():
        if (adapter := adapter_named(name)) is not None:
            adapter.set_random_state(state)


def load_object(handler: Handler, tree: Any, classes: Collection[type] = ()) -> None:
    handler.load(Decoder(borrow=handler.borrows, classes=classes).decode(tree))


def check_object(name: str, handler: Handler, tree: Any, classes: Collection[type] = ()) -> None:
    try:
        handler.check(Decoder(borrow=True, classes=classes).decode(tree))
    except Mismatch as mismatch:
        raise _refusal(f"{name}.{mismatch.where}".rstrip("."), str(mismatch), name) from None


def _refusal(path: str, difference: str, name: str) -> ResumeError:
    return ResumeError(
        f"cannot restore {path}: {difference}. Undo the change to the program, "
        f"leave it out with ignore=[{name!r}], or use a new directory."
    )


class Restore:
    """One moment's way back, given a scan of the program as it is now."""

    def __init__(self, tracker: Tracker, scan: Scan, moment: dict[str, Any], ignore: Collection[str] = ()) -> None:
        self._tracker, self._scan, self._random = tracker, scan, moment["random"]
        self._records: dict[str, Record] = {
            record["name"]: record for record in moment["nodes"] if not is_ignored(record.get("path", ""), ignore)
        }
        self._ignore = ignore
        self._scopes = {node.value.name: node for node in scan.nodes if node.kind is Kind.SCOPE}
        self._classes = {type(node.value) for node in scan.nodes if node.kind is Kind.SLOTS}
        # Weakly: a cycle would keep the replaced tensors alive.
        resolve = weakref.WeakMethod(self._resolve)
        self._decoder = Decoder(resolve=lambda name: resolve()(name), classes=self._classes)  # type: ignore[misc]
        self._values: dict[str, Any] = {}
        self._filled: set[str] = set()

    def check(self, first_objects: set[str]) -> None:
        """Refuse a program that does not fit, before anything is changed.

        `first_objects` are the paths of those that the saved run began with. It may have dropped some since.
        """
        for name, record in self._records.items():
            if record["old"] and record["type"] == "scope":
                self._check_scope(name, record)
            elif record["old"]:
                self._check_node(name, record)
        for node, handler in self._scan.objects():
            if first_objects.isdisjoint(node.aliases) and handler.role <= Role.PLAIN and handler.state():
                found = f"the checkpoint has nothing, the program has a {type_name(node.value)}"
                raise _refusal(node.path, found, node.path)

    def _check_scope(self, name: str, record: Record) -> None:
        scope = self._scopes.get(name)
        for (_, variable), _ in record.get("slots", ()):
            path = slots.join(record["path"], ("name", variable))
            if not is_ignored(path, self._ignore) and not (scope and scope.value.has(variable)):
                raise _refusal(path, "the checkpoint has this variable, the program has none of that name", path)

    def _check_node(self, name: str, record: Record) -> None:
        value, path = self._counterpart(name), record["path"]
        if value is None:
            raise _refusal(path, f"the checkpoint has a {record['type']}, the program has nothing", path)
        node = self._scan.node(value)
        assert node is not None
        is_like = node.handler is not None and node.handler.role is Role.WEIGHTS  # checked key by key
        if type_name(value) != record["type"] and not is_like:
            raise _refusal(path, f"the checkpoint has a {record['type']}, the program has a {type_name(value)}", path)
        if "state" in record and node.handler is not None:
            check_object(path, node.handler, record["state"], self._classes)
        saved = record.get("whole")
        if isinstance(saved, Array) and node.array and not node.array.fits(saved):
            raise _refusal(path, f"the checkpoint has {saved}, the program has {node.array}", path)
        for attribute in record.get("had", ()):
            place = f"{path}.{attribute}"
            if ("attr", attribute) not in node.slots and not is_ignored(place, self._ignore):
                raise _refusal(place, "the checkpoint has this attribute, the program has none", place)

    def preview(self) -> None:
        """Before a replay: the weights and the large values, which no iteration's start holds."""
        for _, record, handler in self._objects(only_old=True):
            handler.preview(Decoder(borrow=True, classes=self._classes).decode(record["state"]))
        for name, record in self._records.items():
            if record.get("early"):
                self._fill(name, record)

    def apply(self) -> list[Handler]:
        """Restore everything. The handlers returned are yet to `settle`."""
        objects = self._objects(only_old=False)
        for _, record, handler in objects:
            if handler.role < Role.GENERATOR:
                self._load(record, handler)
        for name, record in self._records.items():
            self._fill(name, record)
        for _, record, handler in objects:  # last, since loading and copying may draw numbers
            if handler.role >= Role.GENERATOR:
                self._load(record, handler)
        if self._random is not None:
            set_random_state(self._random)
        return [handler for _, _, handler in objects]

    def _load(self, record: Record, handler: Handler) -> None:
        if not record.get("old", True):
            check_object(record["path"], handler, record["state"], self._classes)
        load_object(handler, record["state"], self._classes)

    def _objects(self, only_old: bool) -> list[tuple[str, Record, Handler]]:
        found = []
        for name, record in self._records.items():
            if "state" in record and (not only_old or record["old"]):
                value = self._find(name)
                node = self._scan.node(value)
                if value is not None and (handler := node.handler if node else ask("handler", value)):
                    found.append((name, record, handler))
        return sorted(found, key=lambda entry: entry[2].role)

    def _counterpart(self, name: str) -> Any:
        known = self._tracker.named(name)
        if known is None:
            paths = set(self._records.get(name, {}).get("aliases", ()))
            others = (other for other, aliases in self._tracker.aliases.items() if paths & set(aliases))
            known = self._tracker.named(next(others, name))
        return known.value() if known else None

    def _find(self, name: str) -> Any:
        try:
            return self._resolve(name)
        except _Absent:
            return None

    def _resolve(self, name: str) -> Any:
        if name.endswith(WRAPPED):
            name = name.removesuffix(WRAPPED)
            known = self._tracker.named(name)
            if known is not None and known.wrapper() is not None:
                return known.wrapper()
        if name not in self._values:
            self._values[name] = None  # a record that is made from itself is absent
            self._values[name] = self._obtain(name, self._records.get(name, {}))
        if self._values[name] is None:
            raise _Absent(name)
        return self._values[name]

    def _obtain(self, name: str, record: Record) -> Any:
        value = self._counterpart(name)
        if value is not None and not record.get("old", True) and type_name(value) != record["type"]:
            value = None
        whole = record.get("whole")
        if value is not None and isinstance(whole, Array):
            if ask("array", value).fill(whole) or (record["old"] and not ask("array", value).mutable):
                self._filled.add(name)
                return value
        elif value is not None and (record.get("old", True) or not _is_replaced(record, value)):
            return value
        if whole is not None:
            self._filled.add(name)
            return self._decoder.decode(whole)
        if "part" in record:
            owner, key, is_itself = record["part"]
            part = ask("handler", self._decoder.decode(owner)).parts()[key]
            return part if is_itself else ask("array", part).view()
        if "like" in record:
            return copy.deepcopy(self._resolve(record["like"]))
        return self._decoder.decode(record.get("shell"))

    def _fill(self, name: str, record: Record) -> None:
        if record["type"] == "scope":
            if name in self._scopes:
                self._check_scope(name, record)
                self._fill_slots(self._scopes[name].value, self._scopes[name], record)
        elif (value := self._find(name)) is not None:
            is_container = isinstance(value, _REFILLABLE)
            if record.get("whole") is not None and name not in self._filled and is_container:
                slots.replace_content(value, self._decoder.decode(record["whole"]))
            self._reshape(value, record)
            self._fill_slots(value, self._scan.node(value), record)
            if isinstance(value, dict) and (order := record.get("order") or record.get("keys")):
                slots.reorder(value, [key for how, key in self._keys(order) if how == "item"])
        if record.get("old") and ("whole" in record or "keys" in record):
            self._tracker.changed.setdefault(name, set()).add(None)

    def _keys(self, encoded: list[Any]) -> Iterator[slots.Key]:
        for how, key in encoded:
            try:
                yield how, self._decoder.decode(key)
            except _Absent:
                continue

    def _reshape(self, value: Any, record: Record) -> None:
        if "length" in record:
            if record["length"] > len(value) + len(record.get("slots", ())) + 1000:
                raise ResumeError(f"the checkpoint gives {record['path']} more items than it holds")
            slots.resize(value, record["length"])
        gone = list(self._keys(record.get("gone", [])))
        if "keys" in record:
            kept = set(self._keys(record["keys"]))
            places = (key for key in slots.read(value) if key not in kept)
            gone += [key for key in places if not is_ignored(slots.join(record["path"], key), self._ignore)]
        for key in gone:
            slots.drop(value, key)
        if record.get("old"):
            self._tracker.changed.setdefault(record["name"], set()).update(gone)

    def _fill_slots(self, value: Any, node: Node | None, record: Record) -> None:
        handler = (node.handler if node else ask("handler", value)) if record["type"] != "scope" else None
        for encoded_key, tree in record.get("slots", ()):
            try:
                key = (encoded_key[0], self._decoder.decode(encoded_key[1]))
                item = self._decoder.decode(tree)
            except _Absent:
                continue
            is_plain = type(key[1]) in slots.SCALARS
            if is_plain and is_ignored(slots.join(record["path"], key), self._ignore):
                continue
            if record["old"] and is_plain:
                self._tracker.changed.setdefault(record["name"], set()).add(key)
            held = self._scan.node(node.slots.get(key)) if node and is_plain else None
            if held is not None and held.wrapper is not None and held is self._scan.node(item):
                continue  # the same object, perhaps wrapped otherwise than at the save
            if record["type"] == "scope":
                value.write(key[1], item)
            elif handler is not None:
                handler.set_attribute(key[1], item)
            else:
                slots.write(value, key, item)


def _is_replaced(record: Record, value: Any) -> bool:
    """Whether the record, rather than what the replay made, is the value to use."""
    is_mutable = isinstance(value, _REFILLABLE)
    return "part" in record or (record.get("whole") is not None and not is_mutable)
