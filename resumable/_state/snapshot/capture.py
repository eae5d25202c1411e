"""Writes down what a scan found, as far as it differs from the start of the loops."""

from __future__ import annotations

import datetime
import inspect
import threading
import types
from collections import defaultdict, deque
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from resumable._arrays import Array, LiveArray
from resumable._cpython.looking import is_a, text_of
from resumable._errors import ResumeError, Unstorable
from resumable._plugins import adapters, ask
from resumable._protocols import Adapter, Handler, Role
from resumable._records import (
    ObjectRecord,
    PartRecord,
    Record,
    SavedState,
    ScopeRecord,
    TableRecord,
    Tree,
    ViewRecord,
    WholeRecord,
)
from resumable._state.base import in_flight, slots
from resumable._state.base.maps import place_of
from resumable._state.base.nodes import Kind, Node
from resumable._state.base.scopes import HELD
from resumable._state.base.slots import Key
from resumable._state.base.stopwatches import Stopwatches, read_clock
from resumable._state.base.windows import as_seen, description
from resumable._state.builtin.harmless import is_data
from resumable._state.builtin.python import StatefulHandler
from resumable._state.changes.exposure import Exposure
from resumable._state.changes.losses import Loss, forgotten, made_in_the_loops
from resumable._state.changes.self_loading import SelfLoading, position_of
from resumable._state.changes.tracker import Known, Tracker, hold
from resumable._state.codec import sets
from resumable._state.codec.tree import Encoder, freeze
from resumable._state.iterators import live
from resumable._state.scan import digests, reading
from resumable._state.scan.graph import Scan
from resumable._state.scan.views import find_views
from resumable._state.snapshot.bars import read_bars
from resumable._state.snapshot.functions import Recipes
from resumable._state.snapshot.places import encode_place, note_places
from resumable._state.snapshot.row_views import find_row_views

WRAPPED = "<wrapped>"
NEW = "<new>"
_READINGS = (float, int, datetime.datetime)


@dataclass
class Captured:
    saved: SavedState
    losses: list[Loss] = field(default_factory=list)
    #: The name of each node that has a record, by the identity of its value.
    names: dict[int, str] = field(default_factory=dict)
    #: The identities of objects whose `state_dict` could not be stored, so that only their attributes bring them back.
    by_attributes: set[int] = field(default_factory=set)


class _Head(NamedTuple):
    """The fields that every record begins with."""

    name: str
    path: str
    type: str
    old: bool


def random_state() -> Any:
    states = {adapter.name: adapter.random_state() for adapter in adapters()}
    return freeze({name: state for name, state in states.items() if state is not None})


def capture(tracker: Tracker, scan: Scan, skip: Collection[int] = ()) -> Captured:
    """Records the state. Its arrays are views, which are valid until training goes on.

    `skip` holds the identities of the objects that something else restores. Large values from set-up that the scan has
    not read are taken to be unchanged.
    """
    return _Capture(tracker, scan, skip).run()


