"""The random generators in reach, apart from all other state."""

from collections.abc import Iterable
from typing import Any

from resumable._protocols import Handler, Role
from resumable._records import Tree
from resumable._state.base.scopes import Scope
from resumable._state.codec.tree import freeze
from resumable._state.scan.graph import EarlierScans, Scan
from resumable._state.scan.reading import Defers
from resumable._state.snapshot.restore import load_object


def scan_data(iterable: Any, earlier: EarlierScans | None = None, defers: Defers = lambda node: True) -> Scan:
    """What a data source holds, whether or not the program's variables lead to it."""
    return Scan([Scope("<data>", "", {"data": iterable})], earlier=earlier, defers=defers)


def _generators(scan: Scan) -> dict[str, Handler]:
    return {node.path: handler for node, handler in scan.objects() if handler.role is Role.GENERATOR}


def generators_in(data: Any) -> dict[str, Handler]:
    """The generator objects that `data` holds, by path."""
    return _generators(scan_data(data))


class Generators:
    """The generator objects of a scan, by path."""

    def __init__(self, scan: Scan) -> None:
        self._handlers = _generators(scan)

    def capture(self) -> list[tuple[str, Tree]]:
        return [(path, freeze(handler.state())) for path, handler in self._handlers.items()]

    def restore(self, captured: Iterable[tuple[str, Tree]]) -> None:
        for path, tree in captured:
            if path in self._handlers:
                load_object(self._handlers[path], tree)


def carries_state(iterable: Any) -> bool:
    """Whether one pass over `iterable` leaves something behind for the next."""
    objects = scan_data(iterable).objects()
    return any(handler.role in (Role.GENERATOR, Role.DATA) and handler.state() for _, handler in objects)
