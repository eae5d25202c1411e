"""What the names in `ignore=` match."""

from __future__ import annotations

import re
from collections.abc import Iterable
from types import ModuleType

from resumable._state import slots
from resumable._state.scopes import Scope

_STEPS = re.compile(r"[.\[]|$")


def ends_in(path: str, name: str) -> bool:
    """Whether `name` is the path or its last steps, as `model` is of `self.model`."""
    return path == name or path.endswith((f".{name}", f":{name}", f"[{name!r}]"))


class Ignored:
    """A name that begins with a variable means that path alone. Any other matches the end of any path."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = tuple(names)
        #: By name, the one path that it means.
        self._pinned: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self.names)

    def pin(self, scopes: list[Scope]) -> None:
        """Ties names to the variables of these scopes. One that needs no prefix in a path comes first."""
        for name in self.names:
            variable = _STEPS.split(name, maxsplit=1)[0]
            for scope in sorted(scopes, key=lambda scope: bool(scope.label)):
                if name not in self._pinned and _has_variable(scope, variable):
                    self._pinned[name] = slots.join(scope.label, ("name", name))

    def matches(self, path: str) -> bool:
        return any(self._matches(path, name) for name in self.names)

    def _matches(self, path: str, name: str) -> bool:
        return path in (name, self._pinned[name]) if name in self._pinned else ends_in(path, name)

    def covers(self, path: str) -> bool:
        """Whether the path is ignored, or leads through something that is."""
        return any(self.matches(path[: step.start()]) for step in _STEPS.finditer(path))


def _has_variable(scope: Scope, name: str) -> bool:
    if name in scope.namespace:
        return not issubclass(type(scope.namespace[name]), ModuleType)
    return scope.has(name)
