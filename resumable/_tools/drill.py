"""Proves a command's resume: runs it straight, then with real kills, and compares the ends."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from resumable._probe import VARIABLE
from resumable._state.arrays import Array
from resumable._storage.load import load
from resumable._tools import compare
from resumable._tools.compare import Leaf

Point = tuple[int, str]
#: Runs the program once, with these variables added to its environment. Returns its exit code and output.
Launch = Callable[[Mapping[str, str]], tuple[int, str]]

_VOLATILE = re.compile(r"(sizes|folders|content|created|has_stepped)\b")


@dataclass
class Report:
    """`exact`; `differs`, with a finding for each thing that does; or `unknown`, with the reason."""

    verdict: Literal["exact", "differs", "unknown"] = "exact"
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    kills: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        title = {
            "exact": f"exact: all {len(self.kills)} killed runs ended bit-identical to the straight one",
            "differs": "differs: a killed run did not end like the straight one",
            "unknown": "could not tell",
        }[self.verdict]
        return "\n".join([title, *(f"  - {line}" for line in self.findings), *(f"  note: {n}" for n in self.notes)])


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
    code, output = launch({VARIABLE: json.dumps({"folder": str(folder)} | plan), "RESUMABLE_BAR": "none"})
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
    """Workers go with their trainer, as they would with a machine."""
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


def _end_state(process: Process) -> dict[Leaf, Any]:
    found: dict[Leaf, Any] = {}
    for event in process.of("end"):
        suffix = f" (run {event['run'] + 1})" if event["run"] else ""
        for leaf, tree in compare.contents(load(Path(event["directory"], "snapshots", "drill"))).items():
            if not (leaf.kind == "object" and _VOLATILE.match(leaf.key)):
                found[Leaf(leaf.owner + suffix, leaf.key, leaf.kind)] = tree
        found |= {Leaf(name, "", "unseen"): digest for name, digest in event["unseen"].items()}
    return found


def _findings(changed: dict[Leaf, str], where: str) -> list[str]:
    owners: dict[tuple[str, str], list[Leaf]] = {}
    for leaf in changed:
        owners.setdefault((leaf.kind, leaf.owner), []).append(leaf)
    has_cause = any(kind == "unseen" for kind, _ in owners)
    causes = {
        "unseen": "It lives in another module, out of discovery's reach. Keep it in an object named in state=.",
        "generator": "Other random numbers were drawn: a live iterator, or a hidden generator, was not restored.",
        "object": "It follows from the above."
        if has_cause
        else "Something that it depends on was not restored: "
        "look for state in a library's object, a file or an iterator, and name it in state=.",
    }
    causes["variable"] = causes["object"]
    order = ("unseen", "generator", "object", "variable")
    lines = []
    for (kind, owner), found in sorted(owners.items(), key=lambda item: order.index(item[0][0])):
        keys = ", ".join(leaf.key for leaf in found[:3]) + (", ..." if len(found) > 3 else "")
        detail = f" ({keys})" if keys else f" ({changed[found[0]]})" if kind == "variable" else ""
        lines.append(f"{owner}{detail} differs after a kill {where}. {causes[kind]}")
    return lines


def drill(
    command: Sequence[str] | Launch,
    *,
    steps: int | None = None,
    everywhere: bool = False,
    cwd: str | os.PathLike[str] | None = None,
    say: Callable[[str], None] = lambda line: None,
) -> Report:
    """Run `command` straight, then killed and resumed, in scratch run directories, and compare the ends.

    `steps` ends each run after that many save points. `everywhere` kills at every save point instead of at
    a few. The command's own side effects, such as its log files, do happen.

    >>> report = drill([sys.executable, "train.py"], steps=200)  # doctest: +SKIP
    >>> assert report.verdict == "exact", report                 # doctest: +SKIP
    """
    if isinstance(command, str):
        raise TypeError("give the command as a list of arguments, such as ['python', 'train.py']")
    launch, report = command if callable(command) else command_launcher(command, cwd), Report()
    with tempfile.TemporaryDirectory(prefix="resumable-drill-") as scratch:
        try:
            _drill(launch, Path(scratch), steps, everywhere, say, report)
        except Inconclusive as reason:
            report.verdict, report.findings = "unknown", [str(reason)]
    return report


def _drill(
    launch: Launch,
    scratch: Path,
    steps: int | None,
    everywhere: bool,
    say: Callable[[str], None],
    report: Report,
) -> None:
    say("running it straight through")
    straight = run_once(launch, scratch / "straight", **({} if steps is None else {"steps": steps}))
    if straight.code or not straight.points or not straight.of("end"):
        problem = f"exited with {straight.code}" if straight.code else "had no save point in a resumable.Run"
        raise Inconclusive(f"the command {problem}, without any kill. {straight.tail()}")
    plan = {"end_at": next(([event["run"], event["at"]] for event in straight.of("bound")), None)}
    report.notes += dict.fromkeys(re.findall(r"InexactWarning: (.*)", straight.output))
    expected = _end_state(straight)
    say("running it again, to see whether it repeats itself")
    noise = _noise(expected, run_once(launch, scratch / "again", **plan), report)
    trials = {label: [(run, label)] for run, label in straight.points} if everywhere else choose_kills(straight.points)
    for number, (name, kills) in enumerate(trials.items(), 1):
        where = "at " + " and ".join(label for _, label in kills)
        say(f"kill {number} of {len(trials)}: {where}" + ("" if everywhere else f" ({name})"))
        report.kills.append(where)
        try:
            ended = _end_state(run_killed(launch, scratch / f"kill-{number}", kills, straight.points, **plan))
        except Inconclusive as failure:
            report.verdict, report.findings = "differs", [f"killed {where}: {failure}"]
            return
        changed = {leaf: how for leaf, how in compare.differences(expected, ended).items() if leaf not in noise}
        # A value that was changed and changed back is listed by one run and not by the other.
        changed = {leaf: how for leaf, how in changed.items() if leaf.kind == "object" or not how.startswith("only")}
        if any(leaf.kind != "unseen" for leaf in changed):
            report.verdict, report.findings = "differs", _findings(changed, where)
            return
        report.notes += [note for note in _findings(changed, "anywhere") if note not in report.notes]


def _noise(expected: dict[Leaf, Any], again: Process, report: Report) -> set[Leaf]:
    """What differs between two straight runs. Times may; weights may not."""
    if again.code:
        raise Inconclusive(f"the command exited with {again.code} when run a second time. {again.tail()}")
    noise = set(compare.differences(expected, _end_state(again)))
    variables = [leaf for leaf in noise if leaf.kind == "variable"]
    has_arrays = any(isinstance(tree, Array) and leaf.kind != "generator" for leaf, tree in expected.items())
    vital = [leaf for leaf in noise if leaf.kind == "object"]
    vital += [
        leaf
        for leaf in variables
        if not _CLOCK.search(leaf.owner) and (not has_arrays or isinstance(expected.get(leaf), Array))
    ]
    if vital:
        raise Inconclusive(
            f"the command does not repeat itself: {', '.join(sorted({leaf.owner for leaf in vital})[:8])} differed "
            "between two runs without any kill. Seed every generator, and turn on deterministic kernels."
        )
    if variables:
        names = ", ".join(sorted({re.sub(r"\[\d+\]", "", leaf.owner) for leaf in variables})[:8])
        report.notes.append(f"not compared, as they differ between straight runs too (times, most likely): {names}")
    return noise


_CLOCK = re.compile(r"time|start|end|elapsed|duration|second|speed|rate|eta|\bt\d|tic|toc", re.I)
