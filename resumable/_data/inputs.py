"""What a replayed source can read of the program while its pass goes on, to tell whether the loop's body changes it."""

from __future__ import annotations

import gc
import queue
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import cycle, islice
from types import CellType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

from resumable._cpython.bytecode import all_names, loaded_variables, operands
from resumable._cpython.frames import read_locals
from resumable._cpython.looking import defines, is_a
from resumable._cpython.user_code import is_user_module
from resumable._errors import Unstorable
from resumable._plugins import adapter_named, ask, live_array
from resumable._protocols import Adapter, Handler, Role
from resumable._state.base import slots
from resumable._state.base.in_flight import is_awaited
from resumable._state.builtin.harmless import is_harmless
from resumable._state.codec.tree import Encoder, is_atom, tree_digest
from resumable._state.scan.reading import is_outside

_MOST_OBJECTS, _MOST_ITEMS = 1000, 32
#: Larger arrays and containers are only sampled.
_HASHED_BYTES, _HASHED_ITEMS = 1 << 18, 10_000
_ENTRIES = ("__iter__", "__next__", "__getitem__", "__getitems__", "__len__", "__call__")
_CODELESS = ("builtins", "itertools", "_collections", "_io")
_CONTAINERS = (dict, list, set, deque, tuple)

_reduced_by_adapters: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


class _Watched(NamedTuple):
    label: str
    holder: Any
    name: str  # of an attribute or a variable; empty for the holder's content
    was: Any


