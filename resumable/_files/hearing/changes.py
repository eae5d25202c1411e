"""Keeps the journal's account of the changes that are under way: their beginning, their end, and signs of life."""

from __future__ import annotations

import _thread
import os
import threading
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, Literal, ParamSpec, TypeVar

from resumable._errors import ResumeError
from resumable._files.hearing.bounds import Covering
from resumable._files.hearing.hearing import unheard
from resumable._files.hearing.threads import Threads
from resumable._files.hearing.unseen import UnseenWrites
from resumable._files.journal.entries import (
    After,
    Change,
    Found,
    SetUp,
    look,
)
from resumable._files.journal.images import Fate, Images, may_link
from resumable._files.journal.journal import Journal
from resumable._files.journal.logs import Logs
from resumable._files.journal.maps import Maps
from resumable._files.journal.outputs import Outputs
from resumable._files.journal.pasts import Pasts
from resumable._system.process import files_being_written
from resumable._system.retry import is_out_of_room

P = ParamSpec("P")
C = TypeVar("C", bound="Changes")

#: While the job may be writing unseen, it gives a sign of life this often, in seconds.
BEAT = 0.2
#: What ends a change whose result cannot be foreseen: the first write or the closing of a tapped file; or the end of a
#: step in which no descriptor is left. A file that may be mapped has its writes covered until then.
_Until = Literal["tap", "step", "unmapped"]


