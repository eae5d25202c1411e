"""The passes that are open in one thread: how they nest, and their bars."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from resumable._cpython.looking import text_of
from resumable._errors import ResumeError, notify
from resumable._loops import meter
from resumable._loops.guarded_bar import GuardedBar
from resumable._loops.passes import Pass, Spec, Supervisor
from resumable._options import Backend, backend
from resumable._progress import Progress
from resumable._protocols import END, Bar

_QUIET_REPLAY = 0.5  # seconds


class _Showable(Protocol):
    def show(self, loops: OpenLoops) -> None: ...


Unshown = weakref.WeakKeyDictionary[_Showable, None]


class OpenLoops:
    def __init__(self, supervisor: Supervisor | None = None, bar: Backend | None = None) -> None:
        self._supervisor, self.backend = supervisor or BarsOnly(self), bar
        self.process = os.getpid()
        #: Bars that are updated by hand: those not drawn yet, oldest first, and how many are on the screen.
        self.unshown: Unshown = weakref.WeakKeyDictionary()
        self.shown_by_hand = 0
        self._has_a_bar_failed = False
        #: Who keeps the history of what is shown.
        self.listener: Callable[[Pass, Mapping[str, Any]], None] | None = None
        self.is_wrapped_by_hand = self.has_chosen = False
        #: Oldest first. Those driven by a `for` nest in this order.
        self.passes: list[Pass] = []
        #: By name, the loops begun in each pass's present iteration. `None` stands for the top level.
        self._begun: defaultdict[Pass | None, Counter[str]] = defaultdict(Counter)

    def iterate(self, spec: Spec) -> tuple[Pass, Iterator[Any]]:
        """What `iter(loop)` does."""
        current = Pass(spec, self._supervisor)
        self._assign_key(current)
        self.is_wrapped_by_hand |= current.parent is None and not (spec.is_chosen or self.has_chosen)
        self.has_chosen |= spec.is_chosen
        self._supervisor.opening(current)
        items = current.items()
        current.driver.attach(items)
        return current, items

    def innermost(self) -> Pass | None:
        return next((current for current in reversed(self.passes) if current.driver.is_for), None)

    def close_left(self) -> None:
        """Close those whose `for` was left while something still holds their iterator."""
        while (last := self.innermost()) is not None and last.driver.has_left():
            self._supervisor.closed(last)

    def _assign_key(self, current: Pass) -> None:
        """A loop is known by its nesting, its name and its order among those of that name."""
        self.close_left()
        parent, name = self.innermost(), current.spec.name
        earlier = self._begun[parent][name]
        current.parent = parent
        current.key = (f"{parent.key}/" if parent else "") + name + (f"#{earlier + 1}" if earlier else "")

    def add(self, current: Pass) -> None:
        """Registers a pass at its first `next`. Its key is set again, as `iter` may have been called elsewhere."""
        current.driver.identify()
        self._assign_key(current)
        if current.driver.is_for:
            self._begun[current.parent][current.spec.name] += 1
        if current.parent is not None:
            current.parent.ask_next_time()  # so that its iteration is ended
        current.meter.start()
        self.passes.append(current)

    def set_apart(self, current: Pass) -> None:
        """Keep a loop that a replay will not begin from changing the keys of those after it."""
        self._begun[current.parent][current.spec.name] -= 1
        current.key += "?"

    def end_iteration(self, current: Pass) -> None:
        if self._begun.pop(current, None):
            while (last := self.innermost()) is not None and last.depth > current.depth:
                self._supervisor.closed(last)
            self._begun.pop(current, None)

    def remove(self, current: Pass) -> None:
        current.meter.stop()
        self.passes.remove(current)
        if os.getpid() == self.process:
            current.close_bar()
        current.release()

    def forget_top_level(self) -> None:
        self._begun.pop(None, None)

    def show_bar(self, current: Pass) -> None:
        self.show_those_waiting(self.unshown)
        if not current.spec.bar_options.get("disable"):
            current.meter.bar = self.new_bar(**current.spec.bar_options)
        current.draw(meter.clock())

    def show_those_waiting(self, bars: Unshown) -> None:
        for waiting in list(bars):
            waiting.show(self)

    def new_bar(self, **options: Any) -> Bar:
        depth = self.shown_by_hand + sum(other.meter.bar is not None for other in self.passes)
        make = partial(self.backend or backend("auto"), depth=depth, **options)
        return GuardedBar(make, self._tell_of_failure)

    def _tell_of_failure(self, error: Exception) -> None:
        if not self._has_a_bar_failed:
            self._has_a_bar_failed = True
            notify(f"a bar cannot be drawn, so its loop goes on without it: {text_of(error):.200}", page="bar-failed")

    def skip(self, iterator: Iterator[Any], count: int) -> None:
        """Discard items that were done before a resume, under a bar if that takes a while."""
        progress, bar = Progress("replaying data", total=count), None
        started = meter.clock()
        redraw = started + _QUIET_REPLAY
        try:
            for progress.index in range(1, count + 1):
                if next(iterator, END) is END:
                    raise ResumeError(
                        f"the data ended after {progress.index - 1} items, but {count} had been done when it "
                        "was saved. Undo the change to the data, or use a new directory.",
                        page="data-changed",
                    )
                if (now := meter.clock()) >= redraw:
                    bar = bar or self.new_bar(leave=False)
                    progress.elapsed, redraw = now - started, now + getattr(bar, "interval", 0.1)
                    bar.draw(progress)
        finally:
            if bar is not None:
                bar.close(progress)


class BarsOnly:
    """The supervisor outside a run."""

    def __init__(self, loops: OpenLoops) -> None:
        self._loops = loops

    def opening(self, current: Pass) -> None:
        current.iterator = current.source.open()

    def opened(self, current: Pass) -> Any:
        self._loops.add(current)
        self._loops.show_bar(current)
        return self.before_item(current)

    def before_item(self, current: Pass) -> Any:
        self._loops.end_iteration(current)
        if current.must_leave():
            return END
        current.plan()
        return current.fetch()

    def ran_out(self, current: Pass) -> None:
        """There is nothing to save."""

    def closed(self, current: Pass) -> None:
        if current in self._loops.passes:
            self._loops.end_iteration(current)
            current.spec.done = current.step  # each `Loop` counts its own steps
            if current.parent is None:
                self._loops.forget_top_level()
            self._loops.remove(current)


class _Local(threading.local):
    def __init__(self) -> None:
        self.loops = OpenLoops()
        self.begin: Callable[[], None] | None = None
        self.begun_later: list[Callable[[], None]] | None = None


local = _Local()
#: The `OpenLoops` of every run that is in effect, in any thread.
running: list[OpenLoops] = []


def active_loops() -> OpenLoops:
    if local.loops.process != os.getpid():  # a forked worker is no part of its parent's run
        local.loops = OpenLoops()
    return local.loops


@contextmanager
def before_the_first_loop(begin: Callable[[], None]) -> Iterator[None]:
    """In the block, `begin` is called as this thread first iterates a loop. It may enter a run for that."""
    local.begin = begin
    try:
        yield
    finally:
        local.begin = None


@contextmanager
def beginning_later(calls: list[Callable[[], None]]) -> Iterator[None]:
    """A run that is entered in the block claims its directory and follows trackers. It adds the rest to `calls`."""
    local.begun_later = calls
    try:
        yield
    finally:
        local.begun_later = None


def loops_to_join() -> OpenLoops:
    if local.begin is not None and local.loops.process == os.getpid():
        begin, local.begin = local.begin, None
        begin()
    return active_loops()


def note_shown(metrics: Mapping[str, Any]) -> None:
    """They count as of the innermost loop's step, on whichever bar they are."""
    loops = local.loops
    if loops.listener is not None and (current := loops.innermost()) is not None:
        loops.listener(current, metrics)


def skip_items(iterator: Iterator[Any], count: int) -> None:
    """Discard `count` items, under a bar if that takes a while."""
    active_loops().skip(iterator, count)


def is_looping() -> bool:
    """Whether a run's loops have begun, in any thread."""
    return any(loops.passes for loops in running)


def is_wrapped_by_hand() -> bool:
    """Whether the run's top-level loop is one that the user has wrapped. A library's loops are then left alone."""
    return any(loops.is_wrapped_by_hand for loops in running)
