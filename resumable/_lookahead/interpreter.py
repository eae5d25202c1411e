"""Follows every path through a piece of bytecode, with what is known of the values, until a `for` over a loop."""

from __future__ import annotations

import builtins
import dis
import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, Protocol

from resumable._bytecode import Site, all_names, flow, variable_uses
from resumable._lookahead.values import (
    LOOP,
    MORE,
    NULL,
    UNKNOWN,
    Comprehension,
    Known,
    Packed,
    Token,
    Value,
    is_users,
    known,
    objects_in,
)
from resumable._looking import class_member, defines, is_a

_MOST_OPTIONS = 32
_IDLE = ("NOP", "RESUME", "EXTENDED_ARG", "PRECALL", "MAKE_CELL", "COPY_FREE_VARS", "NOT_TAKEN", "TO_BOOL", "GET_ITER")
_DISCARDING = ("POP_TOP", "END_FOR", "POP_ITER")


@dataclass
class Outcome:
    """What a piece of code reads, by identity: on its ways to a loop, and on its ways to a `return`."""

    sites: set[Site] = field(default_factory=set)
    before_loop: dict[int, Any] = field(default_factory=dict)
    before_return: dict[int, Any] = field(default_factory=dict)
    returned: Value = frozenset()  # empty if every way ends at a loop


class World(Protocol):
    """All that lies outside one function's stack and variables. Each method tells `running` what it reads."""

    def spend(self) -> None: ...

    def attribute(self, running: Interpreter, owner: Value, name: str) -> Value: ...

    def item(self, running: Interpreter, owner: Value, key: Value | None) -> Value: ...

    def call(self, running: Interpreter, function: Value, arguments: list[Value], names: tuple[str, ...]) -> Value: ...

    def store(self, holder: Any, name: str | None, value: Value) -> None: ...

    def stored(self, holder: Any, name: str | None) -> Value: ...

    def holds_loop(self, running: Interpreter, value: Value) -> Value:
        """Returns `value` with `LOOP` in place of each object that is a loop."""


@dataclass
class _State:
    stack: list[Value]  # only the top of the real stack; all below it counts as unknown
    variables: dict[str, Value]
    keywords: tuple[str, ...] = ()  # the keyword names of the next call

    def copy(self) -> _State:
        return _State(list(self.stack), dict(self.variables), self.keywords)

    def pop(self, count: int) -> list[Value]:
        self.stack[:0] = [UNKNOWN] * (count - len(self.stack))
        popped = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return popped


