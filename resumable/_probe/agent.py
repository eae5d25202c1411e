"""The drill's agent inside a run: it redirects the directory, lists the save points, and kills at one."""

from __future__ import annotations

import json
import os
import signal
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from resumable._loops.passes import Pass
from resumable._storage.format import checksum

VARIABLE = "RESUMABLE_DRILL"
_runs: Counter[str] = Counter()  # entered in this process, by plan


def _label(chain: list[Pass]) -> str:
    return ", ".join(f"{current.key.rpartition('/')[2]} {current.index}" for current in chain)


class Probe:
    """The plan gives `folder`. It may give the points `save_at` and `end_at` as `[run, label]`, `steps` and `watch`."""

    def __init__(self, plan: dict[str, Any], directory: str) -> None:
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

    @classmethod
    def from_environment(cls, directory: str) -> Probe | None:
        plan = os.environ.get(VARIABLE)
        return cls(json.loads(plan), directory) if plan else None

    def running(self) -> AbstractContextManager[None]:
        return self._witness.hearing_warnings() if self._witness else nullcontext()

    def _tell(self, event: str, **details: Any) -> None:
        if self._is_first_rank or event == "kill":  # the first rank to die may take the others with it
            with (self._folder / "events.jsonl").open("a") as file:
                print(json.dumps({"event": event, "run": self._run} | details), file=file)

    def settled(self, chain: list[Pass], rank: int) -> None:
        self._is_first_rank = rank == 0
        self._tell("start", at=_label(chain), directory=self.directory)
        if self._witness:
            self._witness.see_start(rank, is_resume=bool(chain))

    def visit(self, chain: list[Pass]) -> bool:
        """Whether to save here. The kill comes one point after the save, so that there is work to lose."""
        self.loop_ends()
        point = [self._run, _label(chain)]
        self._points += 1
        if point == self._plan.get("end_at") or self._points > self._plan.get("steps", self._points):
            self._tell("bound", at=point[1])
            self.loop_is_left()
            self._witness = None  # the loops close as the exit unwinds, when their frames are already gone
            self.finish()
            raise SystemExit(0)
        self._tell("point", at=point[1])
        self._has_saved = point == self._plan.get("save_at")
        if self._has_saved and self._witness:
            self._witness.see_save()
        return self._has_saved

    def loop_ends(self) -> None:
        if self._has_saved:
            self._tell("kill")
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    def loop_is_left(self) -> None:
        """However the top-level loop ended. The function that holds it has not returned yet."""
        if self._witness:
            self._witness.see_end()

    def finish(self) -> None:
        self.loop_ends()
        self._tell("end", directory=self.directory)
