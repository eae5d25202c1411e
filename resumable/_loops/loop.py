"""`loop` and `show`: what a training loop is wrapped in."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TextIO, TypeVar

from resumable._loops.open_loops import active_loops, local
from resumable._loops.passes import Pass, Spec
from resumable._loops.sources import source_for
from resumable._options import count
from resumable._progress import Metric, Progress

T = TypeVar("T")


class Loop(Generic[T]):
    """An iterable with a bar and, inside a run, save points. Made by `loop`."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._pass: Pass | None = None
        self._copied: Progress | None = None

    def __iter__(self) -> Iterator[T]:
        self._pass, items = active_loops().iterate(self._spec)
        return items

    def __len__(self) -> int:
        if self.total is None:
            raise TypeError(f"the loop {self.name!r} has no length; give it total=")
        return self.total

    def __bool__(self) -> bool:
        return self.total != 0

    @property
    def progress(self) -> Progress:
        """Where the latest pass stands."""
        if self._pass is not None:
            return self._pass.progress()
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
        if self._pass or self._copied:
            return (self._pass or self.progress).total
        return source_for(self._spec.iterable).length() if self._spec.total is None else self._spec.total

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
        if self._pass is not None:
            self._pass.meter.show(text, metrics)

    def set_postfix(self, ordered_dict: Mapping[str, Any] | None = None, refresh: bool = True, **metrics: Any) -> None:
        """As in tqdm: replace all the metrics."""
        if self._pass is not None:
            self._pass.meter.metrics = {str(name): value for name, value in {**(ordered_dict or {}), **metrics}.items()}

    def set_description(self, desc: str | None = None, refresh: bool = True) -> None:
        """As in tqdm: change the bar's label."""
        self._spec.desc = None if desc is None else str(desc)
        if self._pass is not None:
            self._pass.meter.desc = self._spec.desc

    @staticmethod
    def write(text: object, file: TextIO | None = None, end: str = "\n") -> None:
        """As in tqdm. A plain `print` does not tear the bars either."""
        print(text, file=file or sys.stdout, end=end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pass is not None:
            self._pass.supervisor.closed(self._pass)

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the place as plain data: no bar, no stream and no half-used iterator."""
        iterable = () if isinstance(self._spec.iterable, Iterator) else self._spec.iterable
        options = {name: value for name, value in self._spec.bar_options.items() if name != "file"}
        spec = dataclasses.replace(self._spec, iterable=iterable, bar_options=options)
        return {"_spec": spec, "_pass": None, "_copied": self.progress}

    def __repr__(self) -> str:
        return f"<loop {self.progress}>"


def iterable_of(wrapped: Loop[T]) -> Iterable[T]:
    return wrapped._spec.iterable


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
    once this loop has done N items over all its passes. A backend ignores `bar_options` it does not know.

    >>> for batch in resumable.loop(loader, "train"):  # doctest: +SKIP
    """
    if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
        raise TypeError(f"loop() needs an iterable, such as range(n) or a loader; found {iterable!r:.60}")
    if not isinstance(name, str | None):
        raise ValueError(f"a loop's name must be text, such as 'train'; found {name!r:.60}")
    return Loop(
        Spec(
            iterable,
            name or "loop",
            None if save_every is None else count("save_every", save_every, 1),
            None if stop_at is None else count("stop_at", stop_at, 0),
            None if total is None else count("total", total, 0),
            None if desc is None else str(desc),
            bar_options,
        )
    )


def show(text: str | None = None, **metrics: Any) -> None:
    """Put `text` and `metrics` on the innermost open loop's bar. Tensors are read only when it redraws."""
    if open_passes := local.loops.passes:
        open_passes[-1].meter.show(text, metrics)
