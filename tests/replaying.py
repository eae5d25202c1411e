"""Crashes a small trainer at every step within one process. A trainer is `f(run, loop)`; each step calls `tick`."""

import ast
import random
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from harness import Crash, kill_stride
from resumable import InexactWarning, ResumeError, Run, loop
from resumable._program.earlier_runs import forget_earlier_runs


class Steps:
    ticks, crash_at = 0, None


def tick():
    if Steps.ticks == Steps.crash_at:
        raise Crash
    Steps.ticks += 1


def epochs_of(kind, epochs=3):
    """A trainer that makes a `kind`, and collects what its `update` returns at each of three steps in an epoch."""

    def trainer(run, loop):
        holder, readings = kind(), []
        with run:
            for _ in loop(range(epochs), "epoch"):
                for _ in loop(range(3), "train"):
                    tick()
                    readings.append(holder.update())
        return readings

    return trainer


def attempt(trainer, directory, crash_at=None, ignore=()):
    """Its result and its text files. Unwrapped, without a directory."""
    forget_earlier_runs()
    random.seed(0)
    np.random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
    Steps.ticks, Steps.crash_at = 0, crash_at
    for path in Path().glob("*.txt") if crash_at is not None else ():
        path.unlink()
    if directory is None:
        result = trainer(nullcontext(), lambda items, *name: items)
    else:
        run = Run(directory, bar="none", background=False, ignore=["Steps", *ignore])
        result = trainer(run, lambda items, *name: loop(items, *name, save_every=1))
    return result, {path.name: path.read_text() for path in Path().glob("*.txt")}


def assert_exact_at_every_step(trainer, is_coarse=False, stride=1, ignore=()):
    """No finished step is done again, unless the loop `is_coarse`: then some are."""
    expected, total, redone = attempt(trainer, None), Steps.ticks, 0
    for step in range(1, total, kill_stride(stride)):
        with pytest.raises(Crash):
            attempt(trainer, f"run-{step}", step, ignore)
        assert attempt(trainer, f"run-{step}", ignore=ignore) == expected, step
        redone += Steps.ticks - (total - step)
    assert bool(redone) == is_coarse


def assert_exact_through_crashes(trainer, ignore=()):
    """Quicker: one run that crashes again and again, each time after one new step."""
    expected, total = attempt(trainer, None), Steps.ticks
    for _ in range(1, total):
        with pytest.raises(Crash):
            attempt(trainer, "crashing", 1, ignore)
    assert attempt(trainer, "crashing", ignore=ignore) == expected
    assert Steps.ticks == 1


def printed_ignore(message):
    """The names that a message says to pass to `ignore=`."""
    return ast.literal_eval(re.search(r"ignore=(\[.*?['\"]\])(?=[.,] |\.$)", str(message))[1])


def assert_goes_on_exactly(trainer, directory, done, ignore=()):
    """For a run that crashed after `done` steps. The resume does only the others, and ends as the unwrapped one."""
    resumed, steps = attempt(trainer, directory, ignore=ignore), Steps.ticks
    assert resumed == attempt(trainer, None)
    assert done + steps == Steps.ticks


def crash(trainer, directory, done, ignore=()):
    with pytest.raises(Crash):
        attempt(trainer, directory, done, ignore)


def refusal_of(trainer, directory, said):
    with pytest.raises(ResumeError, match=said) as refusal:
        attempt(trainer, directory)
    return refusal.value


def assert_warned_and_refused(trainer, said, crash_at=3, directory="refused"):
    """The warning comes before the kill, and the refusal after it. Returns the refusal."""
    with pytest.warns(InexactWarning, match=said):
        crash(trainer, directory, crash_at)
    return refusal_of(trainer, directory, said)
