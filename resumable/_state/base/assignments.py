"""Reads the simplest assignments from bytecode: `a = b`, `a = f()` and `a = f() + b`, also several on one line."""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from resumable._cpython.bytecode import nested_code, variable_uses


class Origin(NamedTuple):
    """A variable or an attribute, by its last name; or what calling that with no arguments gives."""

    name: str
    is_called: bool = False
    is_added_to: bool = False


@lru_cache(maxsize=4096)
def assignments(code: CodeType) -> list[tuple[str, Origin]]:
    """Each target with the origin of its value. An item of `timers` is the target `timers[]`."""
    reader = _Reader()
    for inner in nested_code(code):
        for step in dis.get_instructions(inner):
            reader.follow(step)
    return reader.found


class _Reader:
    """Its stack holds an `Origin`, a list for a tuple, or None for anything else. Below the stack, all is unknown."""

    def __init__(self) -> None:
        self.found: list[tuple[str, Origin]] = []
        self._stack: list[Any] = []

    def follow(self, step: dis.Instruction) -> None:
        if step.is_jump_target:
            self._stack.clear()
        if uses := variable_uses(step):
            self._use_variables(step, uses)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            self._pop(1)
            self._stack += [Origin(step.argval)] + [None] * _effect(step)
        elif step.opname == "STORE_ATTR":
            self._store(step.argval, self._pop(2)[0])
        elif step.opname == "STORE_SUBSCR":
            value, holder, _ = self._pop(3)
            self._store(f"{holder.name}[]" if type(holder) is Origin else "", value)
        elif step.opname not in ("PRECALL", "NOP", "EXTENDED_ARG") or _effect(step):
            self._compute(step)

    def _use_variables(self, step: dis.Instruction, uses: list[tuple[str, str]]) -> None:
        if step.opname == "LOAD_GLOBAL":  # for a call, it also pushes an empty slot
            self._stack += [None] * (_effect(step) - 1)
        for action, name in uses:
            if action == "LOAD":
                self._stack.append(Origin(name))
            elif action == "STORE":
                self._store(name, self._pop(1)[0])

    def _compute(self, step: dis.Instruction) -> None:
        count = step.arg or 0
        if step.opname == "CALL" and not count:
            named = [it for it in self._pop(2) if type(it) is Origin and not it.is_called]
            self._stack.append(Origin(named[0].name, is_called=True) if len(named) == 1 else None)
        elif step.opname == "BINARY_OP" and step.argrepr == "+":
            called = [it for it in self._pop(2) if type(it) is Origin and it.is_called]
            self._stack.append(called[0]._replace(is_added_to=True) if len(called) == 1 else None)
        elif step.opname in ("SWAP", "COPY"):
            top = self._pop(count)
            self._stack += [*top, top[0]] if step.opname == "COPY" else [top[-1], *top[1:-1], top[0]]
        elif step.opname == "BUILD_TUPLE":
            self._stack.append(self._pop(count))
        elif step.opname == "UNPACK_SEQUENCE":
            (items,) = self._pop(1)
            self._stack += reversed(items) if type(items) is list and len(items) == count else [None] * count
        elif step.opname.startswith(("LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL")):
            self._stack.append(None)
        else:  # whatever it leaves on top is a result
            effect = _effect(step)
            self._pop(max(-effect, 0) + 1)
            self._stack += [None] * (max(effect, 0) + 1)

    def _pop(self, count: int) -> list[Any]:
        taken = [self._stack.pop() if self._stack else None for _ in range(count)]
        return taken[::-1]

    def _store(self, target: str, value: Any) -> None:
        if target and type(value) is Origin:
            self.found.append((target, value))


def _effect(step: dis.Instruction) -> int:
    return dis.stack_effect(step.opcode, step.arg, jump=False)
