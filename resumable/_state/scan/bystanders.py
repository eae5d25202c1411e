"""Values that none of the loops' code names, yet which may change as they run.

These are the globals of libraries that have no adapter, such as a store of parameters, and the variables of the
functions that called the one with the run. There are thousands, and nearly all stay as they are. So they get names as
the loops begin, and later scans take in only those that a quick look finds changed.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Hashable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from resumable._cpython.bytecode import accumulated, all_names
from resumable._cpython.looking import is_orderly
from resumable._cpython.pictures import Picture
from resumable._cpython.user_code import has_adapter, is_user_module
from resumable._plugins import adapters, ask, live_array
from resumable._protocols import Adapter, Role
from resumable._state.base import slots
from resumable._state.base.scopes import Scope
from resumable._state.base.thresholds import LARGE_BYTES
from resumable._state.builtin.harmless import is_harmless, is_harmless_module, is_plumbing
from resumable._state.builtin.randomness import GLOBAL
from resumable._state.codec.catalog import address, package_of
from resumable._state.codec.tree import freeze, is_atom, tree_digest
from resumable._state.scan.graph import Scan

BYSTANDERS = "<bystanders>"
#: A value that leads to more objects than this is not watched, unless it is a library's and holds arrays.
MOST_OBJECTS = 2000
_CONTAINERS = (list, tuple, deque, set, frozenset)


class _Look:
    """What a value holds, in a form that is quick to compare."""

    def __init__(self, value: Any, scan: Scan) -> None:
        self._scan, self._ignored = scan, set(map(id, scan.ignored.values()))
        #: Arrays, generators and floats, which are results. Then integers, which may be counts. Then all the rest.
        self.results: list[Hashable] = []
        self.integers: list[int] = []
        self.others: list[Any] = []
        #: It holds only what can be saved, and is small.
        self.is_plain = True
        self.has_arrays = self.has_objects = self.is_ignored = False
        #: It holds something that the loops' code leads to as well.
        self.is_shared = False
        #: The containers and plain objects in it. None if it holds anything else but plain values and classes.
        self.holders: list[Any] | None = []
        waiting, seen = [value], set[int]()
        for item in waiting:
            if is_atom(item):
                self._add_atom(item)
            elif id(item) not in seen:
                seen.add(id(item))
                self.is_shared |= self._is_in_reach(item) and not callable(item)
                try:
                    waiting += self._inside(item)
                except Exception:  # like any other value that cannot be saved
                    self.is_plain, self.holders = False, None
            if len(waiting) > MOST_OBJECTS:
                self.is_plain, self.holders = False, None
                del waiting[MOST_OBJECTS:]

    def _add_atom(self, item: Any) -> None:
        if type(item) is float:
            self.results.append(item.hex())
        elif type(item) is int:
            self.integers.append(item)
        else:
            self.others.append(item)

    def _note_holder(self, item: Any) -> None:
        if self.holders is not None:
            self.holders.append(item)

    def _inside(self, item: Any) -> list[Any]:
        cls = type(item)
        self.others.append(cls)
        if id(item) in self._ignored:
            self.is_ignored = True
            return []
        if cls is dict:
            self._note_holder(item)
            return [part for pair in slots.first_pairs(item, MOST_OBJECTS) for part in pair]
        if cls in _CONTAINERS and len(item) <= MOST_OBJECTS:
            self._note_holder(item)
            return slots.items(item)
        if (array := live_array(item)) is not None:
            self.holders = None
            is_small = array.nbytes <= LARGE_BYTES
            self.results.append(array.digest() if is_small else array.sample())
            self.has_arrays, self.is_plain = True, self.is_plain and (is_small or self._is_in_reach(item))
            return []
        return self._inside_object(item)

    def _inside_object(self, item: Any) -> list[Any]:
        cls, handler = type(item), ask(Adapter.handler, item)
        if any(item is generator for generator in GLOBAL.values()):  # which is saved in any case
            return []
        if handler is not None and handler.role is Role.GENERATOR:
            self.results.append(tree_digest(freeze(handler.state())))
            self.has_arrays, self.holders = True, None
        elif handler is not None or issubclass(cls, type | FunctionType | ModuleType) or is_harmless(item):
            self.is_plain &= self._is_in_reach(item) or is_plumbing(item) or (cls is type and address(item) is not None)
            self.holders = self.holders if handler is None else None
        elif slots.plain_base(cls) is not None and not issubclass(cls, _CONTAINERS):
            self.has_objects |= is_user_module(cls.__module__)
            self._note_holder(item)
            return list(slots.read(item)[0].values())
        else:
            self.is_plain, self.holders = self.is_plain and self._is_in_reach(item), None
        return []

    def _is_in_reach(self, item: Any) -> bool:
        return self._scan.node(item) is not None


class _Watched(NamedTuple):
    scope: Scope
    name: str
    first: _Look
    is_librarys: bool


class Bystanders(Scope):
    """As one scope, whose variables are named after their modules or functions."""

    holds_settings = False

    def __init__(self) -> None:
        super().__init__(BYSTANDERS, "", {})
        self._watched: dict[str, _Watched] = {}
        self._changed: set[str] = set()
        self._shown: list[str] = []
        #: By path, the libraries' values that are as they first were, and are not looked through while they stay so.
        self._pictures: dict[str, tuple[Any, Picture]] = {}

    def choose(self, scan: Scan) -> Scope:
        """For the baseline: picks what to watch, and shows all of it."""
        self._watched, self._changed, self._pictures = {}, set(), {}
        scopes = [*((it, False) for it in scan.reach.callers()), *((it, True) for it in _library_scopes(scan))]
        for scope, is_librarys in scopes:
            for name, value in scope.read().items():
                if _may_be_state(name, value, is_librarys) and not scan.ignore.matches(f"{scope.label}:{name}"):
                    self._consider(_Watched(scope, name, _Look(value, scan), is_librarys), value)
        self._shown = list(self._watched)
        return self

    def _consider(self, watched: _Watched, value: Any) -> None:
        look, holders, path = watched.first, watched.first.holders, f"{watched.scope.label}:{watched.name}"
        del look._scan, look.holders  # which would keep all that they have found alive
        if path in self._watched or look.is_ignored or not (look.is_plain or (watched.is_librarys and look.has_arrays)):
            return
        self._watched[path] = watched
        if watched.is_librarys and holders is not None:
            self._pictures[path] = value, Picture(holders)

    def _is_as_pictured(self, path: str, value: Any) -> bool:
        first, picture = self._pictures.get(path, (None, None))
        if picture is not None and value is first and picture.is_current():
            return True
        self._pictures.pop(path, None)
        return False

    def changed(self, scan: Scan) -> Scope:
        """For any later scan: shows those that have changed. Only a save looks for more of them."""
        for path, value in self._values(self._watched if scan.is_full else ()):
            if path in self._changed or self._is_as_pictured(path, value):
                continue
            if _has_changed(self._watched[path], value, _Look(value, scan)):
                self._changed.add(path)
        if scan.is_full:
            self._watched = {path: it for path, it in self._watched.items() if path in self._changed or _may_change(it)}
        self._shown = [path for path in self._watched if path in self._changed]
        return self

    def _values(self, paths: Any) -> Iterator[tuple[str, Any]]:
        variables: dict[Scope, dict[str, Any]] = {}
        for path in paths:
            scope, name, *_ = self._watched[path]
            if scope not in variables:
                variables[scope] = scope.read()
            if name in variables[scope]:
                yield path, variables[scope][name]

    def read(self) -> dict[str, Any]:
        return dict(self._values(self._shown))

    def write(self, name: str, value: Any) -> None:
        self._changed.add(name)
        self._pictures.pop(name, None)
        self._watched[name].scope.write(self._watched[name].name, value)

    def has(self, name: str) -> bool:
        return name in self._watched


def _library_scopes(scan: Scan) -> Iterator[Scope]:
    packages = {package_of(node.value) for node in scan.nodes} - sys.stdlib_module_names
    packages -= {adapter.name for adapter in adapters()}
    packages = {it for it in packages if not (is_user_module(it) or has_adapter(it) or is_harmless_module(it))}
    for name, module in sorted(sys.modules.copy().items()) if packages else ():
        if name.partition(".")[0] in packages and issubclass(type(module), ModuleType):
            yield Scope(name, name, object.__getattribute__(module, "__dict__"))


def _may_be_state(name: str, value: Any, is_librarys: bool) -> bool:
    cls = type(value)
    if name.startswith("__") or not is_orderly(value) or issubclass(cls, type | FunctionType | ModuleType):
        return False
    if is_atom(value):
        return cls in (int, float) or value is None or not is_librarys
    if cls in (tuple, frozenset) or slots.is_proxy(value):
        return False
    try:
        return not is_harmless(value)
    except Exception:  # it could not be saved, and only what can be is watched
        return False


def _may_change(watched: _Watched) -> bool:
    """Whether to go on watching a value that the first step has left alone.

    A caller's plain variable that shares nothing with the loops is its own, as a flag that a signal handler sets is.
    """
    return watched.is_librarys or watched.first.is_shared or watched.first.has_arrays or watched.first.has_objects


def _has_changed(watched: _Watched, value: Any, now: _Look) -> bool:
    first = watched.first
    if now.is_ignored or not (now.is_plain or now.has_arrays):
        return False
    if now.results != first.results:
        return True
    if not watched.is_librarys:
        return now.integers != first.integers or now.others != first.others
    # A library's flag may say that it has set something up in this process, and must not come back without that.
    return now.integers != first.integers and _is_counted(watched, value)


def _is_counted(watched: _Watched, value: Any) -> bool:
    """Whether the library's code computes the value, or something in it, as it would a count or a seed."""
    members = [it for cls in type(value).__mro__ for it in vars(cls).values()]
    if any(type(it) is FunctionType and "." in accumulated(it.__code__) for it in members):
        return True
    own = list(watched.scope.namespace.values())
    own += [member for it in own if type(it) is type for member in vars(it).values()]
    functions = (it for it in own if type(it) is FunctionType)
    target = watched.name if is_atom(value) else "."
    return any(watched.name in all_names(it.__code__) and target in accumulated(it.__code__) for it in functions)
