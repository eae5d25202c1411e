"""A pass's clock, and what its bar shows."""

import math
import time
from typing import Any

from resumable._cpython.looking import is_orderly
from resumable._plugins import ask
from resumable._progress import Metric, Progress, to_metric
from resumable._protocols import Adapter, Bar

clock = time.monotonic


class Meter:
    def __init__(self, desc: str | None) -> None:
        self.bar: Bar | None = None
        self.desc = desc
        self.text: str | None = None
        self.metrics: dict[str, Any] = {}
        self._last_read: dict[str, Metric] = {}
        self._awaited: dict[str, Any] = {}
        self.next_draw = 0.0
        self._drawn_index = 0
        self._started: float | None = None  # while the clock runs
        self._earlier = 0.0

    @property
    def elapsed(self) -> float:
        return self._earlier + (0 if self._started is None else clock() - self._started)

    def start(self) -> None:
        self._earlier, self._started = self.elapsed, clock()

    def stop(self) -> None:
        self._earlier, self._started = self.elapsed, None

    def set_elapsed(self, seconds: float) -> None:
        self._earlier, self._started = seconds, None if self._started is None else clock()

    def stand_at(self, saved: Progress) -> None:
        """Show what a checkpoint showed, with the clock stopped."""
        self._earlier, self._started = saved.elapsed, None
        self.metrics, self.desc, self.text = dict(saved.metrics), saved.desc, saved.text

    def show(self, text: str | None, metrics: dict[str, Any]) -> None:
        if text is not None:
            self.text = str(text)
        self.metrics.update(metrics)

    def set_postfix(self, postfix: str | dict[str, Any] | None) -> None:
        """As in tqdm, it replaces all that was shown."""
        self.text, self.metrics = (None, dict(postfix)) if isinstance(postfix, dict) else (postfix, {})

    def _read(self, may_wait: bool) -> dict[str, Metric]:
        """Reads the metrics. Unless `may_wait`, a tensor that is still being computed is shown at a later redraw."""
        for key, value in self.metrics.items():
            for candidate in (self._awaited.pop(key), value) if key in self._awaited else (value,):
                may_be_tensor = is_orderly(candidate) and type(candidate) not in (int, float, str)
                if may_be_tensor and ask(Adapter.is_gone, candidate):
                    continue
                if not may_wait and may_be_tensor and ask(Adapter.is_pending, candidate):
                    self._awaited[key] = candidate
                    break
                self._last_read[key] = to_metric(candidate)
        self._last_read = {key: self._last_read[key] for key in self.metrics if key in self._last_read}
        return dict(self._last_read)

    def progress(self, name: str, index: int, step: int, total: int | None, may_wait: bool) -> Progress:
        metrics = self._read(may_wait)
        total = None if total is None else max(total, index)
        return Progress(name, index, step, total, self.elapsed, metrics, self.desc, self.text)

    def takes_turn(self, now: float, index: int, least_items: int) -> bool:
        """Whether to draw now. Also sets the time of the next turn."""
        is_due = self.bar is not None and (not self.next_draw or index - self._drawn_index >= least_items)
        self._drawn_index = index if is_due else self._drawn_index
        self.next_draw = math.inf if self.bar is None else now + getattr(self.bar, "interval", 0.1)
        return is_due