class Interpreter:
    """Follows the bytecode of one function. A place is the index of an instruction."""

    def __init__(self, world: World, code: CodeType, namespace: dict[str, Any], variables: dict[str, Value]) -> None:
        self._world, self.code, self._namespace, self.variables = world, code, namespace, variables
        self._flow = flow(code)
        self._states: dict[int, _State] = {}
        self._reads: defaultdict[int, dict[int, Any]] = defaultdict(dict)
        self._comes_from: defaultdict[int, set[int]] = defaultdict(set)
        self._at_loops: set[int] = set()
        self._calls_loop: set[int] = set()
        self._at_returns: set[int] = set()
        self._outcome = Outcome()
        self._place = 0

    def run(self, start: int = 0, stack: Iterable[Value] = (), within: int | None = None) -> Outcome:
        """Follows all paths from `start`. `within`, the offset of a `for`, limits them to its present iteration."""
        self._states[start], waiting = _State(list(stack), {}), {start}
        while waiting:
            self._place = min(waiting)
            waiting.remove(self._place)
            self._world.spend()
            for target, state in self._successors(self._states[self._place].copy()):
                offset = self._flow.instructions[target].offset
                if within is None or (offset != within and self._flow.is_inside(offset, within)):
                    self._comes_from[target].add(self._place)
                    waiting.update([target] if self._merge(target, state) else ())
        # Of a call that leads to a loop, only what it reads before that loop counts.
        callers = (self._comes_from[place] for place in self._calls_loop)
        self._outcome.before_loop |= self._reads_before(self._at_loops.union(*callers))
        self._outcome.before_return = self._reads_before(self._at_returns)
        return self._outcome

    def read(self, *values: Value) -> None:
        self._reads[self._place].update((id(it), it) for value in values for it in objects_in(value))

    def include(self, called: Outcome) -> Value:
        """Adds the outcome of code that the present instruction calls, and returns that code's result."""
        self._reads[self._place] |= called.before_return
        if called.sites:
            self._outcome.sites |= called.sites
            self._outcome.before_loop |= called.before_loop
            self._calls_loop.add(self._place)
        return called.returned

    def _reads_before(self, places: set[int]) -> dict[int, Any]:
        waiting, seen = list(places), set(places)
        for place in waiting:
            waiting += self._comes_from[place] - seen
            seen |= self._comes_from[place]
        return {key: value for place in seen for key, value in self._reads[place].items()}

    def _merge(self, place: int, state: _State) -> bool:
        """Merges `state` into what is known at `place`, and returns whether that added any possibility."""
        old = self._states.get(place)
        if old is None:
            self._states[place] = state
            return True
        depth, names = max(len(old.stack), len(state.stack)), old.variables.keys() | state.variables.keys()
        before = _State(old.copy().pop(depth), {name: self._variable(old, name) for name in names}, old.keywords)
        stack = list(map(self._either, before.stack, state.copy().pop(depth)))
        variables = {name: self._either(it, self._variable(state, name)) for name, it in before.variables.items()}
        self._states[place] = _State(stack, variables, old.keywords)
        return self._states[place] != before

    def _either(self, old: Value, new: Value) -> Value:
        if len(old) < _MOST_OPTIONS or new <= old:
            return old | new
        self.read(new)
        return old | UNKNOWN

    def _variable(self, state: _State, name: str) -> Value:
        """The possible values of a variable. The set is empty if it is unbound."""
        if name in state.variables or name in self.variables:
            return state.variables.get(name) or self.variables.get(name, frozenset())
        is_local = name in self.code.co_varnames + self.code.co_cellvars + self.code.co_freevars
        return frozenset() if is_local and self.code.co_flags & inspect.CO_OPTIMIZED else self._global(name)

    def _global(self, name: str) -> Value:
        home = self._namespace if name in self._namespace else vars(builtins)
        return (known(home[name]) if name in home else frozenset()) | self._world.stored(self._namespace, name)

    # One instruction

    def _successors(self, state: _State) -> list[tuple[int, _State]]:
        step, place = self._flow.instructions[self._place], self._place
        caught = [(it, _State([], dict(state.variables))) for it in self._flow.except_clauses(place)]
        if step.opname.startswith("RETURN"):
            self._outcome.returned |= state.pop(1)[0] if step.opname == "RETURN_VALUE" else UNKNOWN
            self._at_returns.add(place)
            return []
        if step.opname == "FOR_ITER":
            return self._iterate(step, state) + caught
        if "JUMP" in step.opname:
            return self._jump(step, state)
        self._execute(step, state)
        is_stuck = step.opname in ("RAISE_VARARGS", "RERAISE") or (state.stack and not state.stack[-1])
        return caught if is_stuck else [(place + 1, state), *caught]

    def _iterate(self, step: dis.Instruction, state: _State) -> list[tuple[int, _State]]:
        iterated = self._world.holds_loop(self, state.pop(1)[0])
        if Token.LOOP in iterated and self._flow.is_for_statement(step.offset):
            self._outcome.sites.add(Site(self.code, step.offset))
            self._at_loops.add(self._place)
            if not (iterated := iterated - LOOP):
                return []
        after = state.copy()
        after.stack += [UNKNOWN] * (1 + _effect(step, jump=True))
        state.stack += [iterated, self._world.item(self, iterated, None)]
        return [(self._place + 1, state), (self._flow.place(step.argval), after)]

    def _jump(self, step: dis.Instruction, state: _State) -> list[tuple[int, _State]]:
        ways = {True: self._flow.place(step.argval), False: self._place + 1}
        if "_IF_" not in step.opname:
            return [(ways[True], state)]
        (tested,) = state.pop(1)
        if tested == {Token.REPLAYING} and "NONE" not in step.opname:
            del ways["FALSE" in step.opname]
        elif not step.opname.startswith("POP") or ("NONE" not in step.opname and _may_depend_on_content(tested)):
            self.read(tested)
        states = {jumps: state.copy() for jumps in ways}
        for jumps, following in states.items():
            following.stack += [UNKNOWN] * (1 + _effect(step, jump=jumps))
        return [(ways[jumps], following) for jumps, following in states.items()]

    def _execute(self, step: dis.Instruction, state: _State) -> None:
        name, effect, world = step.opname, _effect(step), self._world
        if name in _IDLE or name.startswith("DELETE_FAST"):
            return
        if name in _DISCARDING:
            state.pop(-effect)
        elif step.opcode in dis.haslocal + dis.hasfree or name.endswith(("_GLOBAL", "LOAD_NAME", "STORE_NAME")):
            self._use_variables(step, state)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            state.stack.append(known(step.argval))
            # A function that is made here may be called where it cannot be followed.
            if isinstance(step.argval, CodeType) and not step.argval.co_name.endswith("comp>"):
                self.read(*map(self._global, all_names(step.argval)))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            found = world.attribute(self, state.pop(1)[0], step.argval)
            state.stack += [NULL] * effect + [found]
        elif name == "LOAD_SUPER_ATTR":
            function, *arguments = state.pop(3)
            found = world.attribute(self, world.call(self, function, arguments, ()), step.argval)
            state.stack += [NULL] * (effect + 2) + [found]
        elif name == "BINARY_SUBSCR" or (name, step.argrepr) == ("BINARY_OP", "[]"):
            owner, key = state.pop(2)
            self.read(key)
            state.stack.append(world.item(self, owner, key))
        elif name in ("STORE_ATTR", "STORE_SUBSCR"):
            value, owner, *keys = state.pop(-effect)
            self.read(value, *keys)
            for holder in objects_in(owner):
                # A store into a list depends on its length.
                is_read = _stores_by_code(holder, step.argval) or is_a(holder, list | deque)
                self.read(known(holder) if is_read else UNKNOWN)
                world.store(holder, step.argval, LOOP if value == LOOP else UNKNOWN)
        elif name in ("KW_NAMES", "CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            self._call(step, state)
        elif name.startswith("IMPORT_"):
            self._import(step, state)
        else:
            self._rearrange(step, state)

    def _use_variables(self, step: dis.Instruction, state: _State) -> None:
        uses = [use for use in variable_uses(step) if use[0] != "DELETE"]
        for action, name in uses:
            if action == "LOAD":
                found = self._global(name) if step.opname == "LOAD_GLOBAL" else self._variable(state, name)
                state.stack += [NULL] * (_effect(step) - 1 if len(uses) == 1 else 0) + [found or UNKNOWN]
                continue
            (value,) = state.pop(1)
            if step.opname != "STORE_GLOBAL":
                state.variables[name] = value
            if step.opname in ("STORE_GLOBAL", "STORE_NAME"):  # other functions can get at it
                self._world.store(self._namespace, name, value)
            if step.opname in ("STORE_DEREF", "STORE_GLOBAL") or (
                step.opname == "STORE_NAME" and name in _inner_names(self.code)
            ):
                self.read(value)

    def _call(self, step: dis.Instruction, state: _State) -> None:
        if step.opname == "KW_NAMES":
            state.keywords = self.code.co_consts[step.arg or 0]
            return
        names, state.keywords = state.keywords, ()
        if step.opname == "CALL_KW":
            (names,) = objects_in(state.pop(1)[0])
        popped = state.pop(1 - _effect(step) if step.opname == "CALL_FUNCTION_EX" else 2 + (step.arg or 0))
        function, *arguments = (value for value in popped if value != NULL)
        if step.opname == "CALL_FUNCTION_EX":
            packed, arguments = arguments, []
            for value in packed:
                pack = next(iter(value)) if len(value) == 1 else None
                if not isinstance(pack, Packed):
                    self.read(*packed[packed.index(value) :])
                    arguments, names = [*arguments, UNKNOWN], (*names, MORE)
                    break
                arguments, names = [*arguments, *pack.items], pack.names
        if isinstance(inner := next(iter(function), None), Comprehension):
            variables = {".0": arguments[0], **dict(zip(inner.code.co_freevars, inner.cells.items))}
            state.stack.append(self.include(Interpreter(self._world, inner.code, self._namespace, variables).run()))
        else:
            state.stack.append(self._world.call(self, function, arguments, names))

    def _import(self, step: dis.Instruction, state: _State) -> None:
        if step.opname == "IMPORT_FROM":
            (module,) = state.pop(1)
            state.stack += [module, self._world.attribute(self, module, step.argval)]
            return
        level, names = (next(iter(objects_in(it)), None) for it in state.pop(2))
        package = str(self._namespace.get("__package__")).rsplit(".", level - 1)[:1] if level else []
        name = ".".join(filter(None, [*package, step.argval])) if names else step.argval.partition(".")[0]
        state.stack.append(known(sys.modules[name]) if name in sys.modules else UNKNOWN)

    def _rearrange(self, step: dis.Instruction, state: _State) -> None:
        """Handles the remaining instructions. One that is not listed here is taken to read its operands."""
        name, count, effect = step.opname, step.arg or 0, _effect(step)
        if name in ("COPY", "SWAP"):
            values = state.pop(count)
            state.stack += [*values, values[0]] if name == "COPY" else [values[-1], *values[1:-1], values[0]]
        elif name == "PUSH_NULL":
            state.stack.append(NULL)
        elif name == "BUILD_TUPLE" or (name, count) == ("BUILD_MAP", 0):
            items = state.pop(count)
            nested = [it for it in items if any(isinstance(option, Packed) for option in it)]
            self.read(*nested)  # or a loop could nest them for ever
            state.stack.append(frozenset({Packed(tuple(UNKNOWN if it in nested else it for it in items))}))
        elif name == "DICT_MERGE" and state.stack[-2:-1] == [{Packed(())}]:
            state.stack.append(state.pop(2)[1])
        elif name == "UNPACK_SEQUENCE":
            found = self._world.item(self, state.pop(1)[0], None)
            state.stack += [found] * count
        elif name == "MAKE_FUNCTION" and (code := objects_in(state.stack[-1])[0]).co_name.endswith("comp>"):
            (cells, *_) = next(iter(state.pop(1 - effect)[:-1]), frozenset({Packed(())}))
            assert isinstance(cells, Packed)
            state.stack.append(frozenset({Comprehension(code, cells)}))
        elif name in ("LIST_APPEND", "SET_ADD", "MAP_ADD"):
            self.read(*state.pop(-effect))
        elif name == "IS_OP":
            state.pop(2)
            state.stack.append(UNKNOWN)
        elif effect == 1 and name.startswith(("LOAD", "BUILD", "PUSH")) and name != "LOAD_SPECIAL":
            state.stack.append(UNKNOWN)
        else:
            operands = state.pop(max(1, 1 - effect))
            self.read(*operands)
            state.stack += [UNKNOWN] * (len(operands) + effect)


@lru_cache(maxsize=64)
def _inner_names(code: CodeType) -> frozenset[str]:
    return frozenset[str]().union(*(all_names(it) for it in code.co_consts if isinstance(it, CodeType)))


def _effect(step: dis.Instruction, jump: bool = False) -> int:
    return dis.stack_effect(step.opcode, step.arg, jump=jump)


def _may_depend_on_content(tested: Value) -> bool:
    """Whether `if tested:` may look at the value's content, through `__bool__` or `__len__`."""
    kinds = (type(it.value) if isinstance(it, Known) else list for it in tested)
    return any(defines(kind, "__bool__") or defines(kind, "__len__") for kind in kinds)


def _stores_by_code(holder: Any, name: str | None) -> bool:
    """Whether setting an attribute, or an item, runs the user's code."""
    found: Any = class_member(type(holder), name) if name else None
    setter = found.fset if is_a(found, property) else None
    return is_users(setter or class_member(type(holder), "__setattr__" if name else "__setitem__"))
