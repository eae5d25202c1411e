"""Finds the objects that belong to their own `load_state_dict`, and what lies inside them.

An object comes back by its attributes. But one may hold a thing that cannot be saved, such as a live generator, which
only its load makes again. That load may also rewind a helper, or leave work for the next step, and saved attributes
would undo that. So a resume calls the load, writes nothing inside, and checks what it finds there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from types import GeneratorType

import xxhash

from resumable._cpython.bytecode import all_names
from resumable._cpython.frames import read_locals
from resumable._cpython.looking import is_a
from resumable._credentials.known import to_hash
from resumable._protocols import Role
from resumable._state.base import slots
from resumable._state.base.nodes import Kind, Node, reachable
from resumable._state.base.scopes import HELD
from resumable._state.base.slots import Key
from resumable._state.changes.tracker import Tracker
from resumable._state.scan.graph import Scan


class SelfLoading:
    """`loaded` are the objects with a saved `state_dict`, and `lost` the other values that could not be saved."""

    def __init__(self, scan: Scan, loaded: Collection[Node], lost: Collection[Node], tracker: Tracker) -> None:
        self._scan, self._tracker = scan, tracker
        found = self._holders(set(lost), loaded) if lost and loaded else []
        self._public = self._find_public(found) if found else set()
        #: In the order of the scan. One that only another leads to is left to that one's load.
        self.owners = [node for node in found if node in self._public]
        #: What nothing but an owner leads to.
        self.private = reachable(self.owners, self._children) - self._public
        own_ways = reachable(filter(_has_its_own_way_back, self.private), self._children)
        #: The owners, and those of the private values that are theirs to restore.
        self.inside = {*self.owners, *(self.private - own_ways)}

    def shared_places(self, node: Node) -> list[Key]:
        """The places that hold what the rest of the program holds too. A load may have put a copy there."""
        return [key for key, value in node.slots.items() if not self._public.isdisjoint(self._scan.children([value]))]

    def forgotten_places(self, owner: Node, changed: Collection[Node]) -> list[Key]:
        """The attributes that the loops have changed, and that the owner's load does not so much as mention."""
        assert owner.handler is not None
        mentioned = [key for key in owner.slots if owner.handler.may_load(key[1])]
        # A load that skips through a generator runs that generator's code too.
        generators = [it for key in mentioned if type(it := owner.slots[key]) is GeneratorType]
        mentioned += [key for key in owner.slots if any(key[1] in all_names(it.gi_code) for it in generators)]
        looked_after = self._inside_under(owner, mentioned)
        own = self._tracker.changed.get(self._tracker.name(owner, self._scan) or "", ())
        return [
            key
            for key in owner.slots
            if key not in mentioned
            and key not in self.shared_places(owner)
            and (key in own or any(it in changed for it in self._inside_under(owner, [key]) - looked_after))
        ]

    def _inside_under(self, owner: Node, places: list[Key]) -> set[Node]:
        def among(nodes: Iterable[Node]) -> Iterator[Node]:
            return (it for it in nodes if it in self.inside and it is not owner)

        first = among(self._scan.children(owner.slots[key] for key in places))
        return reachable(first, lambda node: among(self._children(node)))

    def _children(self, node: Node) -> Iterator[Node]:
        links = (it for it in node.links.values() if not is_a(it, type))
        return self._scan.children([*node.slots.values(), *links])

    def _covered(self, node: Node) -> Iterator[Node]:
        if (handler := node.handler) is None:
            return self._children(node)
        return self._scan.children(value for key, value in node.slots.items() if handler.covers(key[1]))

    def _holders(self, lost: set[Node], loaded: Collection[Node]) -> list[Node]:
        holders = defaultdict(list)
        for node in reachable(loaded, self._covered):
            for child in self._covered(node):
                holders[child].append(node)

        def onward(node: Node) -> list[Node]:
            # One from set-up code can be loaded by itself. A newer one depends on its holder's load.
            return [] if node in loaded and self._tracker.is_old(node.value) else holders[node]

        found = reachable(lost, onward)
        # A resume does not call the load of an object that it has made itself, since the file chose its class.
        return [it for it in self._scan.nodes if it in found and it in loaded and self._tracker.known(it)]

    def _find_public(self, owners: list[Node]) -> set[Node]:
        def onward(node: Node) -> Iterator[Node]:
            if node.kind is Kind.SCOPE:
                is_idle = self._scan.reach.is_idle
                return self._scan.children(it for key, it in node.slots.items() if not is_idle(node.value, key[1]))
            return iter(()) if node in owners else self._children(node)

        scopes = [node for node in self._scan.nodes if node.kind is Kind.SCOPE and node.value.name != HELD]
        public = reachable(scopes, onward)
        first_holder: dict[Node, Node] = {}
        shared = [
            node
            for owner in public.intersection(owners)
            for node in reachable([owner], lambda it: (child for child in self._children(it) if child not in public))
            if first_holder.setdefault(node, owner) is not owner
        ]
        return public | reachable(shared, onward)  # what two owners share is neither's


def _has_its_own_way_back(node: Node) -> bool:
    """A model, an optimizer or a log is restored in full by its handler, wherever it is held."""
    return node.handler is not None and node.handler.role in (Role.WEIGHTS, Role.OPTIMIZER, Role.LOG)


def position_of(value: object) -> str | None:
    """A hash of where a generator stands, as far as its plain variables show. None for anything else."""
    if type(value) is not GeneratorType or value.gi_frame is None:
        return None
    plain = {name: it for name, it in read_locals(value.gi_frame).items() if type(it) in slots.SCALARS}
    return xxhash.xxh3_64_hexdigest(to_hash([value.gi_suspended, plain]))
