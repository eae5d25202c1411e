"""`loop` and `show`: what a training loop is wrapped in."""

from __future__ import annotations

import dataclasses
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TextIO, TypeVar

from resumable._errors import BadOption, WrongType
from resumable._loops.bar_options import check_spelling
from resumable._loops.by_hand import HandCount
from resumable._loops.open_loops import active_loops, local, loops_to_join, note_shown
from resumable._loops.passes import Pass, Spec
from resumable._loops.sources import source_for
from resumable._options import count
from resumable._progress import UNNAMED, Metric, Progress

T = TypeVar("T")


class Loop(Generic[T]):
    """An iterable with a bar and, inside a run, save points. Made by `loop`."""

    _by_hand: HandCount | None = None  # a loop that release 1.0 pickled has none

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._pass: Pass | None = None
        self._copied: Progress | None = None

    def __iter__(self) -> Iterator[T]:
        if self._by_hand is not None:
            self._by_hand.close()
            self._by_hand = None
        self._pass, items = loops_to_join().iterate(self._spec)
        self._pass.loop = weakref.ref(self)
        return items

    def __len__(self) -> int:
        if self.total is None:
            raise WrongType(f"the loop {self.name!r} has no length; give it total=")
        return self.total

    def __bool__(self) -> bool:
        return self.total != 0

    @property
    def progress(self) -> Progress:
        """Where the latest pass stands."""
        if self._pass is not None:
            return self._pass.progress()
        if self._by_hand is not None:
            return self._by_hand.progress()
        return self._copied or Progress(self.name, total=self.total, desc=self._spec.desc)

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def index(self) -> int:
        """Items finished in this pass."""
        return self._pass.index if self._pass else self.progress.index

    @property
    def step(self) -> int:
        """Items finished in all passes."""
        return self._pass.step if self._pass else self.progress.step

    @property
    def total(self) -> int | None:
        if self._pass or self._by_hand or self._copied:
            return (self._pass or self._by_hand or self.progress).total
        return source_for(self._spec.iterable).length() if self._spec.total is None else self._spec.total

    @total.setter
    def total(self, total: int | None) -> None:
        self._spec.total = total
        if counted := self._pass or self._by_hand:
            counted.total = total

    @property
    def elapsed(self) -> float:
        return self._pass.meter.elapsed if self._pass else self.progress.elapsed

    @property
    def eta(self) -> float | None:
        return Progress(self.name, self.index, total=self.total, elapsed=self.elapsed).eta

    @property
    def metrics(self) -> dict[str, Metric]:
        return self.progress.metrics

    def show(self, text: str | None = None, **metrics: Any) -> None:
        """Put `text` and `metrics` on this loop's bar."""
        if counted := self._pass or self._by_hand:
            counted.meter.show(text, metrics)
            note_shown(metrics)

    # The rest is tqdm's surface.

    @property
    def n(self) -> Any:
        """The count that the bar shows."""
        if self._by_hand is not None:
            return self._by_hand.count
        return self._spec.initial + (self._pass.index if self._pass else self.progress.index - self.progress.initial)

    @n.setter
    def n(self, count: Any) -> None:
        self.update(count - self.n)

    @property
    def desc(self) -> str:
        return self._spec.desc or ""

    @desc.setter
    def desc(self, desc: str | None) -> None:
        self.set_description(desc)

    @property
    def disable(self) -> bool:
        return bool(self._spec.bar_options.get("disable"))

    @disable.setter
    def disable(self, disable: bool) -> None:
        self._spec.bar_options["disable"] = disable

    @property
    def format_dict(self) -> dict[str, Any]:
        elapsed, done = self.elapsed, self.n - self._spec.initial
        rate = done / elapsed if done and elapsed else None
        return {"n": self.n, "total": self.total, "elapsed": elapsed, "rate": rate, "prefix": self.desc}

    def update(self, n: float = 1) -> None:
        """Count by hand. A loop that a `for` iterates over counts its own items, and ignores this."""
        if self._pass is None:
            self._count_by_hand().add(n)

    def reset(self, total: int | None = None) -> None:
        """Count by hand from 0 again."""
        if total is not None:
            self.total = total
        if self._by_hand is not None:
            self._by_hand.move(0, 0.0)

    def set_postfix(self, ordered_dict: Mapping[str, Any] | None = None, refresh: bool = True, **metrics: Any) -> None:
        """Replace all the metrics."""
        metrics = {str(name): value for name, value in {**(ordered_dict or {}), **metrics}.items()}
        if counted := self._pass or self._by_hand:
            counted.meter.metrics = metrics
            note_shown(metrics)
        else:
            self._spec.postfix = metrics

    def set_postfix_str(self, s: str = "", refresh: bool = True) -> None:
        """Replace the metrics by a text."""
        if counted := self._pass or self._by_hand:
            counted.meter.set_postfix(str(s))
        else:
            self._spec.postfix = str(s)

    def set_description(self, desc: str | None = None, refresh: bool = True) -> None:
        """Change the bar's label."""
        self._spec.desc = None if desc is None else str(desc)
        if counted := self._pass or self._by_hand:
            counted.meter.desc = self._spec.desc

    set_description_str = set_description

    def refresh(self, nolock: bool = False, lock_args: Any = None) -> None:
        """Draw now."""
        if self._pass is not None and self._pass.meter.bar is not None:
            self._pass.meter.bar.draw(self._pass.shown(may_wait=False))
        elif self._by_hand is not None:
            self._by_hand.redraw()

    def clear(self, nolock: bool = False) -> None:
        """Does nothing: a print already goes above the bars."""

    def close(self) -> None:
        """Finish the bar. A `for` over the loop may go on."""
        if self._pass is not None:
            self._pass.close_bar()
        elif self._by_hand is not None:
            self._by_hand.close()

    @staticmethod
    def write(text: object, file: TextIO | None = None, end: str = "\n", nolock: bool = False) -> None:
        """Print a line. A plain `print` does not tear the bars either."""
        print(text, file=file or sys.stdout, end=end)

    def _count_by_hand(self) -> HandCount:
        if self._by_hand is None:
            self._by_hand = HandCount(self._spec, self.total)
            if self._copied is not None:
                self._by_hand.move(self._copied.index, self._copied.elapsed)
            weakref.finalize(self, self._by_hand.close)  # as with tqdm, a script need not close it
        return self._by_hand

    def _resumable_position(self) -> tuple[float, float] | None:
        if self._pass is not None and self._pass.index and self._pass._resumable_by_hand(True):
            return self.n, self.elapsed
        return None if self._by_hand is None else self._by_hand.position()

    def _resumable_move(self, count: float, elapsed: float) -> bool:
        if self._pass is not None and not self._pass.driver.is_for and count != self.n:
            self._pass = None  # the restore has replaced its iterator
        if self._pass is None:
            self._count_by_hand().move(count, elapsed)
        return True

    def _resumable_take_over(self, count: int) -> None:
        """A restored iterator counts the rest of its pass by hand."""
        elapsed, self._pass = self.elapsed, None
        self._count_by_hand().move(count, elapsed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pass is not None:
            self._pass.supervisor.closed(self._pass)
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the place as plain data: no bar, no stream and no half-used iterator."""
        iterable = () if isinstance(self._spec.iterable, Iterator) else self._spec.iterable
        options = {name: value for name, value in self._spec.bar_options.items() if name != "file"}
        spec = dataclasses.replace(self._spec, iterable=iterable, bar_options=options)
        return {"_spec": spec, "_pass": None, "_copied": self.progress}

    def __repr__(self) -> str:
        return f"<loop {self.progress}>"


def spec_of(wrapped: Loop[Any]) -> Spec:
    return wrapped._spec


def loop(
    iterable: Iterable[T],
    name: str | None = None,
    *,
    save_every: int | None = None,
    stop_at: int | None = None,
    total: int | None = None,
    desc: str | None = None,
    **bar_options: Any,
) -> Loop[T]:
    """Wrap what a `for` statement iterates over. It finds the run by itself; outside one it is just a bar.

    `save_every=N` also saves each N items. `stop_at=N` saves and leaves all open loops, as `break` would,
    once this loop has done N items over all its passes. `bar_options` are those of tqdm or `progress`.

    >>> for batch in resumable.loop(loader, "train"):  # doctest: +SKIP
    """
    return Loop(make_spec(iterable, name, save_every, stop_at, total, desc, **bar_options))


def make_spec(
    iterable: Iterable[Any],
    name: str | None = None,
    save_every: int | None = None,
    stop_at: int | None = None,
    total: int | None = None,
    desc: str | None = None,
    **bar_options: Any,
) -> Spec:
    if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
        raise WrongType(f"loop() needs an iterable, such as range(n) or a loader; found {iterable!r:.60}")
    if not isinstance(name, str | None):
        raise BadOption(f"a loop's name must be text, such as 'train'; found {name!r:.60}")
    if bar_options:
        check_spelling(bar_options, active_loops().backend)
    postfix = bar_options.get("postfix")
    return Spec(
        iterable,
        name or UNNAMED,
        None if save_every is None else count("save_every", save_every, 1),
        None if stop_at is None else count("stop_at", stop_at, 0),
        None if total is None else count("total", total, 0),
        None if desc is None else str(desc),
        bar_options,
        initial=bar_options.get("initial") or 0,
        postfix=dict(postfix) if isinstance(postfix, Mapping) else None if postfix is None else str(postfix),
    )


def show(text: str | None = None, **metrics: Any) -> None:
    """Put `text` and `metrics` on the innermost open loop's bar. Tensors are read only when it redraws."""
    if open_passes := local.loops.passes:
        open_passes[-1].meter.show(text, metrics)
        note_shown(metrics)
