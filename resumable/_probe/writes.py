"""The drill's journal: each of the command's processes records all that it does to files, from its start to its end.

This is loaded as the interpreter starts, so it must not import NumPy before the script has set its environment.
"""

from __future__ import annotations

import atexit
import json
import os
import shutil
from contextlib import ExitStack
from typing import NamedTuple

from resumable._files.hearing import taps
from resumable._files.hearing.bounds import JOURNAL, is_within
from resumable._files.hearing.hearing import unheard
from resumable._files.hearing.recorder import Recorder
from resumable._files.journal.entries import Found, look
from resumable._files.journal.journal import MOST_COPIED_BYTES, Journal, Line, listing

VARIABLE = "RESUMABLE_DRILL_JOURNAL"
_SYSTEM = ("/dev", "/proc", "/sys", "/run")
_CACHES = ("site-packages", "dist-packages", "node_modules", ".cache", ".git", ".triton", ".nv")


class Ground(NamedTuple):
    """Where the command works. This covers more than a run's `Bounds`, as the trials must leave all as it was."""

    scratch: str
    cwd: str

    @classmethod
    def from_environment(cls) -> Ground:
        return cls(*json.loads(os.environ[VARIABLE]))

    @property
    def journals(self) -> str:
        return os.path.join(self.scratch, JOURNAL)  # by which name the run's own journal leaves them alone

    def covers(self, path: str) -> bool:
        is_system = any(is_within(path, folder) for folder in _SYSTEM) and not is_within(path, self.cwd)
        is_ours = is_within(path, self.scratch) or "__pycache__" in path.split(os.sep)
        return os.path.isabs(path) and not is_system and not is_ours

    def is_spared(self, path: str) -> bool:
        return not self.covers(path)

    def may_be_output(self, path: str) -> bool:
        """Not in a cache or an environment. The hidden folders in the user's home are programs' own."""
        own, home = set(self.cwd.split(os.sep)), os.path.join(os.path.realpath(os.path.expanduser("~")), ".")
        is_cached = any(part.startswith("torchinductor_") or part in _CACHES for part in set(path.split(os.sep)) - own)
        return self.covers(path) and not is_cached and (is_within(path, self.cwd) or not path.startswith(home))

    def lines(self) -> list[Line]:
        """What all processes have recorded. Each counts as a rank, since it may have found the others' bytes."""
        journals = (Journal(os.path.join(self.journals, name)) for name in listing(self.journals))
        return [line._replace(rank=rank) for rank, journal in enumerate(journals) for line in journal.read(0)]


class _Copying(Journal):
    """Its images are never links, which a later process would write through."""

    def keep_as(self, image: str, path: str, found: Found, may_link: bool) -> bool:
        is_only_opened = not may_link and found.size > MOST_COPIED_BYTES  # as is a data set that is mapped
        if is_only_opened or not os.access(path, os.R_OK):
            return False
        try:
            shutil.copy2(path, image)
        except OSError as error:
            if look(path).kind != "file":  # another process has just removed it
                return False
            # The recorder lets this through. It stops the change, and so saves the user's file.
            raise RuntimeError(f"the drill cannot keep a copy of {path}: {error}") from error
        return True


class _Recorder(Recorder):
    hears_the_library = True  # such as the snapshots that the script saves
    stops_what_it_cannot_record = True  # a trial that fails is better than a file that cannot be put back

    def announce(self, path: str, is_in_place: bool) -> None:
        if self.bounds.covers(path):
            super().announce(path, is_in_place)


_recording: list[tuple[Recorder, ExitStack]] = []


def install() -> None:
    """For the rest of the process, since the code after training writes files too."""
    if VARIABLE in os.environ and not _recording:
        ground = Ground.from_environment()
        _begin(ground)
        atexit.register(_end)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: _begin(ground))


def _begin(ground: Ground) -> None:
    """In a fork, the parent's recorder stays among the listeners, and does nothing."""
    recorder, stack = _Recorder(_Copying(os.path.join(ground.journals, os.urandom(8).hex())), ground), ExitStack()
    stack.enter_context(recorder.running())
    _recording.append((recorder, stack))


def _end() -> None:
    """The taps must be gone before the interpreter takes itself apart, and closes the files that are still open."""
    with unheard():
        for tap in taps.open_taps():
            _recording[-1][0].lending(tap)
    while _recording:
        _recording.pop()[1].close()
