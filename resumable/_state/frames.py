"""All access to frames: their variables, and which `for` statement drives an iterator."""

from __future__ import annotations

import ctypes
import gc
import inspect
import sys
from collections.abc import Iterator, MutableMapping
from types import CodeType, FrameType
from typing import Any

from resumable._state import classes
from resumable._state.bytecode import REFLECTIVE, flow

_SNAPSHOTS = sys.version_info < (3, 13)  # until then, `f_locals` is a copy that the frame keeps
_LOOP_CODE = ("resumable._loops.", "resumable._state.")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _caller() -> FrameType:
    """The innermost frame outside the loops' own code."""
    return next(frame for frame in _outward(sys._getframe(1)) if not _module(frame).startswith(_LOOP_CODE))


def calling_module() -> str:
    """The module of whoever called the function that calls this."""
    return _module(sys._getframe(2))


def _read_locals(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    values = dict(snapshot)
    _forget(frame, snapshot)
    return values


def _forget(frame: FrameType, snapshot: Any) -> None:
    """Empty the frame's copy, which would keep tensors alive, unless the user may hold it as `locals()`."""
    code = frame.f_code
    is_copy = _SNAPSHOTS and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and frame.f_trace is None and not REFLECTIVE & set(code.co_names):
        snapshot.clear()


class Scope:
    """Named variables. `label` prefixes their paths, and `name` identifies the scope between processes."""

    #: Variables that the code cannot read again, and those that only a later notebook cell could.
    dead: frozenset[str] = frozenset()
    idle: frozenset[str] = frozenset()
    #: Variables that set the run up: arguments, and the targets of enclosing `for` statements.
    arguments: frozenset[str] = frozenset()
    targets: frozenset[str] = frozenset()

    def __init__(self, name: str, label: str, namespace: MutableMapping[str, Any]) -> None:
        self.name, self.label, self.namespace = name, label, namespace

    def read(self) -> dict[str, Any]:
        return dict(self.namespace)

    def write(self, name: str, value: Any) -> None:
        self.namespace[name] = value

    def has(self, name: str) -> bool:
        """Whether the code has such a variable, bound or not."""
        return name in self.namespace


class Locals(Scope):
    def __init__(self, name: str, label: str, frame: FrameType) -> None:
        super().__init__(name, label, {})
        self._frame, code = frame, frame.f_code
        self.dead = flow(code).dead(frame.f_lasti)
        self.targets = frozenset(flow(code).loop_targets(frame.f_lasti))
        packed = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
        count = code.co_argcount + code.co_kwonlyargcount + packed
        self.arguments = frozenset(code.co_varnames[:count] + code.co_freevars)

    def read(self) -> dict[str, Any]:
        return _read_locals(self._frame)

    def write(self, name: str, value: Any) -> None:
        snapshot = self._frame.f_locals
        snapshot[name] = value
        if _SNAPSHOTS:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))
            _forget(self._frame, snapshot)

    def has(self, name: str) -> bool:
        code = self._frame.f_code
        return name in code.co_varnames + code.co_cellvars + code.co_freevars


class Globals(Scope):
    """The globals of one module, of which only those in `named` are looked at."""

    def __init__(self, namespace: dict[str, Any], is_root: bool) -> None:
        module = str(namespace.get("__name__"))
        super().__init__("<globals>" if is_root else f"<globals of {module}>", "" if is_root else module, namespace)
        self.named: dict[str, None] = {}

    def read(self) -> dict[str, Any]:
        return {name: self.namespace[name] for name in self.named if name in self.namespace}

    def has(self, name: str) -> bool:
        return name in self.named


