"""Drills a script in forked processes, which start many times faster than new ones."""

from pathlib import Path

from harness import TRAINERS, Child
from resumable.testing import drill


def forked_drill(folder, *argv, imports="python", env=(), **options):
    def launch(variables):
        child = Child(
            [TRAINERS / "with_drill_hooks.py", *argv], folder, imports, dict(env) | variables, strict=False
        ).wait()
        output = child.output
        for capture in Path(folder).glob("output-*.txt"):  # the harness's file, not the command's
            capture.unlink()
        return child.code, output

    return drill(launch, cwd=folder, **options)
