"""What the program will read between a point in one of its `for` statements and the next inner loop."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

from resumable._bytecode import Site, flow
from resumable._errors import notify
from resumable._frames import REFLECTIVE, outward, read_locals
from resumable._lookahead import values
from resumable._lookahead.interpreter import Interpreter, Outcome
from resumable._lookahead.values import LOOP, UNKNOWN, Bound, Inside, Known, Option, Packed, Step, Token, Value, known
from resumable._loops.loop import Loop, iterable_of, loop

#: The most instructions that are followed, and the deepest calls. Past `MAX_STEPS`, everything counts as read.
MAX_STEPS = 50_000
MAX_DEPTH = 12
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_INCURIOUS = (isinstance, issubclass, hasattr, callable, id)
#: Among the values that are read, it stands for all of them.
EVERYTHING: Any = object()


@dataclass
class Reads:
    #: The `for` statements over a loop that can come next.
    sites: set[Site] = field(default_factory=set)
    #: What is read on the way to one, with all that it leads to.
    values: list[Any] = field(default_factory=list)
    #: The `for` statements under `if not run.replaying:`, which a replay does not come to.
    guarded: set[Site] = field(default_factory=set)

    @property
    def is_everything(self) -> bool:
        return any(value is EVERYTHING for value in self.values)


_told: set[Site] = set()


def _given_up(site: Site, error: Exception) -> Reads:
    """Code that cannot be followed is no reason to end a job: it may read anything."""
    if site not in _told:
        _told.add(site)
        notify(f"cannot tell what {site.code.co_qualname} reads ({error!r:.100}); copying all state for its replay")
    return Reads(values=[EVERYTHING])


def _with_guarded(look: Callable[[_World], Reads]) -> Reads:
    found = look(world := _World())
    if world.has_met_a_guard:
        found.guarded = look(_World(is_replaying=False)).sites - found.sites
    return found


def in_iteration(frame: FrameType, site: Site, iterable: Any) -> Reads:
    """What is read from the start of an iteration of the `for` at `site`, which `frame` is running."""
    return _with_guarded(lambda world: _in_iteration(world, frame, site, iterable))


def _in_iteration(world: _World, frame: FrameType, site: Site, iterable: Any) -> Reads:
    item = values.item(Known(iterable), None) if type(iterable) in (list, tuple) else None
    try:
        found = world.enter(frame).run(flow(site.code).place(site.offset) + 1, [item or UNKNOWN], site.offset)
    except Exception as error:
        return _given_up(site, error)
    return Reads(found.sites, [*found.before_loop.values(), *([] if item else [iterable])])


def after_loop(frame: FrameType, site: Site, outer_frame: FrameType, outer_site: Site) -> Reads:
    """What is read from the end of an inner `for`, through any returns, within the iteration of an outer one."""
    return _with_guarded(lambda world: _after_loop(world, frame, site, outer_frame, outer_site))


def _after_loop(world: _World, frame: FrameType, site: Site, outer_frame: FrameType, outer_site: Site) -> Reads:
    reads, on_the_way = Reads(), list[Any]()
    start, stack = flow(site.code).exit(flow(site.code).place(site.offset)), list[Value]()
    try:
        for running in outward(frame):
            is_last = running is outer_frame
            start = start if running is frame else flow(running.f_code).place(running.f_lasti) + 1
            found = world.enter(running).run(start, stack, outer_site.offset if is_last else None)
            reads.sites |= found.sites
            reads.values += [*on_the_way, *found.before_loop.values()] if found.sites else []
            if is_last or not found.returned:
                break
            on_the_way, stack = [*on_the_way, *found.before_return.values()], [found.returned]
    except Exception as error:
        return _given_up(site, error)
    return reads


class _World:
    """Evaluates attributes, items and calls. It follows the user's functions; a library's read all their arguments."""

    def __init__(self, is_replaying: bool = True) -> None:
        self._is_replaying, self.has_met_a_guard = is_replaying, False
        self._steps = 0
        self._active: list[FunctionType] = []
        self._outcomes: dict[Any, Outcome] = {}
        self._stored: defaultdict[tuple[int, str | None], Value] = defaultdict(frozenset)

    def enter(self, frame: FrameType) -> Interpreter:
        is_module = not frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_locals is frame.f_globals
        variables = {} if is_module else {name: known(value) for name, value in read_locals(frame).items()}
        return Interpreter(self, frame.f_code, frame.f_globals, variables)

    def spend(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise OverflowError(f"over {MAX_STEPS} instructions")

    def store(self, holder: Any, name: str | None, value: Value) -> None:
        if not value <= self.stored(holder, name):
            self._stored[id(holder), name] |= value
            self._outcomes.clear()

    def stored(self, holder: Any, name: str | None) -> Value:
        """What the code followed so far may have stored in this attribute, or in an item if `name` is None."""
        return self._stored.get((id(holder), name), frozenset())

    def holds_loop(self, running: Interpreter, value: Value) -> Value:
        found = set(value)
        for option in value:
            if isinstance(option, Known) and (held := _loop_in(option.value)) is not None:
                running.read(known(iterable_of(held)))
                found = found - {option} | LOOP
        return frozenset(found)

    def _each(
        self, running: Interpreter, owner: Value, name: str | None, get: Callable[[Option], Value | None]
    ) -> Value:
        found: set[Option] = set()
        for option in owner:
            if (part := get(option)) is None:
                running.read(frozenset({option}))
            stored = self.stored(option.value, name) if isinstance(option, Known) else frozenset()
            found |= stored if stored == LOOP else stored | (UNKNOWN if part is None else part)
        return frozenset(found)

    def attribute(self, running: Interpreter, owner: Value, name: str) -> Value:
        if name == "replaying" and any(_is_run(it) for it in owner):
            self.has_met_a_guard = True
            return frozenset({Token.REPLAYING}) if self._is_replaying else UNKNOWN
        for holder in values.objects_in(owner) if name in values.ADDING else ():
            self.store(holder, None, UNKNOWN)

        def call(getter: Bound) -> Value:
            return self._call_one(running, getter, [], ())

        return self._each(running, owner, name, lambda option: values.attribute(option, name, call))

    def item(self, running: Interpreter, owner: Value, key: Value | None) -> Value:
        return self._each(running, owner, None, lambda option: values.item(option, key))

    def call(self, running: Interpreter, function: Value, arguments: list[Value], names: tuple[str, ...]) -> Value:
        return frozenset().union(*(self._call_one(running, option, arguments, names) for option in function))

    def _call_one(self, running: Interpreter, callee: Option, arguments: list[Value], names: tuple[str, ...]) -> Value:
        if isinstance(callee, Bound):
            return self._call_one(running, callee.function, [frozenset({callee.owner}), *arguments], names)
        if isinstance(callee, Step):
            running.read(*arguments)
            return frozenset({Inside(callee.value)})
        function = callee.value if isinstance(callee, Known) else None
        if type(function) is functools.partial:
            split, fixed = len(arguments) - len(names), {k: v for k, v in function.keywords.items() if k not in names}
            given = [*map(known, function.args), *arguments[:split], *map(known, fixed.values()), *arguments[split:]]
            return self._call_one(running, Known(function.func), given, (*fixed, *names))
        if values.is_users(function):
            if (outcome := self._follow(function, arguments, names)) is not None:
                return running.include(outcome)
        elif type(function) is FunctionType and values.is_users(wrapped := values.innermost_wrapped(function)):
            return self._call_one(running, Known(wrapped), arguments, names)  # as under `@torch.no_grad()`
        elif values.is_users(method := inspect.getattr_static(type(function), "__call__", None)):
            return self._call_one(running, Bound(Known(method), Known(function)), arguments, names)
        elif (result := self._call_built_in(running, function, arguments)) is not None:
            return result
        # A wrapper may hand on the items of a loop. Of the built-ins, which mostly use them up, only these do.
        may_wrap = function in (enumerate, iter) if _is_built_in(function) else True
        first = self.holds_loop(running, arguments[0]) if arguments and may_wrap else UNKNOWN
        running.read(frozenset({callee}), first, *arguments[may_wrap:])
        if function is loop or first == LOOP:
            return LOOP
        return UNKNOWN | (first & LOOP)

    def _call_built_in(self, running: Interpreter, function: Any, arguments: list[Value]) -> Value | None:
        if not _is_built_in(function):
            return known(current()) if function is not None and function is (current := _run_api("current")) else None
        if function in _INCURIOUS:
            return UNKNOWN
        if function.__name__ in REFLECTIVE and not (function is vars and arguments):
            running.read(known(EVERYTHING))
        elif function is getattr and (names := _certain(arguments[1:2])) and all(type(it) is str for it in names):
            value = frozenset[Option]().union(*(self.attribute(running, arguments[0], it) for it in names))
            return value if value == {Token.REPLAYING} else value.union(*arguments[2:])
        elif function is super:
            first = running.code.co_varnames[:1]
            arguments = arguments or [running.variables.get(name, UNKNOWN) for name in ("__class__", *first)]
            if len(found := _certain(arguments)) == len(arguments) == 2 and found[0] in type(found[1]).__mro__:
                return frozenset({values.Parent(Known(found[0]), Known(found[1]))})
            running.read(*arguments)
        return None

    def _follow(self, function: Any, arguments: list[Value], names: tuple[str, ...]) -> Outcome | None:
        """Interprets a call of the user's function. None if it cannot, so that it is treated like a library's."""
        if function.__code__.co_flags & _SUSPENDS or function in self._active or len(self._active) >= MAX_DEPTH:
            return None
        if (key := (function, tuple(arguments), names)) in self._outcomes:
            return self._outcomes[key]
        if (variables := _bind(function, arguments, names)) is None:
            return None
        self._active.append(function)
        outcome = self._outcomes[key] = Interpreter(self, function.__code__, function.__globals__, variables).run()
        self._active.pop()
        return outcome


def _bind(function: FunctionType, arguments: list[Value], names: tuple[str, ...]) -> dict[str, Value] | None:
    """A call's variables. None if the arguments do not fit."""
    split, signature = len(arguments) - len(names), inspect.signature(function, follow_wrapped=False)
    keywords = dict(zip(names, arguments[split:]))
    more = keywords.pop(values.MORE, frozenset())
    try:
        given = (signature.bind_partial if more else signature.bind)(*arguments[:split], **keywords).arguments
    except TypeError:
        return None
    variables: dict[str, Value] = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            variables[name] = more | {Packed(given.get(name, ()))}
        elif parameter.kind is parameter.VAR_KEYWORD:
            variables[name] = more | {Packed(tuple(given.get(name, {}).values()), tuple(given.get(name, {})))}
        else:
            variables[name] = given[name] if name in given else more | known(parameter.default)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        variables[name] = known(cell.cell_contents) if gc.get_referents(cell) else UNKNOWN
    return variables


def _certain(arguments: Iterable[Value]) -> list[Any]:
    """All the objects that the arguments may be, if every possibility is a known object. Else an empty list."""
    options = [option for value in arguments for option in value]
    return [it.value for it in options if isinstance(it, Known)] if all(type(it) is Known for it in options) else []


def _is_built_in(function: Any) -> bool:
    return type(function) in (type, type(len)) and function.__module__ == "builtins"


def _loop_in(value: Any) -> Loop[Any] | None:
    """A loop, or the one that a bar wraps."""
    held = [value, inspect.getattr_static(value, "iterable", None)]
    return next((it for it in held if type(it) is Loop), None)


def _run_api(name: str) -> Any:
    """Looks up `Run` or `current` at run time. They are built on this layer, so it cannot import them."""
    return getattr(sys.modules["resumable"], name)


def _is_run(option: Option) -> bool:
    return isinstance(option, Known) and issubclass(type(option.value), _run_api("Run"))
