"""What a code object says about its `for` statements and its variables."""

import dis
import inspect
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property, lru_cache
from types import CodeType

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_ENDS = (*_GOTOS, "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_FILLER = (*_GOTOS, "EXTENDED_ARG", "NOP", "NOT_TAKEN", "END_FOR", "POP_ITER", "POP_TOP")
_NAMED = frozenset(dis.haslocal + dis.hasfree)
_GLOBAL_OPS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "STORE_NAME", "DELETE_NAME")
#: Code that calls one of these can read any variable.
REFLECTIVE = frozenset({"locals", "vars", "globals", "eval", "exec"})


def _uses(instruction: dis.Instruction) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The variables that an instruction reads, and those that it overwrites."""
    if instruction.opcode not in _NAMED and instruction.opname not in _GLOBAL_OPS:
        return (), ()
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    if instruction.opname == "STORE_FAST_LOAD_FAST":
        return tuple(name for name in names[1:] if name != names[0]), names[:1]
    return ((), names) if instruction.opname.startswith("STORE") else (names, ())


class Flow:
    """The control flow of one code object. Offsets are those of `frame.f_lasti`."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        bytecode = dis.Bytecode(code)
        self._instructions = list(bytecode)
        self._offsets = [instruction.offset for instruction in self._instructions]
        self._next: list[list[int]] = []
        for place, instruction in enumerate(self._instructions):
            falls_through = instruction.opname not in _ENDS and place + 1 < len(self._offsets)
            jumps = [self._place(instruction.argval)] if instruction.opcode in _JUMPS else []
            self._next.append([place + 1] * falls_through + jumps)
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            for place in range(self._place(entry.start), self._place(entry.end - 1) + 1):
                self._next[place].append(self._place(entry.target))
        self._bodies: dict[int, set[int]] = {}
        self._live: dict[int, frozenset[str]] = {}

    def _place(self, offset: int) -> int:
        return bisect_right(self._offsets, offset) - 1

    def start(self, offset: int) -> int:
        """Where the instruction begins: while it runs, `f_lasti` may point into its cache."""
        return self._offsets[self._place(offset)]

    def _reach(self, starts: Iterable[int], wall: int) -> set[int]:
        found, waiting = {wall}, list(starts)
        while waiting:
            place = waiting.pop()
            if place not in found:
                found.add(place)
                waiting += self._next[place]
        return found - {wall}

    def _exit(self, loop: int) -> int:
        return self._place(self._instructions[loop].argval)

    def is_for_statement(self, offset: int) -> bool:
        place = self._place(offset)
        if self._instructions[place].opname != "FOR_ITER":
            return False
        # A comprehension's loop ends by adding to its result; a statement never does.
        body = self._instructions[place + 1 : self._exit(place)]
        last = next((step.opname for step in reversed(body) if step.opname not in _FILLER), "")
        return last not in ("LIST_APPEND", "SET_ADD", "MAP_ADD")

    def is_iter_of(self, offset: int, loop: int) -> bool:
        """Whether `offset` is where the `for` at `loop` calls `iter` on its expression."""
        between = self._instructions[self._place(offset) : self._place(loop)]
        return [step.opname for step in between if step.opname != "EXTENDED_ARG"] == ["GET_ITER"]

    def is_inside(self, offset: int, loop: int) -> bool:
        """Whether `offset` can only be reached from within the `for` at `loop`."""
        head = self._place(loop)
        if head not in self._bodies:
            outside = self._reach([0, self._exit(head)], head)
            self._bodies[head] = (self._reach([head + 1], head) - outside) | {head}
        return self._place(offset) in self._bodies[head]

    def is_plain_break(self, offset: int, loop: int) -> bool:
        """Whether leaving at `offset` leads to the code that the loop's own end leads to."""
        after_break = self._skip_filler(self._place(offset))
        return after_break.positions == self._skip_filler(self._exit(self._place(loop))).positions

    def _skip_filler(self, place: int) -> dis.Instruction:
        for _ in self._instructions:
            instruction = self._instructions[place]
            if instruction.opname not in _FILLER:
                break
            place = self._place(instruction.argval) if instruction.opname in _GOTOS else place + 1
        return instruction

    def loop_targets(self, offset: int) -> list[str]:
        """The variables set by the `for` statements around `offset`."""
        found: list[str] = []
        for place, head in enumerate(self._instructions):
            around = head.opname == "FOR_ITER" and place != self._place(offset)
            if around and self.is_inside(offset, head.offset):
                for step in self._instructions[place + 1 :]:
                    if not step.opname.startswith(("STORE", "UNPACK", "EXTENDED_ARG")):
                        break
                    found += _uses(step)[1]
        return found

    @cached_property
    def _live_before(self) -> list[frozenset[str]]:
        uses = [(frozenset(read), frozenset(written)) for read, written in map(_uses, self._instructions)]
        live: list[frozenset[str]] = [frozenset()] * len(uses)
        changed = True
        while changed:
            changed = False
            for place in reversed(range(len(uses))):
                read, written = uses[place]
                now = read | (frozenset[str]().union(*(live[n] for n in self._next[place])) - written)
                if now != live[place]:
                    live[place], changed = now, True
        return live

    def dead(self, offset: int) -> frozenset[str]:
        """The variables that no path from `offset` reads before it overwrites them."""
        if offset not in self._live:
            code = self._code
            written = {name for step in self._instructions for name in _uses(step)[1]}
            shared = {*code.co_cellvars, *code.co_freevars, *nested_names(code)}
            if code.co_flags & inspect.CO_OPTIMIZED:  # the globals that a function writes outlive it
                written &= set(code.co_varnames)
            dead = written - shared - self._live_before[self._place(offset)]
            self._live[offset] = frozenset(() if REFLECTIVE & set(code.co_names) else dead)
        return self._live[offset]


@lru_cache(maxsize=512)
def flow(code: CodeType) -> Flow:
    return Flow(code)


def nested_names(code: CodeType) -> list[str]:
    """The globals named by the functions and classes defined in `code`."""
    return [name for inner in code.co_consts if isinstance(inner, CodeType) for name in global_names(inner)]


@lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname in _GLOBAL_OPS]
    return tuple(name for name in dict.fromkeys(own + nested_names(code)) if not name.startswith("__"))


def all_names(code: CodeType) -> set[str]:
    """Globals and attributes alike."""
    return set(code.co_names).union(*(all_names(c) for c in code.co_consts if isinstance(c, CodeType)))
