"""The drill's agent inside a run: it redirects the directory, lists the save points, and kills at one."""

from __future__ import annotations

import json
import os
import signal
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from resumable._engine.shared.observers import Observer
from resumable._loops.passes import Pass
from resumable._options import DRILL_VARIABLE
from resumable._progress import Progress
from resumable._storage.format.tensor_files import checksum

_runs: Counter[str] = Counter()  # entered in this process, by plan


def _label(loops: Sequence[Pass]) -> str:
    return ", ".join(f"{current.key.rpartition('/')[2]} {current.index}" for current in loops)


class Probe(Observer):
    """The plan gives `folder`. It may give the points `save_at` and `end_at` as `[run, label]`, `steps` and `watch`."""

    sees_every_item = True

    def __init__(self, directory: str) -> None:
        plan: dict[str, Any] = json.loads(os.environ[DRILL_VARIABLE])
        self._plan, self._folder = plan, Path(plan["folder"])
        self._run = _runs[plan["folder"]]
        _runs[plan["folder"]] += 1
        self.directory = str(self._folder / f"run-{checksum(ascii(directory).encode())}")
        self._points = 0
        self._has_saved = False
        self._is_first_rank = True
        self._witness = None
        if plan.get("watch"):
            from resumable._probe.witness import Witness  # no other run should pay for this import

            self._witness = Witness(self._folder, self._run)

    def running(self) -> AbstractContextManager[None]:
        return self._witness.hearing_warnings() if self._witness else nullcontext()

    def _tell(self, event: str, **details: Any) -> None:
        if self._is_first_rank or event == "kill":  # the first rank to die may take the others with it
            with (self._folder / "events.jsonl").open("a") as file:
                print(json.dumps({"event": event, "run": self._run} | details), file=file)

    def on_start(self, loops: Sequence[Pass], rank: int) -> None:
        self._is_first_rank = rank == 0
        self._tell("start", at=_label(loops), directory=self.directory)
        if self._witness:
            self._witness.see_start(rank, is_resume=bool(loops))

    def on_save_point(self, loops: Sequence[Pass]) -> bool:
        """Whether to save here. The kill comes one point after the save, so that there is work to lose."""
        self._kill_if_saved()
        point = [self._run, _label(loops)]
        self._points += 1
        if point == self._plan.get("end_at") or self._points > self._plan.get("steps", self._points):
            self._tell("bound", at=point[1])
            self.on_loops_left()
            self._witness = None  # the loops close as the exit unwinds, when their frames are already gone
            self._finish()
            raise SystemExit(0)
        self._tell("point", at=point[1])
        self._has_saved = point == self._plan.get("save_at")
        if self._has_saved and self._witness:
            self._witness.see_save()
        return self._has_saved

    def on_last_item(self) -> None:
        self._kill_if_saved()

    def _kill_if_saved(self) -> None:
        if self._has_saved:
            self._tell("kill")
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    def on_loops_left(self) -> None:
        if self._witness:
            self._witness.see_end()

    def on_end(self, outcome: str, progress: list[Progress]) -> None:
        if outcome == "finished" and progress:
            self._finish()

    def _finish(self) -> None:
        self._kill_if_saved()
        self._tell("end", directory=self.directory)
