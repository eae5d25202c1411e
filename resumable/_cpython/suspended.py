"""Reads a suspended generator's frame. This file alone knows how the collector lists and finalizes one."""

from __future__ import annotations

import ctypes
import gc
import sys
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from resumable._cpython.frames import read_locals

#: From 3.14 a `with` keeps its `__exit__` and its manager apart.
_HAS_UNBOUND_EXITS = sys.version_info >= (3, 14)
_FINALIZED = 1


class Frame(NamedTuple):
    function: FunctionType
    variables: dict[str, Any]
    #: By name, the cells of its own variables that a closure holds too.
    cells: dict[str, CellType]
    #: What its open statements hold, outermost first.
    stack: list[Any]


def read_frame(generator: Any) -> Frame:
    """The collector lists the function, the code, each variable that is bound or is a cell, and then the stack."""
    code, values = generator.gi_code, read_locals(generator.gi_frame)
    held = gc.get_referents(generator)
    start = next(place for place, item in enumerate(held) if type(item) is FunctionType)
    names = dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars)
    listed = [name for name in names if name in values or name in code.co_cellvars + code.co_freevars]
    places = {name: start + 2 + place for place, name in enumerate(listed) if name in code.co_cellvars}
    # Three references are the frame's, the list's and the argument.
    cells = {name: held[place] for name, place in places.items() if sys.getrefcount(held[place]) > 3}
    stack = held[start + 2 + len(listed) :]
    if stack and stack[-1] is None:  # the exception that it last handled
        stack.pop()
    variables = {name: values[name] for name in listed if name in values and name not in code.co_freevars}
    return Frame(held[start], variables, cells, stack)


def take_manager(stack: list[Any]) -> Any:
    """Removes what a `with` statement holds from the front of `stack`. None if that is not a manager's method."""
    leave = stack.pop(0)
    if _HAS_UNBOUND_EXITS and not _is_bound(leave):
        return stack.pop(0)
    return leave.__self__ if _is_bound(leave) else None


def _is_bound(function: Any) -> bool:
    return type(function) in (MethodType, type([].append))


def set_silent(generator: Any, is_silent: bool) -> None:
    """A silent generator that is dropped does not run its `finally` blocks, nor leave its `with` statements.

    It is marked as finalized already, in the word of the collector's header that lies just before it.
    """
    flags = ctypes.c_size_t.from_address(id(generator) - ctypes.sizeof(ctypes.c_size_t))
    if gc.is_finalized(generator) != is_silent:
        flags.value ^= _FINALIZED


def has_known_layout() -> bool:
    def sample(first: list[int]) -> Any:
        with memoryview(b"") as view:
            for _ in (lambda: first)():
                yield lambda: view

    generator = sample([1, 2])
    closure = next(generator)
    frame = read_frame(generator)
    if frame.function is not sample or frame.cells != {"view": closure.__closure__[0]}:
        return False
    if take_manager(frame.stack) is not frame.variables["view"] or list(*frame.stack) != [2]:
        return False
    # That word holds an address. If it does not, nothing may be written there.
    header = ctypes.c_size_t.from_address(id(generator) - ctypes.sizeof(ctypes.c_size_t))
    if header.value < 4096 or header.value & _FINALIZED:
        return False
    set_silent(generator, True)
    return gc.is_finalized(generator)
