"""The variables of the frames between a run and its loops, and the globals that their code leads to."""

from __future__ import annotations

import gc
import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from resumable._consent import Line
from resumable._cpython.bytecode import all_names, operands
from resumable._cpython.frames import module_of, outward, read_locals, write_local
from resumable._cpython.liveness import global_names, imported_modules, variables
from resumable._cpython.user_code import followed_code, is_user_module
from resumable._state.base.scopes import Reach, Scope, Variable


class Locals(Scope):
    def __init__(self, name: str, label: str, frame: FrameType) -> None:
        super().__init__(name, label, {})
        self._frame, code = frame, frame.f_code
        self.dead = variables(code).dead(frame.f_lasti)
        self.targets = variables(code).loop_targets(frame.f_lasti)
        packed = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
        count = code.co_argcount + code.co_kwonlyargcount + packed
        self.arguments = frozenset(code.co_varnames[:count] + code.co_freevars)
        self.library = followed_code.get(code)
        self._unsaved = self.library.unsaved if self.library else frozenset()

    def read(self) -> dict[str, Any]:
        return {name: value for name, value in read_locals(self._frame).items() if name not in self._unsaved}

    def write(self, name: str, value: Any) -> None:
        write_local(self._frame, name, value)

    def has(self, name: str) -> bool:
        code = self._frame.f_code
        return name in code.co_varnames + code.co_cellvars + code.co_freevars

    def line(self, name: str) -> Line | None:
        return _line(self._frame.f_code, name)

    def shares(self, name: str, cell: CellType) -> bool:
        # A frame shows only what its cells hold. So change the cell for an instant, and see if the variable follows.
        code, values = self._frame.f_code, self.read()
        if name not in code.co_cellvars + code.co_freevars or name not in values or cell == CellType():
            return False
        if cell.cell_contents is not values[name]:
            return False
        cell.cell_contents = marker = object()
        try:
            return self.read()[name] is marker
        finally:
            cell.cell_contents = values[name]

    def cell(self, name: str) -> CellType | None:
        before, marker = self.read().get(name), object()
        self.write(name, marker)
        cells = [holder for holder in gc.get_referrers(marker) if type(holder) is CellType]
        self.write(name, before)
        return cells[0] if cells else None


def _line(code: CodeType, name: str) -> Line | None:
    number = variables(code).last_assignment(name)
    return Line(code.co_filename, number) if number else None


class Globals(Scope):
    """The globals of one module, of which only those in `named` are looked at."""

    def __init__(self, namespace: dict[str, Any], is_root: bool) -> None:
        module = str(namespace.get("__name__"))
        super().__init__("<globals>" if is_root else f"<globals of {module}>", "" if is_root else module, namespace)
        self.module = module
        self.named: dict[str, None] = {}
        #: Code holds the module itself, and can reach or add any of its globals.
        self.is_open = False
        self.top_level: CodeType | None = None

    def read(self) -> dict[str, Any]:
        return {name: self.namespace[name] for name in self.named if name in self.namespace}

    def has(self, name: str) -> bool:
        return name in self.named or (self.is_open and not name.startswith("__"))

    def line(self, name: str) -> Line | None:
        return _line(self.top_level, name) if self.top_level else None

    def take(self, names: Any) -> Iterator[Variable]:
        for name in names:
            if name not in self.named:
                self.named[name] = None
                if name in self.namespace:
                    yield Variable(self, name, self.namespace[name])


class _OtherGlobals(Scope):
    """The globals of a script that calls the function with the run, but for those that this function leads to."""

    def __init__(self, namespace: dict[str, Any], named: set[str]) -> None:
        module = str(namespace.get("__name__"))
        super().__init__(module, module, namespace)
        self._named = named

    def read(self) -> dict[str, Any]:
        return {name: value for name, value in list(self.namespace.items()) if name not in self._named}


