"""Looks at the files that may be outputs, since code in C and other programs write without a word to the journal."""

from __future__ import annotations

import os
from collections import deque

from resumable._files.journal.entries import look
from resumable._probe.writes import Ground

MAX_SURVEYED = 50_000  # entries below the working directory

#: By path, a file's size and time.
Stamps = dict[str, list[int]]


class Survey:
    def __init__(self, ground: Ground) -> None:
        self._ground = ground
        self.is_whole = True
        self.folders: dict[str, set[str]] = {}  # with the names in each

    def stamps(self) -> Stamps:
        recorded = {line.entry.path for line in self._ground.lines()}
        paths = {*recorded, *self._files_below_cwd()}
        for folder in recorded:  # those that the command made outside the working directory
            if folder not in self.folders and os.path.isdir(folder):
                paths.update(entry.path for entry in _listing(folder))
        return {path: stamp for path in paths if (stamp := stamp_of(path)) and self._ground.may_be_output(path)}

    def _files_below_cwd(self) -> list[str]:
        files, folders, room = [], deque([self._ground.cwd]), MAX_SURVEYED
        while folders:
            folder = folders.popleft()
            entries = _listing(folder)
            if len(entries) > room:
                self.is_whole = False
            elif folder == self._ground.cwd or not any(it.name in ("pyvenv.cfg", "conda-meta") for it in entries):
                room -= len(entries)
                self.folders[folder] = {entry.name for entry in entries}
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        files.append(entry.path)
                    elif self._ground.may_be_output(entry.path):
                        folders.append(entry.path)
        return files


def stamp_of(path: str) -> list[int] | None:
    found = look(path)
    return [found.size, found.time or 0] if found.kind == "file" else None


def _listing(folder: str) -> list[os.DirEntry[str]]:
    """Lists a folder, but stops once it has more than `MAX_SURVEYED` entries."""
    try:
        with os.scandir(folder) as entries:
            return [entry for entry, _ in zip(entries, range(MAX_SURVEYED + 1))]
    except (PermissionError, FileNotFoundError):  # the command has no outputs there either
        return []
