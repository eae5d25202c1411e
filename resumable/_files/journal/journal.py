"""One process's journal on the disk: a head, and a folder for each segment with its entries and its images.

A **mark** is a point that the files can go back to. A **segment** holds what happened from one mark to the next.
An **image** is a file as it was before a change.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from resumable._files.journal.entries import AnyEntry, Entry, Found, look
from resumable._system.retry import PAUSES, retrying

#: A larger file is kept and brought back by a link, if it can be.
SMALL_BYTES = 8 << 20
MOST_COPIED_BYTES = 4 << 30
#: The images may take this share of the space that would be free without them.
SHARE_OF_THE_DISK = 0.5

HEAD, BROKEN = "head.json", "broken"
_ENTRIES = "entries"
_SEGMENT = re.compile(r"(\d{1,20})-(\w+)")


class Head(Struct):
    """Whose journal it is, and which of it counts."""

    run: str = ""
    location: str = ""
    home: str = ""  # the working directory
    #: The journal is whole from this mark on.
    since: int = 0
    #: The segments from the first mark up to the second have been undone, and are being deleted.
    void: tuple[int, int] = (0, 0)
    #: Of its folder, by which a copy is told from the original.
    inode: int = 0
    #: The mark at which the loops began, and the program's values then.
    start: int = 0
    outline: dict[str, str] = {}
    #: If the run has finished: when its loops ended. What it wrote after that is its result.
    results: int = 0
    has_ever_finished: bool = False


class Line(NamedTuple):
    """An entry as it was read."""

    time: int
    entry: AnyEntry
    folder: str  # its segment's
    launch: str
    #: The last sign of life of the process that wrote it, by the disk's clock.
    death: int
    #: False if that process may have been killed before the deed.
    is_done: bool
    rank: int = 0


class Journal:
    """Nothing is on the disk until the first entry."""

    def __init__(self, folder: str, head: Head | None = None) -> None:
        self.folder, self.head = folder, head or Head()
        self.launch = os.urandom(6).hex()
        self.mark = max([time.time_ns(), *(mark + 1 for mark, _, _ in self._segments(is_any=True))])
        self._entries: int | None = None
        self._images = 0
        #: Not on the way back to a checkpoint, where an image is needed for a moment and at any price.
        self.has_a_budget = True
        self._kept_bytes: dict[str, int] = {}
        self._kept = 0
        #: By inode, the images that are links to a file which the program may still write to.
        self._links: defaultdict[int, list[str]] = defaultdict(list)

    @property
    def exists(self) -> bool:
        return os.path.exists(os.path.join(self.folder, HEAD))

    @property
    def segment(self) -> str:
        return os.path.join(self.folder, f"{self.mark}-{self.launch}")

    def new_mark(self) -> int:
        if self._entries is not None:
            self.close()
            self.mark = max(time.time_ns(), self.mark + 1)
        return self.mark

    def close(self) -> None:
        if self._entries is not None:
            os.close(self._entries)
        self._entries = None

    def _open(self) -> int:
        if self._entries is None:
            os.makedirs(self.segment, exist_ok=True)
            if not self.exists:
                self.write_head()
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
            self._entries = os.open(os.path.join(self.segment, _ENTRIES), flags, 0o666)
        return self._entries

    def write_head(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        self.head.inode = os.stat(self.folder).st_ino
        write_json(os.path.join(self.folder, HEAD), self.head)
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self.folder, BROKEN))

    def add(self, entry: Entry) -> None:
        text = f"{json.dumps([time.time_ns(), msgspec.to_builtins(entry)])}\n".encode()
        while text:
            text = text[os.write(self._open(), text) :]

    def beat(self) -> None:
        self._open()
        os.utime(os.path.join(self.segment, _ENTRIES))

    def note_break(self) -> None:
        """Leaves word that an entry is missing. A rename needs no room on the disk."""
        with suppress(OSError):  # the caller reports the first error
            os.replace(os.path.join(self.folder, HEAD), os.path.join(self.folder, BROKEN))

    # Images

    def keep(self, path: str, found: Found, may_link: bool) -> str:
        """Makes an image of a file in the segment's folder, and returns its name. Empty if that is over the budget."""
        self._open()
        self._images += 1
        name = str(self._images)
        return name if self.keep_as(os.path.join(self.segment, name), path, found, may_link) else ""

    def keep_as(self, image: str, path: str, found: Found, may_link: bool) -> bool:
        if self.has_a_budget and found.size > self.room():
            return False
        if may_link and try_link(path, image):
            self.note_link(found.inode, image)
        elif found.size > MOST_COPIED_BYTES or not os.access(path, os.R_OK):
            return False
        else:
            _copy(path, image)
        self._kept_bytes[image] = found.size
        self._kept += found.size
        return True

    def room(self) -> float:
        return SHARE_OF_THE_DISK * (self._kept + self.free()) - self._kept

    def free(self) -> int:
        os.makedirs(self.folder, exist_ok=True)
        return shutil.disk_usage(self.folder).free

    def images(self) -> list[str]:
        """Those that this launch has made."""
        return list(self._kept_bytes)

    def note_link(self, inode: int, image: str) -> None:
        self._links[inode].append(image)

    def find_links(self, inode: int) -> None:
        """Takes note of those that earlier launches and other ranks have made."""
        for folder, _, names in os.walk(os.path.dirname(self.folder)):
            paths = (os.path.join(folder, name) for name in names)
            self._links[inode] += [path for path in paths if look(path).inode == inode]
        self._links[inode] = list(dict.fromkeys(self._links[inode]))

    def links_to(self, inode: int) -> list[str]:
        return [image for image in self._links.get(inode, ()) if look(image).inode == inode]

    def part_from(self, inode: int) -> None:
        """A file is about to be written in place, so the images that are links to it become copies."""
        first = None
        for image in self.links_to(inode):
            with suppress(FileNotFoundError):  # the writing thread has just deleted its segment
                first = self._turn_into_a_copy(image, first)
        self._links.pop(inode, None)

    def _turn_into_a_copy(self, image: str, twin: str | None) -> str | None:
        """`twin` is a copy of the same file that has been made already. Returns one for the next image."""
        if twin is None and self.has_a_budget and os.path.getsize(image) > self.free() * SHARE_OF_THE_DISK:
            self.drop(image)
            return None
        if twin is None or not try_link(twin, f"{image}.copy"):
            _copy(image, f"{image}.copy")
        os.replace(f"{image}.copy", image)
        return image

    def drop(self, image: str) -> None:
        self._kept -= self._kept_bytes.pop(image, 0)
        with suppress(FileNotFoundError):
            os.unlink(image)

    # Reading and deleting

    def _segments(self, is_any: bool = False) -> list[tuple[int, str, str]]:
        """The mark, the launch and the folder of each, oldest first."""
        found = filter(None, map(_SEGMENT.fullmatch, listing(self.folder)))
        segments = sorted((int(it[1]), it[2], os.path.join(self.folder, it[0])) for it in found)
        return [it for it in segments if is_any or not self.head.void[0] <= it[0] < self.head.void[1]]

    def read(self, since: int, until: float = float("inf")) -> Iterator[Line]:
        """Raises one of `MALFORMED` if an entry is damaged."""
        segments = self._segments()
        deaths = {launch: 0 for _, launch, _ in segments}
        for _, launch, folder in segments:
            deaths[launch] = max(deaths[launch], look(os.path.join(folder, _ENTRIES)).time or 0)
        last = {launch: folder for _, launch, folder in segments}
        for mark, launch, folder in segments:
            texts = _whole_lines(os.path.join(folder, _ENTRIES)) if since <= mark < until else []
            for number, text in enumerate(texts, 1):
                at, entry = msgspec.convert(json.loads(text), tuple[int, AnyEntry])
                is_done = number < len(texts) or folder != last[launch] or launch == self.launch
                yield Line(at, entry, folder, launch, deaths[launch], is_done)

    def undoings(self, until: int) -> Iterator[Line]:
        """The changes of ways back that were never completed. A damaged entry does not hide the others."""
        for mark, launch, folder in self._segments():
            for text in _whole_lines(os.path.join(folder, _ENTRIES)) if mark < until else ():
                with suppress(ValueError, msgspec.ValidationError):  # a resume is refused for that
                    if b'"is_proved": true' in text or b'"is_replayed": true' in text:
                        yield Line(*msgspec.convert(json.loads(text), tuple[int, AnyEntry]), folder, launch, 0, True)

    def void(self, since: int, kept: Iterable[Entry] = ()) -> None:
        """Forgets all from a mark on but what is `kept`, in one step. The files must be as they were at that mark."""
        self._delete_void()
        self.close()
        self.mark = max(time.time_ns(), self.mark + 1)
        for entry in kept:
            self.add(entry)
        self.head.since = min(self.head.since, since)
        if os.path.isdir(self.folder):
            self.head.void = since, self.mark
            self.write_head()
            self._delete_void()
            self.head.void = 0, 0
            self.write_head()

    def _delete_void(self) -> None:
        for _, _, folder in set(self._segments(is_any=True)) - set(self._segments()):
            self._delete(folder)

    def outdated(self, before: int) -> list[str]:
        """The segments that no mark from `before` on needs. They no longer count, and are for `discard`."""
        folders = [folder for mark, _, folder in self._segments() if mark < before]
        if folders and self.exists:
            self.head.since = max(self.head.since, before)
            self.write_head()
        self._forget(set(folders))
        return folders

    def drop_large_images(self, before: int) -> None:
        older = {folder for mark, _, folder in self._segments() if mark < before}
        for folder in older:
            for image in (os.path.join(folder, name) for name in listing(folder) if name.isdecimal()):
                if look(image).size > SMALL_BYTES:
                    self.drop(image)

    def _delete(self, folder: str) -> None:
        self._forget({folder})
        discard(folder)

    def _forget(self, folders: set[str]) -> None:
        for image in [it for it in self._kept_bytes if os.path.dirname(it) in folders] if folders else ():
            self._kept -= self._kept_bytes.pop(image)
        for inode, images in list(self._links.items()) if folders else ():
            if not any(os.path.dirname(image) not in folders and os.path.exists(image) for image in images):
                del self._links[inode]


