"""Decides how a value is read: through an adapter, else its `state_dict`, its attributes, or the pickle protocol."""

from __future__ import annotations

import functools
import gc
import inspect
import io
import pickle
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable
from itertools import chain, compress, islice
from typing import Any

import xxhash

from resumable._cpython.looking import class_member, is_a
from resumable._cpython.user_code import is_user_module
from resumable._plugins import adapters, ask, live_array
from resumable._protocols import Adapter
from resumable._state.base import slots
from resumable._state.base.nodes import Kind, Node
from resumable._state.base.thresholds import COUNTED_DEPTH, LARGE_BYTES, LARGE_ITEMS, MAX_DEPTH
from resumable._state.builtin.harmless import is_harmless
from resumable._state.codec.catalog import address
from resumable._state.codec.tree import is_atom, is_atom_type
from resumable._state.iterators import live
from resumable._state.iterators.reentry import NoWayIn

CONTAINERS = (dict, list, deque, set, frozenset, tuple, bytearray)
_INLINE = (tuple, frozenset)
#: What lives outside the process, or runs beside it. No attribute can bring such a thing back.
_OUTSIDE = {
    "threading": "Thread",
    "multiprocessing.process": "BaseProcess",
    "multiprocessing.connection": "Connection",
    "subprocess": "Popen",
    "socket": "socket",
}
_DESCRIPTORS = (property, classmethod, staticmethod, functools.cached_property, functools.partialmethod)

Defers = Callable[[Node], bool]


class ValueWithAnOddMetaclass:
    """Takes the place, in a scan, of a value that is not `is_orderly`. Messages show this name."""


def is_inline(value: Any) -> bool:
    """Whether `value` is a short tuple or frozenset without attributes. It gets no node; only its items do."""
    cls = type(value)
    if not issubclass(cls, _INLINE):
        return False
    return slots.length(value) <= LARGE_ITEMS and not (cls.__dictoffset__ and slots.attributes(value))


def is_flat(values: Any, depth: int = 0) -> bool:
    """Whether these are all plain values, or tuples of them."""
    kinds = set(map(type, values))
    nested = {cls for cls in kinds if not is_atom_type(cls)}
    if not nested:
        return True
    if depth >= MAX_DEPTH or not all(issubclass(cls, tuple | frozenset) and not cls.__dictoffset__ for cls in nested):
        return False
    return is_flat(list(chain.from_iterable(compress(values, map(nested.__contains__, map(type, values))))), depth + 1)


def read(node: Node, defers: Defers) -> None:
    """Set the kind of a node that has no handler, and what it holds."""
    value, cls = node.value, type(node.value)
    if cls is ValueWithAnOddMetaclass:
        node.reason = "whose class cannot be hashed or compared"
    elif is_inline(value):  # the scan makes a node of a short tuple only if it is nested too deep
        node.reason = f"which is nested more than {MAX_DEPTH} deep"
    elif cls in weakref.ProxyTypes or value is slots.DEAD_PROXY:  # a proxy would pass for its target below
        target = None if value is slots.DEAD_PROXY else slots.proxied(value)
        node.kind, node.content = Kind.REDUCED, ("python", ["weak proxy", target])
        _link(node, target=node.content[1][1])
    elif cls is dict and _is_a_librarys_namespace(value):
        node.kind = Kind.HARMLESS
    elif cls in CONTAINERS:
        _read_container(node, defers)
    elif (array := live_array(value)) is not None:
        node.kind, node.array, node.is_large = Kind.ARRAY, array, array.nbytes > LARGE_BYTES
        node.is_deferred = node.is_large and defers(node)
        node.slots = {("attr", name): item for name, item in (array.attributes() | array.structure()).items()}
    elif issubclass(cls, type | types.ModuleType):
        _read_class_or_module(node)
    elif is_harmless(value):
        node.kind = Kind.HARMLESS
        _link(node, __wrapped__=_wrapped(value), **({"file": _csv_file(value)} if cls.__module__ == "_csv" else {}))
    elif cls is types.FunctionType:
        _read_function(node)
    elif issubclass(cls, _DESCRIPTORS):
        node.kind = Kind.HARMLESS
        _link(node, **{name: getattr(value, name, None) for name in ("fget", "fset", "__func__", "func")})
    elif node.is_large and defers(node):  # an earlier scan reduced it and found it large
        node.kind, node.is_deferred = Kind.REDUCED, True
    elif _read_reduced(node):
        return
    elif live.is_live(value):
        _read_iterator(node)
    else:
        _read_object(node, defers)


