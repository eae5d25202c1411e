"""Weights that training replaces instead of changing them: what shape they had, and whether they still are the same.

No handler lists them, so they are found by place: wherever set-up code left a transient array, such as JAX's.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from resumable._cpython.looking import is_a
from resumable._plugins import live_array
from resumable._state.base import slots
from resumable._state.base.nodes import Kind, Node
from resumable._state.base.scopes import HELD, Scope
from resumable._state.base.slots import Key
from resumable._state.base.thresholds import FORM_MOST_KEYS, MAX_DEPTH
from resumable._state.scan.graph import Scan

#: Of each variable, this many arrays are looked at. A look may copy one from its device, so small ones are preferred.
_WATCHED, _SMALL_BYTES = 12, 1 << 20


def forms(scan: Scan) -> dict[Node, str]:
    """Each transient array and each container above it, with words for its shape."""
    found: dict[Node, str] = {}
    for node in scan.nodes:
        if node.kind is Kind.ARRAY and node.array is not None and node.array.is_transient:
            found[node] = str(node.array)
            while (parent := node.parent) is not None and parent not in found and parent.kind is Kind.SLOTS:
                found[node := parent] = _form(parent)
    return found


def _form(node: Node) -> str:
    items = sorted(repr(name) for how, name in node.slots if how == "item")
    if not is_a(node.value, dict) or len(items) > FORM_MOST_KEYS:
        return f"a {node.type_name}" + f" of {len(items)}" * bool(items)
    return f"a {node.type_name} of {', '.join(items)}"


class _Place(NamedTuple):
    scope: str
    variable: str
    steps: tuple[Key, ...]


class Replacements:
    """Counts how often the arrays in the watched places were found to have been replaced."""

    def __init__(self) -> None:
        self._samples: dict[_Place, Hashable] = {}
        self._variables: set[tuple[str, str]] = set()
        self._modules: dict[str, Scope] = {}  # a frame's scope is not kept: it would keep the frame alive
        self._count = 0
        #: Once a container of arrays has been replaced, an array that stands alone is a result, such as a sum.
        self._are_in_containers = False

    def __bool__(self) -> bool:
        return bool(self._samples)

    def watch(self, scan: Scan, only_containers: bool = False) -> None:
        """Starts watching the variables that hold transient arrays of floats and that the code will read."""
        if not any(node.array is not None and node.array.is_transient for node in scan.nodes):
            return
        for node in (it for it in scan.nodes if it.kind is Kind.SCOPE and it.value.name != HELD):
            scope = node.value
            for (_, name), value in node.slots.items():
                is_left_out = scan.reach.is_idle(scope, name) or (only_containers and live_array(value) is not None)
                if (scope.name, name) not in self._variables and not is_left_out:
                    for steps, array in _some(list(_floats(scan, value, (), set()))):
                        self._variables.add((scope.name, name))
                        self._samples[_Place(scope.name, name, steps)] = array.array.sample()  # type: ignore[union-attr]
                        self._modules |= {scope.name: scope} if scope.module is not None else {}

    def look(self, scopes: Iterable[Scope]) -> int:
        values = {scope.name: scope.read() for scope in scopes if scope.module is None}
        values |= {name: dict(scope.namespace) for name, scope in self._modules.items()}
        changed = []
        for place, sample in self._samples.items():
            array = live_array(_follow(values.get(place.scope, {}).get(place.variable), place.steps))
            if array is not None and (now := array.sample()) != sample:
                self._samples[place] = now
                changed.append(place)
        is_in_container = any(place.steps for place in changed)
        self._are_in_containers |= is_in_container
        self._count += is_in_container if self._are_in_containers else bool(changed)
        return self._count

    def samples(self) -> dict[Hashable, Hashable]:
        """The sample of each watched place, as of the last `look`."""
        return dict(self._samples.items())


def _floats(scan: Scan, value: Any, steps: tuple[Key, ...], seen: set[Node]) -> Iterator[tuple[tuple[Key, ...], Node]]:
    node, inside = scan.node(value), {}
    if node is None and is_a(value, tuple):
        inside = slots.read_any(value)
    elif node is not None and node not in seen:
        seen.add(node)
        if (array := node.array) is not None and array.is_transient and "float" in array.dtype and array.shape:
            yield steps, node
        inside = {} if is_a(value, type) else node.slots
    for key, item in inside.items() if len(steps) < MAX_DEPTH else ():
        yield from _floats(scan, item, (*steps, key), seen)


def _some(found: list[tuple[tuple[Key, ...], Node]]) -> list[tuple[tuple[Key, ...], Node]]:
    small = [it for it in found if it[1].array is not None and it[1].array.nbytes <= _SMALL_BYTES] or found[-1:]
    return small[:: -(len(small) // _WATCHED + 1)]


def _follow(value: Any, steps: tuple[Key, ...]) -> Any:
    for key in steps:
        value = slots.read_any(value).get(key)
    return value
