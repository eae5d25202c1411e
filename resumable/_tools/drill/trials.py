"""The course of a drill: straight runs to learn what to expect, then the kills."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from resumable._probe import clock
from resumable._system.signals import catching
from resumable._tools.drill.launch import (
    Inconclusive,
    Launch,
    Point,
    Process,
    choose_kills,
    command_launcher,
    run_killed,
    run_once,
)
from resumable._tools.drill.observation import Observation
from resumable._tools.drill.outputs import Outputs
from resumable._tools.drill.report import Report
from resumable._tools.drill.values import Values, is_usable, names_of
from resumable._tools.drill.workspace import Workspace

_STARTUP = str(Path(clock.__file__).with_name("startup"))
_MOST_OF_A_KIND = 3  # the most findings of one kind that a report lists

_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def drill(
    command: Sequence[str] | Launch,
    *,
    steps: int | None = None,
    everywhere: bool = False,
    cwd: str | os.PathLike[str] | None = None,
    say: Callable[[str], None] = lambda line: None,
) -> Report:
    """Run `command` straight, then killed and resumed, and compare its variables, last prints and files.

    `steps` ends each run after that many save points. `everywhere` kills at every save point instead of at
    a few. Checkpoints go to scratch directories, and the files that the command changes are put back. Its other
    side effects, such as uploads, do happen, except in W&B and MLflow.

    >>> report = drill([sys.executable, "train.py"], steps=200)  # doctest: +SKIP
    >>> assert report.verdict == "exact", report                 # doctest: +SKIP
    """
    if isinstance(command, str):
        raise TypeError("give the command as a list of arguments, such as ['python', 'train.py']")
    launch = command if callable(command) else command_launcher(command, cwd)
    with tempfile.TemporaryDirectory(prefix="resumable-drill-") as folder, catching(_ENDINGS, _end):
        scratch = os.path.realpath(folder)
        workspace = Workspace(os.path.realpath(cwd or os.curdir), scratch)
        try:
            report = _Trials(launch, Path(scratch), workspace, say).run(steps, everywhere)
        finally:
            workspace.close()
    report.notes += workspace.notes
    return report


def _end(number: signal.Signals) -> None:
    """By an exception, so that the files are put back."""
    raise SystemExit(128 + number)


class _Trials:
    def __init__(self, launch: Launch, scratch: Path, workspace: Workspace, say: Callable[[str], None]) -> None:
        self._launch, self._scratch, self._workspace, self._say = launch, scratch, workspace, say
        self._report = Report()
        self._plan: dict[str, Any] = {"watch": True}
        self._warnings: list[str] = []

    def run(self, steps: int | None, everywhere: bool) -> Report:
        report = self._report
        try:
            self._run(steps, everywhere)
        except Inconclusive as reason:
            report.verdict, report.findings = "unknown", [str(reason)]
        warned = [f"it gave an InexactWarning: {text}" for text in dict.fromkeys(self._warnings)]
        if warned and report.verdict == "exact":
            report.verdict = "unknown"
            report.findings = ["the killed runs ended like the straight one, but after another kill it may not:"]
        report.findings += warned[:_MOST_OF_A_KIND]
        return report

    def _run(self, steps: int | None, everywhere: bool) -> None:
        self._say("running it straight through")
        first, straight = self._straight("straight", {} if steps is None else {"steps": steps})
        if first.code or not first.points or not straight.end.leaves:
            problem = f"exited with {first.code}" if first.code else "had no save point in a resumable.Run"
            raise Inconclusive(f"the command {problem}, without any kill. {first.tail()}")
        for bound in first.of("bound"):
            self._plan["end_at"] = [bound["run"], bound["at"]]
            straight.prints.clear()
            self._report.notes.append(
                f"each run was ended at {bound['at']}. The rest of training, and what the code after it prints and "
                "writes, were not compared"
            )
        again, racing = self._repeat(first, straight)
        values, outputs = Values(straight, again, racing), Outputs(straight, again, racing)
        trials = {str(point): [point] for point in first.points} if everywhere else choose_kills(first.points)
        for number, (name, kills) in enumerate(trials.items(), 1):
            where = "at " + " and ".join(label for _, label in kills)
            self._say(f"kill {number} of {len(trials)}: {where}" + ("" if everywhere else f" ({name})"))
            self._report.kills.append(where)
            killed, failure = self._killed(f"kill-{number}", kills, first.points)
            if findings := _findings(where, killed, failure, values, outputs):
                self._report.verdict, self._report.findings = "differs", findings
                break
        self._report.notes += [*values.notes(self._report.verdict == "exact"), *outputs.notes()]

    def _repeat(self, first: Process, straight: Observation) -> tuple[Observation, Observation | None]:
        self._say("running it again, to see whether it repeats itself")
        second, again = self._straight("again", {})
        if second.code:
            raise Inconclusive(f"the command exited with {second.code} when run a second time. {second.tail()}")
        self._say("running it with a racing clock, to tell timings from results")
        third, racing = self._straight("racing", {}, {clock.VARIABLE: "1"})
        if not third.code and third.points == first.points and is_usable(straight, again, racing):
            return again, racing
        self._report.notes.append("its course depends on the clock, so a timing may be taken for a result")
        return again, None

    def _straight(
        self, name: str, plan: dict[str, Any], variables: Mapping[str, str] | None = None
    ) -> tuple[Process, Observation]:
        began = time.monotonic()
        process = run_once(self._hooked(variables or {}), self._scratch / name, **self._plan, **plan)
        return process, self._observe(name, began)

    def _killed(self, name: str, kills: list[Point], points: list[Point]) -> tuple[Observation, Inconclusive | None]:
        began, failure = time.monotonic(), None
        try:
            run_killed(self._hooked({}), self._scratch / name, kills, points, **self._plan)
        except Inconclusive as error:
            failure = error
        return self._observe(name, began), failure

    def _hooked(self, variables: Mapping[str, str]) -> Launch:
        path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
        return lambda plan: self._launch({**plan, **variables, **self._workspace.variables, "PYTHONPATH": path})

    def _observe(self, name: str, began: float) -> Observation:
        seen = Observation(self._scratch / name, self._workspace, time.monotonic() - began)
        self._warnings += seen.warnings
        self._workspace.reset()
        shutil.rmtree(self._scratch / name, ignore_errors=True)  # what is left goes with the scratch directory
        return seen


def _findings(
    where: str, killed: Observation, failure: Inconclusive | None, values: Values, outputs: Outputs
) -> list[str]:
    """The cause, then its effects. Empty if the killed run ended like the straight one."""
    wrong = [] if failure else values.differences(killed)
    effects = [f"killed {where}: {failure}"] if failure else list(outputs.differences(killed))
    if len(effects) > _MOST_OF_A_KIND:  # the last is a print, if any differs
        effects[_MOST_OF_A_KIND - 1 : -1] = [f"so do {len(effects) - _MOST_OF_A_KIND} more outputs"]
    if wrong:
        effects.insert(0, f"these end differently: {names_of(wrong)}")
    if not effects:
        return []
    causes = values.causes(killed, wrong) if killed.has_resumed else []
    lines = [f"{cause} was not restored after a kill {where}" for cause in causes[:_MOST_OF_A_KIND]]
    if lines:
        others = f", nor were {len(causes) - len(lines)} more" if len(causes) > len(lines) else ""
        lines[-1] += f"{others}. Name such state in state=, and keep it out of ignore="
    elif wrong:
        lines = [
            f"{wrong[0].root} differs after a kill {where}, though every variable in sight was restored. Look for "
            "state in a file, the environment, another process or a library's globals"
        ]
    elif not failure:
        effects[0] += f" (after a kill {where})"
        if effects[0].startswith("the file"):
            effects[0] += ". Write it from the script's own process, and keep it out of ignore="
    return lines + effects
