"""Reads and writes the variables of running functions."""

import ctypes
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

#: Code that calls one of these can read any variable.
REFLECTIVE = frozenset({"locals", "vars", "globals", "eval", "exec"})
_SNAPSHOTS = sys.version_info < (3, 13)  # until then, `f_locals` is a copy that the frame keeps


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def calling_module() -> str:
    """The module of whoever called the function that calls this."""
    return module_of(sys._getframe(2))


def calling_objects() -> Iterator[Any]:
    """The `self` of each method on the stack, innermost first."""
    for frame in outward(sys._getframe(1)):
        if "self" in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            yield read_locals(frame).get("self")


def read_locals(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    values = dict(snapshot)
    _forget(frame, snapshot)
    return values


def write_local(frame: FrameType, name: str, value: Any) -> None:
    snapshot = frame.f_locals
    snapshot[name] = value
    if _SNAPSHOTS:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        _forget(frame, snapshot)


def _forget(frame: FrameType, snapshot: Any) -> None:
    """Empty the frame's copy, which would keep tensors alive, unless the user may hold it as `locals()`."""
    code = frame.f_code
    is_copy = _SNAPSHOTS and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and frame.f_trace is None and not REFLECTIVE & set(code.co_names):
        snapshot.clear()
