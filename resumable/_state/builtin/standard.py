"""The adapter for Python's own types that keep their state in C. It lists all that a checkpoint may make it call."""

import array
import csv
import datetime
import functools
import gc
import io
import itertools
import logging
import operator
import re
import sys
import threading
import types
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from contextvars import ContextVar, copy_context
from typing import Any

import numpy as np

from resumable._cpython.looking import defines, is_a
from resumable._protocols import Adapter
from resumable._state.base import in_flight, slots
from resumable._state.base.slots import DEAD_PROXY
from resumable._state.builtin import caches, files
from resumable._state.codec.tree import is_atom, listed
from resumable._state.iterators import live

#: What the pickle protocol may name. None of these calls a function that it is given, as `map` would.
_CONSTRUCTORS: dict[str, Any] = {
    maker.__name__: maker
    for maker in (
        *(iter, reversed, enumerate, zip, operator.itemgetter, functools.partial, datetime.time, datetime.timezone),
        *(itertools.chain, itertools.count, itertools.cycle, itertools.islice, itertools.repeat, itertools.product),
        *(itertools.combinations, itertools.permutations, itertools.zip_longest),
    )
}
_BUFFERS: dict[str, Any] = {"StringIO": io.StringIO, "BytesIO": io.BytesIO}
_SEQUENCES = (list, tuple, range, str, bytes, bytearray, deque, dict, set, frozenset, np.ndarray, array.array)
_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}
_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
_FRESH: dict[str, Callable[[], Any]] = {
    "lock": threading.Lock,
    "RLock": threading.RLock,
    "object": object,
    "ellipsis": lambda: ...,
}
_DIALECT = "delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace strict".split()
_FRESH_TYPES = {type(make()): name for name, make in _FRESH.items()}


def _by_pickle_protocol(value: Any) -> list[Any] | None:
    cls = type(value)
    maker: Any
    arguments: Any
    state: Any
    is_deprecated = cls.__module__ == "itertools" and sys.version_info >= (3, 12)
    try:
        with warnings.catch_warnings(action="ignore") if is_deprecated else nullcontext():
            maker, arguments, state = (*value.__reduce__(), None)[:3]
    except TypeError:  # how a type says that it has no such protocol
        return None
    if cls is itertools.cycle and state[1] and not operator.length_hint(arguments[0], 1):
        arguments = (iter(state[0]),)  # the end of one lap is the start of the next
    is_listed = _CONSTRUCTORS.get(getattr(maker, "__name__", "")) is maker
    return ["call", maker.__name__, arguments, state] if is_listed and _is_inert(maker, arguments) else None


