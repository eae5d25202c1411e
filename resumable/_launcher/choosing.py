"""Chooses the loops that get save points, from the source alone. A wrong choice costs time or steps, never a result.

They are the loops that lead to a gradient. In a program that has none, they are the outermost loops that update a
value; failing that too, the outermost ones that call anything. Those directly inside them come along.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from resumable._cpython.calls import TRAINING
from resumable._launcher.libraries import known_libraries
from resumable._launcher.outline import Definition, LoopNode, Outline, Uses
from resumable._protocols import Library

WRAPPERS, RUNS = ("loop", "tqdm", "trange"), ("Run", "checkpointed")
_Found = tuple[Definition, LoopNode]


class Chooser:
    def __init__(self, outlines: list[Outline], start: Iterable[Definition]) -> None:
        """`start` is what runs first: the modules' own statements, or the decorated function."""
        self._outline_of = {id(it): outline for outline in outlines for it in outline.owners}
        self._all = [it for outline in outlines for it in outline.owners]
        self._by_name: defaultdict[str, list[Definition]] = defaultdict(list)
        for definition in self._all:
            self._by_name[definition.name].append(definition)
        start = list(start)
        self._running = [*start, *self._reached(definition.uses for definition in start)]
        traced = {name for outline in outlines for name in outline.traced}
        self._traced = set(map(id, self._reached([Uses(read=traced, plain=traced)])))
        self._library_calls = {it.entry for it in known_libraries() if _is_used(it, outlines)}

    def uses_any(self, names: Iterable[str]) -> bool:
        """Whether the code that runs takes one of these from this library."""
        return any(definition.uses.ours.intersection(names) for definition in self._running)

    def chosen(self) -> list[LoopNode]:
        found = self._loops(self._all, self._trains)
        training, running = [loop for _, loop in found], set(map(id, self._running))
        if any(id(owner) in running for owner, _ in found) or self._library_calls:
            return training
        updating, calling = (self._loops(self._running, is_work) for is_work in (_updates, _calls))
        return training + self._two_outermost(updating + self._after(updating, calling))

    def _after(self, updating: list[_Found], calling: list[_Found]) -> list[_Found]:
        """The calling loops that may follow all the updating ones, which may only be building what those run."""
        first_file = self._outline_of[id(self._running[0])] if self._running else None
        ends = [loop.end_lineno or 0 for owner, loop in updating if self._outline_of[id(owner)] is first_file]
        later = [(owner, loop) for owner, loop in calling if loop.lineno > max(ends, default=0)]
        return [it for it in later if self._outline_of[id(it[0])] is first_file] if updating else calling

    def _trains(self, uses: Uses) -> bool:
        is_called = not self._library_calls.isdisjoint(uses.methods)
        return is_called or uses.steps or not TRAINING.isdisjoint(uses.called | uses.methods)

    def _callees(self, uses: Uses) -> Iterator[Definition]:
        for name in uses.called | uses.methods | uses.read:
            for definition in self._by_name.get(name, ()):
                if definition.is_method:
                    is_used = name in uses.methods or (not definition.is_variable and name in uses.read)
                else:  # `model.train()` is no call of the script's `train`
                    is_passed = not definition.is_variable and name in uses.plain
                    is_used = name in uses.called or is_passed
                if is_used:
                    yield definition

    def _reached(self, first: Iterable[Uses]) -> list[Definition]:
        found: dict[int, Definition] = {}
        waiting = list(first)
        for uses in waiting:
            for definition in self._callees(uses):
                if id(definition) not in found:
                    found[id(definition)] = definition
                    waiting.append(definition.uses)
        return list(found.values())

    def _uses_in(self, owner: Definition, loop: LoopNode) -> Uses:
        """A `for` statement's own expression is worked out only once, but its source may do the work."""
        return self._outline_of[id(owner)].uses_of(ast.walk(loop))

    def _loops(self, owners: list[Definition], is_work: Callable[[Uses], bool]) -> list[_Found]:
        found = []
        for owner in {id(owner): owner for owner in owners if id(owner) not in self._traced}.values():
            for loop in owner.loops:
                uses = self._uses_in(owner, loop)
                if is_work(uses) or any(is_work(definition.uses) for definition in self._reached([uses])):
                    found.append((owner, loop))
        return found

    def _two_outermost(self, candidates: list[_Found]) -> list[LoopNode]:
        """Deeper ones may be the arithmetic itself, where a call into the library for each pass would be felt."""
        around: defaultdict[LoopNode, int] = defaultdict(int)
        for owner, loop in candidates:
            called = self._reached([self._uses_in(owner, loop)])
            inside = {*ast.walk(loop), *(inner for callee in called if callee is not owner for inner in callee.loops)}
            for _, other in candidates:
                around[other] += other in inside and other is not loop
        return [loop for _, loop in candidates if around[loop] < 2]


def _is_used(library: Library, outlines: list[Outline]) -> bool:
    if all(outline.packages.isdisjoint(library.packages) for outline in outlines):
        return False
    return any(name.endswith(library.signs) for outline in outlines for it in outline.owners for name in it.uses.read)


def _updates(uses: Uses) -> bool:
    return uses.updates


def _calls(uses: Uses) -> bool:
    return bool((uses.called | uses.methods) - {"range", "enumerate", "zip", "len", "print"})
