"""Runs the command, straight or with kills, and reads what the probe says of it."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resumable._options import DRILL_VARIABLE

Point = tuple[int, str]
#: Runs the program once, with these variables added to its environment. Returns its exit code and output.
Launch = Callable[[Mapping[str, str]], tuple[int, str]]


class Inconclusive(Exception):
    """The program failed, or did something that a trial cannot judge."""


@dataclass
class Process:
    """What one launch did."""

    code: int
    output: str
    events: list[dict[str, Any]]

    def of(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event["event"] == kind]

    @property
    def points(self) -> list[Point]:
        return [(event["run"], event["at"]) for event in self.of("point")]

    def tail(self) -> str:
        return "\n      ".join(["Its output ends:", *self.output.strip().splitlines()[-12:]])


def run_once(launch: Launch, folder: Path, **plan: Any) -> Process:
    """Launch with the runs' directories moved into `folder`."""
    events = folder / "events.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    events.write_text("")
    for stale in folder.glob("std*.txt"):
        stale.unlink()
    code, output = launch({DRILL_VARIABLE: json.dumps({"folder": str(folder)} | plan), "RESUMABLE_BAR": "none"})
    # Under a plan with `watch`, what comes after training is printed to files.
    output += "".join(path.read_text(errors="replace") for path in sorted(folder.glob("std*.txt"), reverse=True))
    return Process(code, output, [json.loads(line) for line in events.read_text().splitlines()])


def run_killed(launch: Launch, folder: Path, kills: Sequence[Point], points: list[Point], **plan: Any) -> Process:
    """Kill after a save at each of `kills` in turn, then run to the end. Checks that no finished step is redone."""
    resumed_at = None
    for kill in [*kills, None]:
        process = run_once(launch, folder, **plan, **({"save_at": kill} if kill else {}))
        if resumed_at is not None:
            starts = [(event["run"], event["at"]) for event in process.of("start")]
            done = {point for point in points[: points.index(resumed_at) + 1] if point[0] == resumed_at[0]}
            if starts and (resumed_at not in starts or done & set(process.points)):
                raise Inconclusive(
                    f"after the kill at {resumed_at[1]}, the command started over instead of resuming. Its run "
                    "directory must be the same each time: no time stamp or random name."
                )
        if kill is not None and not process.of("kill"):
            raise Inconclusive(f"it exited with {process.code} before reaching {kill[1]}. {process.tail()}")
        resumed_at = kill
    if process.code:
        raise Inconclusive(f"it exited with {process.code} after the resume. {process.tail()}")
    return process


def command_launcher(command: Sequence[str], cwd: str | os.PathLike[str] | None = None) -> Launch:
    def launch(variables: Mapping[str, str]) -> tuple[int, str]:
        with tempfile.TemporaryFile() as output:  # not a pipe, which a killed job's workers would hold open
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                code = process.wait()
            finally:
                _end_group(process)
            output.seek(0)
            return code, output.read().decode(errors="replace")

    return launch


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """Kills the command and its workers together, as the loss of a machine would."""
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def choose_kills(points: list[Point]) -> dict[str, list[Point]]:
    """A few telling places, late in the run: some faults show only from the third epoch on."""
    depth = max(label.count(",") for _, label in points)
    passes: dict[tuple[int, str], list[Point]] = {}
    for point in points:
        if point[1].count(",") == depth:
            passes.setdefault((point[0], point[1].rpartition(" ")[0]), []).append(point)
    longest = max(map(len, passes.values()))
    full = [found for found in passes.values() if len(found) == longest]
    chosen = full[min(2, max(len(full) - 2, 0))]
    middle = points.index(chosen[len(chosen) // 2])
    kills = {
        "mid-pass": [points[middle]],
        "after a pass's first item": [chosen[min(1, len(chosen) - 1)]],
        "after a pass's last item": [chosen[-1]],
        "between passes": points[points.index(chosen[-1]) + 1 :][:1],
        "twice in a row": points[middle : middle + 2],
    }
    return {name: found for name, found in kills.items() if found}