def recording(method: Callable[Concatenate[C, P], None]) -> Callable[Concatenate[C, P], None]:
    """One thread at a time, in the run's own process.

    A journal that cannot be written never stops training. It does stop a replay, whose changes must all be undone.
    """

    @wraps(method)
    def record(self: C, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if os.getpid() != self.process:
            return
        with self.lock, unheard():
            try:
                if self.failure is None:
                    method(self, *args, **kwargs)
            except OSError as error:
                if self._may_hold_output is not None and threading.current_thread() is not self._beating:
                    cause = f"cannot record what the way back to the checkpoint does to files: {error}"
                    raise ResumeError(f"{cause}. Make room beside {self.journal.folder}.", page="files") from error
                if self.stops_what_it_cannot_record and threading.current_thread() is not self._beating:
                    raise RuntimeError(f"cannot record a change to a file in {self.journal.folder}: {error}") from error
                self.failure = error
                self.journal.note_break()
                if is_out_of_room(error):
                    self.give_up_space()
                self._wake_up()

    return record


class Changes:
    """`wake_up` asks for a call of `settle` at the end of the step."""

    hears_the_library = stops_what_it_cannot_record = False

    def __init__(self, journal: Journal, bounds: Covering, wake_up: Callable[[], None] = lambda: None) -> None:
        self.journal, self.bounds, self._wake_up = journal, bounds, wake_up
        self.process, self.lock = os.getpid(), threading.RLock()
        self.images, self.outputs, self.logs, self.threads = Images(journal), Outputs(journal), Logs(), Threads()
        self.unseen, self.pasts, self.maps = UnseenWrites(journal, self.logs), Pasts(journal), Maps(journal)
        #: The ids of the job's processes.
        self.job = {self.process}
        #: Why the journal has a gap. Nothing more is recorded until the next checkpoint.
        self.failure: OSError | None = None
        self.before_use: Callable[[str], None] | None = None
        self.before_emptying: Callable[[str], None] | None = None
        #: Set during a replay, which must not write over any output for good, even out of bounds.
        self._may_hold_output: Callable[[str], bool] | None = None
        self._guarded: set[str] = set()
        #: Since the last mark, oldest first. Any other file that is moved in from out of bounds has to go back.
        self.made_out_of_bounds: dict[str, None] = {}
        self._changing: dict[str, _Until] = {}
        self._last_made = ""
        self._beating: threading.Thread | None = None
        self._has_begun_beating, self._has_ended = threading.Event(), threading.Event()

    def give_up_space(self, needed: int = 0) -> bool:
        """The disk is full, and the space of the files that the program has removed must become free.

        Returns whether any has. Nothing is given up if fewer than the `needed` bytes would be free even so. Without
        `needed` the journal has failed, so all its images go.
        """
        if not self.journal.has_a_budget:
            return False
        held = {image: look(image) for image in (*self.journal.images(), *self.outputs.links())}
        names = Counter(found.inode for found in held.values())
        only_ours = {found.inode: found.size for found in held.values() if found.names == names[found.inode]}
        if needed and self.journal.free() + sum(only_ours.values()) < needed:
            return False
        for image, found in held.items():
            if found.inode in only_ours or not needed:
                self.journal.drop(image)
        return bool(only_ours)

    def is_known(self, path: str) -> bool:
        return path in self.outputs or self.logs.has(path) or path in self.images

    def is_in_bounds(self, path: str) -> bool:
        return path in self._guarded or self.bounds.covers(path)

    def _covers(self, path: str, is_whole: bool = False) -> bool:
        is_at_risk = is_whole and self._may_hold_output is not None and self._may_hold_output(path)
        if is_at_risk and path not in self.made_out_of_bounds and look(path).kind in ("file", "link"):
            self._guarded.add(path)
        if not self.is_in_bounds(path):
            return False
        if self.unseen.is_alone(path) or self.threads.may_record(path, self._may_hold_output is not None):
            return True
        if is_at_risk and look(path).kind == "file":  # a replay may have handed its work to that thread
            return True
        self._note_origin(path, look(path))
        self.outputs.release(path)  # it is not undone, but must come back if set-up code clears its folder
        self.outputs.touch(path)
        return False

    # Entries

    def _touch(self, path: str, found: Found, fate: Fate | None = None) -> None:
        """An append has no `fate`."""
        self._note_origin(path, found)
        self.outputs.touch(path)
        self.pasts.before_change(path, found, fate is not None and may_link(fate), is_append=fate is None)

    def _note_origin(self, path: str, found: Found) -> None:
        if not self.is_known(path) and (origin := self.logs.note_origin(path, found)) is not None:
            self.journal.add(SetUp(path, origin))

    def _watch(self, path: str, found: Found) -> None:
        if self.logs.is_from_set_up(found) and not self.is_known(path):
            self.unseen.from_set_up.add(path)
        self.unseen.watch(path, found)
        self._beat()

    def _change(
        self, path: str, found: Found, result: Found | None, fate: Fate, is_proved: bool = False, moved_to: str = ""
    ) -> None:
        if found.kind == "other":
            return
        self.unseen.catch_up(path)
        if is_proved:
            self.outputs.touch(path)
        else:
            self._touch(path, found, fate)
            self.logs.note_rewritten(path)
        self.logs.note_end(path, None)
        image, is_replayed = self.images.keep(path, found, fate), self._may_hold_output is not None and not is_proved
        if is_replayed and self.images.lacking.pop(path, None) is not None:
            self.images.forget(path)
            raise OSError(f"there is no room to keep what {path} holds")
        if path in self.images.lacking:
            self.outputs.release(path)
        if fate != "unlinked" and found.kind == "file":
            self.outputs.before_edit(found.inode)
            self.journal.part_from(found.inode)  # before the entry, whose image the next launch's set-up could empty
        self.journal.add(Change(path, found, image, result, is_proved, moved_to, is_replayed))
        if result is not None:
            self._changing.pop(path, None)
        if (growth := self.unseen.growing.get(path)) is not None and fate != "edited":
            growth.end = result.size if result else 0

    def _await_end(self, path: str, until: _Until) -> None:
        self._changing[path] = until
        self._beat()
        if until != "tap":
            self._wake_up()

    def _end_change(self, path: str) -> None:
        self._changing.pop(path, None)
        self.journal.add(After(path, look(path)))

    def _end_those_not_open(self, paths: list[str]) -> None:
        held = set(files_being_written()) if paths and not self._has_ended.is_set() else set()
        for path in (path for path in paths if path not in held):
            self._end_change(path)

    def _beat(self) -> None:
        if self._beating is None and not self._has_ended.is_set():
            self._beating = threading.Thread(target=self._keep_beating, name="resumable-journal", daemon=True)
            # `start` waits for the new thread. In that, the collector may close a file, which needs the lock held here.
            _thread.start_new_thread(self._start_beating, (self._beating,))

    def _start_beating(self, thread: threading.Thread) -> None:
        try:
            thread.start()
        finally:
            self._has_begun_beating.set()

    def _stop_beating(self) -> None:
        self._has_ended.set()
        if self._beating is not None and os.getpid() == self.process:
            self._has_begun_beating.wait()
            if self._beating.is_alive():
                self._beating.join()

    def _keep_beating(self) -> None:
        while not self._has_ended.wait(BEAT):
            self._show_life()

    @recording
    def _show_life(self) -> None:
        self.unseen.look_at_all()
        self.maps.look_at_all()
        self._end_those_not_open([path for path, until in self._changing.items() if until == "unmapped"])
        if self.maps.is_search_due:  # in this thread it would wait for the interpreter's lock at every call
            self._wake_up()
        if self._changing or self.unseen or self.maps.entries:
            self.journal.beat()
