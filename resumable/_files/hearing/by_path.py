"""Records what is done to paths: opening, removing, moving and the like."""

from __future__ import annotations

import os

from resumable._files.hearing.changes import Changes, recording
from resumable._files.journal.entries import (
    NOTHING,
    Found,
    Made,
    Retimed,
    look,
)
from resumable._system.process import files_being_written

_MOST_SCRATCH = 10_000
_DATABASE_PARTS = ("", "-wal")


class ChangesByPath(Changes):
    @recording
    def using(self, path: str, is_change: bool) -> None:
        if self.before_use is not None and self.bounds.covers(path):
            self.before_use(path)
        if self.pasts.open is not None and self.bounds.covers(path):
            self.pasts.note_use(path, look(path), is_change)

    @recording
    def opening(self, path: str, flags: int, is_tapped: bool) -> None:
        if not self._covers(path, is_whole=bool(flags & os.O_TRUNC) or not flags & os.O_APPEND):
            self._note_scratch(path)
            return
        if not _will_open(path, found := look(path), flags):
            return
        if flags & os.O_TRUNC and self.before_emptying is not None:
            self.before_emptying(path)
        if flags & os.O_APPEND and not flags & os.O_TRUNC:
            if found == NOTHING:
                self.pasts.note_use(path, found, is_change=True)
                self._touch(path, found)
                self.journal.add(Made(path))
            if not is_tapped and not self.logs.has_end(path):  # `os.write` may yet tell what is written
                self._watch(path, found)
        elif found == NOTHING or flags & os.O_TRUNC or not is_tapped:
            self._change(path, found, None, "emptied" if flags & os.O_TRUNC else "edited")
            self._await_end(path, "tap" if is_tapped else "step")
            self._last_made = path if found == NOTHING else ""

    def _note_scratch(self, path: str) -> None:
        if not os.path.lexists(path) and self.threads.may_record(path, self._may_hold_output is not None):
            self.made_out_of_bounds[path] = None
        if len(self.made_out_of_bounds) > _MOST_SCRATCH:
            del self.made_out_of_bounds[next(iter(self.made_out_of_bounds))]

    @recording
    def replacing(self, path: str) -> None:
        if self._covers(path, True) and (found := look(path)).kind != "folder":
            self._change(path, found, None, "unlinked")
            self._await_end(path, "step")

    @recording
    def written(self, path: str) -> None:
        if path in self._changing:
            self._end_change(path)

    @recording
    def becoming(self, path: str, result: Found) -> None:
        if self._covers(path, True):
            self._change(path, look(path), result, "unlinked")

    @recording
    def truncating(self, path: str) -> None:
        if self._covers(path, True) and (found := look(path)).kind == "file":
            self._change(path, found, None, "edited")
            self._await_end(path, self._changing.get(path, "step"))

    @recording
    def moving(self, path: str, target: str) -> None:
        if self._may_hold_output is not None:
            self._guard_what_moves(path, target)
        if path not in self.made_out_of_bounds:
            self.made_out_of_bounds.pop(target, None)
        if path != target and (self._covers(target) or self._covers(path) or self._guarded):
            for inner in _within(path):
                self._move_one(path + inner, target + inner)

    def _guard_what_moves(self, path: str, target: str) -> None:
        for inner in _within(path):
            if self._covers(path + inner, True) and path + inner in self._guarded:
                self._guarded.add(target + inner)
            self._covers(target + inner, True)

    def _move_one(self, path: str, target: str) -> None:
        found = look(path)
        is_still_written = path in self._changing and path in files_being_written()
        is_scratch = found.kind == "folder" or path in self.made_out_of_bounds
        self.made_out_of_bounds.pop(path, None)
        if self._covers(path) or not is_scratch:
            self._change(path, found, NOTHING, "unlinked", moved_to=target)
        if self._covers(target):
            self._change(target, look(target), None if is_still_written else found, "unlinked")
            if is_still_written:
                self._await_end(target, "step")

    @recording
    def retiming(self, path: str) -> None:
        if self.is_known(path) and self._covers(path) and (found := look(path)).kind == "file":
            self.journal.part_from(found.inode)
            self.outputs.touch(path)
            self.journal.add(Retimed(path))
            self._await_end(path, self._changing.get(path, "step"))

    @recording
    def connecting(self, path: str) -> None:
        for part in (path + ending for ending in _DATABASE_PARTS) if self._covers(path) else ():
            self._watch(part, look(part))

    @recording
    def locking(self, path: str) -> None:
        if self._covers(path) and path in files_being_written():
            self.unseen.note_shared(path)


def _will_open(path: str, found: Found, flags: int) -> bool:
    if found == NOTHING:
        return bool(flags & os.O_CREAT) and os.path.isdir(os.path.dirname(path))
    return found.kind == "file" and not flags & os.O_EXCL and os.access(path, os.W_OK)


def _within(path: str) -> list[str]:
    """What to add to a path for itself, and for all that is in it."""
    found = look(path)
    inner = [] if found == NOTHING else [""]
    for folder, subfolders, files in os.walk(path) if found.kind == "folder" else ():
        inner += [os.path.join(folder, name)[len(path) :] for name in subfolders + files]
    return inner