def _is_a_librarys_namespace(names: dict[Any, Any]) -> bool:
    """As a callback is given by `globals()`. It is no more read than the module itself would be."""
    module = names.get("__name__")
    is_a_modules = type(module) is str and getattr(sys.modules.get(module), "__dict__", None) is names
    return is_a_modules and not is_user_module(module)


def _read_iterator(node: Node) -> None:
    try:
        data = live.as_data(node.value)
    except NoWayIn as reason:
        # One that has not begun need not be saved, as long as it stays so.
        node.kind = Kind.OPAQUE if node.value.gi_suspended or node.value.gi_running else Kind.SEALED
        node.reason = f"which {reason}"
        return
    node.kind, node.content = Kind.REDUCED, ("python", data)
    node.links |= {path: item for path, item in live.held_by(data, node.path).items() if not is_atom(item)}


def _link(node: Node, **linked: Any) -> None:
    node.links |= {f"{node.path}.{name}": item for name, item in linked.items() if item is not None}


def _wrapped(value: Any) -> Any:
    return slots.attributes(value).get("__wrapped__") if callable(value) else None


def _csv_file(writer: Any) -> Any:
    return next((it.__self__ for it in gc.get_referents(writer) if type(it) is types.BuiltinMethodType), None)


def count_leaves(container: Any, depth: int = 0) -> int:
    """An estimate of the leaves in a container, from its first item."""
    first = _first(container)
    alike = depth < COUNTED_DEPTH and issubclass(type(first), CONTAINERS) and not is_a(container, dict)
    return slots.length(container) * (max(count_leaves(first, depth + 1), 1) if alike else 1)


def _first(container: Any) -> Any:
    base: Any = next(base for base in CONTAINERS if is_a(container, base))
    # In one step, since another thread may be adding to it.
    return next(chain.from_iterable(map(base.values if base is dict else base.__iter__, [container])), None)


def _read_container(node: Node, defers: Defers) -> None:
    value = node.value
    is_set = is_a(value, set | frozenset)
    # A container of objects with handlers is never large by count: they are few, and each iteration's start needs them.
    node.is_large = node.is_bulky or (count_leaves(value) > LARGE_ITEMS and ask(Adapter.handler, _first(value)) is None)
    node.is_deferred = node.is_large and defers(node)
    node.slots = {("attr", name): item for name, item in slots.attributes(value).items()}
    if is_a(value, bytearray) or node.is_deferred:
        node.kind = Kind.WHOLE
    elif is_set:
        node.kind, members = Kind.WHOLE, slots.items(value)
        for place, member in enumerate(sorted(members, key=_stable_order) if not is_flat(members) else ()):
            node.links[f"{node.path}{{{place}}}"] = member
    elif node.is_large or is_a(value, tuple):
        node.kind = Kind.WHOLE if is_flat([_first(value)]) and is_flat(_members(value)) else Kind.TABLE
    elif type(value) in (list, deque) and slots.SCALARS.issuperset(map(type, slots.items(value))):
        node.kind = Kind.WHOLE
    else:
        node.kind, (node.slots, node.keys) = Kind.SLOTS, slots.read(value)
    if is_a(value, dict):
        _link(node, default_factory=class_member(type(value), "default_factory") and value.default_factory)


def _members(container: Any) -> list[Any]:
    return [*dict.keys(container), *dict.values(container)] if is_a(container, dict) else slots.items(container)


def _stable_order(value: Any) -> str:
    return str(address(value) if callable(value) else type(value))


def _read_class_or_module(node: Node) -> None:
    value = node.value
    if is_a(value, type) and is_user_module(getattr(value, "__module__", None) or "builtins"):
        node.kind, (node.slots, _) = Kind.SLOTS, slots.read(value)
        _link(node, **{name: it for name, it in vars(value).items() if name[:2] == "__" and inspect.isfunction(it)})
    else:
        node.kind = Kind.CODE


def _read_function(node: Node) -> None:
    function = node.value
    if (
        is_user_module(function.__module__)
        or is_user_module(function.__globals__.get("__name__"))
        or not address(function)
    ):
        node.kind, (node.slots, _) = Kind.SLOTS, slots.read(function)
        _link(node, __defaults__=function.__defaults__, __kwdefaults__=function.__kwdefaults__)
    else:
        node.kind = Kind.CODE


def _reduce(value: Any) -> tuple[str, Any] | None:
    return next(((it.name, data) for it in adapters() if (data := it.reduce(value)) is not None), None)


