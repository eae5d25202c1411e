"""Kills a trainer of `trainers/fitting` in its steps, and compares it with its unbroken self."""

import re
import signal

from harness import LAUNCH, TRAINERS, Child, kill_stride, results, scalars

_TIMINGS = re.compile(r'.*(runtime|per_second|preparation_time)".*\n')


def steps_in(output):
    return sorted(set(map(int, re.findall(r"<step (\d+)>", output))))


def files_in(folder):
    """The names of all, and the content of those that hold no time."""
    found = {}
    for path in (it for it in folder.glob("out/**/*") if it.is_file() and "tfevents" not in it.name):
        is_text = path.suffix in (".csv", ".json")
        content = _TIMINGS.sub("", path.read_text()) if is_text else path.suffix == ".safetensors" and path.read_bytes()
        found[str(path.relative_to(folder))] = content
    events = scalars(folder / "out") if any(folder.glob("out/**/*tfevents*")) else []
    return found, [it for it in events if not it[1].startswith("time/")]


class Fitting:
    def __init__(self, folder, imports, script, *words):
        self._folder, self._imports = folder, imports
        script = TRAINERS / "fitting" / script
        self._command = [*([] if {"with", "decorated"} & set(words) else LAUNCH), script, *words]
        plain = Child([script, *words], folder / "plain", imports, unwrapped=True).wait()
        assert plain.code == 0 and results(plain.output), plain.output
        self.steps, self._expected = steps_in(plain.output), (results(plain.output), files_in(folder / "plain"))

    def launch(self, stop=""):
        child = Child(self._command, self._folder / "stopped", self._imports, {"STOP": stop}).wait()
        name = stop.partition(" ")[0]
        assert child.code == {"": 0, "SIGKILL": -9}.get(name, 128 + getattr(signal, name, 0)), child.output
        return child.output

    def assert_exact(self, stops, first=1):
        """A kill loses the step that it falls in, and any other signal none."""
        for stop in [*stops, ""]:
            output = self.launch(stop)
            last = int(stop.split()[1]) if stop else self.steps[-1]
            assert steps_in(output) == list(range(first, last + 1)), output
            first = last + (not stop.startswith("SIGKILL"))
        assert (results(output), files_in(self._folder / "stopped")) == self._expected, output
        return output

    def assert_exact_at_every_step(self):
        self.assert_exact([f"SIGKILL {step}" for step in self.steps[:: kill_stride(2)]])

    def assert_exact_when_stopped_twice(self):
        """A first launch gets far, and so must save all that training has had time to change."""
        return self.assert_exact([f"SIGKILL {self.steps[4]}", f"SIGTERM {self.steps[-3]}"])
