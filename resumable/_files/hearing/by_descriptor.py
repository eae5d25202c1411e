"""Records what is done to open files: writing, lending the descriptor, and closing."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable

from resumable._files.hearing.changes import Changes, recording
from resumable._files.hearing.taps import Tap
from resumable._files.hearing.unseen import Growth
from resumable._files.journal.entries import (
    After,
    Append,
    Change,
    Found,
    Landed,
    described,
    look,
)
from resumable._files.journal.origins import append_entry
from resumable._system.process import files_being_written, is_appending, path_of


class ChangesByDescriptor(Changes):
    def writing(self, descriptor: int, data: memoryview, write: Callable[[], int]) -> int:
        if os.getpid() != self.process or not data.nbytes or not _is_a_file(descriptor):
            return write()
        path = path_of(descriptor)
        if path is None or not self.is_in_bounds(path):
            self._shield_images(descriptor)  # it has been removed, or moved out of bounds
            return write()
        told: list[Append | None] = []
        with self.lock:  # no mark may fall between an entry and its write
            self._before_write(path, descriptor, data, told)
            count = write()
            if told:
                self._after_write(path, descriptor, data[:count], told[0])
        return count

    @recording
    def _shield_images(self, descriptor: int) -> None:
        self.journal.part_from(os.fstat(descriptor).st_ino)

    @recording
    def _before_write(self, path: str, descriptor: int, data: memoryview, told: list[Append | None]) -> None:
        found, appends = described(os.fstat(descriptor)), is_appending(descriptor)
        if not self._covers(path) or self._changing.get(path) == "unmapped":
            self.journal.part_from(found.inode)
        elif not appends and os.lseek(descriptor, 0, os.SEEK_CUR) != found.size:
            self._change(path, found, None, "edited")
            self._beat()
            told.append(None)
        else:
            self._before_append(path, found)
            if appends:
                self.logs.note_log(path)
            if self.logs.has_grown(path, found.size):
                self.unseen.note_shared(path)
            self.unseen.note_seen(path)
            self.journal.add(entry := append_entry(path, found.size, data.nbytes, data))
            told.append(entry)

    def _before_append(self, path: str, found: Found) -> None:
        self.unseen.catch_up(path)
        self._touch(path, found)
        self.journal.part_from(found.inode)
        if self._changing.get(path) == "tap":
            del self._changing[path]

    @recording
    def _after_write(self, path: str, descriptor: int, data: memoryview, entry: Append | None) -> None:
        end = os.lseek(descriptor, 0, os.SEEK_CUR)
        if entry is None:
            self.journal.add(After(path, described(os.fstat(descriptor))))
        elif self.logs.has(path) or (end - data.nbytes, data.nbytes) != (entry.offset, entry.size):
            landed = append_entry(path, end - data.nbytes, data.nbytes, data)
            self.journal.add(Landed(path, landed.offset, landed.size, landed.hash))
            if landed.offset != entry.offset:
                self.unseen.note_shared(path)
        self.logs.note_end(path, None if entry is None else end)
        if self._changing.get(path) == "step":  # it may be written unseen too
            self.journal.add(Change(path, described(os.fstat(descriptor))))
        elif (growth := self.unseen.growing.get(path)) is not None:
            self.unseen.expect(path, growth, end if entry else os.fstat(descriptor).st_size)

    @recording
    def lending(self, tap: Tap) -> None:
        path = path_of(tap.descriptor)
        if path is None or not tap.file.writable() or not self._covers(path) or (found := look(path)).kind != "file":
            return
        if tap.file.readable() and not is_appending(tap.descriptor):
            if self._changing.get(path) != "unmapped":
                self._change(path, found, None, "edited")
                self._await_end(path, "unmapped")
        elif path not in self.unseen.growing and path not in self.unseen.late:
            self._before_append(path, found)
            self.unseen.expect(path, Growth(found.size, "may", tap), found.size)
            self._beat()

    @recording
    def closing(self, tap: Tap) -> None:
        path = path_of(tap.descriptor)
        if path is None or not self.is_known(path) or not self._covers(path):
            return
        self.unseen.catch_up(path)
        growth, until = self.unseen.growing.get(path), self._changing.get(path, "none")
        if growth is not None and growth.tap is not tap:
            return
        self.unseen.growing.pop(path, None)
        # As with `NamedTemporaryFile`, it may be only a name, for code in C to fill.
        if until == "tap" and path == self._last_made and not look(path).size:
            self._await_end(path, "step")
        elif until in ("tap", "none") or (look(path).size and files_being_written().count(path) == 1):
            self._end_change(path)


def _is_a_file(descriptor: int) -> bool:
    try:
        return stat.S_ISREG(os.fstat(descriptor).st_mode)
    except (OSError, TypeError):  # the program's own call is about to say so
        return False