def _is_inert(maker: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether the call, and iterating what it makes, runs no other code than the `__next__` of an iterator."""
    if maker in (functools.partial, operator.itemgetter, itertools.repeat):
        return True
    if maker in (itertools.product, itertools.combinations, itertools.permutations):  # these read their sources at once
        return all(type(argument) in (tuple, int) for argument in arguments)
    if maker is iter and len(arguments) == 1 and not defines(type(arguments[0]), "__iter__"):
        return defines(type(arguments[0]), "__getitem__")  # Python's own iterator then counts the indices
    is_iterable = [
        (defines(type(it), "__iter__") or defines(type(it), "__getitem__")) and not is_a(it, Iterator)
        for it in arguments
    ]
    is_plain = all(type(it) in _SEQUENCES for it, check in zip(arguments, is_iterable) if check)
    return is_plain and not (maker is iter and len(arguments) != 1)


def _is_over(name: str, arguments: tuple[Any, ...], state: Any) -> bool:
    """Whether this is how an iterator that has run out describes itself."""
    if name == "islice":
        return arguments[1:] == (0,) and not state
    return name in ("iter", "reversed", "chain") and state is None and not any(map(operator.length_hint, arguments))


def _has_plain_method(value: Any, name: str) -> bool:
    if name.startswith("__") and name not in ("__next__", "__getitem__", "__contains__"):
        return False
    is_container = is_a(value, list | dict | set | deque | str | Iterator | io.IOBase)
    return is_container or type(value).__module__.startswith(("random", "numpy.random"))


def _csv_writer(writer: Any) -> list[Any] | None:
    """A log's writer is often made at the first row, when its columns are known. It shows its file only to `gc`."""
    owners = (getattr(it, "__self__", None) for it in gc.get_referents(writer))
    file = next((it for it in owners if issubclass(type(it), io.IOBase)), None)
    if file is None or file.closed:
        return None
    return ["csv writer", file, {name: getattr(writer.dialect, name) for name in _DIALECT}]


def _same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) in (list, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    return is_atom(old) and bool(old == new)


class StandardAdapter(Adapter):
    name = "python"

    def reduce(self, value: Any) -> Any | None:
        cls = type(value)
        if cls is types.MethodType:
            return ["bound", value.__func__, value.__self__]
        if cls in _METHODS:
            is_plain = _has_plain_method(value.__self__, value.__name__)
            return ["method", value.__self__, value.__name__] if is_plain else None
        if cls is types.GeneratorType:
            return ["spent"] if value.gi_frame is None else None
        if cls in _FRESH_TYPES:
            return ["fresh", _FRESH_TYPES[cls]]
        if cls is threading.Condition:
            return ["condition", value.acquire.__self__]
        if files.is_closed(value):
            return ["closed file", str(getattr(value, "name", ""))]
        if in_flight.is_finished_thread(value):
            return ["finished thread"]
        if in_flight.is_semaphore(value):
            return ["semaphore", *in_flight.permits(value)]
        if cls.__module__ == "typing" or cls in (types.GenericAlias, types.UnionType):
            return ["fresh", "annotation"]  # a new signature needs one, but nothing depends on which
        if cls is ContextVar:
            return ["context", value.name, [value.get()] if value in copy_context() else []]
        if issubclass(cls, threading.local) and not defines(cls, "__slots__"):
            return ["local", dict(vars(value)), *[cls] * (cls is not threading.local)]
        if cls in _VIEWS:
            return ["view", _VIEWS[cls], *gc.get_referents(value)]
        if cls in _BUFFERS.values():
            return ["buffer", cls.__name__, None if value.closed else value.__getstate__()[:-1]]
        if cls is array.array:
            return ["array", value.typecode, value.tobytes()]
        if cls is weakref.ref:
            return ["weak", value()]
        if cls in weakref.ProxyTypes:
            return ["weak proxy", slots.proxied(value)]
        if value is DEAD_PROXY:
            return ["weak proxy", None]
        if issubclass(cls, functools.partial) and cls is not functools.partial:
            return ["partial", cls, value.func, value.args, value.keywords, dict(vars(value))]
        if cls is types.MappingProxyType:
            return ["proxy", *gc.get_referents(value)]
        if (cls.__module__, cls.__name__) == ("_csv", "writer"):
            return _csv_writer(value)
        if cls is re.Pattern:
            return ["pattern", value.pattern, value.flags]
        if issubclass(cls, logging.Logger):
            return ["logger", value.name]
        if caches.is_users(value):
            return ["cache", value.__wrapped__, *value.cache_parameters().values(), caches.read(value)]
        is_built_in = cls.__module__ in ("builtins", "itertools", "collections", "array")
        is_iterator = is_built_in and isinstance(value, Iterator)
        return _by_pickle_protocol(value) if is_iterator or cls in _CONSTRUCTORS.values() else None

    def rebuild(self, data: Any) -> Any:
        if live.is_data(data):
            return live.rebuild(data)
        match data:
            case ["call", name, tuple(arguments), state] if _is_inert(_CONSTRUCTORS[name], arguments):
                made = _CONSTRUCTORS[name](*arguments)
                if state is not None:
                    made.__setstate__(state)
                if _is_over(name, arguments, state):
                    next(made, None)  # so that it stays at its end, and is described as the saved one was
                return made
            case ["bound", function, owner]:
                return types.MethodType(function, owner)
            case ["method", owner, str(name)] if _has_plain_method(owner, name):
                if type(method := getattr(type(owner), name).__get__(owner)) in _METHODS:
                    return method
            case ["spent"]:
                spent = (item for item in range(0))
                spent.close()
                return spent
            case ["fresh", name]:
                return Any if name == "annotation" else _FRESH[name]()
            case ["condition", lock] if type(lock) in _FRESH_TYPES:
                return threading.Condition(lock)
            case ["closed file", str(name)]:
                return files.make_closed(name)
            case ["finished thread"]:
                return in_flight.make_finished_thread()
            case ["semaphore", int(free), int() | None as bound]:
                return in_flight.make_semaphore(free, bound)
            case ["view", name, dict(mapping)] if name in _VIEWS.values():
                return getattr(dict, name)(mapping)
            case ["weak", target]:
                # The temporary set dies at once, which gives a dead reference.
                return weakref.ref(set() if target is None else target)
            case ["weak proxy", target]:
                return weakref.proxy(set() if target is None else target)
            case ["partial", type() as cls, *state] if issubclass(cls, functools.partial) and not hasattr(
                cls, "__del__"
            ):
                made = functools.partial.__new__(cls, state[0])
                functools.partial.__setstate__(made, tuple(state))  # type: ignore[attr-defined]
                return made
            case ["proxy", dict(mapping)]:
                return types.MappingProxyType(mapping)
            case ["csv writer", io.IOBase() as file, dict(dialect)]:
                return csv.writer(file, **dialect)
            case ["pattern", pattern, int(flags)]:
                return re.compile(pattern, flags)
            case ["logger", str(name)]:
                return logging.getLogger(name)
            case ["array", str(code), bytes(content)]:
                return array.array(code, content)
            case ["buffer", name, _] if self.refill(made := _BUFFERS[name](), data):
                return made
            case ["context", str(name), _] if self.refill(made := ContextVar(name), data):
                return made
            case ["local", _] if self.refill(made := threading.local(), data):
                return made
            case ["local", _, type() as cls] if issubclass(cls, threading.local) and not defines(cls, "__del__"):
                if self.refill(made := threading.local.__new__(cls), data):
                    return made
            case ["cache", function, size, is_typed, _]:
                if self.refill(made := functools.lru_cache(size, is_typed)(function), data):
                    return made
        raise ValueError("unknown or malformed Python value")

    def refill(self, value: Any, data: Any) -> bool:
        if live.is_data(data):
            return live.refill(value, data)
        match data:
            case ["cache", _, _, _, entries] if caches.is_users(value):
                caches.fill(value, listed(entries))
            case ["array", code, bytes(content)] if type(value) is array.array and value.typecode == code:
                value[:] = array.array(code, content)
            case ["buffer", name, None] if type(value) is _BUFFERS[name]:
                value.close()
            case ["buffer", name, tuple(state)] if type(value) is _BUFFERS[name] and not value.closed:
                value.__setstate__((*state, None))
            case ["context", _, list(held)] if type(value) is ContextVar:
                for item in held:
                    value.set(item)
            case ["local", dict(attributes), *rest] if [type(value)] == (rest or [threading.local]):
                vars(value).clear()
                vars(value).update(attributes)
            case ["spent"] if type(value) is types.GeneratorType:
                return value.gi_frame is None  # to close it would run its `finally` blocks again
            case _:
                # A value that is already in the saved state must not be replaced, since a running loop may hold it.
                found = self.reduce(value)
                if _same(found, data):
                    return True
                if not (found and found[0] == "call" and _same(found[:3], data[:3]) and data[3] is not None):
                    return False
                value.__setstate__(data[3])
        return True
