"""Which unchanged places a checkpoint must hold all the same, since a `load_state_dict` may put a copy there."""

from __future__ import annotations

import types
from collections import defaultdict
from functools import cached_property
from typing import Any

from resumable._cpython.looking import is_a
from resumable._protocols import Handler
from resumable._state.base.nodes import Inherited, Kind, Node, reachable
from resumable._state.builtin.python import StatefulHandler
from resumable._state.changes.tracker import Tracker
from resumable._state.scan import digests
from resumable._state.scan.graph import Scan
from resumable._state.scan.views import clusters

_SHARING_DEPTH = 8


def _nearest_handler(node: Node, outer: Handler | None) -> Handler | None:
    if node.handler is not None:
        return node.handler
    return outer if node.place is not None else None


class Exposure:
    def __init__(self, tracker: Tracker, scan: Scan) -> None:
        self._tracker, self._scan = tracker, scan
        self._handlers = Inherited(_nearest_handler)

    def exposed_to(self, node: Node) -> StatefulHandler | None:
        """The handler whose `load_state_dict` may replace the node's values, by copies or by fresh ones."""
        handler = self._handlers.of(node)
        return handler if isinstance(handler, StatefulHandler) else None

    def holds_handle(self, value: Any) -> bool:
        """Whether it leads to a thing such as a thread pool, which a load may close as it replaces the value."""
        return not self._leading_to_handles.isdisjoint(self._scan.children([value]))

    @cached_property
    def _leading_to_handles(self) -> set[Node]:
        holders = defaultdict(list)
        for node in self._scan.nodes:
            for child in () if node.handler else self._scan.children(node.slots.values()):
                holders[child].append(node)
        handles = (node for node in self._scan.nodes if node.kind in (Kind.HARMLESS, Kind.OPAQUE))
        return reachable(handles, holders.__getitem__)

    def needs_its_place(self, value: Any, keeps_state: bool, depth: int = 0) -> bool:
        """Whether this value, or a thing inside it, has a second holder; or, if it `keeps_state`, any saved state.

        `self.best = copy.deepcopy(state["best"])` in a load would part such a value from its other holder.
        """
        if (node := self._scan.node(value)) is not None:
            return self._needs_its_place(node, keeps_state, depth)
        return any(self._needs_its_place(node, keeps_state, depth) for node in self._scan.children([value]))

    def _needs_its_place(self, node: Node, keeps_state: bool, depth: int) -> bool:
        # The holders of a table's members and of an object's parts are not counted.
        if node.kind is Kind.PART:
            return bool(depth) or keeps_state
        if node.kind is Kind.TABLE:
            return True
        if is_a(node.value, type | types.FunctionType) or node.kind not in (Kind.OBJECT, Kind.SLOTS, *digests.HASHED):
            return False
        if node.holders > 1 or (node.kind is Kind.ARRAY and node in self._sharing_memory):
            return True
        if keeps_state and (node.handler or self._tracker.changed.get(self._tracker.name(node, self._scan) or "")):
            return True
        inside = node.slots.values() if depth < _SHARING_DEPTH else ()
        return any(self.needs_its_place(value, keeps_state, depth + 1) for value in inside)

    @cached_property
    def _sharing_memory(self) -> set[Node]:
        return {node for cluster in clusters(self._scan.nodes) for node in cluster}
