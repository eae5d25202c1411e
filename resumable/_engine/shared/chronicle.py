"""Keeps the history of what the loops show. It goes back with a resume, so each step is in it once."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from resumable._cpython.looking import is_orderly
from resumable._credentials.known import hide
from resumable._engine.shared.context import Context
from resumable._engine.shared.observers import Observer
from resumable._loops.passes import Pass
from resumable._plugins import ask
from resumable._progress import Metric, describe, to_metric
from resumable._protocols import Adapter
from resumable._storage.directory.history import MEMO, History, Resumed, Series, from_text

#: Past these, every other point goes; a new metric is not kept; and the oldest resume without a change goes.
MOST_POINTS, MOST_SERIES, MOST_RESUMES = 256, 64, 200
_MOST_CHANGES, _LONGEST_TEXT = 12, 200


class _Track:
    def __init__(self, series: Series) -> None:
        self.series = series
        self.due = series.steps[-1] + series.stride if series.steps else 0
        #: Values that have not been read: those of the last points, and the last that was shown.
        self.unread: list[Any] = []
        self.latest: Any = None

    def add(self, step: int, value: Any) -> None:
        series = self.series
        self.due = step + series.stride
        series.steps.append(step)
        later = _for_later(value)
        if later is None and not self.unread:
            series.values.append(_number(to_metric(value)))
        else:
            self.unread.append(to_metric(value) if later is None else later)
        if len(series.steps) > MOST_POINTS:
            self._thin()

    def _thin(self) -> None:
        series = self.series
        self.unread = self.unread[len(series.values) % 2 :: 2]
        series.steps, series.values = series.steps[::2], series.values[::2]
        series.stride = max(2 * series.stride, (series.steps[-1] - series.steps[0]) // len(series.steps))

    def read(self, may_wait: bool) -> None:
        while self.unread and (may_wait or not _is_pending(self.unread[0])):
            self.series.values.append(_number(to_metric(self.unread.pop(0))))
        if _may_be_a_tensor(self.latest) and ask(Adapter.is_gone, self.latest):
            self.latest = None
        if self.latest is not None and (may_wait or not _is_pending(self.latest)):
            last, self.latest = to_metric(self.latest), None
            is_plain = type(last) is int or (type(last) is float and math.isfinite(last))
            self.series.last = last if is_plain else hide(str(last))[:_LONGEST_TEXT]


def _may_be_a_tensor(value: Any) -> bool:
    return is_orderly(value) and type(value) not in (int, float, str)


def _is_pending(value: Any) -> bool:
    return _may_be_a_tensor(value) and not ask(Adapter.is_gone, value) and bool(ask(Adapter.is_pending, value))


def _for_later(value: Any) -> Any:
    if _is_pending(value):
        return value
    return ask(Adapter.for_later, value) if _may_be_a_tensor(value) else None


def _number(metric: Metric) -> float | None:
    """A postfix is often a number that the script has formatted."""
    try:
        number = float(metric.strip().removesuffix("%") if isinstance(metric, str) else metric)
    except (ValueError, OverflowError):
        return None
    return float(f"{number:.6g}") if math.isfinite(number) else None


class Chronicle(Observer):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tracks: dict[tuple[str, str], _Track] = {}
        #: The same, by names that may still have a credential in them.
        self._as_named: dict[tuple[str, str], _Track] = {}
        self._resumes: list[Resumed] = []
        self._is_kept = False

    def on_start(self, loops: Sequence[Pass], rank: int) -> None:
        self._is_kept = rank == 0
        if loops:
            changes = [hide(change)[:_LONGEST_TEXT] for change in self._context.changes[:_MOST_CHANGES]]
            where = describe([loop.progress(may_wait=False) for loop in loops])
            steps = {hide(key): count for key, count in self._context.steps().items()}
            self._resumes.append(Resumed(hide(where), steps, changes))
        if len(self._resumes) > MOST_RESUMES:
            self._resumes.remove(min(self._resumes, key=lambda it: bool(it.changes)))

    def note(self, loop: Pass, metrics: Mapping[str, Any]) -> None:
        """What replayed code shows is here already."""
        for name, value in metrics.items() if self._is_kept else ():
            track = self._as_named.get((loop.key, name)) or self._find(loop.key, name)
            if track is None:
                continue
            track.latest = value
            if (step := loop.step + 1) >= track.due:
                track.add(step, value)

    def _find(self, loop: str, name: str) -> _Track | None:
        key = hide(loop), hide(name)
        if key not in self._tracks and len(self._tracks) >= MOST_SERIES:
            return None
        self._as_named[loop, name] = self._tracks.setdefault(key, _Track(Series(*key)))
        return self._tracks[key]

    def text(self, may_wait: bool) -> str:
        """Empty if there is nothing to keep. It reads tensors, so it is called only when a bar's have just been."""
        for track in self._tracks.values():
            track.read(may_wait)
        series = [track.series for track in self._tracks.values()]
        if not series and not self._resumes:
            return ""
        # As ASCII, since a name may hold half of a surrogate pair.
        return json.dumps(msgspec.to_builtins(History(series, self._resumes)), separators=(",", ":"))

    def memos(self) -> dict[str, str]:
        text = self.text(may_wait=True) if self._is_kept else ""
        return {MEMO: text} if text else {}

    def on_restore(self, memos: dict[str, str]) -> None:
        history = from_text(memos.get(MEMO, "{}"))
        self._tracks = {(series.loop, series.name): _Track(series) for series in history.series}
        self._resumes = history.resumes
