"""Turns what the process does to files into entries of its journal."""

from __future__ import annotations

import os
import stat
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Concatenate, Literal, ParamSpec

from resumable._errors import ResumeError
from resumable._files.hearing import taps
from resumable._files.hearing.bounds import Covering
from resumable._files.hearing.hearing import listening, open_files, unheard
from resumable._files.hearing.taps import Tap
from resumable._files.hearing.threads import Threads
from resumable._files.hearing.unseen import Growth, UnseenWrites
from resumable._files.journal.entries import (
    NOTHING,
    After,
    Append,
    Change,
    Cut,
    Found,
    Landed,
    Made,
    Mapped,
    Retimed,
    SetUp,
    described,
    look,
)
from resumable._files.journal.images import Fate, Images, may_link
from resumable._files.journal.journal import Journal
from resumable._files.journal.logs import Logs
from resumable._files.journal.maps import Maps
from resumable._files.journal.origins import append_entry
from resumable._files.journal.outputs import Outputs
from resumable._files.journal.pasts import Pasts
from resumable._system.process import files_being_written, is_appending, path_of
from resumable._system.retry import is_out_of_room

P = ParamSpec("P")

#: While the job may be writing unseen, it gives a sign of life this often, in seconds.
BEAT = 0.2
_MOST_SCRATCH = 10_000
_DATABASE_PARTS = ("", "-wal")
#: What ends a change whose result cannot be foreseen: the first write or the closing of a tapped file; or the end of a
#: step in which no descriptor is left. A file that may be mapped has its writes covered until then.
_Until = Literal["tap", "step", "unmapped"]


def _recording(method: Callable[Concatenate[Recorder, P], None]) -> Callable[Concatenate[Recorder, P], None]:
    """One thread at a time, in the run's own process.

    A journal that cannot be written never stops training. It does stop a replay, whose changes must all be undone.
    """

    @wraps(method)
    def record(self: Recorder, /, *args: P.args, **kwargs: P.kwargs) -> None:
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


