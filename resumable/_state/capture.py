"""Writes down what a scan found, as far as it differs from the start of the loops."""

from __future__ import annotations

import io
import types
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from resumable._errors import Unstorable
from resumable._plugins import adapters, ask
from resumable._state.arrays import Array, LiveArray
from resumable._state.discovery import LARGE_BYTES, Kind, Node, Scan
from resumable._state.slots import Key
from resumable._state.tracker import Known, Tracker
from resumable._state.tree import Encoder

Record = dict[str, Any]
WRAPPED = "<wrapped>"
NEW = "<new>"


@dataclass
class Moment:
    """The state at one point: a record for each node that needs one, and the global generators.

    `lost` says, by identity, why a thing made inside the loops will not come back.
    """

    records: list[Record] = field(default_factory=list)
    random: Any = None
    lost: dict[int, str] = field(default_factory=dict)

    def tree(self) -> dict[str, Any]:
        return {"nodes": self.records, "random": self.random}


class Later:
    """A large container in an iteration's start, encoded only if a save comes to need it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def encode(self) -> Any:
        try:
            return Encoder().content(self.value)
        except Unstorable:  # the save itself reports it, if it is still in reach
            return None


def type_name(value: Any) -> str:
    return type(value).__qualname__


def random_state() -> Any:
    states = {adapter.name: adapter.random_state() for adapter in adapters()}
    return freeze({name: state for name, state in states.items() if state is not None})


def freeze(value: Any) -> Any:
    """Encode `value` with copies of its arrays."""
    return Encoder(lambda array: array.copy()).encode(value)


class Capture:
    """With `full`, all of the state, as views that hold until training goes on.

    Without, what replayed code reads: copies of variables and of small objects. Large values are then
    held by reference, or left for the save to supply. `skip` holds the objects that a source restores.
    """

    def __init__(self, tracker: Tracker, scan: Scan, full: bool, skip: Collection[int] = ()) -> None:
        self._tracker, self._scan, self._full, self._skip = tracker, scan, full, skip
        self._new: dict[Node, str] = {}
        self._taken: set[str] = set()
        self._waiting: deque[tuple[Node, bool]] = deque()
        self._quiet = self._copies = False
        classes = {type(node.value) for node in scan.nodes if node.kind is Kind.SLOTS and tracker.known(node)}
        self._encoder = Encoder(self._keep, self._reference, classes)
        self._state_encoder = Encoder(self._keep, classes=classes)
        self.moment = Moment(random=random_state())
        tracker.compare(scan, large=full)
        for node in scan.nodes:
            if (known := tracker.known(node)) is not None:
                self._add(node, known, known.name)
        while self._waiting:
            node, self._quiet = self._waiting.popleft()
            self._add(node, None, self._new[node])
        del self._encoder, self._state_encoder  # they refer back here; the cycle would keep tensors alive

    def _keep(self, array: LiveArray) -> Array:
        by_reference = self._full or (array.nbytes > LARGE_BYTES and not self._copies)
        return array if by_reference else array.copy()

    def _reference(self, value: Any) -> Any | None:
        node = self._scan.node(value)
        if node is None:
            return None
        known = self._tracker.known(node)
        if known is None and isinstance(value, type):
            return None
        if known is None and node not in self._new:
            name = node.path + NEW
            while name in self._taken:
                name += "'"
            self._new[node] = name
            self._taken.add(name)
            self._waiting.append((node, self._quiet))
        return {"ref": (known.name if known else self._new[node]) + WRAPPED * (value is node.wrapper)}

    def _add(self, node: Node, known: Known | None, name: str) -> None:
        is_old = known is not None and known.level == 0
        changed = self._tracker.changed.get(name, set()) if is_old else set()
        is_whole = not is_old or None in changed or (node.forced and node.kind is not Kind.OBJECT)
        self._copies = node.path in self._tracker.rewritten
        record: Record = {}
        try:
            self._add_content(record, node, known, is_whole)
        except Unstorable as error:
            if node.forced:
                raise Unstorable(f"state[{node.path!r}] cannot be saved: {error}") from error
            self._lose(node, str(error))
            return
        except Exception as error:
            error.add_note(f"While reading the state of {node.path}. To leave it out, pass ignore=[{node.path!r}].")
            raise
        keys = [key for key in node.slots if is_whole or key in changed]
        if known is not None and known.level:
            keys = [key for key in keys if not self._tracker.is_handed_down(known, key, node.slots[key])]
        if id(node.value) in self._skip:
            return
        self._add_slots(record, node, keys)
        if node.kind in (Kind.SLOTS, Kind.OBJECT, Kind.ARRAY):
            self._add_shape(record, node, known, is_whole, changed)
        if record:
            kind = "scope" if node.kind is Kind.SCOPE else type_name(node.value)
            self.moment.records.append({"name": name, "path": node.path, "type": kind, "old": is_old} | record)

    def _add_content(self, record: Record, node: Node, known: Known | None, is_whole: bool) -> None:
        is_old = known is not None and known.level == 0
        if node.handler is not None:
            state = {} if id(node.value) in self._skip else node.handler.state() if self._full else node.handler.brief()
            if state:
                record["state"] = self._state_encoder.encode(state)
            if is_old and state and self._full:
                record["aliases"] = node.aliases
            if not is_old:
                self._add_recipe(record, node, known)
        elif node.owner is not None and not is_old:
            owner, key = node.owner
            is_itself = owner.handler is not None and owner.handler.parts()[key] is node.value
            record["part"] = [self._reference(owner.value), key, is_itself]
        elif node.kind in (Kind.ARRAY, Kind.BULK) and is_whole:
            self._add_whole(record, node, is_old)
        elif node.kind is Kind.OPAQUE and (known is None or node.forced):
            record["whole"] = self._encoder.content(node.value, node.path)
        elif node.kind is Kind.SLOTS and not is_old:
            try:
                record["shell"] = self._encoder.shell(node.value, node.path)
            except Unstorable:
                if known is None:  # otherwise the replay makes it again
                    raise

    def _add_whole(self, record: Record, node: Node, is_old: bool) -> None:
        is_deferred = node.large and not self._full and not self._copies
        if is_deferred and is_old:
            return
        if is_deferred and node.kind is Kind.BULK:
            record["whole"] = Later(node.value)
        else:
            # An old container is filled in place, so what it takes to make one, such as a factory, is not needed.
            is_filled = is_old and isinstance(node.value, defaultdict)
            record["whole"] = self._encoder.content(dict(node.value) if is_filled else node.value, node.path)
        if node.large and is_old and not self._copies:
            record["early"] = True

    def _add_recipe(self, record: Record, node: Node, known: Known | None) -> None:
        """How to get an object that set-up does not make: from its own data, or as a copy of one it does."""
        assert node.handler is not None
        if ask("reduce", node.value) is not None:
            record["shell"] = self._state_encoder.content(node.value, node.path)
            return
        layout = node.handler.layout()
        for other in self._tracker.first_level() if layout is not None else ():
            if type(other.value()) is type(node.value) and ask("handler", other.value()).layout() == layout:
                record["like"] = other.name
                return
        if known is None:
            raise Unstorable(f"{node.path} is a new {type_name(node.value)} and no copy of an older object")

    def _add_slots(self, record: Record, node: Node, keys: list[Key]) -> None:
        was_quiet, found = self._quiet, []
        for key in keys:
            # A copied object brings its own attributes along, and a notebook's leftovers may be junk.
            is_idle = node.kind is Kind.SCOPE and key[1] in node.value.idle
            self._quiet = was_quiet or is_idle or "like" in record
            try:
                found.append([self._key(node, key), self._encoder.encode(node.slots[key], node.path)])
            except Unstorable as error:
                if node.forced:
                    raise
                self._lose(node, f"in {node.path or 'the run'}, {key[1]!r}: {error}")
        self._quiet = was_quiet
        if found:
            record["slots"] = found

    def _key(self, node: Node, key: Key) -> list[Any]:
        how, name = ("item", list(node.value)[key[1]]) if key[0] == "nth" else key
        return [how, self._encoder.encode(name)]

    def _add_shape(self, record: Record, node: Node, known: Known | None, is_whole: bool, changed: set[Any]) -> None:
        """Which places there are, where that has changed."""
        if not (is_whole or changed):
            return
        if isinstance(node.value, list | deque):
            record["length"] = len(node.value)
        elif is_whole and node.kind is Kind.SLOTS:
            record["keys"] = [self._key(node, key) for key in node.slots]
        elif gone := [key for key in changed if key and key not in node.slots and key[0] != "nth"]:
            record["gone"] = [self._key(node, key) for key in sorted(gone, key=repr)]
        marks = known.marks if known is not None and not is_whole else None
        if marks is not None and isinstance(node.value, dict) and list(marks) != list(node.slots):
            record["order"] = [self._key(node, key) for key in node.slots]
        if marks is not None and (had := [key[1] for key in changed if key in marks and key[0] == "attr"]):
            record["had"] = sorted(had)

    def _lose(self, node: Node, reason: str) -> None:
        value = node.value
        is_harmless = isinstance(value, io.IOBase | types.ModuleType | BaseException | Iterator)
        is_harmless |= type(value).__module__.startswith(("resumable.", "socket", "tqdm", "logging"))
        if not (self._quiet or is_harmless):
            self.moment.lost[id(value)] = reason
