"""Finds the objects whose `load_state_dict` must have the last word, and what it has the last word on.

As a rule attributes win, since a `state_dict` may forget one. But a *rebuilder* holds something that cannot be saved,
such as a live generator, and only its own load makes that again. The load may also rewind a helper, or leave work for
the next step. Saved attributes would undo that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from resumable._bytecode import all_names
from resumable._state.graph import Scan
from resumable._state.nodes import Kind, Node, reachable
from resumable._state.scopes import HELD
from resumable._state.slots import Key
from resumable._state.tracker import Tracker
from resumable._state.tree import is_atom


class Rebuilders:
    """`loaded` are the objects with a saved `state_dict`, and `lost` the other values that could not be saved."""

    def __init__(self, scan: Scan, loaded: Collection[Node], lost: Collection[Node], tracker: Tracker) -> None:
        self._scan, self._loaded, self._tracker = scan, loaded, tracker
        # A handle from set-up code, such as a connection, is simply there again.
        moving = {it for it in lost if it.kind is not Kind.OPAQUE or not tracker.is_old(it.value) or it.is_iterator}
        rebuilders = self._find(moving) if moving and loaded else set()
        reach = {node: reachable([node], self._covered) for node in rebuilders}
        #: By rebuilder, its turn to be loaded. One that holds another comes later.
        self.turns = {node: len(found) for node, found in reach.items()}
        self._public = self._find_public(reach) if reach else set()
        #: What nothing but a rebuilder leads to.
        self.private = {node for found in reach.values() for node in found} - self._public

    def shared_places(self, node: Node) -> list[Key]:
        """The places that are not the load's to set, or that hold what others hold too."""

        def is_shared(key: Key, value: object) -> bool:
            is_others = node in self.turns and is_atom(value) and not self._is_loads(node, key)
            return is_others or not self._public.isdisjoint(self._scan.children([value]))

        return [key for key, value in node.slots.items() if is_shared(key, value)]

    def _is_loads(self, rebuilder: Node, key: Key) -> bool:
        """Whether a plain value is the load's to set. If the loops are in its own method, those it uses are theirs."""
        value, known = rebuilder.slots[key], self._tracker.known(rebuilder)
        # But a flag, or a value that the loops put back, may be how the load leaves work for them.
        is_signal = type(value) is bool or (known is not None and known.had(key, value))
        classes = tuple(f"{cls.__qualname__}." for cls in type(rebuilder.value).__mro__)
        methods = (code for code, _ in self._scan.reach.running if code.co_qualname.startswith(classes))
        is_loops = not is_signal and any(key[1] in all_names(code) for code in methods)
        return rebuilder.handler is not None and rebuilder.handler.covers(key[1]) and not is_loops

    def _children(self, node: Node, takes: Callable[[Key], bool]) -> Iterator[Node]:
        values = [value for key, value in node.slots.items() if not is_atom(value) and takes(key)]
        return self._scan.children([*values, *(it for it in node.links.values() if not isinstance(it, type))])

    def _covered(self, node: Node) -> Iterator[Node]:
        return self._children(node, lambda key: node.handler is None or node.handler.covers(key[1]))

    def _find(self, lost: set[Node]) -> set[Node]:
        holders, is_old = defaultdict(list), self._tracker.is_old
        for node in reachable(self._loaded, self._covered):
            for child in self._covered(node):
                holders[child].append(node)
        # A rebuilder from set-up code can be loaded by itself. A newer one depends on its holder's load.
        found = reachable(lost, lambda node: () if node in self._loaded and is_old(node.value) else holders[node])
        return found.intersection(self._loaded)

    def _find_public(self, reach: dict[Node, set[Node]]) -> set[Node]:
        def is_open(node: Node, key: Key) -> bool:
            if node.kind is Kind.SCOPE:
                return not self._scan.reach.is_idle(node.value, key[1])
            return not (node in reach and node.handler and node.handler.covers(key[1]))

        roots = [node for node in self._scan.nodes if node.kind is Kind.SCOPE and node.value.name != HELD]
        owners: dict[Node, Node] = {}
        for rebuilder in sorted(reach, key=self.turns.__getitem__, reverse=True):
            # What two separate rebuilders share is neither's.
            roots += [it for it in reach[rebuilder] if rebuilder not in reach[owners.setdefault(it, rebuilder)]]
        return reachable(roots, lambda node: self._children(node, lambda key: is_open(node, key)))
