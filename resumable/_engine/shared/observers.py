"""How anything that is not the engine's own business follows a run. `_job.py` lists the observers."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from resumable._cpython.user_code import library_call
from resumable._errors import notify
from resumable._loops.passes import Pass
from resumable._progress import Progress
from resumable._storage.directory import status
from resumable._storage.directory.store import Store


class Observer:
    """Override what you need. Every rank has its own. `loops` are open passes, outermost first."""

    #: The drill's slow mode: every item asks the engine, every iteration is recorded, each save is durable before
    #: training goes on, and only `on_save_point`, a stop or `stop_at` leads to a save.
    sees_every_item = False

    def on_start(self, loops: Sequence[Pass], rank: int) -> None:
        """Called before the first new item. `loops` are the passes that were resumed; in a new run it is empty."""

    def on_accepted(self) -> None:
        """The run is new, or its resume has passed every check. Until then, nothing on disk may be changed."""

    def memos(self) -> dict[str, str]:
        """Text to keep in the checkpoint that is being made."""
        return {}

    def on_restore(self, memos: dict[str, str]) -> None:
        """A resume has arrived, and these are the memos of its checkpoint."""

    def on_tick(self, loops: Sequence[Pass], now: float) -> float:
        """Called whenever a pass asks the engine, which is not at every item. Returns when it must next be called."""
        return math.inf

    def on_save_point(self, loops: Sequence[Pass]) -> bool:
        """Whether to save, at a save point where a pass asks the engine. Not asked in a loop that a rank may skip."""
        return False

    def before_save(self) -> None:
        """The state is about to be read for a checkpoint or a snapshot. Raise to prevent that."""

    def on_commit(self, name: str, progress: list[Progress]) -> None:
        """A checkpoint, not a snapshot, is durable. Called in the writing thread, so it must not call into the run.

        An error is raised in the training thread.
        """

    def on_failure(self, reason: str) -> None:
        """A save has failed, and training goes on. Called in either thread."""

    def on_last_item(self) -> None:
        """The top-level loop has run out, and its end is about to be saved."""

    def on_loops_left(self) -> None:
        """The top-level loop has closed, by `break` too. The function that holds it has not returned yet."""

    def on_end(self, outcome: str, progress: list[Progress]) -> None:
        """The run has `"finished"`, `"stopped"` or `"failed"`. `progress` is empty if no loop had save points."""


class StatusFile(Observer):
    """Keeps the run's files of status and history up to date."""

    def __init__(self, store: Store, history: Callable[[bool], str]) -> None:
        """`history` gives the text of that, and is told whether it may wait for a device."""
        self._status, self._history = status.Status(store), history
        self._next_post = 0.0
        self._is_first_rank = self._may_write = False

    def on_start(self, loops: Sequence[Pass], rank: int) -> None:
        self._is_first_rank = rank == 0

    def on_accepted(self) -> None:
        self._may_write, self._next_post = self._is_first_rank, 0.0

    def on_tick(self, loops: Sequence[Pass], now: float) -> float:
        if self._status.refusal is not None:
            raise self._status.refusal
        if now >= self._next_post:
            self._next_post = now + status.INTERVAL
            if self._may_write:
                progress = [current.progress(may_wait=False) for current in loops]
                self._status.post("running", progress, self._history(False))
        return self._next_post

    def on_commit(self, name: str, progress: list[Progress]) -> None:
        self._status.failure = None

    def on_failure(self, reason: str) -> None:
        self._status.failure, self._next_post = reason, 0.0

    def on_end(self, outcome: str, progress: list[Progress]) -> None:
        if self._may_write and progress:
            self._status.post(outcome, progress, self._history(True))


class NoLoopYet(Observer):
    """Says so if a run has gone on for a while with nothing to save at, as when its loop is not wrapped."""

    SECONDS = 30.0

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._timer = threading.Timer(self.SECONDS, self._tell)
        self._timer.name, self._timer.daemon = "resumable-notice", True

    def _tell(self) -> None:
        call = library_call(sys._current_frames().get(self._thread))
        where = f", and the program is in {call}" if call else ""
        notify(
            f"no loop with save points has begun in {self.SECONDS:.0f} s{where}. "
            "If this is set-up, all is well. If it is training, nothing is being saved.",
            page="no-save-points",
        )

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._timer.start()
        try:
            yield
        finally:
            self.on_accepted()

    def on_accepted(self) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
