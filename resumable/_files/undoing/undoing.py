"""Carries out a plan. Each step is itself recorded, with an image of what it displaces, so a kill loses nothing."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import FileIO

from resumable._files.hearing.hearing import others_than, unheard
from resumable._files.hearing.recorder import Recorder
from resumable._files.journal.entries import NOTHING, described, look
from resumable._files.journal.journal import SMALL_BYTES, listing, try_link
from resumable._files.journal.origins import hash_of_ranges
from resumable._files.undoing.appends import InDoubt
from resumable._files.undoing.plan import Step, what_is_at
from resumable._system.process import mapped_files, try_lease, written_by_others

_BLOCK = 4 << 20
#: A shared file that cannot be leased must stay unchanged for this long before it is cut, in seconds.
_QUIET = 0.25
_LINGERING = 7.0


class Undoing:
    """`held` are the files that the job has open, which must keep their inodes."""

    def __init__(self, recorder: Recorder, held: Collection[str]) -> None:
        self._recorder, self.held = recorder, held
        self._mapped = mapped_files()
        self.done: list[Step] = []
        #: The files that have been given a checkpoint's content.
        self.refilled: list[str] = []
        #: The folders that should have gone, but hold something else.
        self.standing: set[str] = set()

    def carry_out(self, steps: list[Step]) -> None:
        for doubt in self.try_to_carry_out(steps):
            raise doubt

    def try_to_carry_out(self, steps: list[Step]) -> list[InDoubt]:
        """Returns a doubt, with the path and the reason, for each step that could not be taken."""
        steps = sorted(steps, key=lambda step: step.path.split(os.sep))
        busy = self._held_by_other_jobs({step.path for step in steps if step.present.kind == "file"})
        doubts = {path: InDoubt(path, "is being written by another job, which has it open") for path in busy}
        # A folder is cleared after what is in it, and filled before.
        for deed, step in [*((self._clear, it) for it in reversed(steps)), *((self._fill, it) for it in steps)]:
            try:
                with unheard():
                    if step.path not in doubts:
                        deed(step)
            except InDoubt as doubt:
                doubts[step.path] = InDoubt(step.path, *doubt.args)
            except OSError as error:
                doubts[step.path] = InDoubt(step.path, f"cannot be put back: {error}")
        with unheard():
            for step in reversed(steps):
                if step.target.kind == "folder" and step.present.kind != "folder" and step.path not in doubts:
                    _date_by_content(step.path)
        return list(doubts.values())

    def _held_by_other_jobs(self, paths: set[str]) -> set[str]:
        """The workers of a killed launch take some seconds to notice, and hold its files until then."""
        deadline = time.monotonic() + _LINGERING
        while (held := written_by_others(paths, self._recorder.job)) and time.monotonic() < deadline:
            if not any(held.values()):
                break
            time.sleep(0.1)
        return set(held)

    @contextmanager
    def changing(self, path: str, is_in_place: bool) -> Iterator[None]:
        recorder = self._recorder
        recorder.images.lacking.pop(path, None)
        listeners = [*others_than(recorder), recorder]  # the drill has a journal too
        for listener in listeners:
            listener.announce(path, is_in_place)
        try:
            if recorder.failure is not None:
                raise recorder.failure
            if recorder.images.lacking.pop(path, None) is not None:
                raise InDoubt("cannot be put back, as there is no room to set aside what it holds now")
            yield
        finally:
            for listener in listeners:
                listener.written(path)

    def _is_in_place(self, step: Step) -> bool:
        present, target = step.present, step.target
        if present.kind != "file" or target.kind != "file":
            return False
        if step.path in self._mapped:  # what is written through the map would be lost with the inode
            return True
        # Another inode may have other names, whose content must stay.
        is_same_file = present.inode == target.inode and present.names <= target.names
        return step.source == step.path or step.path in self.held or (is_same_file and os.access(step.path, os.W_OK))

    def _clear(self, step: Step) -> None:
        present = step.present
        if present == NOTHING or self._is_in_place(step):
            return
        if present.kind == "folder" and listing(step.path):
            if step.target != NOTHING:
                raise InDoubt("is a folder now, and holds files that the loops did not write")
            self.standing.add(step.path)
            return
        if present.kind == "file" and (step.path in self.held or step.path in self._recorder.logs.shared):
            self._empty(step)
            return
        with self.changing(step.path, is_in_place=False):
            if not look(step.path).matches(present):
                raise InDoubt("is being written by another process")
            remove = os.rmdir if present.kind == "folder" else os.unlink
            remove(step.path)
        if step.target == NOTHING:
            self.done.append(step)

    def _empty(self, step: Step) -> None:
        """What is written to an open file would be lost with its name."""
        if not step.present.size:
            return
        self._make_sure_of_names(step)
        with self.changing(step.path, is_in_place=True), self._alone_with(step.path) as file:
            _cut(file, [(0, step.present.size)])
            if step.path not in self.held and not os.fstat(file.fileno()).st_size and step.target != NOTHING:
                os.unlink(step.path)
        self.done.append(step)

    def _fill(self, step: Step) -> None:
        path, target = step.path, step.target
        if target.kind in ("nothing", "other"):
            return
        if self._is_in_place(step):
            self._write_in_place(step)
        else:
            self.make_folder(os.path.dirname(path))
            if what_is_at(path) != NOTHING and not (target.kind == "folder" and os.path.isdir(path)):
                raise InDoubt("cannot be put back, as something else is in its place")
            with self.changing(path, is_in_place=False):
                self._make(step)
        self.done.append(step)

    def make_folder(self, folder: str) -> None:
        if os.path.realpath(folder) != folder:
            raise InDoubt(f"cannot be put back, as {folder} is a link now")
        if not os.path.isdir(folder):
            self.make_folder(os.path.dirname(folder))
            with self.changing(folder, is_in_place=False):
                os.makedirs(folder, exist_ok=True)  # another rank may be doing the same

    def _make(self, step: Step) -> None:
        path, target = step.path, step.target
        if target.kind == "folder":
            os.makedirs(path, target.mode or 0o777, exist_ok=True)
        elif target.kind == "link":
            os.symlink(target.target, path)
        elif self._may_be_linked(step) and try_link(step.source, path):
            self._recorder.journal.note_link(look(path).inode, step.source)
        else:
            with FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, target.mode & 0o777)) as file:
                _copy(step, file)
            os.chmod(path, target.mode & 0o777)
            _set_time(step)

    def _may_be_linked(self, step: Step) -> bool:
        """Not if the image is also a file of the user's, which the program would then write over."""
        image = look(step.source)
        own_names = {step.source, *self._recorder.outputs.links_to(image.inode)}
        return image.size == step.target.size > SMALL_BYTES and not step.cuts and image.names == len(own_names)

    def _make_sure_of_names(self, step: Step) -> None:
        """What is written in place reaches all names of the inode: images, and perhaps other files of the user's."""
        found, journal = look(step.path), self._recorder.journal
        if found.names > 1:
            journal.find_links(found.inode)
            journal.part_from(found.inode)
        if look(step.path).names > 1 and found.inode != step.target.inode:
            raise InDoubt("is open, and has another name whose content must stay")

    def _write_in_place(self, step: Step) -> None:
        self._make_sure_of_names(step)
        if step.source == step.path:
            self._cut_in_place(step)
            return
        with self.changing(step.path, is_in_place=True), self._alone_with(step.path) as file:
            if not described(os.fstat(file.fileno())).matches(step.present):
                raise InDoubt("is being written by another process")
            _copy(step, file)
            file.truncate()
            _set_time(step)

    def _cut_in_place(self, step: Step) -> None:
        has_others_bytes = step.cuts[-1][1] < step.present.size
        note = partial(self._recorder.note_cut, step.path, step.since)
        note("planned")
        with self.changing(step.path, is_in_place=True), self._alone_with(step.path, has_others_bytes) as file:
            # Another job's resume may have moved them meanwhile.
            if step.hash is not None and hash_of_ranges(file, step.cuts) != step.hash:
                raise InDoubt("is being written by another process")
            is_the_end = sum(end - start for start, end in step.cuts) == file.seek(0, os.SEEK_END) - step.cuts[0][0]
            note("end" if is_the_end else "middle")
            _cut(file, step.cuts)
        note("done")

    @contextmanager
    def _alone_with(self, path: str, has_others_bytes: bool = False) -> Iterator[FileIO]:
        """A lease holds back whoever opens the file meanwhile. Without one, a shared file must be quiet."""
        with FileIO(path, "r+") as file:
            if not try_lease(file.fileno()) and (has_others_bytes or path in self._recorder.logs.shared):
                before = look(path)
                time.sleep(_QUIET)
                if not try_lease(file.fileno()) and look(path) != before:
                    raise InDoubt("is being written by another job, so this one's rows cannot be taken out")
            yield file


