"""What a code object says about its variables."""

import dis
import inspect
from functools import cached_property, lru_cache
from types import CodeType

from resumable._cpython.bytecode import GLOBAL_OPS, all_names, flow, nested_code, operands, variable_uses
from resumable._cpython.frames import REFLECTIVE


def _uses(instruction: dis.Instruction) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The variables that an instruction reads, and those that it overwrites."""
    uses = variable_uses(instruction)
    written = tuple(name for action, name in uses if action == "STORE")
    return tuple(name for _, name in uses if name not in written), written


def _reflects(steps: list[dis.Instruction], place: int) -> bool:
    """Whether this instruction leads to a call that can read any variable. `model.eval()` and `vars(args)` do not."""
    step = steps[place]
    if isinstance(step.argval, CodeType):  # a comprehension runs where it stands
        return step.argval.co_name.endswith("comp>") and _has_reflection(step.argval)
    if step.opname not in ("LOAD_GLOBAL", "LOAD_NAME") or step.argval not in REFLECTIVE:
        return False
    following = next(it.opname for it in steps[place + 1 :] if it.opname != "PUSH_NULL")
    return step.argval != "vars" or not following.startswith("LOAD")


def _has_reflection(code: CodeType) -> bool:
    steps = flow(code).instructions if REFLECTIVE & all_names(code) else []
    return any(_reflects(steps, place) for place in range(len(steps)))


class Variables:
    """Which variables of a code object are dead or are loop targets at an offset, as given by `frame.f_lasti`."""

    def __init__(self, code: CodeType) -> None:
        self._code, self._flow = code, flow(code)
        self._dead: dict[int, frozenset[str]] = {}
        self._targets: dict[int, frozenset[str]] = {}

    def loop_targets(self, offset: int) -> frozenset[str]:
        """The variables set by the `for` statements around `offset`."""
        if offset not in self._targets:
            instructions, found = self._flow.instructions, set[str]()
            for place, head in enumerate(instructions):
                around = head.opname == "FOR_ITER" and place != self._flow.place(offset)
                if around and self._flow.is_inside(offset, head.offset):
                    for step in instructions[place + 1 :]:
                        if not step.opname.startswith(("STORE", "UNPACK", "EXTENDED_ARG")):
                            break
                        found.update(_uses(step)[1])
            self._targets[offset] = frozenset(found)
        return self._targets[offset]

    @cached_property
    def _live_before(self) -> list[frozenset[str]]:
        uses = [(frozenset(read), frozenset(written)) for read, written in map(_uses, self._flow.instructions)]
        everything = frozenset[str]().union(*(written for _, written in uses))
        for place in range(len(uses)):
            if _reflects(self._flow.instructions, place):
                uses[place] = everything, frozenset()
        live: list[frozenset[str]] = [frozenset()] * len(uses)
        changed = True
        while changed:
            changed = False
            for place in reversed(range(len(uses))):
                read, written = uses[place]
                now = read | (frozenset[str]().union(*(live[n] for n in self._flow.successors[place])) - written)
                if now != live[place]:
                    live[place], changed = now, True
        return live

    def dead(self, offset: int) -> frozenset[str]:
        """The variables that no path from `offset` reads before it overwrites them."""
        if offset not in self._dead:
            code = self._code
            written = {name for step in self._flow.instructions for name in _uses(step)[1]}
            shared = {*code.co_cellvars, *code.co_freevars, *_nested_names(code)}
            if code.co_flags & inspect.CO_OPTIMIZED:  # the globals that a function writes outlive it
                written &= set(code.co_varnames)
            dead = written - shared - self._live_before[self._flow.place(offset)]
            functions = (it for it in nested_code(code) if it is not code and not it.co_name.endswith("comp>"))
            is_exposed = not code.co_flags & inspect.CO_OPTIMIZED and any(map(_reads_any_global, functions))
            self._dead[offset] = frozenset(() if is_exposed else dead)
        return self._dead[offset]

    def last_assignment(self, name: str) -> int | None:
        """The line of the last statement that sets a variable."""
        lines = (it.positions.lineno for it in self._flow.instructions if name in _uses(it)[1] and it.positions)
        return max(filter(None, lines), default=None)


@lru_cache(maxsize=512)
def variables(code: CodeType) -> Variables:
    return Variables(code)


def _reads_any_global(function: CodeType) -> bool:
    return not {"globals", "eval", "exec"}.isdisjoint(global_names(function))


def _nested_names(code: CodeType) -> list[str]:
    """The globals named by the functions and classes defined in `code`."""
    return [name for inner in code.co_consts if isinstance(inner, CodeType) for name in global_names(inner)]


@lru_cache(maxsize=8192)
def global_names(code: CodeType) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname in GLOBAL_OPS]
    return tuple(name for name in dict.fromkeys(own + _nested_names(code)) if not name.startswith("__"))


@lru_cache(maxsize=8192)
def imported_modules(code: CodeType) -> tuple[str, ...]:
    """The modules that the functions in `code` import as they run. No variable holds those between the calls."""
    functions = (inner for inner in nested_code(code) if inner.co_flags & inspect.CO_OPTIMIZED)
    return tuple(sorted({name for inner in functions for name in operands(inner, "IMPORT_NAME")}))
