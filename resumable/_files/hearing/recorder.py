"""Turns what the process does to files into entries of its journal, and follows the stages of a run."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from resumable._files.hearing import taps
from resumable._files.hearing.by_descriptor import ChangesByDescriptor
from resumable._files.hearing.by_path import ChangesByPath
from resumable._files.hearing.changes import recording
from resumable._files.hearing.hearing import listening, open_files
from resumable._files.hearing.unseen import Growth
from resumable._files.journal.entries import (
    NOTHING,
    Cut,
    Made,
    Mapped,
    look,
)


class Recorder(ChangesByPath, ChangesByDescriptor):
    """A `Listener`."""

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with listening(self):
                yield
        finally:
            self._stop_beating()
            self.settle(is_thorough=True)
            self._leave_maps()
            self.maps.forget()
            self.journal.close()

    @property
    def hears_reads(self) -> bool:
        return self.pasts.open is not None or self.before_use is not None

    @property
    def is_unsettled(self) -> bool:
        return bool(self._changing) or self.failure is not None

    def end_set_up(self) -> None:
        """All that has been written so far is set-up code's, also if an earlier loop wrote it."""
        with self.lock:
            self.logs.loops_began = time.time_ns()
            self.outputs.forget()
            self.images.note_mark()

    @recording
    def leave_the_loops(self) -> None:
        self.unseen.stop_watching()

    @contextmanager
    def replaying(self, may_hold_output: Callable[[str], bool]) -> Iterator[None]:
        self._may_hold_output = may_hold_output
        try:
            yield
        finally:
            self._may_hold_output = None

    def forget_the_replay(self) -> None:
        self._guarded.clear()
        self.journal.has_a_budget = True

    # What the run knows of

    @recording
    def note_held(self, path: str) -> None:
        """A file object is open on it, so set-up code may write to it in every launch."""
        if not self.logs.has(path):
            self._note_origin(path, look(path))
            self.logs.note_log(path)

    @recording
    def note_held_in_c(self, path: str) -> None:
        if path not in self.unseen.growing and not self.logs.has_end(path) and not self.threads.is_late_file(path):
            self._watch(path, look(path))

    @recording
    def expect_growth(self, path: str, writes: Literal["does", "alone"], is_new: bool = False) -> None:
        """The job appends to this file from C, or through another process."""
        # A log that is the job's alone counts in a temporary folder too, where many keep TensorBoard's.
        is_covered = not self.bounds.is_spared(path) if writes == "alone" else self.bounds.covers(path)
        if path in self.unseen.growing or not is_covered:
            return
        found = look(path)
        self._touch(path, found)
        self.logs.note_log(path)
        if is_new or found == NOTHING:
            self.journal.add(Made(path))
        start = 0 if is_new else found.size
        self.unseen.expect(path, Growth(start, writes), start)
        self._beat()

    @recording
    def end_growth(self, path: str) -> None:
        self.unseen.catch_up(path)
        if self.unseen.growing.pop(path, None) is not None:
            self._end_change(path)

    @recording
    def announce(self, path: str, is_in_place: bool) -> None:
        """Before a change that an undoing makes. `written` must follow."""
        self.unseen.growing.pop(path, None)
        self._change(path, look(path), None, "edited" if is_in_place else "unlinked", is_proved=True)
        self._changing[path] = "step"
        self._beat()

    @recording
    def note_cut(self, path: str, since: int | None, stage: Literal["planned", "end", "middle", "done"]) -> None:
        self.journal.add(Cut(path, since, stage))
        self.images.forget(path)

    @recording
    def restate(self) -> None:
        """Writes again what is known of the files, after the entries that told of it have been voided."""
        for entry in self.logs.facts():
            self.journal.add(entry)
        self.maps.restate()

    @recording
    def mapping(self, entry: Mapped, is_ours: bool) -> None:
        entry.is_ours = is_ours and self.maps.keep_image(entry)
        self.maps.note(entry)
        self._beat()

    @recording
    def _leave_maps(self) -> None:
        self.maps.note_end()

    @recording
    def search_for_writers(self) -> None:
        self.maps.search()

    # Between steps

    @recording
    def settle(self, is_thorough: bool = False) -> None:
        """Ends the changes of the files that are no longer open."""
        self._end_those_not_open(
            [it for it, until in self._changing.items() if until != "tap" or self._has_ended.is_set()]
        )
        if is_thorough:
            self.unseen.look_at_all()
            self.maps.look_at_all()

    def flush(self) -> None:
        """Writes out the buffers of the files that the program has open."""
        taps.flush([tap for path, tap in open_files() if self.is_in_bounds(path)])

    def mark(self) -> int:
        with self.lock:
            self.settle(is_thorough=True)
            if self.failure is not None:  # a journal with a gap begins anew
                self.journal.close()
                self.journal.mark = self.journal.head.since = max(time.time_ns(), self.journal.mark + 1)
                self.failure = None
            mark = self.journal.new_mark()
            self._begin_segment()
        return mark

    @recording
    def _begin_segment(self) -> None:
        self.images.note_mark()
        if self.journal.has_a_budget:  # the way back has marks too, and needs to know until it ends
            self.made_out_of_bounds = {}
        for path in self.logs.grown():
            self.unseen.note_shared(path)
        self._changing.clear()  # they are still open. A tap tells of its next write, and the others are watched
        self.unseen.note_checkpoint()
        self.maps.restate()

    @recording
    def link_outputs(self) -> None:
        self.outputs.note_checkpoint()
