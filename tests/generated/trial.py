"""Kills a generated trainer, runs it again, and compares it with its unwrapped self."""

import re
from dataclasses import dataclass

from harness import Child, results, wait_for_save, wait_until

#: Best first.
OUTCOMES = {
    "exact": "the same result and files, no false warning, and no more steps redone than save_every explains",
    "redone": "the same result, but more steps were redone",
    "held": "truly unsavable: an InexactWarning before the kill, then a ResumeError or the same result",
    "alarm": "an InexactWarning, with or without a ResumeError, although everything can be saved",
    "refused": "a ResumeError, with no warning before the kill",
    "crashed": "any other error, or a hang",
    "wrong": "another result, with or without a warning",
}
FAULTS = ("alarm", "refused", "crashed", "wrong")
_STEP = re.compile(r"^step (\d+)$", re.MULTILINE)
#: The last line of a traceback: the first after its frames.
_ERROR = re.compile(r'^  File ".*\n(?:  .*\n)*(\S.*)', re.MULTILINE)
_REFUSAL = re.compile(r"resumable\.[\w.]*ResumeError: ")
_WARNING = "InexactWarning"


class BrokenTrainer(Exception):
    """The unwrapped script fails or does not repeat itself: the generator's fault, not the library's."""


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str  # what differs, or the error or warning
    outputs: list[str]  # of each wrapped process


def judge(trainer, folder, patience=240):
    """A process that neither ends nor reaches its kill in `patience` seconds has hung."""
    script = write(trainer, folder)
    expected = unwrapped_result(trainer, script, folder / "plain")
    outputs, code = _run_with_kills(trainer, script, folder / "killed", patience)
    if code != 0:
        return Verdict(*_judge_failure(trainer, outputs, code), outputs)
    found = _result(outputs[-1], folder / "killed")
    if found == expected:
        return Verdict(*_judge_success(trainer, outputs), outputs)
    if unwrapped_result(trainer, script, folder / "plain-again") != expected:
        raise BrokenTrainer("the unwrapped script does not repeat itself")
    differing = sorted(name for name in expected | found if expected.get(name) != found.get(name))
    return Verdict("wrong", f"differs in {', '.join(differing)}", outputs)


def _judge_success(trainer, outputs):
    warning = _first_warning(outputs)
    if warning and trainer.can_be_saved:
        return "alarm", warning
    if _has_warned_in_time(outputs):
        return "held", warning
    redone = _needless_steps(trainer, outputs)
    return ("redone", f"{redone} steps too many") if redone else ("exact", "")


def _judge_failure(trainer, outputs, code):
    if code is None:
        return "crashed", "it hung"
    errors = _ERROR.findall(outputs[-1])
    error = errors[-1] if errors else f"exit code {code}"
    is_rerun = len(outputs) > 1
    if not (is_rerun and _REFUSAL.match(error)):
        return "crashed", error
    if not _has_warned_in_time(outputs):
        return "refused", error
    return "alarm" if trainer.can_be_saved else "held", _first_warning(outputs)


def write(trainer, folder):
    for name, source in trainer.files.items():
        path = folder / "source" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source, encoding="utf-8")
    return folder / "source" / "train.py"


def unwrapped_result(trainer, script, cwd):
    child = Child([script], cwd, trainer.imports, unwrapped=True).wait()
    if child.code:
        raise BrokenTrainer(child.output)
    return _result(child.output, cwd)


def _result(output, cwd):
    printed = dict(line.split()[1:] for line in results(output))
    return printed | {path.name: path.read_text() for path in cwd.glob("*.csv")}


def _run_with_kills(trainer, script, cwd, patience):
    """The output of each process, and the exit code of the last, which is None if it hung.

    One that ends before its kill is the last.
    """
    outputs = []
    command = [*trainer.launcher, *(["-m", trainer.module] if trainer.module else [script])]
    variables = {"PYTHONPATH": str(script.with_name("site-packages"))} if trainer.module else {}
    for kill in [*trainer.kills, None]:
        child = Child(command, cwd, trainer.imports, variables | {"PAUSE_AT": str(kill)}, strict=False)
        try:
            wait_until(lambda: child.has_ended or f"step {kill}\n" in child.output, seconds=patience)
            is_paused = not child.has_ended
            if is_paused and trainer.saves_in_background:
                wait_for_save(cwd / "run", trainer.last_save(kill))
        except AssertionError:  # how both waits time out
            return [*outputs, child.output], None
        finally:
            child.kill()
        outputs.append(child.output)
        if not is_paused:
            break
    return outputs, child.code


def _needless_steps(trainer, outputs):
    reruns = zip(trainer.kills, outputs[1:])
    return sum(int(step) < trainer.last_save(kill) for kill, output in reruns for step in _STEP.findall(output))


def _first_warning(outputs):
    lines = (line for output in outputs for line in output.splitlines() if _WARNING in line)
    return next((line[line.index(_WARNING) :] for line in lines), "")


def _has_warned_in_time(outputs):
    """What a rerun says before its first step is about the kill behind it, and so comes too late."""
    *killed, _ = outputs
    in_time = killed[:1] + [_STEP.split(output, maxsplit=1)[-1] for output in killed[1:]]
    return any(_WARNING in output for output in in_time)
