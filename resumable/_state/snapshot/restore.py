"""Puts a saved state back into the live program."""

from __future__ import annotations

import copy
import re
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from resumable._arrays import Array
from resumable._cpython.looking import defines, is_a
from resumable._errors import MALFORMED, ResumeError
from resumable._plugins import adapter_named, array_of, ask, live_array
from resumable._protocols import Adapter, Handler, Role
from resumable._records import (
    ObjectRecord,
    PartRecord,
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
from resumable._state.base import slots
from resumable._state.base.ignoring import Ignored
from resumable._state.base.nodes import Kind, Node
from resumable._state.base.scopes import Scope
from resumable._state.changes.tracker import Tracker
from resumable._state.codec import sets
from resumable._state.codec.catalog import Catalog
from resumable._state.codec.tree import Decoder, is_plain, listed
from resumable._state.scan.graph import Scan
from resumable._state.scan.members import member_number
from resumable._state.snapshot.bars import move_bars
from resumable._state.snapshot.capture import WRAPPED, random_state
from resumable._state.snapshot.fit import check_object, check_scope, counterpart
from resumable._state.snapshot.functions import make_function
from resumable._state.snapshot.own_loads import OwnLoads, comes_back_by_attributes
from resumable._state.snapshot.row_views import RowViews
from resumable._state.snapshot.unpacking import Unpacker

_REFILLABLE = (list, dict, set, deque, bytearray)
#: A thing is filled as soon as it is made, so that it can be hashed as a key. Past this depth it waits its turn.
_EAGER_DEPTH = 24
_WORD = re.compile(r"[^\W\d]\w*")
_MADE_IN_LOOPS = re.compile(r"(<new>|<\d+>|<member -\d+>)'*$")


class _Absent(Exception):
    """A thing that was lost at the save, or does not exist yet. The place that held it keeps what it has."""


def set_random_state(tree: Tree) -> None:
    for name, state in Decoder().decode(tree).items():
        if (adapter := adapter_named(name)) is not None:
            adapter.set_random_state(state)


@contextmanager
def preserving_generators() -> Iterator[None]:
    """Undo what the block draws from any framework's global generators."""
    before = random_state()
    try:
        yield
    finally:
        set_random_state(before)


def load_object(handler: Handler, tree: Tree, catalog: Catalog | None = None) -> None:
    borrow = handler.borrows or (handler.borrows_if_plain and is_plain(tree))
    with Decoder(catalog or Catalog(), borrow=borrow, for_object=True).disarmed() as decoder:
        handler.load(decoder.decode(tree))


class Restore:
    """Restores one saved state, given a scan of the program as it is now."""

    def __init__(
        self,
        tracker: Tracker,
        scan: Scan,
        saved: SavedState,
        ignore: Ignored | None = None,
        named: Collection[str] | None = None,
    ) -> None:
        """`named` is given for a past: the variables and attributes that the replayed code names."""
        ignore = ignore or Ignored()
        self._tracker, self._scan, self._ignore, self._named = tracker, scan, ignore, named
        self.records = {record.name: record for record in saved.nodes if not ignore.matches(record.path)}
        self._random, self._bars, self._row_views = saved.random, saved.bars, saved.row_views
        self._scope_nodes = {node.value.name: node for node in scan.nodes if node.kind is Kind.SCOPE}
        self._scopes = scan.scopes()
        # Weakly: a cycle would keep the replaced tensors alive.
        resolve = weakref.WeakMethod(self._resolve)
        self._decoder = Decoder(tracker.catalog, resolve=lambda name: resolve()(name))  # type: ignore[misc]
        self._decoder.made = tracker.made
        self._values: dict[str, Any] = {}
        self._members: dict[int, Any] | None = None
        self._made: set[str] = set()
        self._handlers: dict[str, Handler] = {}
        self._filled: set[str] = set()
        self._incomplete: set[str] = set()  # the records that refer to something that was absent
        self._unfilled: deque[str] = deque()
        self._depth = 0
        #: The identities of the iterators that open loops draw from. No other can take the place of one.
        self.feeding: Collection[int] = ()
        #: Before format 3 a checkpoint counted on that, and did not mark an object that holds an outside handle.
        self.calls_every_load = False
        self._is_loaded = self._are_hooks_due = False

    def restructure(self) -> None:
        """Make what the loops made, and put everything in its place. No object is given its state yet."""
        with self._decoder.disarmed():
            for name, record in self.records.items():
                try:
                    self._visit(name)
                except MALFORMED as error:
                    raise ResumeError(
                        f"cannot restore {record.path or 'the variables'}: {error!r:.300}", page="program-changed"
                    ) from error

    def apply(self) -> list[Handler]:
        """Restore everything. The handlers returned are yet to `settle`."""
        self.restructure()
        self._write()
        own_loads = OwnLoads(self, self._tracker)
        if own_loads.call_those_of_owners():
            self._write_again()
        if own_loads.call_those_still_needed():
            self._write_again()
        self._write_hooks()
        self._load_by_handlers(Role.LOG, Role.LOG)
        self._restore_generators()
        move_bars(self._scan, self._bars)
        return [handler for _, handler in self.objects()]

    def _write(self) -> None:
        """Writes all that needs none of the program's own code, but the logs."""
        self._load_by_handlers(Role.WEIGHTS, Role.DATA)
        self._is_loaded = True
        self._filled = {name for name in self._filled - self._incomplete if self._is_bulky(name)}
        self.restructure()
        self._restore_generators()

    def _write_again(self) -> None:
        """A `load_state_dict` may have done anything: cleared gradients, drawn numbers, or put copies in place."""
        self._filled = set()
        for record in self.records.values():
            if isinstance(record, PartRecord):  # it may be another object now
                self._values.pop(record.name, None)
        self.restructure()
        self._write()

    def _write_hooks(self) -> None:
        """What a load may call is set only after all loads, so that a file cannot choose what they run."""
        self._are_hooks_due = True
        self._filled -= self._incomplete
        self.restructure()

    def _restore_generators(self) -> None:
        """These come last, since loading and copying may draw numbers."""
        self._load_by_handlers(Role.GENERATOR, Role.GENERATOR)
        if self._random is not None:
            set_random_state(self._random)

    def _load_by_handlers(self, first: Role, last: Role) -> None:
        for record, handler in self.objects():
            if first <= handler.role <= last and not comes_back_by_attributes(handler):
                self.load(record, handler)

    def rename(self, name: str, value: Any) -> None:
        self._values[name] = value
        self._handlers.pop(name, None)

    def is_needed(self, record: Record) -> bool:
        """Whether the code that follows may use the thing."""
        words = _WORD.findall(record.path)
        return self._named is None or not words or words[-1] in self._named

    def is_load_asked_for(self, handler: Handler) -> bool:
        return self.calls_every_load or self._is_named(handler)

    def _is_named(self, handler: Handler) -> bool:
        """Whether `state=` names the object, which asks for its load as a resume arrives."""
        node = self._scan.node(handler.target)
        return self._named is None and node is not None and node.is_given

    def _is_bulky(self, name: str) -> bool:
        return isinstance(self.records[name], WholeRecord | TableRecord)

    def load(self, record: ObjectRecord, handler: Handler) -> None:
        handler.is_loaded_alone = self._is_named(handler)
        if not record.old and not handler.is_complete:
            check_object(record.path, handler, record.state, self._tracker.catalog)
        load_object(handler, record.state, self._tracker.catalog)

    def objects(self) -> list[tuple[ObjectRecord, Handler]]:
        found = []
        for name, record in self.records.items():
            if isinstance(record, ObjectRecord) and record.shared is None:
                value = self.find(name)
                if value is not None and (handler := self.handler(name, value)) is not None:
                    found.append((record, handler))
        return sorted(found, key=lambda entry: entry[1].role)

    def handler(self, name: str, value: Any) -> Handler | None:
        if name not in self._handlers:
            if (handler := self._find_handler(value)) is None:
                return None
            self._handlers[name] = handler
        return self._handlers[name]

    def _find_handler(self, value: Any) -> Handler | None:
        if (node := self._scan.node(value)) is not None:
            return node.handler
        return None if type(value) in _REFILLABLE else ask(Adapter.handler, value)

    # Getting hold of things

    def fetch(self, name: str) -> Any:
        """Restores and returns one named value, with all that the loops made under it."""
        with self._decoder.disarmed():
            self._visit(name)
            return self._resolve(name)

    def _visit(self, name: str) -> None:
        record = self.records.get(name)
        if record is not None and (isinstance(record, ScopeRecord) or self.find(name) is not None):
            self._unfilled.append(name)
        while self._unfilled:
            self._fill(self._unfilled.popleft())

    def find(self, name: str) -> Any:
        try:
            return self._resolve(name)
        except _Absent:
            return None

    def _resolve(self, name: str) -> Any:
        if name.endswith(WRAPPED):
            name = name.removesuffix(WRAPPED)
            known = self._tracker.find(name)
            if known is not None and known.wrapper() is not None:
                return known.wrapper()
        if name not in self._values:
            self._get_hold_of(name)
        # What an adapter makes a value from must be whole by then, or an iterator's index is cut to its list's length.
        if self._decoder.is_in_foreign and name in self.records and is_a(self._values[name], _REFILLABLE):
            self._fill(name)
        if self._values[name] is None:
            raise _Absent(name)
        return self._values[name]

    def _get_hold_of(self, name: str) -> None:
        record = self.records.get(name) or Record(name, name, "", old=True)
        self._values[name] = None  # so that a record that needs itself to be made counts as absent
        try:
            self._values[name] = self._obtain(record)
        except _Absent:
            del self._values[name]  # what it is made from may come later
            raise
        if record.old or self._values[name] is None:
            return
        if self._depth < _EAGER_DEPTH:
            self._fill(name)
        else:
            self._unfilled.append(name)

    def _counterpart(self, record: Record) -> Any:
        number = member_number(record.name)
        value = counterpart(self._tracker, record) if number is None else self._all_members().get(number)
        if value is None and not record.type and self._is_missing(record.name):
            raise ResumeError(
                f"the checkpoint refers to {record.name}, which the program no longer sets up. "
                "Undo the change to the program or its data, or use a new directory.",
                page="program-changed",
            )
        return value if record.old or type(value).__qualname__ == record.type else None

    def _obtain(self, record: Record) -> Any:
        """The program's own counterpart if it can take the record, and else a new one."""
        value = self._counterpart(record)
        if record.shared is not None:  # only its owner's load may fill it or make it
            return value
        if isinstance(record, ViewRecord):
            return self._view(record)
        if isinstance(record, PartRecord):
            return self._part(record)
        if value is not None and self._takes(value, record):
            return value
        self._made.add(record.name)
        made = self._make(record)
        if record.old and value is not None and is_a(made, Iterator):
            self._tracker.hand_name_on(value, made)  # a replay may open a loop over it before the next restore
        return made

    def _make(self, record: Record) -> Any:
        if isinstance(record, WholeRecord):
            return self._decoder.decode(record.whole) if _set_items(record) is None else set()
        if record.like is not None:
            like = self._resolve(record.like)
            return like if live_array(like) or ask(Adapter.is_gone, like) else copy.deepcopy(like)
        if isinstance(record.shell, dict) and "function" in record.shell:
            return make_function(record.shell["function"], self._scan, self._tracker.catalog, self._decoder)
        value = self._decoder.decode(record.shell)
        if is_a(value, tuple) and isinstance(record, TableRecord):
            return tuple.__new__(type(value), self._unpacker().fill(record.table))
        return value

    def _is_missing(self, name: str) -> bool:
        """Whether set-up code should have made it. What the loops made, and the save lost, was warned of."""
        is_from_set_up = not _MADE_IN_LOOPS.search(name) and not self._ignore.matches(name)
        return is_from_set_up and self._random is not None and self._tracker.find(name) is None

    def _takes(self, value: Any, record: Record) -> bool:
        """Whether `value` can stand for the record. An array or an adapter's value is filled here."""
        whole = whole_of(record)
        if isinstance(whole, Array):
            array = live_array(value)
            return array is not None and (array.fill(whole) or (record.old and not array.mutable and array.fits(whole)))
        if isinstance(whole, dict) and "foreign" in whole:
            name, data = whole["foreign"]
            adapter = adapter_named(name)
            is_filled = adapter is not None and adapter.refill(value, self._decoder.foreign_data(data))
            return is_filled or id(value) in self.feeding  # the check finds out if a replay has not brought it here
        return record.old or is_a(value, _REFILLABLE) or not isinstance(record, WholeRecord | TableRecord)

    def _view(self, record: ViewRecord) -> Any:
        base, offset, strides, (kind, dtype, shape, meta) = record.view
        adapter, memory = adapter_named(kind), array_of(self._decoder.decode(base)).memory()
        return adapter and adapter.make_view(memory, offset, strides, Array(kind, dtype, tuple(shape), meta))

    def _part(self, record: PartRecord) -> Any:
        if not self._is_loaded:
            raise _Absent(record.name)
        owner, key, is_itself = record.part
        handler = self.handler(owner["ref"].removesuffix(WRAPPED), self._decoder.decode(owner))
        part = handler.parts().get(key) if handler else None
        return part if is_itself or part is None else array_of(part).view()

    def _all_members(self) -> dict[int, Any]:
        if self._members is None:
            self._members = self._tracker.old_members()
            views = RowViews(Decoder().decode(self._row_views), self._members)
            for record in self.records.values():
                if isinstance(record, TableRecord):
                    self._unpacker().make_members(record.table, views)
        return self._members

    def _unpacker(self) -> Unpacker:
        return Unpacker(self._decoder, self._all_members(), self._decode_each)

    def _decode_each(self, tree: Tree) -> list[Any]:
        """Decodes a list, with None in place of each item that is absent."""
        if type(tree) is not list:
            return listed(self._decoder.decode(tree))
        found = []
        for item in tree:
            try:
                found.append(self._decoder.decode(item))
            except _Absent:
                found.append(None)
                self._incomplete.update(self._filled)
        return found

    # Filling them

    def _fill(self, name: str) -> None:
        if name in self._filled:
            return
        self._filled.add(name)
        record = self.records[name]
        self._depth += 1
        try:
            if not isinstance(record, ScopeRecord):
                self._fill_value(self._values[name], record)
            elif self._is_loaded:
                check_scope(self._scopes.get(name), record, self._ignore)
                if name in self._scopes:
                    self._fill_slots(self._scopes[name], record, None)
                    for _, variable in record.gone:
                        self._scopes[name].namespace.pop(variable, None)
        except _Absent:
            self._incomplete.add(name)
        finally:
            self._depth -= 1

    def _fill_value(self, value: Any, record: Record) -> None:
        handler = self.handler(record.name, value)
        if handler is not None and not handler.is_complete and not self._is_loaded:
            return
        if record.shared is not None:
            shared = [slot for slot in record.slots if slot[0] in record.shared]
            self._fill_slots(value, replace(record, slots=shared), handler)
            return
        if record.cls is not None:
            self._set_class(value, record.cls)
        self._fill_content(value, record)
        self._remove_places(value, record, handler)
        self._fill_slots(value, record, handler)
        if is_a(value, dict) and (order := record.order or record.keys):
            slots.reorder(value, [key for how, key in self._keys(order) if how == "item"])
        if record.old and (self._is_bulky(record.name) or record.keys is not None):
            self._note_change(record, None)

    def _set_class(self, value: Any, tree: Tree) -> None:
        cls = self._decoder.decode(tree)
        if defines(cls, "__del__"):
            raise ValueError(f"a checkpoint may not make a {cls.__name__}")
        vars(object)["__class__"].__set__(value, cls)

    def _fill_content(self, value: Any, record: Record) -> None:
        if isinstance(record, TableRecord):
            self._fill_table(value, record)
        elif isinstance(record, WholeRecord):
            self._fill_whole(value, record)

    def _fill_table(self, value: Any, record: TableRecord) -> None:
        content = self._unpacker().fill(record.table)
        if is_a(value, dict):
            slots.replace_pairs(value, content)
        elif not is_a(value, tuple):
            slots.replace_content(value, content)

    def _fill_whole(self, value: Any, record: WholeRecord) -> None:
        is_just_made = record.name in self._made and not self._is_loaded
        if is_a(value, set) and (items := _set_items(record)) is not None:
            sets.fill(value, self._decode_each(items), *self._decoder.decode(record.layout))
        elif isinstance(record.whole, Array):
            if self._is_loaded:  # again, in case a `load_state_dict` wrote to it
                array_of(value).fill(record.whole)
        elif is_a(value, _REFILLABLE) and not is_just_made:
            slots.replace_content(value, self._decoder.decode(record.whole))

    def _keys(self, places: list[Place]) -> Iterator[slots.Key]:
        for how, key in places:
            try:
                yield how, self._decode_key(key)
            except _Absent:
                continue

    def _decode_key(self, tree: Tree) -> Any:
        self._depth -= 2  # a key must be filled before it is hashed, so it may go a little deeper
        try:
            return self._decoder.decode(tree)
        finally:
            self._depth += 2

    def _remove_places(self, value: Any, record: Record, handler: Handler | None) -> None:
        if record.length is not None:
            if record.length > slots.length(value) + len(record.slots) + 1000:
                raise ResumeError(f"the checkpoint gives {record.path} more items than it holds", page="damaged")
            slots.resize(value, record.length)
        gone = list(self._keys(record.gone))
        if record.keys is not None:
            kept = set(self._keys(record.keys))
            gone += [key for key in _keys_of(value, handler) if key not in kept and not self._is_ignored(record, key)]
        for key in gone:
            _drop_place(value, handler, key)
            self._note_change(record, key)

    def _is_ignored(self, record: Record, key: slots.Key) -> bool:
        is_plain = bool(self._ignore) and type(key[1]) in slots.SCALARS
        return is_plain and self._ignore.matches(slots.join(record.path, key))

    def _note_change(self, record: Record, key: slots.Key | None) -> None:
        """Marks a place as changed, so that the next save holds it even if it equals what set-up code gave it."""
        known = self._tracker.find(record.name) if record.old else None
        if known is not None and (key is None or slots.is_plain_key(key[1])):
            self._tracker.changed.setdefault(known.name, set()).add(key)

    def _fill_slots(self, value: Any, record: Record, handler: Handler | None) -> None:
        node = self._scope_nodes[record.name] if isinstance(record, ScopeRecord) else self._scan.node(value)
        # Plain values first: what refers back to this object may need them, to hash it.
        ordered = record.slots if handler or is_a(value, dict) else sorted(record.slots, key=_is_composite)
        for (how, encoded), tree in ordered:
            try:
                key = (how, self._decode_key(encoded))
                if self._is_ignored(record, key):
                    continue
                if handler is not None and not self._are_hooks_due and handler.runs(key[1]):
                    raise _Absent(record.name)
                item = self._decoder.decode(tree)
            except _Absent:
                self._incomplete.add(record.name)
                continue
            self._note_change(record, key)
            if not self._holds_already(node, key, item):
                write_place(value, handler, key, item)

    def _holds_already(self, holder: Node | None, key: slots.Key, item: Any) -> bool:
        """Whether the place has that object, perhaps in a wrapper that it lacked at the save: `model = DDP(model)`."""
        if holder is None or type(key[1]) not in slots.SCALARS:
            return False
        held = self._scan.node(holder.slots.get(key))
        return held is not None and held.wrapper is not None and held is self._scan.node(item)


def _keys_of(value: Any, handler: Handler | None) -> list[slots.Key]:
    if handler is not None:
        return [("attr", name) for name in handler.attributes()]
    return list(slots.read_by_key(value))


def _drop_place(holder: Any, handler: Handler | None, key: slots.Key) -> None:
    if handler is not None:
        handler.drop_attribute(key[1])
        return
    slots.drop(holder, key)
    if key[0] == "attr" and (array := live_array(holder)) is not None:
        array.drop_attribute(key[1])


def write_place(holder: Any, handler: Handler | None, key: slots.Key, item: Any) -> None:
    """Writes a variable of a scope, an attribute of an object that has a handler, or a plain place."""
    if is_a(holder, Scope):
        holder.write(key[1], item)
    elif handler is not None:
        handler.set_attribute(key[1], item)
    else:
        slots.write(holder, key, item)


def _is_composite(slot: tuple[Place, Tree]) -> bool:
    return isinstance(slot[1], dict | list)


def _set_items(record: WholeRecord) -> Tree:
    """The items of a set whose layout was saved too, in their order."""
    return record.whole.get("set") if record.layout is not None and isinstance(record.whole, dict) else None
