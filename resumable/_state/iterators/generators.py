"""A generator as data: its function, the `yield` at which it stands, its variables and its open statements."""

from __future__ import annotations

import ast
import gc
import inspect
import io
import operator
import weakref
from contextlib import nullcontext, suppress
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import xxhash

from resumable._cpython import suspended
from resumable._cpython.bytecode import flow
from resumable._cpython.frames import write_local
from resumable._cpython.liveness import variables
from resumable._cpython.syntax import definition_of
from resumable._cpython.user_code import is_user_module
from resumable._errors import ResumeError
from resumable._plugins import ask
from resumable._protocols import Adapter
from resumable._state.base import slots
from resumable._state.iterators.reentry import NoWayIn, Reentered, Reentry, body_of, yields_in

TAG = "generator"
#: The attribute of a rebuilt function that has the one which it stands for, and the closures that share its cells.
_ORIGIN = "resumable origin"


#: By the identity of a cell, a function that closes over it.
_closures: weakref.WeakValueDictionary[int, FunctionType] = weakref.WeakValueDictionary()


class Suspension(NamedTuple):
    function: Any
    #: A hash of its source, without its layout and its comments.
    source: str
    #: The number of the `yield`. None if it has not begun.
    stop: int | None
    variables: dict[str, Any]
    #: The variables that it shares with a closure, each with that function.
    shared: dict[str, FunctionType]
    stack: list[Any]


class _Source:
    def __init__(self, code: CodeType) -> None:
        if (definition := definition_of(code)) is None:
            raise NoWayIn("has no source, or one that has been edited since it was loaded")
        self._code, self._definition, self._body = code, definition, body_of(definition)
        text = "\n".join(ast.unparse(statement) for statement in self._body)
        self.digest = xxhash.xxh3_64_hexdigest(text.encode(errors="surrogatepass"))
        self._spans = [_span(node) for node in yields_in(self._body)]
        self._ways: dict[Any, tuple[CodeType, list[str]]] = {}

    def stop_at(self, code: CodeType, offset: int) -> int:
        """The number of the `yield` at an offset in this function's code, or in a rebuilt form of that."""
        span = tuple(flow(code).instructions[flow(code).place(offset)].positions or ())
        if len(self._spans) > 1 and span not in self._spans:
            raise NoWayIn("was compiled without the columns of its source")
        return self._spans.index(span) if span in self._spans else 0

    def offset_of(self, stop: int) -> int:
        steps = (step for step in flow(self._code).instructions if step.opname == "YIELD_VALUE")
        return next(step.offset for step in steps if self.stop_at(self._code, step.offset) == stop)

    def way_in(self, stop: int | None, given: tuple[str, ...], shared: tuple[str, ...]) -> tuple[CodeType, list[str]]:
        """The code that goes to that `yield`, and the statements that are open there."""
        if (stop, given, shared) not in self._ways:
            reentry = Reentry(self._body, stop)
            code = reentry.compile(self._code, self._definition, list(given), shared)
            self._ways[stop, given, shared] = code, reentry.open_statements
        return self._ways[stop, given, shared]


def _span(node: ast.expr) -> tuple[int | None, ...]:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


@lru_cache(maxsize=512)
def _read_source(code: CodeType, file: str) -> _Source | str:
    """It is kept, since the file may be edited while the job runs. Code objects of different files may be equal."""
    try:
        return _Source(code)
    except NoWayIn as reason:
        return str(reason)


def _source_of(function: FunctionType) -> _Source:
    found = _read_source(function.__code__, function.__code__.co_filename)
    if isinstance(found, str):
        raise NoWayIn(found)
    return found


def describe(generator: Any) -> Suspension:
    """For one that has not ended. Raises `NoWayIn`."""
    if generator.gi_running:
        raise NoWayIn("is running")
    frame = suspended.read_frame(generator)
    function, sharers = vars(frame.function).get(_ORIGIN, (frame.function, {}))
    if str(function.__globals__.get("__name__")).startswith("resumable."):
        raise NoWayIn("belongs to a wrapped loop")
    source = _source_of(function)
    stop = source.stop_at(generator.gi_code, generator.gi_frame.f_lasti) if generator.gi_suspended else None
    stack = _open_values(frame.stack, source.way_in(stop, (), ())[1])
    found = {name: _closure_with(cell) for name, cell in frame.cells.items()}
    shared = {name: closure for name, closure in sorted((found | sharers).items()) if closure is not None}
    left_out = {*_dead(function.__code__, source, stop), *shared}
    names = (name for name in _in_order(function.__code__) if name not in left_out)
    own = {name: frame.variables[name] for name in names if name in frame.variables}
    source.way_in(stop, tuple(own), tuple(shared))  # so that a save finds out what a resume would
    return Suspension(function, source.digest, stop, own, shared, stack)


def _in_order(code: CodeType) -> list[str]:
    """`super()` takes the first variable for `self`."""
    return list(dict.fromkeys(code.co_varnames + code.co_cellvars))


