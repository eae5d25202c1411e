"""Walks from a program's variables to everything they reach."""

from __future__ import annotations

import enum
import functools
import io
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from resumable._plugins import ask
from resumable._protocols import Handler
from resumable._state import slots
from resumable._state.arrays import LiveArray
from resumable._state.bytecode import all_names, global_names
from resumable._state.classes import is_rebuildable, is_user_module
from resumable._state.frames import Globals, Scope
from resumable._state.slots import Key
from resumable._state.tree import IMMUTABLE, MAX_DEPTH

#: Above these sizes a value is compared only at a save, and a container only as a whole.
LARGE_BYTES = 1 << 16
LARGE_ITEMS = 1000

_CONTAINERS = (dict, list, deque, set, tuple, bytearray)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class Kind(enum.Enum):
    SCOPE = enum.auto()
    SLOTS = enum.auto()  # compared place by place
    BULK = enum.auto()  # a container compared as a whole
    ARRAY = enum.auto()
    PART = enum.auto()  # an array that an object saves
    OBJECT = enum.auto()
    OPAQUE = enum.auto()


@dataclass(eq=False, slots=True)
class Node:
    """Something with an identity. `forced` ones are reached from `state=`."""

    path: str
    value: Any
    kind: Kind
    forced: bool = False
    large: bool = False
    slots: dict[Key, Any] = field(default_factory=dict)
    array: LiveArray | None = None
    handler: Handler | None = None
    wrapper: Any = None  # of an object, such as its compiled form
    aliases: list[str] = field(default_factory=list)
    owner: tuple[Node, str] | None = None  # of a part


def is_atom(value: Any) -> bool:
    return type(value) in IMMUTABLE or issubclass(type(value), np.generic | enum.Enum)


def is_ignored(path: str, names: Collection[str]) -> bool:
    return any(path == name or path.endswith((f".{name}", f":{name}", f"[{name!r}]")) for name in names)


