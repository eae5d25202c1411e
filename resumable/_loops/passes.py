"""One pass of one loop: it counts, draws, and hands out items."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Generator, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from resumable._loops.driver import Driver, counters
from resumable._loops.sources import END, source_for
from resumable._progress import Progress, to_metric
from resumable._protocols import Bar, Source

if TYPE_CHECKING:
    from resumable._loops.nest import Nest
    from resumable._state.capture import Captured
    from resumable._state.generators import Generators
    from resumable._state.records import LoopRecord, Opening

clock = time.monotonic


@dataclass
class Spec:
    """What was said to `loop`."""

    iterable: Iterable[Any]
    name: str
    save_every: int | None = None
    stop_at: int | None = None
    total: int | None = None
    desc: str | None = None
    bar_options: dict[str, Any] = field(default_factory=dict)
    #: Items done in earlier passes, where no run counts them.
    done: int = 0


class Pass:
    """Between `due` (an index) and `wake` (a time), handing out an item involves nothing but this object."""

    def __init__(self, spec: Spec, nest: Nest) -> None:
        self.spec, self.nest = spec, nest
        self.driver = Driver()
        self.source = source_for(spec.iterable)
        self.iterator: Iterator[Any] | None = None
        self.handle: Any = None  # what the `for` holds, until the first item
        self.total = spec.total if spec.total is not None else self.source.length()
        self.index = 0
        self.base = spec.done  # items done in earlier passes
        self.due: float = 0
        self.wake = 0.0
        self.quiet_until = -math.inf  # in place of `wake`, with several ranks

        self.parent: Pass | None = None
        self.parent_index = 0
        self.key = ""
        self.is_driven = False  # by a `for` statement
        self.is_leaving = self.is_exhausted = self.is_closed = False
        self.children: Counter[str] = Counter()  # of this iteration, by name

        self.bar: Bar | None = None
        self.started = clock()
        self.elapsed: float | None = None  # set while the clock stands still
        self.desc = spec.desc
        self.text: str | None = None
        self.metrics: dict[str, Any] = {}
        self.redraw = 0.0
        self.drawn_index = 0

        # The rest is set by a run.
        self.is_protected = False  # it has save points
        self.mark: Hashable = None  # of the weights when the pass began
        self.trains = False
        self.opening: Opening | None = None
        self.data_generators: Generators | None = None
        self.start: Start | None = None
        self.saved_step = 0
        self.skips_save = False  # its first save point is the one it was resumed from
        self.was_finished = False

    @property
    def step(self) -> int:
        return self.base + self.index

    @property
    def level(self) -> int:
        return self.parent.level + 1 if self.parent else 0

    def rouse(self) -> None:
        """Have the pass ask its nest before the next item."""
        self.wake = self.quiet_until = -math.inf

    def time(self) -> float:
        return clock() - self.started if self.elapsed is None else self.elapsed

    def show(self, text: str | None, metrics: dict[str, Any]) -> None:
        if text is not None:
            self.text = str(text)
        self.metrics.update(metrics)

    def progress(self) -> Progress:
        metrics = {name: to_metric(value) for name, value in self.metrics.items()}
        total = None if self.total is None else max(self.total, self.index)
        return Progress(self.spec.name, self.index, self.step, total, self.time(), metrics, self.desc, self.text)

    def draw(self, now: float) -> None:
        options = self.spec.bar_options
        if self.bar is not None and (
            not self.redraw or self.index - self.drawn_index >= (options.get("miniters") or 0)
        ):
            self.bar.draw(self.progress())
            self.drawn_index = self.index
        self.redraw = now + getattr(self.bar, "interval", 0.1) if self.bar is not None else math.inf

    def fetch(self) -> Any:
        assert self.iterator is not None
        item = next(self.iterator, END)
        self.is_exhausted = item is END
        return item

    def release(self) -> None:
        """Keep only the counts: a loader's workers, for one, end with their iterator."""
        self.driver.release()
        self.iterator = self.bar = self.start = self.data_generators = None
        self.source, self.opening = Source(()), None

    def items(self) -> Generator[Any, None, None]:
        nest, now = self.nest, clock
        try:
            item = nest.begin(self)
            iterator: Any = self.iterator
            while item is not END:
                yield item
                self.index += 1
                if self.index < self.due and now() < self.wake:
                    item = next(iterator, END)  # not a `for`: that would call `iter` a second time
                    self.is_exhausted = item is END
                else:
                    item = nest.advance(self)
            nest.end(self)
        finally:
            nest.close(self)


def prepend(item: Any, iterator: Any) -> Iterator[Any]:
    """Give back an item that was fetched early."""
    while item is not END:
        yield item
        item = next(iterator, END)


@dataclass
class Start:
    """An iteration's start, recorded because an inner loop may be resumed in it."""

    place: LoopRecord
    captured: Captured
    mark: Hashable
    item: str = ""
    #: What each inner loop that has finished left behind, by key.
    finished: dict[str, Captured] = field(default_factory=dict)
    #: False once something has happened in the iteration that a replay could not do again.
    is_replayable: bool = True


class Resumed(Iterator[Any]):
    """Hands out a resumed pass's items, and moves an `enumerate` around it on to the right count."""

    def __init__(self, current: Pass) -> None:
        self._pass: Pass | None = current
        self._items = current.items()
        self._blanks = 0

    def __next__(self) -> Any:
        if self._blanks:
            self._blanks -= 1
            return None
        if self._pass is None:
            return next(self._items)
        current, self._pass = self._pass, None
        item = next(self._items)
        # `enumerate` reads its count after this call returns, so it can be advanced from inside it.
        for counter in counters(self) if current.index and not current.driver.is_direct else ():
            self._blanks = current.index
            for _ in range(current.index):
                next(counter)
        return item
