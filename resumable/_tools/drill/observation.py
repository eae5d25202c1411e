"""What one trial left behind: its variables at three moments, its last prints, its files and its warnings."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from resumable._probe.walk import Leaf
from resumable._probe.witness import STREAMS
from resumable._tools.drill.contents import file_rows
from resumable._tools.drill.events import event_rows, is_event_file
from resumable._tools.drill.rows import Row, text_rows
from resumable._tools.drill.workspace import Workspace

#: Stands for all the event files of a folder, since each start of a writer makes another.
EVENTS = "events.out.tfevents.*"


class Place(NamedTuple):
    run: int
    rank: int
    variable: str
    path: str = ""

    @property
    def root(self) -> "Place":
        return self._replace(path="")

    def __str__(self) -> str:
        function, _, name = self.variable.rpartition("(): ")
        where = [function and f"in {function}", self.run and f"run {self.run + 1}", self.rank and f"rank {self.rank}"]
        return name + self.path + (f" ({', '.join(map(str, filter(None, where)))})" if any(where) else "")


@dataclass
class Moment:
    leaves: dict[Place, Leaf] = field(default_factory=dict)
    dead: set[Place] = field(default_factory=set)  # variables that the code cannot read again
    gaps: dict[Place, str] = field(default_factory=dict)

    def differences(self, other: "Moment") -> list[Place]:
        """Returns the places whose hashes differ. A path on only one side is skipped: its container's hash shows it."""
        return [place for place, leaf in self.leaves.items() if other.leaves.get(place, leaf).digest != leaf.digest]


class Observation:
    """After a kill, `save` is from the process that was killed last, and `start` from the one that resumed it."""

    def __init__(self, folder: Path, workspace: Workspace, seconds: float) -> None:
        self.seconds = seconds
        self.start, self.save, self.end = (_moment(folder, name) for name in ("start", "save", "end"))
        self.has_ranks = any(place.rank for place in self.start.leaves)
        self.has_resumed = (folder / "resumed").exists()
        self.warnings = _lines(folder / "warnings.jsonl")
        self.prints = {
            (stream, int(path.stem.partition("-")[2])): text_rows(_text(path))
            for stream in STREAMS
            for path in sorted(folder.glob(f"{stream}-*.txt"))
        }
        self.files: dict[str, list[Row]] = {}
        workspace.held.update(_lines(folder / "held.jsonl"))
        at_start = _text(folder / "files.json")
        for path in workspace.outputs(json.loads(at_start) if at_start else None):
            name = workspace.shown(path)
            if is_event_file(path):
                self.files.setdefault(os.path.join(os.path.dirname(name), EVENTS), []).extend(event_rows(path))
            else:
                self.files[name] = file_rows(path)


def _text(path: Path) -> str:
    return path.read_bytes().decode(errors="replace") if path.exists() else ""


def _lines(path: Path) -> list[str]:
    return [json.loads(line) for line in _text(path).splitlines()]


def _moment(folder: Path, name: str) -> Moment:
    moment = Moment()
    for file in sorted(folder.glob(f"{name}-*.json")):
        run, rank = map(int, file.stem.split("-")[1:])
        seen = json.loads(file.read_text())
        for variable, (is_dead, leaves) in seen["variables"].items():
            moment.leaves |= {Place(run, rank, variable, path): Leaf(*leaf) for path, leaf in leaves.items()}
            moment.dead.update([Place(run, rank, variable)] if is_dead else [])
        moment.gaps |= {Place(run, rank, path): reason for path, reason in seen["gaps"].items()}
    return moment
