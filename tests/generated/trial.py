"""Kills a generated trainer, runs it again, and compares it with its unwrapped self."""

import re
from dataclasses import dataclass

from harness import Child, results, wait_for_save, wait_until

#: Best first.
OUTCOMES = {
    "exact": "the same result and files, no warning, and no more steps redone than save_every explains",
    "redone": "the same result, but more steps were redone",
    "alarm": "the same result, but an InexactWarning, although everything can be saved",
    "warned": "wrong, refused or truly unsavable, after an InexactWarning before the kill",
    "refused": "an error, with no warning before the kill",
    "wrong": "another result, with no warning before the kill",
}
_STEP = re.compile(r"^step (\d+)$", re.MULTILINE)
_WARNING = "InexactWarning"


class BrokenTrainer(Exception):
    """The unwrapped script fails or does not repeat itself: the generator's fault, not the library's."""


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str  # what differs, or the error or warning
    outputs: list[str]  # of each wrapped process


def judge(trainer, folder):
    script = write(trainer, folder)
    expected = unwrapped_result(trainer, script, folder / "plain")
    outputs, code = _run_with_kills(trainer, script, folder / "killed")
    found = _result(outputs[-1], folder / "killed")
    warnings = [line[line.index(_WARNING) :] for output in outputs for line in output.splitlines() if _WARNING in line]
    if code == 0 and found == expected:
        if warnings and trainer.can_be_saved:
            return Verdict("alarm", warnings[0], outputs)
        if warnings:
            return Verdict("warned", warnings[0], outputs)
        redone = _needless_steps(trainer, outputs)
        return Verdict("redone", f"{redone} steps too many", outputs) if redone else Verdict("exact", "", outputs)
    if unwrapped_result(trainer, script, folder / "plain-again") != expected:
        raise BrokenTrainer("the unwrapped script does not repeat itself")
    if _has_warned_in_time(outputs):
        return Verdict("warned", warnings[0], outputs)
    if code:
        errors = [line for line in outputs[-1].splitlines() if re.match(r"[\w.]+(Error|Exception|Unstorable)\b", line)]
        return Verdict("refused", errors[-1] if errors else f"exit code {code}", outputs)
    differing = sorted(name for name in expected | found if expected.get(name) != found.get(name))
    return Verdict("wrong", f"differs in {', '.join(differing)}", outputs)


def write(trainer, folder):
    (folder / "source").mkdir(parents=True)
    for name, source in trainer.files.items():
        (folder / "source" / name).write_text(source, encoding="utf-8")
    return folder / "source" / "train.py"


def unwrapped_result(trainer, script, cwd):
    child = Child([script], cwd, trainer.imports, unwrapped=True).wait()
    if child.code:
        raise BrokenTrainer(child.output)
    return _result(child.output, cwd)


def _result(output, cwd):
    printed = dict(line.split()[1:] for line in results(output))
    return printed | {path.name: path.read_text() for path in cwd.glob("*.csv")}


def _run_with_kills(trainer, script, cwd):
    """The output of each process, and the exit code of the last. One that ends before its kill is the last."""
    outputs = []
    for kill in [*trainer.kills, None]:
        child = Child([script], cwd, trainer.imports, {"PAUSE_AT": str(kill)}, strict=False)
        try:
            wait_until(lambda: child.has_ended or f"step {kill}\n" in child.output, lambda: child.output, seconds=240)
            is_paused = not child.has_ended
            if is_paused and trainer.saves_in_background:
                wait_for_save(cwd / "run", _last_save(trainer, kill))
        finally:
            child.kill()
        outputs.append(child.output)
        if not is_paused:
            break
    return outputs, child.code


def _last_save(trainer, kill):
    return kill - kill % trainer.save_every


def _needless_steps(trainer, outputs):
    reruns = zip(trainer.kills, outputs[1:])
    return sum(int(step) < _last_save(trainer, kill) for kill, output in reruns for step in _STEP.findall(output))


def _has_warned_in_time(outputs):
    """What a rerun says before its first step is about the kill behind it, and so comes too late."""
    *killed, _ = outputs
    in_time = killed[:1] + [_STEP.split(output, maxsplit=1)[-1] for output in killed[1:]]
    return any(_WARNING in output for output in in_time)
