"""The loops that are open in one thread, and their bars. A run extends this with save points."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

from resumable._errors import ResumeError
from resumable._loops import passes
from resumable._loops.passes import Pass, Spec
from resumable._loops.sources import END
from resumable._options import Backend, backend
from resumable._progress import Progress
from resumable._protocols import Bar

_QUIET_REPLAY = 0.5  # seconds


class Nest:
    allows_inexact = False

    def __init__(self, bar: Backend | None = None) -> None:
        self.backend = bar
        self.process = os.getpid()
        #: Every open pass, oldest first. Those driven by a `for` nest in this order.
        self.open: list[Pass] = []
        self.top_level: Counter[str] = Counter()

    def iterate(self, spec: Spec) -> tuple[Pass, Iterator[Any]]:
        """What `iter(loop)` does."""
        self.close_left()
        current = Pass(spec, self)
        current.parent = self.innermost()
        current.key = self._next_key(current)
        handle = self.prepare(current)
        current.handle = weakref.ref(handle)
        return current, handle

    def innermost(self) -> Pass | None:
        return next((current for current in reversed(self.open) if current.is_driven), None)

    def close_left(self) -> None:
        while (last := self.innermost()) is not None and last.driver.has_left():
            self.close(last)

    def _next_key(self, current: Pass) -> str:
        """A loop is known by its nesting, its name and its order among those of that name."""
        parent, name = current.parent, current.spec.name
        earlier = (parent.children if parent else self.top_level)[name]
        return (f"{parent.key}/" if parent else "") + name + (f"#{earlier + 1}" if earlier else "")

    def prepare(self, current: Pass) -> Iterator[Any]:
        current.iterator = current.source.open()
        return current.items()

    def begin(self, current: Pass) -> Any:
        """The first item."""
        self.register(current)
        self.show_bar(current)
        return self.advance(current)

    def register(self, current: Pass) -> None:
        self.close_left()
        current.is_driven = current.driver.identify(current.handle())
        current.parent = parent = self.innermost()
        current.key = self._next_key(current)
        if current.is_driven:
            (parent.children if parent else self.top_level)[current.spec.name] += 1
        if parent is not None:
            parent.rouse()  # so that it comes back here to end its iteration
            current.parent_index = parent.index
        current.started = passes.clock()
        self.open.append(current)

    def show_bar(self, current: Pass) -> None:
        if not current.spec.bar_options.get("disable"):
            current.bar = self._new_bar(**current.spec.bar_options)
        current.draw(passes.clock())

    def _new_bar(self, **options: Any) -> Bar:
        depth = sum(other.bar is not None for other in self.open)
        return (self.backend or backend("auto"))(depth=depth, **options)

    def advance(self, current: Pass) -> Any:
        """The next item, whenever more than fetching it is due."""
        self.end_iteration(current)
        if current.spec.stop_at is not None and current.step >= current.spec.stop_at:
            self.leave_all(current)
        if current.is_leaving:
            return END
        self.schedule(current)
        return current.fetch()

    def end_iteration(self, current: Pass) -> None:
        if current.children:
            while (last := self.innermost()) is not None and last.level > current.level:
                self.close(last)
            current.children.clear()

    def leave_all(self, current: Pass) -> None:
        leaving: Pass | None = current
        while leaving is not None:
            leaving.is_leaving = True
            leaving.rouse()
            leaving = leaving.parent

    def schedule(self, current: Pass) -> None:
        """Draw, and work out how long the pass may go on by itself."""
        now = passes.clock()
        if now >= current.redraw:
            current.draw(now)
        stop_at = current.spec.stop_at
        current.due = math.inf if stop_at is None else stop_at - current.base
        current.wake = current.redraw

    def skip(self, iterator: Iterator[Any], count: int) -> None:
        """Discard items that were done before a resume, under a bar if that takes a while."""
        progress, bar = Progress("replaying data", total=count), None
        started = passes.clock()
        redraw = started + _QUIET_REPLAY
        try:
            for progress.index in range(1, count + 1):
                if next(iterator, END) is END:
                    raise ResumeError(
                        f"the data ended after {progress.index - 1} items, but {count} had been done when it "
                        "was saved. Undo the change to the data, or use a new directory."
                    )
                if (now := passes.clock()) >= redraw:
                    bar = bar or self._new_bar(leave=False)
                    progress.elapsed, redraw = now - started, now + getattr(bar, "interval", 0.1)
                    bar.draw(progress)
        finally:
            if bar is not None:
                bar.close(progress)

    def end(self, current: Pass) -> None:
        """The pass has run out. Unlike `close`, this may raise into the user's code."""

    def close(self, current: Pass) -> None:
        if current.is_closed or current not in self.open:
            return
        self.end_iteration(current)
        self.closing(current)
        current.is_closed = True
        current.elapsed = passes.clock() - current.started
        self.open.remove(current)
        if current.bar is not None and os.getpid() == self.process:
            current.bar.close(current.progress())
        current.release()

    def closing(self, current: Pass) -> None:
        """Outside a run, each `Loop` counts its own steps."""
        current.spec.done = current.step
        if current.parent is None:
            self.top_level.clear()


class _Local(threading.local):
    def __init__(self) -> None:
        self.nest = Nest()


local = _Local()
#: The nests of the runs in effect.
running: list[Nest] = []


def active_nest() -> Nest:
    if local.nest.process != os.getpid():  # a forked worker is no part of its parent's run
        local.nest = Nest()
    return local.nest


def skip_items(iterator: Iterator[Any], count: int) -> None:
    """Discard `count` items, under a bar if that takes a while."""
    active_nest().skip(iterator, count)


def is_looping() -> bool:
    """Whether a run's loops have begun, in any thread."""
    return any(nest.open for nest in running)
