"""Gives the things that a scan finds names that hold in another process, and tells which have changed."""

from __future__ import annotations

import math
import os
import re
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

from resumable._cpython.looking import is_a
from resumable._state.base import in_flight, slots
from resumable._state.base.nodes import Kind, Node
from resumable._state.base.slots import Key
from resumable._state.base.thresholds import MAX_DEPTH
from resumable._state.changes.proving import Proofs
from resumable._state.codec.catalog import Catalog
from resumable._state.codec.tree import IMMUTABLE, is_atom
from resumable._state.scan import digests
from resumable._state.scan.graph import EarlierScans, Scan
from resumable._state.scan.members import member_name
from resumable._state.scan.reading import is_inline
from resumable._state.scan.transient import forms
from resumable._state.scan.views import clusters

_STEP = re.compile(r"(?=[.\[])")
_COSTLY = 64 << 20


class Named(NamedTuple):
    """Stands for a named value in `Known.places`, so that the value itself is not kept alive."""

    name: str


@dataclass(eq=False, slots=True)
class Known:
    """A node as it was when a loop began. Depth 0 is the top-level loop."""

    name: str
    depth: int
    value: Callable[[], Any]
    wrapper: Callable[[], Any]
    kind: Kind
    cls: type
    #: What each place held, in a form that keeps nothing alive.
    places: dict[Key, Any] | None = None
    digest: str | None = None
    steady_digest: str | None = None  # see `digests.Digest`
    layout: str | None = None
    #: For a transient array or a container above one: its shape in words, to check a replacement against.
    form: str | None = None
    is_large: bool = False
    sample: Hashable = None
    #: For a large value: the cost of hashing it, in bytes of an array; and whether it links to nothing but classes.
    cost: int = 0
    is_inert: bool = False
    #: See `in_flight.activity`.
    activity: str | None = None
    #: One for all places that hold it, so that they compare at a glance.
    stand_in: Named = field(init=False)

    def __post_init__(self) -> None:
        self.stand_in = Named(self.name)

    def had(self, key: Key, value: Any) -> bool:
        """Whether a place held this plain value."""
        return same((self.places or {}).get(key, self), value)


def hold(value: Any) -> Callable[[], Any]:
    """A weak reference if the type allows: tracking must not keep a tensor alive."""
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value


def same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(map(same, old, new))
    try:
        is_equal = bool(old == new)
    except Exception:  # as for a signalling NaN or a slice of arrays. It counts as changed, and so is saved
        return False
    return is_equal and (type(old) is not float or math.copysign(1, old) == math.copysign(1, new))


