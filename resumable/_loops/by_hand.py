"""The count of a bar that the script moves with `update`, and that no `for` statement iterates over."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from resumable._errors import notify
from resumable._loops import meter
from resumable._loops.open_loops import OpenLoops, active_loops, running
from resumable._loops.passes import Spec
from resumable._progress import Progress


class HandCount:
    """Its bar is not drawn until the first update or until another bar opens, by when a run has chosen the backend."""

    def __init__(self, spec: Spec, total: Any) -> None:
        self.spec, self.total = spec, total
        self.count: Any = spec.initial
        self.meter = spec.new_meter()
        self.meter.start()
        self._loops: OpenLoops | None = None
        self._waiting = active_loops().unshown
        self._waiting[self] = None

    def progress(self, may_wait: bool = True) -> Progress:
        found = self.meter.progress(self.spec.name, self.count, self.count, self.total, may_wait)
        return replace(found, initial=self.spec.initial)

    def show(self, loops: OpenLoops) -> None:
        self._waiting.pop(self, None)
        self._loops = loops
        if not self.spec.bar_options.get("disable"):
            self.meter.bar = loops.new_bar(**self.spec.bar_options)
            loops.shown_by_hand += 1
            self.redraw()

    def redraw(self) -> None:
        if self.meter.bar is not None and self.meter.takes_turn(meter.clock(), self.count, 0):
            self.meter.bar.draw(self.progress(may_wait=False))

    def add(self, items: Any) -> None:
        self.count += items.item() if hasattr(items, "item") else items
        if self in self._waiting:
            loops = active_loops()
            loops.show_those_waiting(self._waiting)
            if loops in running and not loops.passes:
                notify(
                    f"the bar {self.spec.label!r} is updated by hand, which saves nothing. If it follows your "
                    "training, wrap that `for` in resumable.loop().",
                    page="no-save-points",
                )
        elif meter.clock() >= self.meter.next_draw:
            self.redraw()

    def position(self) -> tuple[float, float]:
        return self.count, self.meter.elapsed

    def move(self, count: float, elapsed: float) -> None:
        self.count = count
        self.meter.set_elapsed(elapsed)
        self.redraw()

    def close(self) -> None:
        self._waiting.pop(self, None)
        self.meter.stop()
        bar, self.meter.bar = self.meter.bar, None
        if bar is not None and self._loops is not None and self._loops.process == os.getpid():
            self._loops.shown_by_hand -= 1
            bar.close(self.progress())