def _read_reduced(node: Node) -> bool:
    node.content = _reduce(node.value)
    if node.content is None:
        return False
    node.kind, value = Kind.REDUCED, node.value
    if type(value) is functools.partial:
        _link(node, func=value.func, args=value.args, keywords=value.keywords)
    elif type(value) in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        _link(node, __self__=value.__self__, __func__=getattr(value, "__func__", None))
    else:
        _link(node, __wrapped__=_wrapped(value))
        node.is_large = _link_held(node, value, node.content[1], 0) > LARGE_BYTES
    return True


def _link_held(node: Node, owner: Any, data: Any, depth: int) -> int:
    """Links the items of `data` that `owner` really holds, unlike those that reducing it made. Returns a rough size."""
    held = set(map(id, [owner()] if type(owner) is weakref.ref else gc.get_referents(owner)))
    size, waiting = 0, [data]
    seen = set()
    for item in waiting:
        cls = type(item)
        if is_atom(item) or id(item) in seen:
            size += len(item) if cls in (str, bytes) else 8
            continue
        seen.add(id(item))
        if id(item) in held or depth > MAX_DEPTH:
            node.links[f"{node.path}.<{len(node.links)}>"] = item
        elif cls in (list, tuple, dict):
            members = [*item, *item.values()] if cls is dict else item
            size += 64 * len(members)
            waiting += () if is_flat(members) else members
        elif (array := live_array(item)) is not None:
            size += array.nbytes
        elif ask(Adapter.handler, item) is None and (inner := _reduce(item)) is not None:
            size += _link_held(node, item, inner[1], depth + 1)
        else:
            node.links[f"{node.path}.<{len(node.links)}>"] = item
    return size


def _read_object(node: Node, defers: Defers) -> None:
    value, cls = node.value, type(node.value)
    is_plain = slots.plain_base(cls) is not None
    if callable(value) and not is_user_module(cls.__module__) and address(value):
        node.kind = Kind.CODE
    elif is_outside(value):
        node.reason = "which lives outside the run's own thread"
    elif ask(Adapter.is_transparent, value) is False or issubclass(cls, io.IOBase):
        node.reason = "whose state cannot be read"
    elif is_plain and not is_user_module(cls.__module__) and (held := _held_outside(value)):
        node.reason = f"which holds a {held}"
    elif is_plain and issubclass(cls, CONTAINERS):
        _read_container(node, defers)
    elif is_plain:
        node.kind, (node.slots, _) = Kind.SLOTS, slots.read(value)
    else:
        node.kind = Kind.SEALED
        if is_user_module(cls.__module__):
            node.slots = {("attr", name): item for name, item in slots.attributes(value).items()}


def is_outside(value: Any) -> bool:
    classes = (vars(sys.modules[module]).get(name) for module, name in _OUTSIDE.items() if module in sys.modules)
    return issubclass(type(value), tuple(filter(None, classes)))


def _held_outside(value: Any) -> str | None:
    for item in slots.attributes(value).values():
        several = list(islice(item.values() if type(item) is dict else item, 2)) if type(item) in CONTAINERS else [item]
        for one in several:
            if not is_atom(one) and is_outside(one):
                return type(one).__name__
    return None


class _Hashing:
    def __init__(self) -> None:
        self.hasher = xxhash.xxh3_64()

    def write(self, data: Any) -> None:
        self.hasher.update(data)


class _Sealer(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        """A class need not be found under its name, and those of pybind11 often are not."""
        return f"{value.__module__}.{value.__qualname__}" if is_a(value, type) else None


def seal(value: Any) -> str | None:
    """A hash of what the pickle protocol says of a value, which is never stored. None if it says nothing."""
    if inspect.isgenerator(value):
        return "not begun" if inspect.getgeneratorstate(value) == inspect.GEN_CREATED else None
    hashing = _Hashing()
    try:
        reduced = value.__reduce_ex__(5)
        own = slots.attributes(value) if is_user_module(type(value).__module__) else None
        parts = [reduced] if type(reduced) is str else list(reduced[1:])
        parts = [list(it) if hasattr(it, "__next__") else it for it in parts if not _is_only(it, own)]
        pickler = _Sealer(hashing, 5)
        pickler.fast = True  # or the stream would depend on which equal values happen to be shared
        pickler.dump(parts)
    except Exception:  # every type refuses in its own way; the caller then reports the value as lost
        return None
    return hashing.hasher.hexdigest()


def _is_only(state: Any, attributes: dict[str, Any] | None) -> bool:
    """Whether a pickled state is just the attributes, which are saved one by one."""
    return attributes is not None and (state is None or (type(state) is dict and state.keys() == attributes.keys()))
