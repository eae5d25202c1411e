"""Kills a trainer that holds many values of many types, twice, and compares each value with its unwrapped self.

`trainer.py` is that trainer. Each other file has `CASES`: by a type's name, how to make a value and how to use it.
"""

import json
import signal
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from harness import Child

TRAINER = Path(__file__).with_name("trainer.py")
BY_THE_LOOP = "made by the loop"
MAKERS = ["made before the loop", BY_THE_LOOP]
#: The steps of each launch. There is a save after every third, and all but the last launch are killed.
LAUNCHES = [range(0, 5), range(3, 8), range(6, 9)]


@dataclass
class Trial:
    """`maker` is one of `MAKERS`. It makes so many `samples` of each type in `names`, which `module` has."""

    folder: Path
    module: str
    names: list[str]
    maker: str
    samples: int
    imports: str = "python"
    strict: bool = True

    def _launch(self, cwd, kill=None, **options):
        argv = [TRAINER, self.module, json.dumps([self.names, self.maker == BY_THE_LOOP, self.samples, kill])]
        return Child(argv, self.folder / cwd, self.imports, **options).wait()

    @cached_property
    def _expected(self):
        child = self._launch("plain", unwrapped=True)
        assert child.code == 0, child.output
        return _readings(child)

    @cached_property
    def launches(self):
        """Up to the first that fails."""
        done = []
        for steps in LAUNCHES:
            done.append(self._launch("killed", None if steps is LAUNCHES[-1] else steps[-1], strict=self.strict))
            if done[-1].code != -signal.SIGKILL:
                break
        return done

    @property
    def has_finished(self):
        return [child.code for child in self.launches] == [-signal.SIGKILL, -signal.SIGKILL, 0]

    @cached_property
    def _halves(self):
        middle = len(self.names) // 2
        halves = {"first": self.names[:middle], "second": self.names[middle:]}
        return [replace(self, folder=self.folder / half, names=names) for half, names in halves.items()]

    def assert_finished(self):
        lines = self.launches[-1].output.splitlines()
        assert self.has_finished, "\n".join(line for line in lines if not line.startswith("reading "))

    def assert_exact(self, name):
        """A launch that fails does so for all types. So they are then halved, until it is known which are to blame."""
        if not self.has_finished and self.names != [name]:
            return next(half for half in self._halves if name in half.names).assert_exact(name)
        self.assert_finished()
        for number, (child, steps) in enumerate(zip(self.launches, LAUNCHES)):
            found = _readings(child)[name]
            assert sorted({step for step, _ in found}) == list(steps), "finished steps were not skipped"
            for (step, sample), reading in self._expected[name].items():
                if step in steps:
                    where = f"{name}, sample {sample}, in step {step} of launch {number}"
                    assert found[step, sample] == reading, where


def _readings(child):
    """By a type's name, and then by step and sample."""
    if not hasattr(child, "readings"):
        child.readings = {}
        for line in child.output.splitlines():
            if line.startswith("reading "):
                name, step, sample, reading = json.loads(line.removeprefix("reading "))
                child.readings.setdefault(name, {})[step, sample] = reading
    return child.readings