class CodeReach(Reach):
    """What one scan can see. It learns of more globals as the scan meets functions and modules."""

    def __init__(self, frames: list[FrameType], outer: list[FrameType]) -> None:
        super().__init__()
        self._outer = outer
        self._globals: dict[int, Globals] = {}
        for place, frame in enumerate(frames):
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED or frame.f_locals is not frame.f_globals:
                label = frame.f_code.co_name if place else ""
                label += "'" * sum(scope.label.rstrip("'") == label for scope in self.scopes)
                self.scopes.append(Locals(f"<locals of {label}>" if label else "<locals>", label, frame))
        if frames:
            root = self._globals[id(frames[0].f_globals)] = _root_globals(frames[0].f_globals)
            self.scopes.append(root)
        self.running = [(frame.f_code, frame.f_globals) for frame in frames if frame.f_code not in followed_code]
        self.code = [(code, {}) for code in followed_code]

    def _scope(self, namespace: dict[str, Any]) -> Globals:
        if id(namespace) not in self._globals:
            self._globals[id(namespace)] = Globals(namespace, is_root=False)
            self.scopes.append(self._globals[id(namespace)])
        return self._globals[id(namespace)]

    def follow(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[Variable]:
        fresh = all_names(code) - self.names
        self.names |= fresh
        self.code.append((code, namespace))
        yield from self._scope(namespace).take(global_names(code))
        if "globals" in global_names(code):  # it may pick any of them by a name that it works out
            everything = [name for name in namespace if not name.startswith("__")]
            self.names.update(everything)
            yield from self._scope(namespace).take(everything)
        for scope in list(self._globals.values()) if fresh else ():
            if scope.is_open:
                yield from scope.take(sorted(scope.namespace.keys() & fresh))
        for name in imported_modules(code):
            if name in sys.modules and is_user_module(name):
                yield from self.open(sys.modules[name])

    def open(self, module: ModuleType) -> Iterator[Variable]:
        scope = self._scope(vars(module))
        if not scope.is_open:
            scope.is_open = True
            # All of its data; but of its functions, classes and imports, only what the program names.
            yield from scope.take(
                name
                for name, value in list(scope.namespace.items())
                if not name.startswith("__")
                and (name in self.names or not issubclass(type(value), FunctionType | type | ModuleType))
            )

    def callers(self) -> list[Scope]:
        found: list[Scope] = []
        for frame in self._outer:
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                found.append(Locals(frame.f_code.co_name, frame.f_code.co_name, frame))
            else:
                named = self._globals[id(frame.f_globals)].named if id(frame.f_globals) in self._globals else {}
                found.append(_OtherGlobals(frame.f_globals, set(named)))
        return found

    def is_idle(self, scope: Scope, name: str) -> bool:
        return super().is_idle(scope, name) or (isinstance(scope, Globals) and name not in self.names)

    def assigned_names(self) -> set[str]:
        return set[str]().union(*(operands(code, "STORE_GLOBAL", "STORE_ATTR") for code, _ in self.code))

    def held_by_threads(self) -> Iterator[tuple[str, Any]]:
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # this very frame, and the cycle would keep the whole scan alive
        for thread in threading.enumerate():
            for frame in outward(frames.get(thread.ident or 0)):
                if is_user_module(module_of(frame)) and thread is not threading.main_thread():
                    named = (frame.f_globals.get(name) for name in global_names(frame.f_code))
                    for value in (*frame.f_locals.values(), *named):
                        yield thread.name, value


def _root_globals(namespace: dict[str, Any]) -> Globals:
    scope = Globals(namespace, is_root=True)
    for frame in outward(sys._getframe(1)):
        if frame.f_globals is namespace and frame.f_code.co_name == "<module>":
            code = scope.top_level = frame.f_code
            scope.targets = variables(code).loop_targets(frame.f_lasti)
            scope.idle = variables(code).dead(frame.f_lasti)
            if namespace.get("__name__") == "__main__" and namespace.get("__file__") == code.co_filename:
                scope.dead = scope.idle  # in a script, no later cell or importer can read these globals
            break
    return scope


_entered_from: ContextVar[FrameType | None] = ContextVar("resumable_entered_from", default=None)


@contextmanager
def entering_from(frame: FrameType) -> Iterator[None]:
    """A run that is entered in the block counts as entered in this frame, further out."""
    token = _entered_from.set(frame)
    try:
        yield
    finally:
        _entered_from.reset(token)


class Stack:
    """The frames from a run down to the code that is calling the library."""

    def __init__(self) -> None:
        """Notes the frames that are running as the run is entered. `reach` goes no further out than those."""
        self._entered = list(outward(_entered_from.get() or sys._getframe(1)))

    def forget(self) -> None:
        """A frame that is held keeps its variables after its function has returned, and they may fill a device."""
        self._entered = []

    def reach(self) -> CodeReach:
        entered = set(map(id, self._entered))
        frames = []
        for frame in outward(sys._getframe(1)):
            if followed := followed_code.get(frame.f_code):
                followed.before_a_look(read_locals(frame))
            if followed or is_user_module(module_of(frame)):
                frames.append(frame)
            if id(frame) in entered:  # the frame with the `with`, or the decorator's
                break
        outer = [it for it in self._entered if it not in frames and is_user_module(module_of(it))]
        return CodeReach(frames[::-1], outer)
