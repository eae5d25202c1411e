"""A second name for the files that the loops have written, in case set-up code empties their folder."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from resumable._files.entries import Found, look
from resumable._files.journal import Journal, listing, try_link, write_json
from resumable._files.origins import digest

#: The newest files are remembered, up to this many, and those that fit in these bytes get a link.
MOST_FILES = 1000
MOST_BYTES = 1 << 30

_FOLDER, _INDEX = "outputs", "outputs.json"


class Outputs:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._folder = os.path.join(journal.folder, _FOLDER)
        #: Oldest first. None stands for one that has been touched since the last checkpoint.
        self.files: dict[str, Found | None] = {}
        #: Whether these are all.
        self.is_whole = True
        self._is_changed = False

    def load(self) -> None:
        """Raises one of `MALFORMED` if the index is damaged."""
        with suppress(FileNotFoundError), open(os.path.join(self._journal.folder, _INDEX), "rb") as file:
            self.is_whole, self.files = msgspec.convert(json.load(file), tuple[bool, dict[str, Found | None]])

    def forget(self) -> None:
        self.files, self.is_whole = {}, True

    def take(self, path: str) -> str:
        """Returns a file's link, which from now on outlasts a change of the path, until the next checkpoint."""
        self.files[path] = None
        return self.link_of(path)

    def link_of(self, path: str) -> str:
        return os.path.join(self._folder, digest(os.fsencode(path)))

    def touch(self, path: str) -> None:
        """Before a change. From here on the journal's own entries lead back to the file."""
        if self.files.pop(path, None) is not None:
            self._journal.drop(self.link_of(path))
        self.files[path], self._is_changed = None, True
        if len(self.files) > MOST_FILES:
            oldest = next(iter(self.files))
            self.is_whole &= look(oldest).kind != "file"
            if self.files.pop(oldest) is not None:
                self._journal.drop(self.link_of(oldest))

    def note_checkpoint(self, carried: Iterable[str]) -> None:
        """Links those that the checkpoint does not hold."""
        if not self._is_changed:
            return
        os.makedirs(self._folder, exist_ok=True)
        held, linked = set(carried), set(listing(self._folder))
        room = MOST_BYTES
        for path, known in reversed(list(self.files.items())):
            found, link = known or look(path), self.link_of(path)
            if found.kind in ("nothing", "other") or path in held:
                del self.files[path]
                continue
            self.files[path] = found
            if found.kind == "file" and found.size <= room:
                room -= found.size
                if known is not None or self._link(path, link):
                    linked.discard(os.path.basename(link))
        for name in linked:
            self._journal.drop(os.path.join(self._folder, name))
        write_json(os.path.join(self._journal.folder, _INDEX), (self.is_whole, self.files))
        self._is_changed = False

    def _link(self, path: str, link: str) -> bool:
        self._journal.drop(link)
        return try_link(path, link)

    def wiped(self, since: int) -> dict[str, bool]:
        """The paths that are gone from a folder that has changed since then, so perhaps not by hand between launches.

        True for each whose folder has lost all of them.
        """
        by_folder: defaultdict[str, list[str]] = defaultdict(list)
        for path in self.files:
            by_folder[os.path.dirname(path)].append(path)
        found = {}
        for folder, paths in by_folder.items():
            gone = [path for path in paths if look(path).kind == "nothing"]
            if gone and _has_changed(folder, since):
                found |= dict.fromkeys(gone, gone == paths)
        return found


def _has_changed(folder: str, since: int) -> bool:
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return os.stat(folder).st_mtime_ns >= since