def discard(segment: str) -> None:
    if os.path.islink(segment):
        os.unlink(segment)
    elif os.path.isdir(segment):
        shutil.rmtree(segment)


def read_head(folder: str, is_broken: bool) -> Head | None:
    """Raises one of `MALFORMED` if it is damaged."""
    if look(path := os.path.join(folder, BROKEN if is_broken else HEAD)).kind != "file":
        return None
    with open(path, "rb") as file:
        return msgspec.convert(json.load(file), Head)


def write_json(path: str, value: object) -> None:
    with open(f"{path}.new", "w") as file:
        json.dump(msgspec.to_builtins(value), file)
    os.replace(f"{path}.new", path)


def listing(folder: str) -> list[str]:
    def names() -> list[str]:
        try:
            return os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []

    return retrying(names, PAUSES[:2])


def try_link(path: str, link: str) -> bool:
    try:
        os.link(path, link)
    except OSError:  # another disk, or one without links; each has its own error
        return False
    return True


def _copy(path: str, copy: str) -> None:
    status = os.stat(path)
    try:
        shutil.copyfile(path, copy)
    except OSError:
        with suppress(FileNotFoundError):
            os.unlink(copy)  # it may have filled the disk
        raise
    os.chmod(copy, status.st_mode & 0o777)  # a private file stays private
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def _whole_lines(path: str) -> list[bytes]:
    """A kill may have cut the last line short. Its deed was then not begun."""
    if look(path).kind != "file":
        return []
    with open(path, "rb") as file:
        return file.read().split(b"\n")[:-1]