def _kept(cuts: list[tuple[int, int]], size: int) -> Iterator[tuple[int, int]]:
    """The ranges between the cuts, in blocks."""
    start = 0
    for cut, next_start in [*cuts, (size, size)]:
        yield from ((offset, min(_BLOCK, cut - offset)) for offset in range(start, cut, _BLOCK))
        start = max(start, next_start)


def write_all(file: FileIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def _copy(step: Step, file: FileIO) -> None:
    with open(step.source, "rb") as source:
        for offset, size in _kept(step.cuts, step.target.size):
            source.seek(offset)
            write_all(file, source.read(size))


def _cut(file: FileIO, cuts: list[tuple[int, int]]) -> None:
    """Moves all that follows a cut forward, up to the very end, which another job may have moved on."""
    end = 0
    for offset, size in _kept(cuts, cuts[-1][1]):
        if offset != end:
            _move(file, offset, size, end)
        end += size
    offset = cuts[-1][1]
    while size := _move(file, offset, _BLOCK, end):
        offset, end = offset + size, end + size
    file.truncate(end)


def _move(file: FileIO, offset: int, size: int, target: int) -> int:
    file.seek(offset)
    if data := file.read(size):
        file.seek(target)
        write_all(file, data)
    return len(data)


def _set_time(step: Step) -> None:
    """The entries of an earlier mark know the file by its time."""
    if not step.cuts and step.target.time is not None:
        with suppress(PermissionError):  # only its owner may
            os.utime(step.path, ns=(time.time_ns(), step.target.time))


def _date_by_content(folder: str) -> None:
    """A script may keep its newest folders. The time of one that is removed is lost as it is emptied."""
    times = [os.lstat(os.path.join(folder, name)).st_mtime_ns for name in listing(folder)]
    if times:
        os.utime(folder, ns=(max(times), max(times)))