class Inputs:
    """A snapshot of what a source can read. Of the user's objects, only attributes that its code names count.

    `item` is what the source has just handed out, which the body may do with as it likes.
    """

    def __init__(self, roots: Iterable[Any], item: Any = None) -> None:
        self.generators: list[Handler] = []
        #: Whether fetching runs any code that could draw a number or read a variable.
        self.runs_code = False
        #: What it was found to be made of.
        self.functions: list[FunctionType] = []
        self.iterators: list[Any] = []
        self.links_to_threads: set[int] = set()  # the identities of its queues and threads
        self._watched: dict[tuple[int, str], _Watched] = {}
        self._names, self._assigned = set(_ENTRIES), set[str]()
        self._seen = {id(part): part for part in _parts(item)}
        self._holders: list[Any] = []
        #: Objects whose handlers say which attributes read state. They are visited last, once all names are known.
        self._knowing: list[tuple[Handler, Any, str]] = []
        self._waiting = deque((root, "its data") for root in roots)
        while self._waiting and len(self._seen) < _MOST_OBJECTS:
            self._visit(*self._waiting.popleft())
            for holder in self._holders if not self._waiting else ():  # again, as more names have come up
                self._add_named(holder)
            while self._knowing and not self._waiting:
                self._add_if_read(*self._knowing.pop())
        self._seen, self._holders, self._knowing = {}, [], []

    def changed(self) -> str | None:
        """Names a value that has changed since the snapshot, if any. The source must not have run in between."""
        return next((it.label for it in self._watched.values() if not _same(it.was, _read(it.holder, it.name))), None)

    def keep_only_settings(self) -> None:
        """Watches only what the source cannot change itself, so that `changed` may be called after it has run."""
        if self.runs_code:
            kept = {key: it for key, it in self._watched.items() if it.name and is_atom(it.was)}
            self._watched = {key: it for key, it in kept.items() if it.label.rpartition(".")[2] not in self._assigned}
        else:  # it only counts its way through containers, which are restored in place
            lists = (it for it in self._watched.values() if type(it.holder) is list)
            self._watched = {(id(it.holder), "len"): it._replace(name="len", was=len(it.holder)) for it in lists}

    def _visit(self, value: Any, label: str) -> None:
        kind = type(value)
        if is_atom(value) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if issubclass(kind, Iterator):
            self.iterators.append(value)
        if issubclass(kind, queue.Queue | queue.SimpleQueue | threading.Thread):
            self.links_to_threads.add(id(value))
        if kind is FunctionType:
            self._add_function(value)
        elif kind is GeneratorType:
            self._add_generator(value, label)
        elif issubclass(kind, type | ModuleType):
            self._add_holder(value, value.__module__ if issubclass(kind, type) else value.__name__)
        elif issubclass(kind, FrameType | queue.Queue) or is_outside(value) or is_harmless(value) or is_awaited(value):
            self.runs_code = True
        elif (kind in _CONTAINERS or not is_user_module(kind.__module__)) and issubclass(kind, _CONTAINERS):
            self._add_container(value, label)
        else:
            self._add_instance(value, label)

    def _add_instance(self, value: Any, label: str) -> None:
        if live_array(value) is not None:
            self._watch(value, "", label)
        elif (handler := ask(Adapter.handler, value)) is not None and handler.role is not Role.PLAIN:
            self._add_object(handler, label)
        elif handler is not None and handler.blind_attributes:
            self._knowing.append((handler, value, label))
        elif _is_a_librarys_value(value):  # its attributes are caches, which reading it fills
            self.runs_code = True
            self._watch(value, "", label)
        else:
            self._add_other(value, label)

    def _add_if_read(self, handler: Handler, value: Any, label: str) -> None:
        self.runs_code = True
        named = self._names.intersection(dir(value))
        if not named or not named <= handler.blind_attributes:
            self._add_other(value, label)

    def _add_other(self, value: Any, label: str) -> None:
        kind = type(value)
        if not self._add_holder(value, kind.__module__):
            self.runs_code |= kind.__module__ not in _CODELESS or callable(value)
            held = gc.get_referents(value) if ask(Adapter.is_transparent, value) is not False else []
            own: Any = getattr(value, "__dict__", None) if kind.__dictoffset__ else None  # a library's own business
            held = [
                it for part in held[:_MOST_ITEMS] for it in (list(part.values()) if part is own is not None else [part])
            ]
            self._waiting += ((it, label) for it in held if kind is not cycle or type(it) is not list)  # its own cache

    def _add_container(self, value: Any, label: str) -> None:
        if not is_a(value, tuple):
            self._watch(value, "", label)
        if is_a(value, dict):
            self._waiting += ((it, label) for it in list(islice(dict.values(value), _MOST_ITEMS)))
        elif len(value) <= _MOST_ITEMS:  # sources or transforms; anything else in a list is taken for items
            self._waiting += ((it, label) for it in slots.items(value) if _may_run(it))

    def _add_object(self, handler: Handler, label: str) -> None:
        self.runs_code = True
        if handler.role is Role.GENERATOR:
            self.generators.append(handler)
        elif handler.role is Role.WEIGHTS:
            self._watch(handler.target, "", label)
        elif handler.role is Role.DATA:
            self._waiting += ((it, f"{label}.{name}") for name, it in handler.attributes().items())

    def _add_generator(self, generator: Any, label: str) -> None:
        self.runs_code, frame = True, generator.gi_frame
        variables = read_locals(frame) if frame is not None else {}
        used, named = loaded_variables(generator.gi_code), set(map(id, variables.values()))
        self._waiting += ((value, name) for name, value in variables.items() if name in used)
        # The rest are its function, and the iterators of its `for` statements.
        held = (it for it in gc.get_referents(generator) if id(it) not in named and type(it) not in (dict, CellType))
        self._waiting += ((it, label) for it in held)

    def _add_function(self, function: FunctionType) -> None:
        self.runs_code = True
        self.functions.append(function)
        code, namespace = function.__code__, function.__globals__
        self._names |= all_names(code)
        self._assigned |= operands(code, "STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._waiting += ((it, f"a default of {code.co_name}") for it in defaults)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._watch(cell, name, name)
        if is_user_module(namespace.get("__name__")):
            for name in sorted(operands(code, "LOAD_GLOBAL") & namespace.keys()):
                self._watch(namespace, name, name)

    def _add_holder(self, value: Any, module: str) -> bool:
        """Follows `value` if it is an object, a class or a module of the user's, and returns whether it is."""
        if is_users := is_user_module(module):
            self.runs_code = True
            self._holders.append(value)
            self._waiting += ((it, "") for it in (value.__bases__ if is_a(value, type) else [type(value)]))
        return is_users

    def _add_named(self, holder: Any) -> None:
        title = holder.__name__ if issubclass(type(holder), type | ModuleType) else type(holder).__name__
        for name in sorted(_attributes(holder).keys() & self._names):
            self._watch(holder, name, f"{title}.{name}")

    def _watch(self, holder: Any, name: str, label: str) -> None:
        if (id(holder), name) not in self._watched:
            place = self._watched[id(holder), name] = _Watched(label, holder, name, _read(holder, name))
            self._waiting += [(place.was, label)] if name else []


def _attributes(holder: Any) -> Any:
    return vars(holder) if issubclass(type(holder), type | ModuleType) else slots.attributes(holder)


def _is_a_librarys_value(value: Any) -> bool:
    """Such as a table: an adapter for its library saves it whole."""
    cls = type(value)
    if cls not in _reduced_by_adapters:
        adapter = adapter_named(cls.__module__.partition(".")[0])
        _reduced_by_adapters[cls] = (
            adapter is not None and defines(cls, "__len__") and adapter.reduce(value) is not None
        )
    return _reduced_by_adapters[cls]


def _digest_if_short(value: Any) -> Hashable:
    if len(value) > _HASHED_ITEMS:
        return len(value)
    try:
        return tree_digest(Encoder().encode(value))
    except Unstorable:  # it holds objects, which are not watched
        return len(value)


def _may_run(value: Any) -> bool:
    is_data = issubclass(type(value), _CONTAINERS) or is_atom(value) or live_array(value) is not None
    return not is_data and (callable(value) or is_a(value, Iterable) or defines(type(value), "__getitem__"))


def _parts(item: Any, depth: int = 0) -> Iterator[Any]:
    yield item
    if depth < 3 and issubclass(type(item), (dict, list, tuple)):
        for part in islice(dict.values(item) if is_a(item, dict) else item, _MOST_ITEMS):
            yield from _parts(part, depth + 1)


def _read(holder: Any, name: str) -> Any:
    if not name:
        return _content(holder)
    if type(holder) is CellType:
        return next(iter(gc.get_referents(holder)), None)
    return len(holder) if type(holder) is list else (holder if type(holder) is dict else _attributes(holder)).get(name)


def _content(holder: Any) -> Hashable:
    if (array := live_array(holder)) is not None:
        is_cheap = array.nbytes <= _HASHED_BYTES
        return (array.digest() if is_cheap else ascii(array.sample())) if array.mutable else None
    if _reduced_by_adapters.get(type(holder)):
        return _digest_if_short(holder)
    if not issubclass(type(holder), _CONTAINERS):
        return ascii(ask(Adapter.weights_mark, [holder]))
    items = list(islice(dict.values(holder) if is_a(holder, dict) else holder, _HASHED_ITEMS))
    return hash((len(holder), *(map(hash, items) if slots.SCALARS.issuperset(map(type, items)) else map(id, items))))


def _same(was: Any, now: Any) -> bool:
    return was is now or (type(was) is type(now) and is_atom(was) and bool(was == now))
