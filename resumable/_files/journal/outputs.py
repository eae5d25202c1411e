"""A second name for the files that the loops have written, in case set-up code empties their folder."""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from resumable._files.journal.entries import Found, look
from resumable._files.journal.journal import Journal, listing, try_link, write_json
from resumable._files.journal.origins import digest, read_range

#: The newest paths are remembered, up to this many. The files among them that fit in these bytes get a link.
MOST_FILES = 1000
MOST_BYTES = 1 << 30

_END_BYTES = 4096
#: So many of the newest files get times that differ, if their clock ticks within so many seconds.
_MOST_ORDERED, _LONGEST_TICK = 10, 0.05
_FOLDER, _INDEX = "outputs", "outputs.json"


class Output(Struct):
    """As it was at a checkpoint. Its link may have been appended to since."""

    found: Found
    link: str = ""
    #: The hash of its first and last bytes, by which a link that has grown is told from one that was written over.
    ends: str = ""


class Outputs:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._folder = os.path.join(journal.folder, _FOLDER)
        #: Both oldest first: those of the last checkpoint, and the paths that have been touched since.
        self.files: dict[str, Output] = {}
        self._touched: dict[str, None] = {}
        #: Those of the last checkpoint that this launch leaves alone, or cannot find.
        self.unplaced: dict[str, Output] = {}
        #: Whether these are all.
        self.is_whole = True
        self._by_inode: dict[int, list[str]] = {}
        self._links = 0

    def __contains__(self, path: str) -> bool:
        return path in self._touched or path in self.files

    def load(self, here: Callable[[str], str | None]) -> None:
        """`here` says where a path is now, if anywhere. Raises one of `MALFORMED` if the index is damaged."""
        with suppress(FileNotFoundError), open(os.path.join(self._journal.folder, _INDEX), "rb") as file:
            self.is_whole, files = msgspec.convert(json.load(file), tuple[bool, dict[str, Output]])
            self.files = {now: output for path, output in files.items() if (now := here(path)) is not None}
            self.unplaced = {path: output for path, output in files.items() if here(path) is None}
            self._touched |= dict.fromkeys(self.files.keys() - files.keys())  # so that the index names them anew
        self._note_inodes()

    def _note_inodes(self) -> None:
        self._by_inode = {}
        for output in (it for it in self.files.values() if it.link):
            self._by_inode.setdefault(output.found.inode, []).append(self._path_of(output))

    def _path_of(self, output: Output) -> str:
        return os.path.join(self._folder, os.path.basename(output.link))

    def image_of(self, output: Output) -> str:
        """Empty if there is none."""
        linked = look(path := self._path_of(output))
        has_grown = linked.kind == "file" and linked.size > output.found.size
        is_intact = linked.matches(output.found) or (has_grown and _ends(path, output.found.size) == output.ends)
        return path if output.link and linked.kind == "file" and is_intact else ""

    def untouched(self) -> list[tuple[str, Output]]:
        return [(path, output) for path, output in self.files.items() if path not in self._touched]

    def forget(self) -> None:
        self.files, self._touched, self.is_whole = {}, {}, True

    def touch(self, path: str) -> None:
        self._touched[path] = self._touched.pop(path, None)
        if len(self._touched) > MOST_FILES:
            self._drop(oldest := next(iter(self._touched)))
            del self._touched[oldest]

    def _drop(self, path: str) -> None:
        self.is_whole = self.is_whole and look(path).kind != "file"
        self.files.pop(path, None)

    def links_to(self, inode: int) -> list[str]:
        return [link for link in self._by_inode.get(inode, ()) if look(link).inode == inode]

    def release(self, path: str) -> None:
        """Gives up a file's link, so that its removal frees its space."""
        output = self.files.get(path)
        if output is not None and output.link:
            self._journal.drop(self._path_of(output))

    def links(self) -> list[str]:
        """All that are on the disk. The index lacks some, if there was no room to write it."""
        return [os.path.join(self._folder, name) for name in listing(self._folder)]

    def before_edit(self, inode: int) -> None:
        """From here on, a link to this file needs the care that an image gets."""
        for link in self._by_inode.pop(inode, ()):
            self._journal.note_link(inode, link)

    def note_checkpoint(self) -> None:
        if not self._touched:
            return
        os.makedirs(self._folder, exist_ok=True)
        for path in self._touched:
            self.files.pop(path, None)
            if (found := look(path)).kind in ("file", "folder", "link"):
                self.files[path] = Output(found)
        for path in list(self.files)[:-MOST_FILES]:
            self._drop(path)
        self._link_the_newest()
        write_json(os.path.join(self._journal.folder, _INDEX), (self.is_whole, self.files))
        for name in set(listing(self._folder)) - {it.link for it in self.files.values()}:
            self._journal.drop(os.path.join(self._folder, name))
        self._touched = {}
        self._note_inodes()

    def _link_the_newest(self) -> None:
        room, due = min(MOST_BYTES, self._journal.room()), []
        for path, output in reversed(self.files.items()):
            if output.found.kind != "file" or output.found.size > room:
                output.link = ""
                continue
            room -= output.found.size
            if path in self._touched:
                due.append(path)
        # A link changes a file's `getctime`, by which a script may tell its newest files. So their order is kept.
        due.sort(key=lambda path: self.files[path].found.touched or 0)
        last_of_kind: dict[tuple[str, str], int] = {}
        for place, path in enumerate(due):
            kind = os.path.dirname(path), os.path.splitext(path)[1]
            if place >= len(due) - _MOST_ORDERED and kind in last_of_kind:
                self._wait_until_files_are_stamped_after(last_of_kind[kind])
            self._link(path, self.files[path])
            if self.files[path].link:
                last_of_kind[kind] = look(path).touched or 0

    def _wait_until_files_are_stamped_after(self, moment: int) -> None:
        """Their clock moves in ticks, and those come late on a busy machine."""
        deadline = time.monotonic() + _LONGEST_TICK
        while os.stat(self._folder).st_ctime_ns <= moment and time.monotonic() < deadline:
            time.sleep(0.001)
            with suppress(OSError):  # as where times cannot be set; then the deadline ends this
                os.utime(self._folder)

    def _link(self, path: str, output: Output) -> None:
        self._links += 1
        name = f"{self._journal.launch}-{self._links}"
        output.link = name if try_link(path, os.path.join(self._folder, name)) else ""
        output.ends = _ends(path, output.found.size) if output.link and os.access(path, os.R_OK) else ""

    def wiped(self, since: int) -> dict[str, bool]:
        """The paths that are gone from a folder that has changed since then, or that has lost them all.

        Others have been deleted by hand. True for each whose folder has been cleared since then.
        """
        by_folder: defaultdict[str, list[str]] = defaultdict(list)
        for path in self.files:
            by_folder[os.path.dirname(path)].append(path)
        found: dict[str, bool] = {}
        for folder, paths in by_folder.items():
            gone = [path for path in paths if look(path).kind == "nothing"]
            has_changed = bool(gone) and _has_changed(folder, since)
            is_cleared = bool(gone) and not any(_is_from_before(look(path), since) for path in paths)
            if has_changed or is_cleared:
                found |= dict.fromkeys(gone, has_changed and is_cleared)
        return found


class Glimpse(NamedTuple):
    """Enough of what is at a path to tell later whether it has been written over."""

    found: Found
    ends: str

    @classmethod
    def of(cls, path: str, is_mapped: bool) -> Glimpse:
        """A restore itself writes to a mapped file, so only its size counts."""
        found = look(path)
        if is_mapped or found.kind != "file" or not os.access(path, os.R_OK):
            return cls(found, "")
        return cls(found, _ends(path, found.size))

    def is_intact(self, path: str, now: Found) -> bool:
        """A file that has only grown is."""
        if self.found.kind == "nothing":
            return True
        if now.kind != self.found.kind or now.size < self.found.size:
            return False
        return not self.ends or _ends(path, self.found.size) == self.ends


def _ends(path: str, size: int) -> str:
    count = min(size, _END_BYTES)
    return digest(read_range(path, 0, count) + read_range(path, size - count, count))


def _is_from_before(found: Found, since: int) -> bool:
    """Set-up code may make some of them anew, such as a log or a subfolder."""
    return found.kind in ("file", "link") and (found.time or 0) < since


def _has_changed(folder: str, since: int) -> bool:
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return os.stat(folder).st_mtime_ns >= since
