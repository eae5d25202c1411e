"""What the names in `ignore=` match."""

from __future__ import annotations

import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from resumable._credentials.known import HIDDEN, hide
from resumable._state.base import slots
from resumable._state.base.scopes import Scope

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
        is_any_hidden = any(HIDDEN in name for name in self.names)
        self._endings = ("",) if is_any_hidden else (*self.names, *(f"[{name!r}]" for name in self.names))

    def __bool__(self) -> bool:
        return bool(self.names)

    def pin(self, scopes: list[Scope]) -> dict[str, Any]:
        """Ties names to the variables of these scopes, and returns the values of those that are named whole."""
        values: dict[str, Any] = {}
        for name in self.names:
            variable = _STEPS.split(name, maxsplit=1)[0]
            # One that needs no prefix in a path comes first.
            for scope in sorted((it for it in scopes if _has_variable(it, variable)), key=lambda it: bool(it.label)):
                path = slots.join(scope.label, ("name", name))
                if self._pinned.setdefault(name, path) == path and name == variable:
                    values.setdefault(name, {**scope.namespace, **scope.read()}.get(name))
        return values

    def may_match(self, path: str) -> bool:
        """A quick look at its end, which rules out nearly every path."""
        return path.endswith(self._endings) or HIDDEN in path

    def matches(self, path: str) -> bool:
        return self.may_match(path) and any(self._matches(path, name) for name in self.names)

    def _matches(self, path: str, name: str) -> bool:
        pinned = self._pinned.get(name)
        if HIDDEN in name or HIDDEN in path:  # as a message shows it
            path, name, pinned = hide(path), hide(name), pinned and hide(pinned)
        return ends_in(path, name) if pinned is None else path in (name, pinned)

    def covers(self, path: str) -> bool:
        """Whether the path is ignored, or leads through something that is."""
        return any(self.matches(path[: step.start()]) for step in _STEPS.finditer(path))


def _has_variable(scope: Scope, name: str) -> bool:
    if name in scope.namespace:
        return not issubclass(type(scope.namespace[name]), ModuleType)
    return scope.has(name)
