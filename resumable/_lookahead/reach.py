"""From the values that some code reads, to all that it could get at through them."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from resumable._bytecode import all_names
from resumable._lookahead.reads import EVERYTHING
from resumable._lookahead.values import is_users
from resumable._loops.cycle import Cycle, data_of
from resumable._loops.loop import Loop, iterable_of
from resumable._state.graph import Scan
from resumable._state.harmless import is_harmless
from resumable._state.nodes import Kind, Node
from resumable._state.thresholds import LARGE_ITEMS
from resumable._state.tree import is_atom
from resumable._state.views import clusters
from resumable._user_code import is_user_module

#: The most objects without a node that are searched for references. Objects with a node have no limit.
_MOST_OTHERS = 10_000


def nodes_read(values: Iterable[Any], scan: Scan) -> set[Node]:
    waiting, found, seen = list(values), set[Node](), set[int]()
    if all(map(is_atom, waiting)):
        return found
    overlapping = {node: cluster for cluster in clusters(scan.nodes) for node in cluster}
    owners = {id(part): owner for owner, _, part in scan.parts()}
    for value in waiting:
        if value is EVERYTHING:
            return set(scan.nodes)
        if is_atom(value) or id(value) in seen:
            continue
        seen.add(id(value))
        waiting += _through_code(value)
        waiting += [owners[id(value)].value] if id(value) in owners else []
        if (node := scan.node(value)) is not None:
            found.add(node)
            waiting += [*node.slots.values(), *node.links.values(), *(node.handler.trained() if node.handler else ())]
            waiting += [it.value for it in (*overlapping.get(node, ()), *(node.owner[:1] if node.owner else ()))]
        is_unread = node is None or node.kind in (Kind.OPAQUE, Kind.SEALED)
        if is_unread and len(seen) - len(found) < _MOST_OTHERS:
            waiting += _held(value)
    return found


def _through_code(value: Any) -> Iterator[Any]:
    """What `value` reaches that a scan does not count as held: the globals that code names, or a loop's source."""
    if is_users(value):
        named = [value.__globals__[name] for name in all_names(value.__code__) & value.__globals__.keys()]
        for module in filter(_is_users_module, named):
            yield from (vars(module)[name] for name in all_names(value.__code__) & vars(module).keys())
        yield from (it for it in named if not _is_users_module(it))
    elif _is_users_module(value):
        yield from (it for name, it in list(vars(value).items()) if not name.startswith("__"))
    elif type(value) is Loop:
        yield iterable_of(value)
    elif type(value) is Cycle:
        yield data_of(value)


def _is_users_module(value: Any) -> bool:
    return type(value) is ModuleType and is_user_module(value.__name__)


def _held(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value).get("__wrapped__")]
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if is_user_module(value.__module__) else []
    if issubclass(kind, ModuleType | FrameType) or (kind is not GeneratorType and is_harmless(value)):
        return []
    held = gc.get_referents(value)
    return held if len(held) <= LARGE_ITEMS else []