class Scan:
    """The nodes that some scopes reach, each under its shortest path.

    A variable that cannot be read again is left out, unless its value `is_old`: one from before the loops
    may be held elsewhere too.
    """

    def __init__(
        self,
        given: Iterable[Scope],
        found: Iterable[Scope] = (),
        code: Iterable[tuple[types.CodeType, dict[str, Any]]] = (),
        ignore: Collection[str] = (),
        is_old: Callable[[Any], bool] = lambda value: True,
    ) -> None:
        self.nodes: list[Node] = []
        self._by_id: dict[int, Node] = {}
        self._globals: dict[int, Node] = {}
        self._waiting: deque[tuple[str, Any, bool]] = deque()
        self._ignore, self._is_old = ignore, is_old
        self._follows_code = bool(found)
        for scope in given:
            self._add_scope(scope, forced=scope.name == "<state>")
            self._drain()
        for scope in found:
            self._add_scope(scope, forced=False)
        for function, namespace in code:
            self._follow(function, namespace)
        self._drain()
        self._claim_parts()

    def node(self, value: Any) -> Node | None:
        return self._by_id.get(id(value))

    def objects(self) -> Iterator[tuple[Node, Handler]]:
        return ((node, node.handler) for node in self.nodes if node.handler is not None)

    def _add_scope(self, scope: Scope, forced: bool) -> Node:
        node = Node(scope.label, scope, Kind.SCOPE, forced)
        self.nodes.append(node)
        if isinstance(scope, Globals):
            self._globals[id(scope.namespace)] = node
        for name, value in scope.read().items():
            self._add_variable(node, name, value)
        return node

    def _add_variable(self, node: Node, name: str, value: Any) -> None:
        scope = node.value
        if name in scope.dead and not self._is_old(value):
            is_result = isinstance(scope, Globals) and type(value) in (int, float, bool)
            if not (is_result or issubclass(type(value), io.IOBase)):  # files are flushed at a save
                return
        self._add_slot(node, ("name", name), value)

    def _add_slot(self, node: Node, key: Key, value: Any) -> None:
        path = slots.join(node.path, key)
        if self._ignore and is_ignored(path, self._ignore):
            return
        node.slots[key] = value
        if type(value) not in IMMUTABLE:
            self._waiting.append((path, value, node.forced and node.kind is not Kind.OBJECT))

    def _follow(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Take in the globals that `code` names, and the functions it calls in the user's modules."""
        if not self._follows_code:
            return
        node = self._globals.get(id(namespace)) or self._add_scope(Globals(namespace, is_root=False), False)
        for name in global_names(code):
            if name not in node.value.named:
                node.value.named[name] = None
                if name in namespace:
                    self._add_variable(node, name, namespace[name])
            if type(namespace.get(name)) is types.ModuleType:
                self._follow_module(namespace[name], code)

    def _follow_module(self, module: types.ModuleType, code: types.CodeType) -> None:
        if not is_user_module(module.__name__):
            return
        for name in sorted(all_names(code) & vars(module).keys()):
            member = vars(module)[name]
            if type(member) is not types.ModuleType and callable(member):
                self._waiting.append((f"{module.__name__}:{name}", member, False))
            elif getattr(member, "__package__", None) and member.__name__ == f"{module.__name__}.{name}":
                self._follow_module(member, code)

    def _drain(self) -> None:
        while self._waiting:
            self._visit(*self._waiting.popleft())

    def _visit(self, path: str, value: Any, forced: bool, depth: int = 0) -> None:
        if is_atom(value):
            return
        if (seen := self._by_id.get(id(value))) is not None:
            if seen.handler is not None:
                seen.aliases.append(path)
        elif issubclass(type(value), tuple) and len(value) <= LARGE_ITEMS and depth < MAX_DEPTH:
            for place, item in enumerate(value):
                self._visit(f"{path}[{place}]", item, forced, depth + 1)
        elif type(value) not in _CONTAINERS and (handler := ask("handler", value)) is not None:
            self._visit_object(path, value, forced, handler)
        else:
            self._visit_data(self._add(Node(path, value, Kind.OPAQUE, forced)))

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        self._by_id[id(node.value)] = node
        return node

    def _visit_object(self, path: str, value: Any, forced: bool, handler: Handler) -> None:
        node = self._by_id.get(id(handler.target))
        if node is None:
            node = self._add(Node(path, handler.target, Kind.OBJECT, forced, handler=handler))
            for name, item in handler.attributes().items():
                self._add_slot(node, ("attr", name), item)
            self._link_class(type(handler.target))
        node.aliases.append(path)
        if value is not handler.target:
            node.wrapper, node.handler, self._by_id[id(value)] = value, handler, node

    def _visit_data(self, node: Node) -> None:
        value, cls = node.value, type(node.value)
        if cls not in _CONTAINERS and (array := ask("array", value)) is not None:
            node.kind, node.array, node.large = Kind.ARRAY, array, array.nbytes > LARGE_BYTES
            content = {("attr", name): item for name, item in array.attributes().items()}
        elif issubclass(cls, _CONTAINERS) and _is_bulk(value):
            node.kind, node.large, content = Kind.BULK, _count(value) > LARGE_ITEMS, {}
        elif _is_transparent(value) or (node.forced and _has_attributes(value)):
            node.kind, content = Kind.SLOTS, slots.read(value)
        else:
            content = {}
        for key, item in content.items():
            self._add_slot(node, key, item)
            if key[0] == "nth":
                self._waiting.append((f"{node.path}.keys()[{key[1]}]", list(value)[key[1]], False))
        self._link(node)

    def _link(self, node: Node) -> None:
        """Go on to what is no slot of the node but leads to state: a method's object, a function's globals."""
        value, cls = node.value, type(node.value)
        linked: dict[str, Any] = {}
        if cls is types.FunctionType and node.kind is Kind.SLOTS:
            self._follow(value.__code__, value.__globals__)
            linked = {"__defaults__": value.__defaults__}
        elif issubclass(cls, type) and node.kind is Kind.SLOTS:
            linked = {name: item for name, item in vars(value).items() if type(item) is types.FunctionType}
            for base in value.__bases__:
                self._link_class(base)
        elif cls in (types.MethodType, types.BuiltinMethodType, classmethod, staticmethod):
            linked = {name: getattr(value, name, None) for name in ("__self__", "__func__")}
        elif cls is functools.partial:
            linked = {"func": value.func, "args": value.args, "keywords": value.keywords}
        elif cls is property:
            linked = {"fget": value.fget}
        else:
            self._link_class(cls)
        if callable(value) and cls.__dictoffset__ and not issubclass(cls, type):
            linked["__wrapped__"] = object.__getattribute__(value, "__dict__").get("__wrapped__")
        self._waiting.extend((f"{node.path}.{name}", item, False) for name, item in linked.items())

    def _link_class(self, cls: type) -> None:
        if self._follows_code and id(cls) not in self._by_id and is_user_module(cls.__module__):
            self._waiting.append((cls.__qualname__, cls, False))

    def _claim_parts(self) -> None:
        """An object's own tensors are no variables. What an optimizer trains is one, if no object owns it."""
        parts = [(node, *part) for node, handler in self.objects() for part in handler.parts().items()]
        owned = {id(tensor) for _, _, tensor in parts}
        for node, handler in list(self.objects()):
            for place, tensor in enumerate(handler.trained()):
                if id(tensor) not in owned:
                    self._waiting.append((f"{node.path}.params[{place}]", tensor, False))
        self._drain()
        arrays = [node for node in self.nodes if node.array is not None and node.array.storage is not None]
        if not arrays:
            return
        views = [(view, node, key) for node, key, tensor in parts if (view := ask("array", tensor))]
        owners = {view.identity: (node, key) for view, node, key in reversed(views)}
        storages = {view.storage for view, _, _ in views}
        for node in arrays:
            assert node.array is not None
            if node.array.identity in owners:
                node.kind, node.owner, node.slots = Kind.PART, owners[node.array.identity], {}
            elif node.array.storage in storages:
                node.array.mutable = False  # a view of weights changes with them, and comes back with them


def _count(container: Any, depth: int = 0) -> int:
    """An estimate of the leaves in a container, from its first item."""
    first = next(iter(container.values() if isinstance(container, dict) else container), None)
    alike = depth < 3 and issubclass(type(first), _CONTAINERS) and not isinstance(container, dict)
    return len(container) * (max(_count(first, depth + 1), 1) if alike else 1)


def _is_bulk(container: Any) -> bool:
    if isinstance(container, set | tuple | bytearray):
        return True
    if _count(container) > LARGE_ITEMS:
        first = next(iter(container.values() if isinstance(container, dict) else container))
        return ask("handler", first) is None
    is_sequence = type(container) in (list, deque)
    return is_sequence and all(type(item) in slots.SCALARS for item in container)


def _is_pure_python(cls: Any) -> bool:
    """If not, its attributes are not all of its state."""
    return cls.__new__ is object.__new__


def _has_attributes(value: Any) -> bool:
    return _is_pure_python(type(value)) and not isinstance(value, Iterator) and bool(slots.attributes(value))


def _is_transparent(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, _CODE):
        return cls is not types.ModuleType and is_user_module(getattr(value, "__module__", None) or "builtins")
    if issubclass(cls, dict | list | deque) or is_user_module(cls.__module__) or is_rebuildable(cls):
        return True
    if cls.__module__.startswith("resumable") or ask("reduce", value) is not None:
        return False
    # A library's object counts if it holds only data, as a meter or a config does.
    held = slots.attributes(value).values()
    return bool(ask("is_transparent", value) or (_is_pure_python(cls) and held and all(map(_is_data, held))))


def _is_data(value: Any) -> bool:
    if is_atom(value) or type(value) in _CONTAINERS or issubclass(type(value), dict):
        return True
    return (ask("array", value) or ask("handler", value) or ask("reduce", value)) is not None