class _Capture:
    def __init__(self, tracker: Tracker, scan: Scan, skip: Collection[int]) -> None:
        self._tracker, self._scan, self._skip = tracker, scan, skip
        self._names: dict[Node, str] = {}
        self._taken: set[str] = set()
        self._referred: dict[str, Any] = {}
        self._waiting: deque[Node] = deque()
        self._records: dict[Node, Record] = {}
        self._referrers: dict[Node, list[Node]] = defaultdict(list)
        self._incomplete: list[Node] = []
        self._losses: list[Loss] = []
        self._by_attributes: set[int] = set()
        self._views = find_views(scan, lambda node: tracker.is_old(node.value))
        self._exposure = Exposure(tracker, scan)
        self._functions = Recipes(scan, tracker.known)
        self._node = Node("", None)  # the node whose record is being written

    def run(self) -> Captured:
        tracker, scan = self._tracker, self._scan
        self._encoder = Encoder(self._keep, self._reference, tracker.catalog)
        self._state_encoder = Encoder(self._keep, _refuse_conditions, tracker.catalog)
        self._encoder.keeps_order = True
        try:
            random = random_state()
            tracker.compare(scan)
            for node in scan.nodes:
                if not self._is_covered(node) and (tracker.name(node, scan) is not None or _is_held(node)):
                    self._add_or_lose(node)
            while self._waiting:
                self._add_or_lose(self._waiting.popleft())
            tracker.has_checked_given |= scan.is_full
            loaded_by_others = self._mark_self_loading()
        finally:
            del self._encoder, self._state_encoder  # they refer back here; the cycle would keep tensors alive
        self._lose_harmless_attributes()
        self._drop_incomplete(loaded_by_others)
        for node in tracker.moved_in_memory(scan) if scan.is_full else ():
            reason = f"{node.path} no longer shares its memory with the same arrays as when the loops began"
            remedy = "Give it memory of its own, and write to it in place"
            self._losses.append(Loss(hold(node.value), reason, remedy, page="shared-memory"))
        records = {node: record for node, record in self._records.items() if not _is_held(node)}
        names = {id(node.value): record.name for node, record in records.items()}
        saved = SavedState(list(records.values()), random, bars=read_bars(scan), row_views=self._row_views())
        return Captured(saved, self._losses, names, self._by_attributes)

    def _is_covered(self, node: Node) -> bool:
        """Whether it is an unchanged part of a model, which the model's own record says all about. Most nodes are."""
        if node.owner is None or node.is_given or isinstance(node.handler, StatefulHandler):
            return False
        known = self._tracker.known(node)
        if known is None or known.depth or known.kind is not node.kind or known.cls is not type(node.value):
            return False
        if self._tracker.changed[known.name]:
            return False
        return node.kind is Kind.OBJECT or (node.kind is Kind.PART and not node.slots)

    def _row_views(self) -> Tree:
        try:
            return freeze(find_row_views(self._scan.members))
        except Unstorable as error:
            table = next(node for node in self._scan.nodes if node.kind is Kind.TABLE and node in self._records)
            self._losses.append(Loss.of(table.value, error))
            return None

    def _keep(self, array: LiveArray) -> Array:
        if self._node.handler is not None and self._node.handler.role is Role.WEIGHTS:
            return as_seen(array)  # other tools read a model's file, and know no windows
        return array

    def _reference(self, value: Any) -> Any | None:
        node = self._scan.node(value)
        if node is None:
            return None
        if is_a(value, type) and (self._tracker.known(node) is None or self._tracker.catalog.can_look_up(value)):
            return None  # a class is found more reliably by its qualified name than by a path
        is_wrapper = value is node.wrapper
        if is_wrapper and not self._tracker.knows_wrapper(value):
            reason = f"{node.path} was wrapped in a {type(value).__name__} inside the loops"
            self._losses.append(Loss(hold(value), reason, "Wrap it before the loops", page="made-in-loops"))
        name = self._name(node) + WRAPPED * is_wrapper
        self._referred[name] = value
        return {"ref": name}

    def _name(self, node: Node) -> str:
        """A new node gets a name, and a record, when something first refers to it."""
        if (name := self._tracker.name(node, self._scan)) is not None:
            return name
        if node not in self._names:
            name = node.path + NEW
            while name in self._taken:
                name += "'"
            self._names[node] = name
            self._taken.add(name)
            self._waiting.append(node)
        self._referrers[node].append(self._node)
        return self._names[node]

    def _add_or_lose(self, node: Node) -> None:
        try:
            self._add(node)
        except Exception as error:
            self._fail(node, error)

    def _fail(self, node: Node, error: Exception, place: Key | None = None) -> None:
        """Whatever has gone wrong in recording a value, it is a loss, unless `state=` has named it in error."""
        if isinstance(error, ResumeError | Warning) or self._is_misuse(node):
            raise error
        if not isinstance(error, Unstorable):
            path = slots.join(node.path, place) if place else node.path
            error = Unstorable(f"recording {path} raised {text_of(error):.200}")
        self._lose(node, error, place)

    def _is_misuse(self, node: Node) -> bool:
        return node.is_given and not self._tracker.has_checked_given

    def _add(self, node: Node) -> None:
        if id(node.value) in self._skip:
            self._add_left_out(node)
            return
        self._node, known = node, self._tracker.known(node)
        if self._is_in_flight(node, known):
            return
        if known is not None and in_flight.is_future(node.value):
            return  # a rerun submits it again, and its own must be left to finish
        self._add_record(self._head(node, known), node, known)

    def _add_record(self, head: _Head, node: Node, known: Known | None) -> None:
        changed = self._tracker.changed[head.name] if head.old else {None}
        is_named_whole = node.is_given and node.kind not in (Kind.OBJECT, Kind.PART)
        is_whole = None in changed or is_named_whole
        record = self._provable_record(head, node, known, is_whole)
        if changed or is_whole or self._scan.is_full:
            self._add_slots(record, node, known, set(node.slots) if is_whole else changed)
        if changed or is_whole:
            before = known.places if known is not None and head.old else None
            note_places(record, node, before or {}, changed, is_whole, self._encoder)
        if not head.old and self._scan.is_full and (first := self._tracker.replaced_by(head.path)):
            record.was = first.form
        if record != _blank(head, node):
            self._records[node] = record

    def _head(self, node: Node, known: Known | None) -> _Head:
        name = self._names.get(node) or self._tracker.name(node, self._scan) or HELD
        if known is None or known.depth:
            return _Head(name, node.path, node.type_name, old=False)
        # An object keeps its first path while that leads to it, whichever function the save falls in.
        path = name if name in node.aliases else node.path
        return _Head(name, path, known.cls.__qualname__, old=True)

    def _provable_record(self, head: _Head, node: Node, known: Known | None, is_whole: bool) -> Record:
        """The record without its places. Raises `Unstorable` if a resume could not bring the value back from it."""
        try:
            self._require_storable(node, known)
            record = self._record(head, node, known, is_whole)
            self._add_making(record, node, known)
            if self._scan.is_full:
                self._tracker.proofs.require(record, node, self._tracker.catalog, self._referred)
        except Unstorable as error:
            if self._is_misuse(node):
                raise Unstorable(f"state[{node.path!r}] cannot be saved: {error.reason}", page=error.page) from error
            raise
        return record

    def _add_left_out(self, node: Node) -> None:
        """A source is restored by its own load. This records the attributes that its load does not mention."""
        known, handler = self._tracker.known(node), node.handler
        if known is None or type(handler) is not StatefulHandler:
            return
        changed = node.slots.keys() if known.depth else self._tracker.changed[known.name]
        record = Record(known.name, node.path, node.type_name, old=not known.depth)
        self._node = node
        self._add_slots(record, node, known, {key for key in changed if key and not handler.may_load(key[1])})
        record.slots = [(place, tree) for place, tree in record.slots if not handler.may_load(place[1])]
        if record.slots:
            self._records[node] = record

    def _is_in_flight(self, node: Node, known: Known | None) -> bool:
        """Notes the loss of a thing that is busy with work that a rerun would not start again."""
        is_new_thread = node.kind is Kind.OPAQUE and known is None
        doing = in_flight.activity(node.value) if is_new_thread or node.kind in (Kind.HARMLESS, Kind.SLOTS) else None
        if doing is None or (known is None and in_flight.is_semaphore(node.value)):
            return False
        if known is not None and (doing == known.activity or in_flight.is_future(node.value)):
            return False
        remedy = "Let it finish within the step"
        self._losses.append(Loss(hold(node.value), f"{node.described} {doing}", remedy, None, "in-flight", True))
        self._incomplete.append(node)
        return True

    def _require_storable(self, node: Node, known: Known | None) -> None:
        if known is not None and known.kind is Kind.OBJECT and node.kind is not Kind.OBJECT:
            reason = f"{node.described} that was closed inside the loops"
            raise Unstorable(reason, "Close it after them", page="made-in-loops")
        if node.kind is Kind.OPAQUE:
            raise Unstorable(f"{node.described}, {node.reason}")
        if node.kind is Kind.SEALED and not self._is_unchanged(node, known):
            reason = node.reason or "whose state is in C and cannot be brought back"
            raise Unstorable(f"{node.described}, {reason}")

    def _record(self, head: _Head, node: Node, known: Known | None, is_whole: bool) -> Record:
        """A record of the right kind, with what the node holds outside its places."""
        if node.kind is Kind.OBJECT:
            return self._object_record(head, node, known)
        if node.kind is Kind.PART and not head.old:
            return self._part_record(head, node)
        if node.kind is Kind.CODE and not head.old:
            return self._code_record(head, node)
        is_unread = node.is_deferred and head.old
        if node.kind is not Kind.SEALED and node.kind in digests.HASHED and is_whole and not is_unread:
            return self._whole_record(head, node, known)
        return _blank(head, node)

    def _add_making(self, record: Record, node: Node, known: Known | None) -> None:
        """Records how to make a new value, or the class that the loops have given an old one."""
        is_instance = node.kind in (Kind.SLOTS, Kind.OBJECT)
        if not record.old and (is_instance or node.kind is Kind.HARMLESS):
            with self._unless_made_again(node):
                self._add_recipe(record, node)
        elif is_instance and known is not None and type(node.value) is not known.cls:
            record.cls = self._encoder.content(type(node.value), f"the class of {node.path}")

    def _code_record(self, head: _Head, node: Node) -> Record:
        with self._unless_made_again(node):
            return WholeRecord(*head, whole=self._encoder.content(node.value, node.path))
        return Record(*head)

    def _unless_made_again(self, node: Node) -> AbstractContextManager[None]:
        """A value from above an open inner loop need not be storable, since the replay makes it again."""
        is_replayed = self._tracker.name(node, self._scan) is not None
        return suppress(Unstorable) if is_replayed else nullcontext()

    def _is_unchanged(self, node: Node, known: Known | None) -> bool:
        if known is None or not known.digest:
            return False
        if not self._scan.is_full:
            return True
        if known.depth == 0:
            return None not in self._tracker.changed[known.name]
        return self._tracker.digest(node, self._scan) == known.digest

    def _object_record(self, head: _Head, node: Node, known: Known | None) -> Record:
        state = self._state_of(node)
        if state is None:
            return Record(*head)
        record = ObjectRecord(*head, state=state)
        if head.old and known is not None and self._scan.is_full:
            record.aliases = node.aliases
            if known.layout != digests.layout(node):
                record.was = known.layout or ""
        return record

    def _state_of(self, node: Node) -> Tree:
        """What its handler gives. None if that is nothing, or if its attributes can stand in for it."""
        handler = node.handler
        if handler is None or node.owner is not None:
            return None
        state = self._ask_state(node, handler)
        try:
            return self._state_encoder.encode(state) if state else None
        except Unstorable as error:
            if handler.is_complete and handler.role is Role.PLAIN:
                self._by_attributes.add(id(node.value))
                return None
            raise Unstorable(f"in the state of {node.path}, {error.reason}", error.remedy, page=error.page) from error

    def _ask_state(self, node: Node, handler: Handler) -> dict[str, Any]:
        try:
            return handler.state()
        except Unstorable:
            raise
        except Exception as error:
            if self._is_misuse(node):
                error.add_note(f"While reading the state of {node.path}. To leave it out, pass ignore=[{node.path!r}].")
                raise
            raise Unstorable(f"{node.described}, and reading its state raised {text_of(error):.200}") from error

    def _part_record(self, head: _Head, node: Node) -> Record:
        """An attribute array is needed before its owner's state loads. Other parts come with that."""
        assert node.owner is not None
        owner, key = node.owner
        if node.array is not None and id(node.value) in self._attributes:
            return self._array_record(head, node)
        return PartRecord(*head, part=({"ref": self._name(owner)}, key, True))

    @cached_property
    def _attributes(self) -> set[int]:
        holders = (node for node in self._scan.nodes if node.handler is not None and node.handler.is_complete)
        return {id(value) for node in holders for value in node.slots.values()}

    def _whole_record(self, head: _Head, node: Node, known: Known | None) -> Record:
        value, encoder = node.value, self._encoder
        if node.array is not None:
            record = self._array_record(head, node)
            if known is not None and head.old and known.kind is Kind.ARRAY and known.layout != digests.layout(node):
                record.was = known.layout
            return record
        if node.kind is Kind.REDUCED:
            return WholeRecord(*head, whole=encoder.reduced(node.content, node.path))
        if node.kind is Kind.TABLE:
            return self._table_record(head, node)
        # An old container is filled in place, so what it takes to make one is not needed.
        is_filled = head.old and type(value) not in reading.CONTAINERS and not is_a(value, tuple)
        whole = encoder.content(plain_copy(value) if is_filled else value, node.path)
        layout = encoder.encode(sets.read_layout(value)) if is_a(value, set) else None
        return WholeRecord(*head, whole=whole, layout=layout)

    def _table_record(self, head: _Head, node: Node) -> Record:
        record = TableRecord(*head, table=node.content.encode(self._encoder))
        if not head.old:
            empty = () if type(node.value) is tuple else node.value
            record.shell = self._encoder.shell(empty, node.path)
        return record

    def _array_record(self, head: _Head, node: Node) -> Record:
        array = node.array
        assert array is not None
        record: Record
        if node in self._views:
            base, offset = self._views[node]
            record = ViewRecord(*head, view=({"ref": self._name(base)}, offset, array.strides(), description(array)))
        elif self._tracker.name(node, self._scan) is None and place_of(array) is not None:
            raise made_in_the_loops(node)  # a copy would not write to its file
        else:
            record = WholeRecord(*head, whole=self._encoder.content(node.value, node.path))
        if not head.old and array.subclass is not None:
            record.cls = self._encoder.content(array.subclass, f"the class of {node.path}")
        return record

    def _add_recipe(self, record: Record, node: Node) -> None:
        """Records how to make a new value: empty, from its own data, or as a copy of an older one."""
        value, handler, encoder = node.value, node.handler, self._encoder
        if type(value) is types.FunctionType and node.kind is Kind.SLOTS:
            record.shell = self._functions.describe(node, encoder)
        elif node.kind is Kind.SLOTS or (handler is not None and handler.is_complete):
            record.shell = encoder.shell(value, node.path)
        elif handler is not None and (blank := handler.blank()) is not None:
            record.shell = encoder.reduced(blank, node.path)
        elif node.kind is Kind.HARMLESS:
            with suppress(Unstorable):  # a lock or a logger can be rebuilt; for others, the place is left as it is
                is_named = type(value) is types.FunctionType and inspect.isgeneratorfunction(value)  # as tqdm's is
                record.shell = encoder.content(value, node.path) if is_named or ask(Adapter.reduce, value) else None
            # It is a loss after all if it leads to a function or a file, or if it is data that the loops have replaced.
            if record.shell is None and (node.links or is_data(value)):
                raise made_in_the_loops(node)
        elif ask(Adapter.reduce, value) is not None:
            record.shell = self._state_encoder.content(value, node.path)
        else:
            record.like = self._older_twin(node)

    def _older_twin(self, node: Node) -> str:
        layout = digests.layout(node)
        for other in self._tracker.from_set_up() if layout is not None else ():
            if other.cls is type(node.value) and other.layout == layout:
                return other.name
        raise made_in_the_loops(node)

    def _add_slots(self, record: Record, node: Node, known: Known | None, wanted: Collection[Key | None]) -> None:
        loader = self._exposure.exposed_to(node) if self._scan.is_full and record.old else None
        # An adapter's own load is known to keep such values in their places.
        is_plain = type(loader) is StatefulHandler
        for key, value in node.slots.items():
            if self._is_a_start(node, key, value):
                wanted = {*wanted, key}
            keeps_state = is_plain and key not in wanted and not self._exposure.holds_handle(value)
            if key not in wanted and not (loader and self._exposure.needs_its_place(value, keeps_state)):
                continue
            if known is not None and known.depth and self._tracker.is_handed_down(known, key, value):
                continue
            path = slots.join(node.path, key)
            try:
                tree = self._clock_reading(node, key, value) or self._encoder.encode(value, path)
                record.slots.append((encode_place(node, key, self._encoder), tree))
            except Exception as error:
                self._fail(node, error, key)

    def _is_a_start(self, node: Node, key: Key, value: Any) -> bool:
        """As `began` in `time() - began`. It has not changed, but the rerun's own would make that start again at 0."""
        if type(value) not in _READINGS or node.handler is not None or key[0] == "item":
            return False
        return self._stopwatches.is_a_start(str(key[1])) and self._clock_reading(node, key, value) is not None

    def _clock_reading(self, node: Node, key: Key, value: Any) -> Tree:
        if type(value) not in _READINGS:
            return None
        holder = node.place[1] if node.place else ""
        clock = self._stopwatches.clock_of(f"{holder}[]" if key[0] == "item" else str(key[1]), value)
        return clock and {"clock": self._encoder.encode([clock, value, read_clock(clock)])}

    @cached_property
    def _stopwatches(self) -> Stopwatches:
        return Stopwatches(code for code, _ in self._scan.reach.code)

    def _lose(self, node: Node, error: Unstorable, place: Key | None = None) -> None:
        holder = node.value.name if node.kind is Kind.SCOPE else node.value  # a scope would keep its frame alive
        self._losses.append(Loss.of(holder, error, place))
        self._incomplete.append(node)

    def _mark_self_loading(self) -> set[Node]:
        """Marks what belongs to a `load_state_dict`, and returns it. It need not be whole, as it is only compared."""
        loaded = {
            node: record
            for node, record in self._records.items()
            if isinstance(record, ObjectRecord) and type(node.handler) is StatefulHandler
        }
        found = SelfLoading(self._scan, set(loaded), set(self._incomplete) - loaded.keys(), self._tracker)
        if not found.owners:
            return set()
        changed = {node for node, record in self._records.items() if self._has_changed(node, record)}
        for node in self._scan.nodes:
            if node in found.private or node in found.owners:
                self._add_structure(node, found)
        for turn, owner in enumerate(found.owners):
            loaded[owner].turn = turn
            for key in found.forgotten_places(owner, changed) if self._tracker.is_old(owner.value) else ():
                self._losses.append(forgotten(owner, key))
        return found.inside

    def _has_changed(self, node: Node, record: Record) -> bool:
        is_positioned = node.handler is not None and node.handler.role > Role.PLAIN and isinstance(record, ObjectRecord)
        return is_positioned or not record.old or bool(self._tracker.changed.get(record.name))

    def _add_structure(self, node: Node, found: SelfLoading) -> None:
        """Records all places that lead to other nodes. By those a resume finds what the load has made anew."""
        name = self._names.get(node) or self._tracker.name(node, self._scan)
        if name is None or id(node.value) in self._skip:
            return
        record = self._records.get(node) or Record(name, node.path, node.type_name, self._tracker.is_old(node.value))
        self._node = node
        recorded = [place for place, _ in record.slots]
        for key, value in node.slots.items():
            if self._leads_to_named(value) and (place := encode_place(node, key, self._encoder)) not in recorded:
                with suppress(Unstorable):  # as a tuple may be, which is then lost with a warning or has not changed
                    record.slots.append((place, self._encoder.encode(value)))
        if node in found.inside:
            record.shared = [encode_place(node, key, self._encoder) for key in found.shared_places(node)]
            record.position = position_of(node.value)
        if record.slots or record.position is not None:
            self._records[node] = record

    def _leads_to_named(self, value: Any) -> bool:
        children = list(self._scan.children([value]))
        return bool(children) and all(node in self._names or self._tracker.name(node, self._scan) for node in children)

    def _lose_harmless_attributes(self) -> None:
        """Harmless or not, a value that cannot be made again is missed by a new object that has it as an attribute."""
        unrecorded = [node for node in self._names if node.kind is Kind.HARMLESS and node not in self._records]
        for node in unrecorded:
            holders = (holder for holder in self._referrers[node] if not isinstance(holder.value, reading.CONTAINERS))
            if any(holder in self._names or live.is_live(holder.value) for holder in holders):
                self._lose(node, made_in_the_loops(node))

    def _drop_incomplete(self, kept: set[Node]) -> None:
        """Drops new objects that could not be saved whole, so that a restore does not replace working ones by them."""
        dropped = set()
        for node in self._incomplete:
            if node in dropped or node in kept or node not in self._names:
                continue
            dropped.add(node)
            if not is_a(node.value, reading.CONTAINERS) or node not in self._records:
                record = self._records.pop(node, None)
                if record is not None and isinstance(node.handler, StatefulHandler):
                    self._losses.append(Loss.of(node.value, made_in_the_loops(node)))
            self._incomplete += self._referrers[node]


def _blank(head: _Head, node: Node) -> Record:
    return ScopeRecord(*head) if node.kind is Kind.SCOPE else Record(*head)


def _refuse_conditions(value: Any) -> None:
    """Refuses a `Condition` in a `state_dict`: stored as a tree, a queue's conditions would no longer share a lock."""
    if type(value) is threading.Condition:
        raise Unstorable("a queue or a condition cannot be stored")


def _is_held(node: Node) -> bool:
    return node.kind is Kind.SCOPE and node.value.name == HELD


def plain_copy(container: Any) -> Any:
    if is_a(container, dict):
        return dict(slots.pairs(container))
    return set(slots.items(container)) if is_a(container, frozenset) else slots.items(container)