def _dead(code: CodeType, source: _Source, stop: int | None) -> set[str]:
    if stop is None:
        return set()
    offset = source.offset_of(stop)
    dead = set(variables(code).dead(offset))
    if code.co_name == "<genexpr>":
        dead.add(".0")  # its first iterator, which is on the stack by now
    return dead - set(code.co_varnames[:1] if "__class__" in code.co_freevars else ())


def _open_values(stack: list[Any], open_statements: list[str]) -> list[Any]:
    found = []
    if "except" in open_statements:
        stack.pop()  # the error that it is handling
    for statement in open_statements:
        value = suspended.take_manager(stack) if statement == "with" else stack.pop(0)
        value = value.held if type(value) is Reentered else value
        if statement == "with" and not _keeps_to_itself(value):
            raise NoWayIn(f"stands inside `with` and a {type(value).__name__}, which a resume cannot enter again")
        found.append(None if statement == "except" else value)
    if stack:
        raise NoWayIn("holds more than its statements explain")
    return found


def _keeps_to_itself(manager: Any) -> bool:
    """Whether all that entering it has done is saved. That does not hold for a lock, or for `np.errstate`."""
    cls = type(manager)
    if issubclass(cls, io.IOBase) or cls in (nullcontext, suppress) or is_user_module(cls.__module__):
        return True
    return not cls.__module__.startswith("numpy") and bool(ask(Adapter.allows, cls.__module__, cls.__qualname__))


def _closure_with(cell: CellType) -> FunctionType | None:
    """As for `key` in `key = lambda row: row[column]`, where `column` is the generator's. The search is slow."""
    known = _closures.get(id(cell))
    if known is not None and any(held is cell for held in known.__closure__ or ()):
        return known
    tuples = [holder for holder in gc.get_referrers(cell) if type(holder) is tuple]
    for holder in gc.get_referrers(*tuples) if tuples else ():
        if type(holder) is FunctionType and any(holder.__closure__ is held for held in tuples):
            closure = _closures[id(cell)] = vars(holder).get(_ORIGIN, [holder])[0]
            return closure  # type: ignore[no-any-return]
    return None


def as_data(generator: Any) -> list[Any]:
    return [TAG, *describe(generator)]


def held_by(data: list[Any], path: str) -> dict[str, Any]:
    """By path, what a scan goes on to."""
    found = Suspension(*data[1:])
    held = {f"{path}.<function>": found.function} | {f"{path}.{name}": it for name, it in found.variables.items()}
    held |= {f"{path}.<closure with {name}>": closure for name, closure in found.shared.items()}
    return held | {f"{path}.<open {place}>": value for place, value in enumerate(found.stack)}


def _checked(data: list[Any]) -> Suspension:
    match data:
        case [_, FunctionType(), str(), int() | None, dict(), dict(), list()]:
            found = Suspension(*data[1:])
        case _:
            raise ValueError("malformed generator")
    code = found.function.__code__
    if not code.co_flags & inspect.CO_GENERATOR or not {*found.variables, *found.shared} <= set(_in_order(code)):
        raise _changed(found.function)
    return found


def _changed(function: FunctionType, how: str = "has been changed") -> ResumeError:
    return ResumeError(
        f"the checkpoint holds a generator of {function.__qualname__}, which {how}. "
        "Undo the change to the program, or use a new directory.",
        page="program-changed",
    )


def rebuild(data: list[Any]) -> Any:
    """It runs none of the user's code. The generator is silent until the restore is accepted."""
    saved = _checked(data)
    function = saved.function
    try:
        source = _source_of(function)
        if source.digest != saved.source:
            raise _changed(function)
        code, open_statements = source.way_in(saved.stop, tuple(saved.variables), tuple(saved.shared))
    except NoWayIn as reason:
        raise _changed(function, str(reason)) from None
    if len(open_statements) != len(saved.stack):
        raise ValueError("a generator's stack does not fit its statements")
    cells = slots.cells(function) | {name: slots.cells(closure)[name] for name, closure in saved.shared.items()}
    made = FunctionType(code, function.__globals__, closure=tuple(cells[name] for name in code.co_freevars))
    vars(made)[_ORIGIN] = function, saved.shared
    generator = made(*saved.variables.values(), saved.stop is not None, list(map(Reentered, saved.stack)))
    suspended.set_silent(generator, True)
    if saved.stop is not None:
        next(generator)
    return generator


def refill(generator: Any, data: list[Any]) -> bool:
    """Gives it its variables, if it stands at the right place already. An open `for` statement may be holding it."""
    saved = _checked(data)
    try:
        now = describe(generator) if generator.gi_frame is not None else None
    except NoWayIn:
        return False
    if now is None or now[:3] != saved[:3] or now.shared != saved.shared:
        return False
    if list(now.variables) != list(saved.variables) or not all(map(operator.is_, now.stack, saved.stack)):
        return False
    for name, value in saved.variables.items():
        write_local(generator.gi_frame, name, value)
    return True
