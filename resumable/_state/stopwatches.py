"""Readings of a clock that the loops have kept, such as `start = time.time()`.

They come back as far in the past as they were at the save, so the time that the job was down does not count. A number
is taken for one only if the code sets that name from a clock, and the value fits that clock too.
"""

from __future__ import annotations

import datetime
import dis
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import groupby
from types import CodeType
from typing import Any

from resumable._bytecode import all_names, nested_code, variable_uses
from resumable._process import started_at

_CLOCKS: dict[str, Callable[[], Any]] = {
    "time": time.time,
    "time_ns": time.time_ns,
    "monotonic": time.monotonic,
    "monotonic_ns": time.monotonic_ns,
    "perf_counter": time.perf_counter,
    "perf_counter_ns": time.perf_counter_ns,
    "default_timer": time.perf_counter,
    "now": datetime.datetime.now,
}
#: How far ahead of the clock a deadline may lie, in seconds.
_AHEAD = 31 * 86_400

#: The readings that a resume has moved. They may lie before the start of this process.
_moved: set[Any] = set()


@lru_cache(maxsize=4096)
def _statements(code: CodeType) -> list[tuple[set[str], set[str]]]:
    """For each line that stores something and is no subtraction: the names that it reads, and those that it sets."""
    found = []
    for inner in nested_code(code):
        steps = dis.get_instructions(inner)
        for _, grouped in groupby(steps, key=lambda step: step.positions and step.positions.lineno):
            line = list(grouped)
            if not any(step.opname == "BINARY_OP" and step.argrepr not in ("+", "*") for step in line):
                found.append((_read_by(line), _set_by(line)))
    return [(read, stored) for read, stored in found if stored]


def _read_by(line: list[dis.Instruction]) -> set[str]:
    names = {name for step in line for action, name in variable_uses(step) if action == "LOAD"}
    return names | {step.argval for step in line if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}


def _set_by(line: list[dis.Instruction]) -> set[str]:
    names = {name for step in line for action, name in variable_uses(step) if action == "STORE"}
    names |= {step.argval for step in line if step.opname == "STORE_ATTR"}
    if any(step.opname == "STORE_SUBSCR" for step in line):  # as in `timers[name] = time.time()`
        names |= {f"{name}[]" for name in _read_by(line)}
    return names


class Stopwatches:
    def __init__(self, code: Iterable[CodeType]) -> None:
        statements = [it for one in code if not all_names(one).isdisjoint(_CLOCKS) for it in _statements(one)]
        self._clocks: dict[str, set[str]] = defaultdict(set)
        for read, stored in statements:
            for name in stored:
                self._clocks[name] |= read & _CLOCKS.keys()
        for read, stored in statements:  # as in `last = now`
            for name in stored if len(read - {"self"}) == 1 else ():
                self._clocks[name] |= set().union(*(self._clocks.get(it, ()) for it in read))

    def clock_of(self, name: str, value: Any) -> str | None:
        """The name of the clock that a value was read from, if it was."""
        return next((clock for clock in sorted(self._clocks.get(name, ())) if _fits(clock, value)), None)


def _fits(clock: str, value: Any) -> bool:
    now = _CLOCKS[clock]()
    if type(value) is not type(now) or getattr(value, "tzinfo", None) is not None:
        return False
    age = (now - value).total_seconds() if clock == "now" else (now - value) / (1e9 if clock.endswith("_ns") else 1)
    return value in _moved or -_AHEAD <= age <= time.time() - started_at() + 1


def read_clock(clock: str) -> Any:
    return _CLOCKS[clock]()


def moved_on(clock: str, value: Any, read_at: Any) -> Any:
    """A reading that is as old now as `value` was when the clock showed `read_at`."""
    moved = _CLOCKS[clock]() - (read_at - value)
    _moved.add(moved)
    return moved
