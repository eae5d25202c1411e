"""The random generators in reach, apart from all other state."""

from typing import Any

from resumable._protocols import Handler, Role
from resumable._state.capture import freeze
from resumable._state.discovery import Scan
from resumable._state.frames import Scope
from resumable._state.restore import load_object


def scan_data(iterable: Any) -> Scan:
    """What a data source holds, whether or not the program's variables lead to it."""
    return Scan([Scope("<data>", "", {"data": iterable})])


def _generators(scan: Scan) -> dict[str, Handler]:
    return {node.path: handler for node, handler in scan.objects() if handler.role is Role.GENERATOR}


def generators_in(data: Any) -> dict[str, Handler]:
    """The generator objects that `data` holds, by path."""
    return _generators(scan_data(data))


class Generators:
    """The generator objects of a scan, by path."""

    def __init__(self, scan: Scan) -> None:
        self._handlers = _generators(scan)

    def capture(self) -> list[Any]:
        return [[path, freeze(handler.state())] for path, handler in self._handlers.items()]

    def restore(self, captured: list[Any]) -> None:
        for path, tree in captured:
            if path in self._handlers:
                load_object(self._handlers[path], tree)