class Stack:
    """The frames from a run down to the code that is calling the library."""

    def __init__(self) -> None:
        """Made where the run is entered."""
        self._entered = list(_outward(sys._getframe(1)))

    def scopes(self) -> tuple[list[Scope], list[tuple[CodeType, dict[str, Any]]]]:
        """The variables in reach, outermost first, and each frame's code with its globals."""
        entered = set(map(id, self._entered))
        frames = []
        for frame in _outward(sys._getframe(1)):
            if classes.is_user_module(_module(frame)):
                frames.append(frame)
            if id(frame) in entered:  # the frame with the `with`, or the decorator's
                break
        frames.reverse()
        scopes: list[Scope] = []
        for place, frame in enumerate(frames):
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED or frame.f_locals is not frame.f_globals:
                label = frame.f_code.co_name if place else ""
                label += "'" * sum(scope.label.rstrip("'") == label for scope in scopes)
                scopes.append(Locals(f"<locals of {label}>" if label else "<locals>", label, frame))
        if frames:
            scopes.append(self._root_globals(frames[0].f_globals))
        return scopes, [(frame.f_code, frame.f_globals) for frame in frames]

    def _root_globals(self, namespace: dict[str, Any]) -> Globals:
        scope = Globals(namespace, is_root=True)
        for frame in _outward(sys._getframe(1)):
            if frame.f_globals is namespace and frame.f_code.co_name == "<module>":
                code = frame.f_code
                scope.targets = frozenset(flow(code).loop_targets(frame.f_lasti))
                scope.idle = flow(code).dead(frame.f_lasti)
                if namespace.get("__name__") == "__main__" and namespace.get("__file__") == code.co_filename:
                    scope.dead = scope.idle  # a script: no later cell and no importer reads them
                break
        return scope


_is_counted_at: dict[tuple[CodeType, int], bool] = {}


class Driver:
    """The code that consumes an iterator. Made when `iter` is called."""

    def __init__(self) -> None:
        self._frame = _caller()
        self._opened = self._frame.f_lasti
        self._head: int | None = None
        self.is_direct = False
        self.where = f"{self._frame.f_code.co_filename}:{self._frame.f_lineno}"
        self.suspends = bool(self._frame.f_code.co_flags & _SUSPENDS)

    def identify(self, iterator: object) -> bool:
        """At the first `next`: whether a `for` statement drives `iterator`, at most through `enumerate`."""
        opener, self._frame = self._frame, _caller()
        code = self._frame.f_code
        head = flow(code).start(self._frame.f_lasti)
        if code.co_flags & _SUSPENDS or not flow(code).is_for_statement(head):
            return False
        self.is_direct = opener is self._frame and flow(code).is_iter_of(self._opened, head)
        if not self.is_direct:
            if (code, head) not in _is_counted_at:  # searching the heap is slow: once for each `for`
                holders = _holders(iterator)
                _is_counted_at[code, head] = all(type(it) is enumerate and not _holders(it) for it in holders)
            if not _is_counted_at[code, head]:
                return False
        self._head = head
        classes.adopt(_module(self._frame))
        return True

    def release(self) -> None:
        """Let go of the frame, which holds every variable in it."""
        self._head = None
        del self._frame

    def is_asking(self) -> bool:
        """Whether the `for` itself wants the next item, rather than a `next` in its body."""
        offset = self._frame.f_lasti
        return offset == self._head or flow(self._frame.f_code).start(offset) == self._head

    def has_left(self) -> bool:
        """Whether the `for` was left while something still refers to its iterator."""
        if self._head is None:
            return False
        running = any(frame is self._frame for frame in _outward(sys._getframe(1)))
        return not (running and flow(self._frame.f_code).is_inside(self._frame.f_lasti, self._head))

    def is_leaving_plainly(self) -> bool:
        """Whether the code goes on from here just as if the loop had run out."""
        if self._head is None or _caller() is not self._frame:
            return False
        return self.is_asking() or flow(self._frame.f_code).is_plain_break(self._frame.f_lasti, self._head)


def _holders(iterator: object) -> list[Any]:
    """What holds `iterator`, besides variables. `zip` and `map` show as their tuple of iterators."""
    holders = gc.get_referrers(iterator)
    return [it for it in holders if issubclass(type(it), tuple | Iterator) and not inspect.isgenerator(it)]


def counters(iterator: object) -> list[Any]:
    """The `enumerate` objects that count `iterator`."""
    return [holder for holder in _holders(iterator) if type(holder) is enumerate]


def calling_objects() -> Iterator[Any]:
    """The `self` of each method on the stack, innermost first."""
    for frame in _outward(sys._getframe(1)):
        if "self" in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            yield _read_locals(frame).get("self")
