"""Writes that pass by the taps: from C, or from another process. Some can be shown to be this job's, and some not."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Literal

from resumable._files.hearing.taps import Tap
from resumable._files.journal.entries import Doubt, Found, Growing, Shared, Unseen, look
from resumable._files.journal.journal import Journal
from resumable._files.journal.logs import Logs
from resumable._files.journal.origins import HASHED_BYTES, append_entry, read_range
from resumable._system.process import is_appending, written_by_others

RECIPE = "Write a new file each time, and close it; or collect the values in a list, and write them after the loops"


@dataclass
class Growth:
    """A file that the job may append to unseen."""

    end: int
    writes: Literal["may", "does", "also", "alone"]
    tap: Tap | None = None
    has_grown: bool = False


class UnseenWrites:
    def __init__(self, journal: Journal, logs: Logs) -> None:
        self._journal, self._logs = journal, logs
        self.growing: dict[str, Growth] = {}
        #: The files that code in C has open, as they were when this checkpoint's interval first saw them.
        self._watched: dict[str, Found] = {}
        #: The files that have been changed in a way that cannot be undone, and those of them since the checkpoint.
        self.changed: set[str] = set()
        self._doubted: set[str] = set()
        #: Another program had these open at the checkpoint. What it writes may belong to an earlier step.
        self.late: set[str] = set()
        #: The watched files that set-up code writes in every launch.
        self.from_set_up: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.growing or self._watched)

    def is_alone(self, path: str) -> bool:
        """Whether all that is appended to the file is the job's, whichever thread writes it."""
        return path in self.growing and self.growing[path].writes == "alone"

    def watch(self, path: str, found: Found) -> None:
        if path not in self._watched:
            self._watched[path] = found
            self._journal.add(Unseen(path, found))

    def note_seen(self, path: str) -> None:
        """A tap has told of a write to the file."""
        self._watched.pop(path, None)
        growth = self.growing.get(path)
        if growth is None or growth.tap is not None or growth.writes != "does":
            return
        growth.writes = "also"
        if growth.has_grown:
            self._doubt(path)

    def note_shared(self, path: str) -> None:
        if path not in self._logs.shared:
            self._logs.shared.add(path)
            self._journal.add(Shared(path))

    def _doubt(self, path: str) -> None:
        self.changed.add(path)
        if path not in self._doubted:
            self._doubted.add(path)
            self._journal.add(Doubt(path))

    def expect(self, path: str, growth: Growth, end: int) -> None:
        growth.end, self.growing[path] = end, growth
        self._journal.add(Growing(path, end, growth.writes))

    def catch_up(self, path: str) -> None:
        """Records what has been appended unseen."""
        growth = self.growing.get(path)
        if growth is None or (size := look(path).size) <= growth.end:
            return
        end = self._end_of_ours(path, growth, size)
        if end > growth.end and path not in self._logs.shared:
            data = read_range(path, growth.end, min(end - growth.end, HASHED_BYTES))
            self._journal.add(append_entry(path, growth.end, end - growth.end, memoryview(data)))
            self._logs.note_end(path, None)
            growth.has_grown = True
            growth.writes = "does" if growth.writes == "may" else growth.writes
        elif end > growth.end or growth.writes in ("does", "also"):
            self._doubt(path)
        if size > end:
            self.note_shared(path)
        self.expect(path, growth, size)

    def _end_of_ours(self, path: str, growth: Growth, size: int) -> int:
        if growth.tap is None or growth.tap.file.closed:
            return growth.end if growth.writes == "also" else size
        if not is_appending(growth.tap.descriptor):  # nobody can share such a file
            return size
        return min(os.lseek(growth.tap.descriptor, 0, os.SEEK_CUR), size)  # only our own writes move it

    def look_at_all(self) -> None:
        for path in list(self.growing):
            self.catch_up(path)
        for path, found in self._watched.items():
            if not is_as_it_was(look(path), found):
                self._doubt(path)

    def stop_watching(self) -> None:
        self.look_at_all()
        self._watched = {}

    def note_checkpoint(self) -> None:
        self._watched, self._doubted = {}, set()
        lent = {path for path, growth in self.growing.items() if growth.tap is not None}
        self.late = {path for path, is_only_ours in written_by_others(lent | self.late, ()).items() if not is_only_ours}
        for path, growth in list(self.growing.items()):
            if path in self.late or (growth.tap is not None and growth.tap.file.closed):
                del self.growing[path]
            else:
                self.expect(path, growth, look(path).size)


def is_as_it_was(now: Found, found: Found) -> bool:
    """A database makes and removes empty files as it is only read."""
    return now.matches(found) or now.size == found.size == 0
