"""The drill's agent inside a run: it redirects the directory, lists the save points, and kills at one."""

from __future__ import annotations

import json
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from resumable._loops.passes import Pass
from resumable._state import slots
from resumable._state.classes import is_user_module
from resumable._storage.format import checksum

VARIABLE = "RESUMABLE_DRILL"
_runs: Counter[str] = Counter()  # entered in this process, by plan


def _label(chain: list[Pass]) -> str:
    return ", ".join(f"{current.key.rpartition('/')[2]} {current.index}" for current in chain)


class Probe:
    """The plan gives `folder`, and may give the points `save_at` and `end_at` as `[run, label]`, or `steps`."""

    def __init__(self, plan: dict[str, Any], directory: str) -> None:
        self._plan, self._folder = plan, Path(plan["folder"])
        self._run = _runs[plan["folder"]]
        _runs[plan["folder"]] += 1
        self.directory = str(self._folder / f"run-{checksum(ascii(directory).encode())}")
        self._points = 0
        self._has_saved = False
        self._is_first_rank = True

    @classmethod
    def from_environment(cls, directory: str) -> Probe | None:
        plan = os.environ.get(VARIABLE)
        return cls(json.loads(plan), directory) if plan else None

    def _tell(self, event: str, **details: Any) -> None:
        if self._is_first_rank or event == "kill":  # the first rank to die may take the others with it
            with (self._folder / "events.jsonl").open("a") as file:
                print(json.dumps({"event": event, "run": self._run} | details), file=file)

    def settled(self, chain: list[Pass], rank: int) -> None:
        self._is_first_rank = rank == 0
        self._tell("start", at=_label(chain), directory=self.directory)

    def visit(self, chain: list[Pass], dump: Callable[[], None]) -> bool:
        """Whether to save here. The kill comes one point after the save, so that there is work to lose."""
        if self._has_saved:
            self._die()
        point = [self._run, _label(chain)]
        self._points += 1
        if point == self._plan.get("end_at") or self._points > self._plan.get("steps", self._points):
            self._tell("bound", at=point[1])
            self.finish(dump)
            raise SystemExit(0)
        self._tell("point", at=point[1])
        self._has_saved = point == self._plan.get("save_at")
        return self._has_saved

    def loop_ends(self) -> None:
        if self._has_saved:
            self._die()

    def finish(self, dump: Callable[[], None]) -> None:
        self.loop_ends()
        dump()
        self._tell("end", directory=self.directory, unseen=_module_variables())

    def _die(self) -> None:
        self._tell("kill")
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def _module_variables() -> dict[str, str]:
    """Hashes of the plain globals of the user's other modules, where discovery may not reach."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name != "__main__" and module is not None and is_user_module(name):
            for key, value in list(vars(module).items()):
                if not key.startswith("__") and (type(value) in slots.SCALARS or _is_flat(value)):
                    found[f"{name}.{key}"] = checksum(ascii(value).encode())
    return found


def _is_flat(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) is list else [object()]
    return all(type(item) in slots.SCALARS for item in items)
