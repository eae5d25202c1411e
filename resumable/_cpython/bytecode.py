"""What a code object says about its `for` statements."""

import dis
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_ENDS = (*_GOTOS, "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_FILLER = (*_GOTOS, "EXTENDED_ARG", "NOP", "NOT_TAKEN", "END_FOR", "POP_ITER", "POP_TOP")
_ON_VARIABLES = frozenset(dis.haslocal + dis.hasfree)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_PASS_A_VALUE_ON = ("TO_BOOL", "EXTENDED_ARG")
_ACTIONS = ("LOAD", "STORE", "DELETE")
GLOBAL_OPS = tuple(f"{action}_{scope}" for action in _ACTIONS for scope in ("GLOBAL", "NAME"))


def variable_uses(step: dis.Instruction) -> list[tuple[str, str]]:
    """What an instruction does to variables, in order, such as `("LOAD", "x")`. From 3.13 one may do two things."""
    if step.opcode not in _ON_VARIABLES and step.opname not in GLOBAL_OPS:
        return []
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return list(zip((word for word in step.opname.split("_") if word in _ACTIONS), names))


class Site(NamedTuple):
    """A `for` statement."""

    code: CodeType
    offset: int


class Flow:
    """The control flow of one code object. Offsets are those of `frame.f_lasti`."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.instructions = list(bytecode)
        self._offsets = [instruction.offset for instruction in self.instructions]
        self.successors: list[list[int]] = []
        for place, instruction in enumerate(self.instructions):
            falls_through = instruction.opname not in _ENDS and place + 1 < len(self._offsets)
            jumps = [self.place(instruction.argval)] if instruction.opcode in _JUMPS else []
            self.successors.append([place + 1] * falls_through + jumps)
        self._handlers: dict[int, int] = {}
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            for place in range(self.place(entry.start), self.place(entry.end - 1) + 1):
                self.successors[place].append(self.place(entry.target))
                self._handlers[place] = self.place(entry.target)
        self._bodies: dict[int, set[int]] = {}

    def place(self, offset: int) -> int:
        return bisect_right(self._offsets, offset) - 1

    def is_in_a_try(self, offset: int) -> bool:
        """Or in a `with`, which may swallow an error too."""
        return self.place(offset) in self._handlers

    def start(self, offset: int) -> int:
        """Returns the offset at which an instruction begins. While it runs, `f_lasti` may point into its cache."""
        return self._offsets[self.place(offset)]

    def place_of_result(self, offset: int) -> int:
        """The instruction that gives the value which is being made at `offset`. Python 3.11 may call at `PRECALL`."""
        place = self.place(offset)
        return place + 1 if self.instructions[place].opname == "PRECALL" else place

    def without_errors(self, place: int) -> list[int]:
        """The successors if nothing is raised."""
        return self.successors[place][: -1 if place in self._handlers else None]

    def reach(self, starts: Iterable[int], wall: int | None, decided: Mapping[int, int] = {}) -> set[int]:
        """`decided` says where some jumps are known to go."""
        found, waiting = set[int](), list(starts)
        while waiting:
            place = waiting.pop()
            if place not in found and place != wall:
                found.add(place)
                waiting += [decided[place]] if place in decided else self.successors[place]
        return found

    def exit(self, loop: int) -> int:
        return self.place(self.instructions[loop].argval)

    def is_for_statement(self, offset: int) -> bool:
        place = self.place(offset)
        if self.instructions[place].opname != "FOR_ITER":
            return False
        # A comprehension's loop ends by adding to its result; a statement never does.
        body = self.instructions[place + 1 : self.exit(place)]
        last = next((step.opname for step in reversed(body) if step.opname not in _FILLER), "")
        return last not in ("LIST_APPEND", "SET_ADD", "MAP_ADD")

    def is_iter_of(self, offset: int, loop: int) -> bool:
        """Whether `offset` is where the `for` at `loop` calls `iter` on its expression."""
        between = self.instructions[self.place(offset) : self.place(loop)]
        return [step.opname for step in between if step.opname != "EXTENDED_ARG"] == ["GET_ITER"]

    def leads_to_a_for(self, offset: int) -> bool:
        """Whether the instruction ends the expression of a `for` statement, as a call of `enumerate` may."""
        rest = self.instructions[self.place(offset) + 1 :]
        following = next((it for it in rest if it.opname not in ("CALL", "GET_ITER", "EXTENDED_ARG")), None)
        return following is not None and self.is_for_statement(following.offset)

    def is_inside(self, offset: int, loop: int) -> bool:
        """Whether `offset` can only be reached from within the `for` at `loop`."""
        head = self.place(loop)
        if head not in self._bodies:
            outside = self.reach([0, self.exit(head)], head)
            self._bodies[head] = (self.reach([head + 1], head) - outside) | {head}
        return self.place(offset) in self._bodies[head]

    def is_in_body(self, place: int, head: int) -> bool:
        return self.is_inside(self._offsets[place], self._offsets[head])

    def outside_fors(self, places: set[int]) -> set[int]:
        """Those of the places that are in no `for` statement among them."""
        heads = [place for place in places if self.is_for_statement(self._offsets[place])]
        return {place for place in places if not any(self.is_in_body(place, head) for head in heads)}

    def is_plain_break(self, offset: int, loop: int) -> bool:
        """Whether leaving at `offset` leads to the code that the loop's own end leads to."""
        after_break, after_end = self._skip_filler(self.place(offset)), self._skip_filler(self.exit(self.place(loop)))
        # At the end of a function, each way out has its own copy of `return None`.
        return after_break.positions == after_end.positions or (self._ends(after_break) and self._ends(after_end))

    def _ends(self, step: dis.Instruction) -> bool:
        if step.opname not in ("LOAD_CONST", "RETURN_CONST") or step.argval is not None:
            return False
        return step.opname == "RETURN_CONST" or self.instructions[self.place(step.offset) + 1].opname == "RETURN_VALUE"

    def _skip_filler(self, place: int) -> dis.Instruction:
        for _ in self.instructions:
            instruction = self.instructions[place]
            if instruction.opname not in _FILLER:
                break
            place = self.place(instruction.argval) if instruction.opname in _GOTOS else place + 1
        return instruction


@lru_cache(maxsize=512)
def flow(code: CodeType) -> Flow:
    return Flow(code)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function and class defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@lru_cache(maxsize=4096)
def all_names(code: CodeType) -> frozenset[str]:
    """The globals and the attributes that `code` names."""
    return frozenset(name for inner in nested_code(code) for name in inner.co_names)


@lru_cache(maxsize=4096)
def operands(code: CodeType, *operations: str) -> frozenset[str]:
    """The names that these operations are applied to, anywhere in `code`."""
    steps = (step for inner in nested_code(code) for step in dis.get_instructions(inner))
    return frozenset(step.argval for step in steps if step.opname in operations)


@lru_cache(maxsize=4096)
def receivers(code: CodeType, method: str) -> frozenset[str]:
    """The last name before each use of an attribute: `b` for `a.b.method()`, and also for `a.b[key].method()`."""
    found = set()
    for inner in (it for it in nested_code(code) if method in it.co_names):
        #: By where an expression begins in the source, the last name in it so far.
        last_names: dict[object, list[str]] = {}
        begins: object = None
        for step in dis.get_instructions(inner):
            is_attribute = step.opname in _ATTRIBUTE_LOADS
            if is_attribute and step.argval == method and begins in last_names:
                found.update(last_names[begins])
            begins = step.positions and (step.positions.lineno, step.positions.col_offset)
            loaded = [step.argval] if is_attribute else [name for it, name in variable_uses(step) if it == "LOAD"]
            if loaded:
                last_names[begins] = loaded
    return frozenset(found)


@lru_cache(maxsize=512)
def loaded_variables(code: CodeType) -> frozenset[str]:
    """The local variables that `code` reads anywhere."""
    steps = (it for it in flow(code).instructions if it.opcode in _ON_VARIABLES)
    return frozenset(name for it in steps for action, name in variable_uses(it) if action == "LOAD")


#: What lies between `(a * b) % c` and its store in `table[self.row] = last = (a * b) % c`.
_BEFORE_A_STORE = ("SWAP", "COPY", "EXTENDED_ARG", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")


def accumulated(code: CodeType) -> set[str]:
    """The globals that `code` stores the result of arithmetic in. `"."` stands for any attribute or item."""
    found = set()
    for inner in nested_code(code):
        is_computed = False
        for step in dis.get_instructions(inner):
            if is_computed and step.opname == "STORE_GLOBAL":
                found.add(step.argval)
            elif is_computed and step.opname in ("STORE_ATTR", "STORE_SUBSCR"):
                found.add(".")
            if step.opname == "BINARY_OP" and step.argrepr != "[]":
                is_computed = True
            elif not step.opname.startswith(_BEFORE_A_STORE):
                is_computed = False
    return found


def names_at(code: CodeType, places: Iterable[int]) -> set[str]:
    """The variables and attributes that these instructions load, with those of the functions that they define."""
    found: set[str] = set()
    for step in (flow(code).instructions[place] for place in places):
        found.update(name for action, name in variable_uses(step) if action == "LOAD")
        if step.opname in _ATTRIBUTE_LOADS:
            found.add(step.argval)
        elif isinstance(step.argval, CodeType):
            found |= all_names(step.argval)
    return found


@lru_cache(maxsize=512)
def reach_if_true(code: CodeType, sources: frozenset[int], start: int, wall: int | None) -> Set[int]:
    """The places that can be reached from `start`, without passing `wall`, if the `sources` give true values."""
    paths = flow(code)
    return paths.reach([start], wall, _decided_jumps(paths, sources))


def _decided_jumps(paths: Flow, sources: frozenset[int]) -> dict[int, int]:
    """Where each jump goes that tests one of the `sources`, or a variable that is only ever given one."""
    places = [place for place, step in enumerate(paths.instructions) if step.opname not in _PASS_A_VALUE_ON]
    givers: defaultdict[str, set[int]] = defaultdict(set)
    for before, place in pairwise(places):
        for name in (name for action, name in variable_uses(paths.instructions[place]) if action == "STORE"):
            givers[name].add(before)
    true_loads = [("LOAD", name) for name, found in givers.items() if found <= sources]
    decided = {}
    for before, place in pairwise(places):
        step = paths.instructions[place]
        is_true = before in sources or any(use in true_loads for use in variable_uses(paths.instructions[before])[-1:])
        if is_true and step.opname.endswith("IF_TRUE"):
            decided[place] = paths.place(step.argval)
        elif is_true and step.opname.endswith("IF_FALSE"):
            decided[place] = place + 1
    return decided