class Tracker(EarlierScans):
    """Each open loop adds names: what was in reach when it began and had none yet.

    A replay reaches the same points with the same things at the same paths, so a name finds the
    counterpart to restore in place. A thing without a name was made since, and is rebuilt.
    """

    def __init__(self) -> None:
        super().__init__()
        self.catalog, self.proofs = Catalog(), Proofs()
        self._names: dict[str, Known] = {}
        #: For each depth: the identities and names that it added, and the name at the end of each path.
        self._by_depth: dict[int, tuple[list[int], list[str], dict[str, str]]] = {}
        self._clusters: dict[int, int] = {}  # by identity, the group of overlapping arrays that each was in at depth 0
        self._has_forms = False
        #: A save or its rehearsal has read all that `state=` names. From then on, a failure there is only a loss.
        self.has_checked_given = False
        self._settings: set[tuple[Any, Any]] = set()
        self._texts: set[str] = set(os.environ.values())
        #: Other paths of objects from set-up, for a rerun that reaches one by another way first.
        self.aliases: dict[str, list[str]] = {}
        #: Places from set-up that have ever differed, `None` being the whole content. One that has changed back
        #: stays here, since replayed code may change it again.
        self.changed: dict[str, set[Key | None]] = {}
        #: For places that only the loops have set: the first value that was seen there. See `traced.py`.
        self.first_values: dict[tuple[str, Key], Any] = {}
        #: By identity, objects whose class a checkpoint has chosen. Kept until the resume has arrived.
        self.made: dict[int, Any] = {}

    def known(self, node: Node) -> Known | None:
        if not node.identity and node.kind is Kind.SCOPE:
            return self._names.get(node.value.name)
        known: Known | None = self.named.get(node.identity or id(node.value))
        return known if known is not None and known.value() is node.value else None

    def is_old(self, value: Any) -> bool:
        known = self.named.get(id(value))
        return known is not None and known.depth == 0 and (known.value() is value or known.wrapper() is value)

    def knows_wrapper(self, wrapper: Any) -> bool:
        return id(wrapper) in self.named and self.named[id(wrapper)].wrapper() is wrapper

    def name(self, node: Node, scan: Scan) -> str | None:
        """The name that finds the node in another process. None unless it is known or is a table's member."""
        if (known := self.known(node)) is not None:
            return known.name
        number = scan.members.number(node.value)
        return None if number is None else member_name(number)

    def find(self, name: str) -> Known | None:
        """Looks up a known value by its name, or by any path that led to it when it was named.

        `model.head` is from set-up. `rows[0]<1>` was in reach as a loop at depth 1 began, and had no name before.
        """
        if name in self._names:
            return self._names[name]
        for depth, (_, _, paths) in self._by_depth.items():
            suffix = f"<{depth}>" if depth else ""
            if name.endswith(suffix) and name[: len(name) - len(suffix)]:
                path = ""
                for step in _STEP.split(name[: len(name) - len(suffix)]):
                    path = paths.get(path + step, path + step)
                if path + suffix in self._names:
                    return self._names[path + suffix]
        return None

    def replaced_by(self, path: str) -> Known | None:
        """The transient array, or the container of some, that set-up code had at this path."""
        known = self.find(path) if self._has_forms else None
        return known if known is not None and known.form is not None else None

    def from_set_up(self) -> list[Known]:
        return [known for known in self._names.values() if known.depth == 0]

    def old_members(self) -> dict[int, Any]:
        """The table members from before the loops, by number."""
        return self.members.by_number() if self.members else {}

    def enter(self, scan: Scan, depth: int) -> None:
        """Name what a loop at `depth` begins with."""
        self.leave(depth)
        self.compare(scan)
        self._by_depth[depth] = [], [], {path: node.path for path, node in scan.paths.items() if path != node.path}
        if depth == 0:
            self._begin(scan)
        fresh = [(node, self._add(node, depth)) for node in scan.nodes if self._needs_a_name(node, scan, depth)]
        for node in scan.nodes:
            if node.wrapper is not None and not self.knows_wrapper(node.wrapper):
                self._index(node.wrapper, self._add(node, depth, is_only_wrapper=True), depth)
        found = forms(scan) if depth == 0 else {}
        self._has_forms |= bool(found)
        stand_ins = {node.identity: known.stand_in for node in scan.nodes if (known := self.known(node)) is not None}
        for node, known in fresh:
            known.form = found.get(node)
            known.activity = in_flight.activity(node.value) if node.kind is Kind.HARMLESS else None
            known.places = self._places(node, scan, stand_ins, set())
            if node.kind is Kind.SEALED or depth == 0:
                self._remember(node, known, scan)

    def leave(self, depth: int) -> None:
        for left in [it for it in self._by_depth if it >= depth]:
            identities, names, _ = self._by_depth.pop(left)
            for identity in identities:
                if identity in self.named and self.named[identity].depth == left:
                    del self.named[identity]
            for name in names:
                del self._names[name]

    def _add(self, node: Node, depth: int, is_only_wrapper: bool = False) -> Known:
        name = node.value.name if node.kind is Kind.SCOPE else node.path + (f"<{depth}>" if depth else "")
        value = None if node.kind is Kind.SCOPE else node.value  # a scope would keep its frame alive
        while name in self._names and not is_only_wrapper:
            name += "'"
        known = Known(name, depth, hold(value), hold(node.wrapper), node.kind, type(node.value), is_large=node.is_large)
        if not is_only_wrapper:
            self._names[name] = known
            self._by_depth[depth][1].append(name)
            self._index(value, known, depth)
        return known

    def hand_name_on(self, old: Any, new: Any) -> None:
        """A restore has had to put `new` in the place of a value from set-up."""
        known = self.named.pop(id(old), None)
        if known is not None:
            known.value = hold(new)
            self._index(new, known, known.depth)
            self.changed.setdefault(known.name, set()).add(None)

    def _index(self, value: Any, known: Known, depth: int) -> None:
        if value is not None:
            self.named[id(value)] = known
            self._by_depth[depth][0].append(id(value))

    def remember_again(self, node: Node, scan: Scan) -> str | None:
        """An array from set-up has been given other content before the loops began. Returns its new hash."""
        if (known := self.known(node)) is None:
            return None
        self._remember(node, known, scan)
        return known.digest

    def _remember(self, node: Node, known: Known, scan: Scan) -> None:
        known.digest, known.steady_digest = self._digests(node, scan, steady=True)
        known.layout = digests.layout(node)
        if node.is_large:
            known.cost = digests.cost(node)
            known.is_inert = all(is_a(it, type) for it in node.links.values())
        if node.is_large and digests.is_mutable(node):
            known.sample = digests.sample(node)
        if node.handler is not None and node.owner is None:
            self.aliases[known.name] = node.aliases
        for (_, name), value in node.slots.items():
            if type(value) is str:
                self._texts.add(value)
            elif type(value) in (int, float, bool):
                self._settings.add((name, value))

    def digest(self, node: Node, scan: Scan) -> str | None:
        return self._digests(node, scan, steady=False).exact

    def _digests(self, node: Node, scan: Scan, steady: bool) -> digests.Digest:
        try:
            return digests.content(node, scan, lambda other: self.name(other, scan), self.catalog, steady)
        except Exception:  # so it counts as changed, and the save says what is wrong with it
            return digests.Digest(None)

    def _places(self, node: Node, scan: Scan, stand_ins: dict[int, Named], replaced: set[Node]) -> dict[Key, Any]:
        """`stand_ins` has, by identity, what `_stand_in` would give for most values."""
        places = {
            key: it if type(it) in IMMUTABLE else stand_ins.get(id(it)) or self._stand_in(it, scan, replaced)
            for key, it in node.slots.items()
        }
        for position, key in node.keys.items():
            if ("nth", position) in places:
                places["nth", position] = self._stand_in(key, scan, replaced), places["nth", position]
        return places

    def _stand_in(self, value: Any, scan: Scan, replaced: set[Node], depth: int = 0) -> Any:
        """What to compare to tell whether a place holds the same as before."""
        node = scan.node(value)
        if node is None:
            if is_atom(value):
                return value
            if depth >= MAX_DEPTH or not is_inline(value):
                return object()
            items = (self._stand_in(item, scan, replaced, depth + 1) for item in slots.items(value))
            return (type(value).__name__, frozenset(items) if is_a(value, frozenset) else tuple(items))
        name = self.name(node, scan)
        is_rewrapped = value is node.wrapper and not self.is_old(value)
        return object() if name is None or node in replaced or is_rewrapped else Named(name)

    def _begin(self, scan: Scan) -> None:
        self.members = scan.members.now
        self.catalog = _catalog(scan)
        self.catalog.replayed = self.named
        self._clusters = {id(node.value): place for place, nodes in enumerate(clusters(scan.nodes)) for node in nodes}

    def _needs_a_name(self, node: Node, scan: Scan, depth: int) -> bool:
        return self.name(node, scan) is None and _can_be_named(node) and not (depth and _is_module(node))

    def compare(self, scan: Scan) -> None:
        """Add to `changed` what now differs from depth 0."""
        old = [(node, known) for node in scan.nodes if (known := self.known(node)) is not None and not known.depth]
        replaced = {node for node, known in old if self._compare_content(node, known, scan)}
        stand_ins = {node.identity: known.stand_in for node, known in old if node not in replaced}
        for node, known in old:
            if known.places or node.slots:
                self._compare_places(node, known, self._places(node, scan, stand_ins, replaced))

    def _compare_content(self, node: Node, known: Known, scan: Scan) -> bool:
        """Returns whether a restore may have to replace the value. Then it must be put back wherever it is held."""
        changed = self.changed.setdefault(known.name, set())
        if node.owner is not None and node.kind is known.kind:  # as thousands are, whose content is their owner's
            return False
        if None not in changed and self._has_other_content(node, known, scan):
            changed.add(None)
        if node.kind is Kind.REDUCED and node.is_large:
            self.large.add(id(node.value))
        is_reshaped = node.kind is Kind.ARRAY and known.layout != digests.layout(node)
        return None in changed and (node.kind is Kind.REDUCED or is_reshaped)

    def _compare_places(self, node: Node, known: Known, places: dict[Key, Any]) -> None:
        before, changed = known.places or {}, self.changed[known.name]
        if all(map(is_, before.values(), places.values())) and list(before) == list(places):
            return
        changed.update([key for key, it in places.items() if not same(before.get(key, self), it)])
        changed.update([key for key in before.keys() - places.keys() if node.has_lost(key)])
        if is_a(node.value, dict) and list(before) != list(places):
            changed.add(ORDER)

    def _has_other_content(self, node: Node, known: Known, scan: Scan) -> bool:
        if node.is_deferred:
            return not known.is_large
        if node.kind is not known.kind:
            return node.kind is not Kind.PART
        if node.kind not in digests.HASHED or (node.kind is Kind.SEALED and not scan.is_full):
            return False
        is_reordered = node.kind is Kind.WHOLE and known.layout != digests.layout(node)
        return known.digest is None or is_reordered or self.digest(node, scan) != known.digest

    def moved_in_memory(self, scan: Scan) -> list[Node]:
        """Up to two old arrays: one that now shares memory with others, and one that no longer does (`x.data = y`).

        Each is filled in place, so a resume would share memory as set-up code did.
        """
        old = [node for node in scan.nodes if node.array is not None and self.is_old(node.value)]
        found = clusters(old)
        joined = (it[-1] for it in found if len({self._clusters.get(id(node.value), node) for node in it}) > 1)
        # Compare storages, not overlap: neighbouring arrays may have been grouped only through one that is now gone.
        together = {node for it in found for node in it}
        storages: dict[int, Hashable] = {}
        placed = ((node, self._clusters.get(node.identity), node.array) for node in old)
        parted = (
            node
            for node, place, array in placed
            if place is not None
            and array
            and node not in together
            and storages.setdefault(place, array.storage) != array.storage
        )
        return [*islice(joined, 1), *islice(parted, 1)]

    def is_handed_down(self, known: Known, key: Key, value: Any) -> bool:
        """Whether a place made inside the loops only repeats a setting, so that the rerun's value should win."""
        if type(value) not in (str, int, float, bool) or not known.had(key, value):
            return False
        return value in self._texts if type(value) is str else (key[1], value) in self._settings

    def may_have_changed(self, node: Node) -> bool:
        """Whether a node is new, is known to have changed, or looks otherwise in a sample. It is not hashed."""
        known = self.known(node)
        if known is None or known.depth or None in self.changed.get(known.name, ()):
            return True
        if node.is_large and not known.is_large:
            return True
        return known.sample is not None and known.sample != digests.sample(node)

    def is_costly_input(self, node: Node) -> bool:
        """Whether a large value looks unchanged, leads to nothing else, and would take a while to prove so."""
        known = self.known(node)
        is_costly = known is not None and known.is_inert and known.cost > _COSTLY
        return is_costly and not (node.is_given or self.may_have_changed(node))


#: In `Tracker.changed`: the keys of a dictionary are not those it had, in that order.
ORDER: Key = ("order", None)


def _can_be_named(node: Node) -> bool:
    return not node.is_unnamed or node.kind in (Kind.CODE, Kind.HARMLESS, Kind.SEALED, Kind.OPAQUE, Kind.REDUCED)


def _is_module(node: Node) -> bool:
    """Whether the node is a module's globals. These are named only at depth 0: later, their first state is unknown."""
    return node.kind is Kind.SCOPE and node.value.module is not None


def _catalog(scan: Scan) -> Catalog:
    """The classes and modules that a checkpoint may name: those that the program has imported or holds."""
    scopes = (node.value for node in scan.nodes if _is_module(node))
    imported = [value for scope in scopes for value in list(scope.namespace.values())]
    classes = {
        type(node.value) for node in scan.nodes if node.kind in (Kind.SLOTS, Kind.OBJECT, Kind.WHOLE, Kind.TABLE)
    }
    return Catalog([*imported, *(node.value for node in scan.nodes)], classes | scan.members.classes)