class Recorder:
    """See `Listener`. `wake_up` asks for a call of `settle` at the end of the step."""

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
        self._has_ended = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with listening(self):
                yield
        finally:
            self._has_ended.set()
            if self._beating is not None and os.getpid() == self.process:
                self._beating.join()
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

    @_recording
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

    def give_up_space(self, needed: int = 0) -> bool:
        """The disk is full, and the space of the files that the program has removed must become free.

        Returns whether any has. Nothing is given up if fewer than the `needed` bytes would be free even so.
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

    # What is done to paths

    @_recording
    def using(self, path: str, is_change: bool) -> None:
        if self.before_use is not None and self.bounds.covers(path):
            self.before_use(path)
        if self.pasts.open is not None and self.bounds.covers(path):
            self.pasts.note_use(path, look(path), is_change)

    @_recording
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

    @_recording
    def replacing(self, path: str) -> None:
        if self._covers(path, True) and (found := look(path)).kind != "folder":
            self._change(path, found, None, "unlinked")
            self._await_end(path, "step")

    @_recording
    def written(self, path: str) -> None:
        if path in self._changing:
            self._end_change(path)

    @_recording
    def becoming(self, path: str, result: Found) -> None:
        if self._covers(path, True):
            self._change(path, look(path), result, "unlinked")

    @_recording
    def truncating(self, path: str) -> None:
        if self._covers(path, True) and (found := look(path)).kind == "file":
            self._change(path, found, None, "edited")
            self._await_end(path, self._changing.get(path, "step"))

    @_recording
    def moving(self, path: str, target: str) -> None:
        for inner in _within(path) if self._may_hold_output is not None else ():
            if self._covers(path + inner, True) and path + inner in self._guarded:
                self._guarded.add(target + inner)
            self._covers(target + inner, True)
        if path not in self.made_out_of_bounds:
            self.made_out_of_bounds.pop(target, None)
        if path == target or not (self._covers(target) or self._covers(path) or self._guarded):
            return
        for inner in _within(path):
            found, until = look(path + inner), path + inner in self._changing and path + inner in files_being_written()
            is_scratch = found.kind == "folder" or path + inner in self.made_out_of_bounds
            self.made_out_of_bounds.pop(path + inner, None)
            if self._covers(path + inner) or not is_scratch:
                self._change(path + inner, found, NOTHING, "unlinked", moved_to=target + inner)
            if self._covers(target + inner):
                self._change(target + inner, look(target + inner), None if until else found, "unlinked")
                if until:  # it is moved while it may still be written
                    self._await_end(target + inner, "step")

    @_recording
    def retiming(self, path: str) -> None:
        if self.is_known(path) and self._covers(path) and (found := look(path)).kind == "file":
            self.journal.part_from(found.inode)
            self.outputs.touch(path)
            self.journal.add(Retimed(path))
            self._await_end(path, self._changing.get(path, "step"))

    @_recording
    def connecting(self, path: str) -> None:
        for part in (path + ending for ending in _DATABASE_PARTS) if self._covers(path) else ():
            self._watch(part, look(part))

    @_recording
    def locking(self, path: str) -> None:
        if self._covers(path) and path in files_being_written():
            self.unseen.note_shared(path)

    # What is done to open files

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

    @_recording
    def _shield_images(self, descriptor: int) -> None:
        self.journal.part_from(os.fstat(descriptor).st_ino)

    @_recording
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

    @_recording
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

    @_recording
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

    @_recording
    def closing(self, tap: Tap) -> None:
        path = path_of(tap.descriptor)
        if path is None or not self.is_known(path) or not self._covers(path):
            return
        self.unseen.catch_up(path)
        growth, until = self.unseen.growing.get(path), self._changing.get(path, "none")
        if growth is not None and growth.tap is not tap:
            return
        self.unseen.growing.pop(path, None)
        if (
            until == "tap" and path == self._last_made and not look(path).size
        ):  # perhaps it is only a name, for code in C to fill
            self._await_end(path, "step")
        elif until in ("tap", "none") or (look(path).size and files_being_written().count(path) == 1):
            self._end_change(path)

    # What the run knows of

    @_recording
    def note_held(self, path: str) -> None:
        """A file object is open on it, so set-up code may write to it in every launch."""
        if not self.logs.has(path):
            self._note_origin(path, look(path))
            self.logs.note_log(path)

    @_recording
    def note_held_in_c(self, path: str) -> None:
        if path not in self.unseen.growing and not self.logs.has_end(path) and not self.threads.is_late_file(path):
            self._watch(path, look(path))

    @_recording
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

    @_recording
    def end_growth(self, path: str) -> None:
        self.unseen.catch_up(path)
        if self.unseen.growing.pop(path, None) is not None:
            self._end_change(path)

    @_recording
    def announce(self, path: str, is_in_place: bool) -> None:
        """Before a change that an undoing makes. `written` must follow."""
        self.unseen.growing.pop(path, None)
        self._change(path, look(path), None, "edited" if is_in_place else "unlinked", is_proved=True)
        self._changing[path] = "step"
        self._beat()

    @_recording
    def note_cut(self, path: str, since: int | None, stage: Literal["planned", "end", "middle", "done"]) -> None:
        self.journal.add(Cut(path, since, stage))
        self.images.forget(path)

    @_recording
    def restate(self) -> None:
        """Writes again what is known of the files, after the entries that told of it have been voided."""
        for entry in self.logs.facts():
            self.journal.add(entry)
        self.maps.restate()

    @_recording
    def mapping(self, entry: Mapped, is_ours: bool) -> None:
        entry.is_ours = is_ours and self.maps.keep_image(entry)
        self.maps.note(entry)
        self._beat()

    @_recording
    def _leave_maps(self) -> None:
        self.maps.note_end()

    @_recording
    def search_for_writers(self) -> None:
        self.maps.search()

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
            self._beating.start()

    def _keep_beating(self) -> None:
        while not self._has_ended.wait(BEAT):
            self._show_life()

    @_recording
    def _show_life(self) -> None:
        self.unseen.look_at_all()
        self.maps.look_at_all()
        self._end_those_not_open([path for path, until in self._changing.items() if until == "unmapped"])
        if self.maps.is_search_due:  # in this thread it would wait for the interpreter's lock at every call
            self._wake_up()
        if self._changing or self.unseen or self.maps.entries:
            self.journal.beat()

    # Between steps

    @_recording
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

    @_recording
    def _begin_segment(self) -> None:
        self.images.note_mark()
        if self.journal.has_a_budget:  # the way back has marks too, and needs to know until it ends
            self.made_out_of_bounds = {}
        for path in self.logs.grown():
            self.unseen.note_shared(path)
        self._changing.clear()  # they are still open. A tap tells of its next write, and the others are watched
        self.unseen.note_checkpoint()
        self.maps.restate()

    @_recording
    def link_outputs(self) -> None:
        self.outputs.note_checkpoint()


def _will_open(path: str, found: Found, flags: int) -> bool:
    if found == NOTHING:
        return bool(flags & os.O_CREAT) and os.path.isdir(os.path.dirname(path))
    return found.kind == "file" and not flags & os.O_EXCL and os.access(path, os.W_OK)


def _is_a_file(descriptor: int) -> bool:
    try:
        return stat.S_ISREG(os.fstat(descriptor).st_mode)
    except (OSError, TypeError):  # the program's own call is about to say so
        return False


def _within(path: str) -> list[str]:
    """What to add to a path for itself, and for all that is in it."""
    found = look(path)
    inner = [] if found == NOTHING else [""]
    for folder, subfolders, files in os.walk(path) if found.kind == "folder" else ():
        inner += [os.path.join(folder, name)[len(path) :] for name in subfolders + files]
    return inner
