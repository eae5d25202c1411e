"""Whether another wrapped loop may begin in the rest of an iteration.

This goes by names, and may be wrong either way. A loop that was missed goes without save points that one time, and
a loop that never comes has cost a past. Neither changes a result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any

from resumable._cpython.bytecode import all_names, flow, names_at
from resumable._cpython.calls import TRAINING, Function, enclosed, names_reached
from resumable._cpython.frames import module_of, outward, read_locals
from resumable._cpython.looking import is_a
from resumable._cpython.user_code import followed_code, is_user_module, training_calls
from resumable._engine.shared.guards import ReplayGuards
from resumable._loops.driver import Driver
from resumable._loops.loop import Loop, spec_of
from resumable._loops.passes import Pass

_LOOP_MAKERS = frozenset({"loop", "Loop", "tqdm", "trange"})


class Prospects:
    def __init__(self, functions: Iterable[Function], open_loops: Iterable[Pass], guards: ReplayGuards) -> None:
        self._guards = guards
        #: To name a loop that is open, as for its bar, begins none.
        self._open = {id(loop.spec) for loop in open_loops}
        self._followed: set[CodeType] = set()
        self._functions: defaultdict[str, list[Function]] = defaultdict(list)
        for code, namespace in functions:
            self._functions[code.co_name].append((code, namespace))

    def is_loop_inside(self, driver: Driver) -> bool:
        return self._names_a_loop(*self._named_from(driver.frame, driver.head + 1, driver.head))

    def is_loop_after(self, inner: Driver, outer: Driver | None) -> bool:
        return any(self._names_a_loop(*named) for named in self._named_after(inner, outer))

    def trains_inside(self, driver: Driver) -> bool:
        if driver.site.code in followed_code:
            return True
        return self._trains(*self._named_from(driver.frame, driver.head + 1, driver.head))

    def trains_after(self, driver: Driver) -> bool:
        return any(self._trains(*named) for named in self._named_after(driver, None))

    def _trains(self, names: set[str], variables: dict[str, Any]) -> bool:
        return not TRAINING.union(training_calls).isdisjoint(names_reached(names, variables, self._functions))

    def _named_after(self, inner: Driver, outer: Driver | None) -> Iterator[tuple[set[str], dict[str, Any]]]:
        """For each frame, up to the end of the `outer` loop's iteration, or else of the user's program."""
        users = (frame for frame in outward(inner.frame) if is_user_module(module_of(frame)))
        for frame in inner.frames_up_to(outer) if outer else users:
            paths = flow(frame.f_code)
            start = paths.exit(inner.head) if frame is inner.frame else paths.place(frame.f_lasti) + 1
            yield self._named_from(frame, start, outer.head if outer and frame is outer.frame else None)

    def names_between_loops(self, driver: Driver) -> set[str]:
        """What the body of this loop names outside the `for` statements in it, also through the user's functions."""
        code, paths = driver.site.code, flow(driver.site.code)
        body = {it for it in paths.reach([driver.head + 1], driver.head) if paths.is_in_body(it, driver.head)}
        found, waiting = set[str](), list(names_at(code, paths.outside_fors(body)))
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                for called, _ in self._functions.get(name, ()):
                    waiting += names_at(called, flow(called).outside_fors(set(range(len(flow(called).instructions)))))
        return found

    def _named_from(self, frame: FrameType, start: int, head: int | None) -> tuple[set[str], dict[str, Any]]:
        """What the code names from there on, and its variables. With `head`, only within the body of that `for`."""
        paths = flow(frame.f_code)
        places = self._guards.reach(frame.f_code, start, head)
        if head is not None:
            places = {place for place in places if paths.is_in_body(place, head)}
        is_module = frame.f_code.co_name == "<module>" and frame.f_locals is frame.f_globals
        variables = frame.f_globals if is_module else frame.f_globals | read_locals(frame)
        return names_at(frame.f_code, places), variables

    def _names_a_loop(self, names: Iterable[str], variables: dict[str, Any]) -> bool:
        for name in names:
            if (name in _LOOP_MAKERS or name in training_calls) and name not in variables:  # as in `resumable.loop`
                return True
            if self._leads_to_a_loop(variables.get(name)):
                return True
            if any(self._runs_a_loop(code, namespace) for code, namespace in self._functions.get(name, ())):
                return True
        return False

    def _leads_to_a_loop(self, value: Any) -> bool:
        if is_a(value, Loop):
            return id(spec_of(value)) not in self._open
        if is_a(value, partial):
            return self._leads_to_a_loop(value.func)
        if is_a(value, type):
            return issubclass(value, Loop)
        if type(value) is not FunctionType:
            return False
        if not is_user_module(value.__module__):
            return value.__name__ in _LOOP_MAKERS
        return self._runs_a_loop(value.__code__, value.__globals__ | enclosed(value))

    def _runs_a_loop(self, code: CodeType, namespace: dict[str, Any]) -> bool:
        if code in self._followed:
            return False
        self._followed.add(code)
        return self._names_a_loop(all_names(code) | set(code.co_freevars), namespace)
