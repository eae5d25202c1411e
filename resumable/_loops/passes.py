"""One pass of one loop: it counts, draws, and hands out items."""

from __future__ import annotations

import math
import weakref
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from resumable._cpython.looking import defines
from resumable._loops import meter
from resumable._loops.driver import Driver
from resumable._loops.sources import source_for
from resumable._progress import HandPass, Progress, short_name
from resumable._protocols import END, Source

#: A number of items that stands in for infinity, since Python compares two integers much more quickly.
_FAR = 1 << 24


@dataclass
class Spec:
    """The arguments that were given to `loop`."""

    iterable: Iterable[Any]
    name: str
    save_every: int | None = None
    stop_at: int | None = None
    total: int | None = None
    desc: str | None = None
    bar_options: dict[str, Any] = field(default_factory=dict)
    #: Items done in earlier passes, where no run counts them.
    done: int = 0
    initial: int = 0
    #: What the bar shows beside its count, until the loop's body changes it.
    postfix: str | dict[str, Any] | None = None
    #: The library has wrapped it, and not the user.
    is_chosen: bool = False

    @property
    def label(self) -> str:
        return short_name(self.name, self.desc)

    def new_meter(self) -> meter.Meter:
        made = meter.Meter(self.desc)
        made.set_postfix(self.postfix)
        return made


class Supervisor(Protocol):
    """Whom a pass asks. There are two: `BarsOnly`, and the engine of a run. An item may be `END`."""

    def opening(self, current: Pass) -> None:
        """Called at `iter`. The supervisor must open the source, either now or in `opened`."""

    def opened(self, current: Pass) -> Any:
        """At the first `next`. Returns the first item."""

    def before_item(self, current: Pass) -> Any:
        """At a later `next`, if the pass is due to ask. Returns the item."""

    def ran_out(self, current: Pass) -> None:
        """After the last item. This may raise into the user's code."""

    def closed(self, current: Pass) -> None:
        """The pass was left, in whatever way and perhaps not for the first time. This must not raise."""


class Pass:
    """Until `ask_at_index` or `ask_at_time`, handing out an item involves nothing but this object."""

    def __init__(self, spec: Spec, supervisor: Supervisor) -> None:
        self.spec, self.supervisor = spec, supervisor
        self.driver = Driver()
        self.meter = spec.new_meter()
        self.source = source_for(spec.iterable)
        self.iterator: Iterator[Any] | None = None
        self.total = spec.total if spec.total is not None else self.source.length()
        self.index = 0
        self.base = spec.done  # items done in earlier passes
        self.ask_at_index: float = 0
        self.ask_at_time = 0.0
        self.parent: Pass | None = None
        self.key = ""  # such as "epoch/train"
        self.is_leaving = False  # a `stop_at` was reached
        self.is_exhausted = False
        self.loop: weakref.ref[Any] | None = None  # what it is a pass of

    @property
    def step(self) -> int:
        return self.base + self.index

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @property
    def is_at_limit(self) -> bool:
        return self.spec.stop_at is not None and self.step >= self.spec.stop_at

    def ask_next_time(self) -> None:
        """Have the pass ask its supervisor before the next item."""
        self.ask_at_time = -math.inf

    def progress(self, may_wait: bool = True) -> Progress:
        """Returns where the pass stands. With `may_wait`, it waits for shown tensors that are still being computed."""
        return self.meter.progress(self.spec.name, self.index, self.step, self.total, may_wait)

    def draw(self, now: float) -> None:
        if self.meter.takes_turn(now, self.index, self.spec.bar_options.get("miniters") or 0):
            assert self.meter.bar is not None
            self.meter.bar.draw(self.shown(may_wait=False))

    def shown(self, may_wait: bool) -> Progress:
        """What its bar draws."""
        found, initial = self.progress(may_wait), self.spec.initial
        if not initial:
            return found
        total = found.total and max(found.total + initial * (self.spec.total is None), found.index + initial)
        return replace(found, index=found.index + initial, total=total, initial=initial)

    def close_bar(self) -> None:
        bar, self.meter.bar = self.meter.bar, None
        if bar is not None:
            bar.close(self.shown(may_wait=self.parent is None))

    def plan(self) -> None:
        """Draw if it is time, and work out how long the pass may go on by itself."""
        if (now := meter.clock()) >= self.meter.next_draw:
            self.draw(now)
        limit = math.inf if self.spec.stop_at is None else self.spec.stop_at - self.base
        self.ask_at_index = min(limit, self.index + _FAR)
        self.ask_at_time = self.meter.next_draw

    def fetch(self) -> Any:
        assert self.iterator is not None
        item = next(self.iterator, END)
        self.is_exhausted = item is END
        return item

    def must_leave(self) -> bool:
        """Whether to leave before the next item. Reaching `stop_at` marks this loop and those around it as leaving."""
        leaving = self if self.is_at_limit else None
        while leaving is not None:
            leaving.is_leaving = True
            leaving.ask_next_time()
            leaving = leaving.parent
        return self.is_leaving

    def skip_as_finished(self, count: int) -> None:
        """Marks the pass as done with `count` items. The saved `base` already includes them, so they are taken off."""
        self.index, self.base, self.is_exhausted = count, self.base - count, True

    def release(self) -> None:
        """Drops all but the counts, so that resources are freed: a loader's workers end with their iterator."""
        self.driver.release()
        self.iterator = self.meter.bar = None
        self.source = Source(())

    def _resumable_by_hand(self, has_begun: bool) -> HandPass | None:
        if self.driver.is_for or self.iterator is None:
            return None
        iterator: Any = self.iterator
        if defines(type(iterator), "_resumable_inner"):  # it was opened for a `for`, in case one should come
            iterator = iterator._resumable_inner()
        taken, loop = self.spec.initial + self.index + has_begun, self.loop and self.loop()
        return HandPass(iterator, taken, self.total, self.spec.label, loop, self.spec.stop_at is not None)

    def items(self) -> Generator[Any, None, None]:
        supervisor, now = self.supervisor, meter.clock
        try:
            item = supervisor.opened(self)
            iterator: Any = self.iterator
            while item is not END:
                yield item
                self.index = index = self.index + 1
                if index < self.ask_at_index and now() < self.ask_at_time:
                    if (item := next(iterator, END)) is END:  # not a `for`: that would call `iter` a second time
                        self.is_exhausted = True
                else:
                    item = supervisor.before_item(self)
                    iterator = self.iterator  # a restore may have replaced it
            supervisor.ran_out(self)
        finally:
            supervisor.closed(self)
