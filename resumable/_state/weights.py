"""Tells whether training has happened between two points."""

from collections.abc import Hashable
from typing import Any

from resumable._plugins import adapters
from resumable._state.graph import Scan
from resumable._state.nodes import Kind
from resumable._state.tracker import hold


class Weights:
    def __init__(self, scan: Scan | None = None) -> None:
        nodes = scan.nodes if scan else []
        self._held = [hold(node.value) for node in nodes if node.kind in (Kind.OBJECT, Kind.ARRAY) and not node.owner]

    def values(self) -> list[Any]:
        """The objects and arrays of that scan that are still alive."""
        return [value for held in self._held if (value := held()) is not None]

    def stamp(self) -> Hashable | None:
        """Changes when the weights do. None if no framework knows of any."""
        if not (values := self.values()):
            return None
        return tuple(filter(None, (adapter.weights_mark(values) for adapter in adapters()))) or None
