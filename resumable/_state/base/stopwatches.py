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
from itertools import pairwise
from types import CodeType
from typing import Any

from resumable._cpython.bytecode import all_names, flow, variable_uses
from resumable._state.base.assignments import Origin, assignments
from resumable._system.process import started_at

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


class Stopwatches:
    def __init__(self, code: Iterable[CodeType]) -> None:
        self._code = code = list(code)
        found = [it for one in code if not all_names(one).isdisjoint(_CLOCKS) for it in assignments(one)]
        self._origins: dict[str, set[Origin]] = defaultdict(set)
        for target, origin in found:
            if origin.is_called and origin.name in _CLOCKS:
                self._origins[target].add(origin)
        for target, origin in found:
            if not origin.is_called and not origin.is_added_to:  # as in `last = now`
                self._origins[target] |= self._origins.get(origin.name, set())

    def clock_of(self, name: str, value: Any) -> str | None:
        """The name of the clock that a value was read from, if it was."""
        return next((origin.name for origin in sorted(self._origins.get(name, ())) if _fits(origin, value)), None)

    def is_a_start(self, name: str) -> bool:
        """Whether the code only ever subtracts it. Any other reading from set-up may have named this launch's files."""
        if not self._origins.get(name):
            return False
        pairs = (pair for one in self._code for pair in pairwise(flow(one).instructions))
        return all(after.argrepr == "-" for step, after in pairs if _loads(step, name))


def _loads(step: dis.Instruction, name: str) -> bool:
    return ("LOAD", name) in variable_uses(step) or (step.opname == "LOAD_ATTR" and step.argval == name)


def _fits(origin: Origin, value: Any) -> bool:
    now = _CLOCKS[origin.name]()
    if type(value) is not type(now) or getattr(value, "tzinfo", None) is not None:
        return False
    if isinstance(now, datetime.datetime):
        age = (now - value).total_seconds()
    else:
        age = (now - value) / (1e9 if origin.name.endswith("_ns") else 1)
    least = -_AHEAD if origin.is_added_to else 0
    return value in _moved or least <= age <= time.time() - started_at() + 1


def read_clock(clock: str) -> Any:
    return _CLOCKS[clock]()


def moved_on(clock: str, value: Any, read_at: Any) -> Any:
    """A reading that is as old now as `value` was when the clock showed `read_at`."""
    moved = _CLOCKS[clock]() - (read_at - value)
    _moved.add(moved)
    return moved
