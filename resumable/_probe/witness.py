"""Records in a trial's folder what the drill compares: variables, warnings and the last prints."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from resumable._errors import InexactWarning
from resumable._probe import clock, survey, writes
from resumable._probe.variables import variables
from resumable._probe.walk import Walk
from resumable._system.process import files_being_written, mapped_files

STREAMS = {"stdout": 1, "stderr": 2}
_FILE_CLOCK_TICK = 0.02  # seconds within which two writes may get the same time stamp


class Witness:
    def __init__(self, folder: Path, run: int) -> None:
        self._folder, self._run, self._rank = folder, run, 0
        # `sitecustomize` usually installs these. Do it now in case the command's own PYTHONPATH kept that out.
        writes.install()
        clock.install()

    @contextmanager
    def hearing_warnings(self) -> Iterator[None]:
        """Records each `InexactWarning` as it is constructed, so that no warning filter can hide it."""
        original = vars(InexactWarning).get("__init__")
        initialize = InexactWarning.__init__

        def record(warning: InexactWarning, *arguments: Any) -> None:
            initialize(warning, *arguments)
            with (self._folder / "warnings.jsonl").open("a") as file:
                file.write(json.dumps(str(warning)) + "\n")

        InexactWarning.__init__ = record  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del InexactWarning.__init__
            if original is not None:
                InexactWarning.__init__ = original  # type: ignore[method-assign]

    def see_start(self, rank: int, is_resume: bool) -> None:
        """Training begins, or a resume has arrived at its save point."""
        self._rank = rank
        if rank == 0 and not (self._folder / "files.json").exists():
            for path in mapped_files():  # a write to a page that is not yet on the disk leaves the time as it is
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
            self._write("files.json", survey.Survey(writes.Ground.from_environment()).stamps())
            time.sleep(_FILE_CLOCK_TICK)
        self._see("start")
        if is_resume:
            (self._folder / "resumed").touch()

    def see_save(self) -> None:
        (self._folder / "resumed").unlink(missing_ok=True)
        self._see("save")

    def see_end(self) -> None:
        """Records the end state, then sends this rank's output to its own files, so that ranks' lines cannot mix."""
        self._see("end")
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            if hasattr(stream, "flush") and not getattr(stream, "closed", False):
                stream.flush()  # type: ignore[union-attr]
        for name, descriptor in STREAMS.items():
            with (self._folder / f"{name}-{self._rank}.txt").open("wb") as file:
                os.dup2(file.fileno(), descriptor)

    def _see(self, moment: str) -> None:
        # A file that the command has open is known to be its own, even if code in C made it, as with event files.
        held = files_being_written()
        with (self._folder / "held.jsonl").open("a") as file:
            file.write("".join(json.dumps(path) + "\n" for path in held))
        walk = Walk()
        seen = {name: [variable.is_dead, walk.leaves(name, variable.value)] for name, variable in variables().items()}
        self._write(f"{moment}-{self._run}-{self._rank}.json", {"variables": seen, "gaps": walk.gaps})

    def _write(self, name: str, data: Any) -> None:
        draft = self._folder / f"{name}.draft"  # a launcher may end this rank at any moment
        draft.write_text(json.dumps(data))
        draft.replace(self._folder / name)
