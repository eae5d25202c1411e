"""Notes each file that the command is about to change, and keeps a copy of it as it was.

This is loaded as the interpreter starts, so it imports only the standard library.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import threading
from collections import deque
from typing import Any

VARIABLE = "RESUMABLE_DRILL_JOURNAL"
MAX_SURVEYED = 50_000  # entries below the working directory
MAX_EDITED_BYTES = 1 << 30  # a larger file that is only appended to or edited is not copied
_INSTALLED = "_resumable_drill_journal"
_CACHES = ("__pycache__", "site-packages", "dist-packages", "node_modules", "torchinductor_")
#: For each audit event, which of its arguments are paths that it changes, and which are their folders' descriptors.
_CHANGES = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
    "shutil.rmtree": [(0, 1)],
}


class Journal:
    """A folder with an entry for each path. It says what was there: `file`, `large`, `folder` or `nothing`."""

    def __init__(self, scratch: str, cwd: str) -> None:
        self.scratch, self.cwd = scratch, cwd
        self.folder = os.path.join(scratch, "journal")
        self.is_survey_whole = True
        self.surveyed_folders: dict[str, set[str]] = {}  # with the names in each
        self._noted: set[str] = set()
        self._thread = threading.local()

    @classmethod
    def from_environment(cls) -> Journal:
        return cls(*json.loads(os.environ[VARIABLE]))

    def entries(self) -> dict[str, tuple[str, str]]:
        """For each path, what was there and where its copy is."""
        found = {}
        for name in os.listdir(self.folder):
            if not name.startswith("draft"):
                with open(os.path.join(self.folder, name, "entry")) as file:
                    path, was = json.load(file)
                if was != "large" or path not in found:
                    found[path] = was, os.path.join(self.folder, name, "copy")
        return found

    def survey(self) -> dict[str, list[int]]:
        """The size and time of each file that may be an output. Code in C writes without any audit event."""
        entries = self.entries()
        paths = {*entries, *self._files_below_cwd()}
        for folder in entries:  # those that the command made, or made sure of, outside the working directory
            if folder not in self.surveyed_folders and os.path.isdir(folder):
                paths.update(entry.path for entry in _listing(folder))
        return {path: stamp for path in paths if (stamp := stamp_of(path)) and self.matters(path)}

    def _files_below_cwd(self) -> list[str]:
        files, folders, room = [], deque([self.cwd]), MAX_SURVEYED
        while folders:
            folder = folders.popleft()
            entries = _listing(folder)
            if len(entries) > room:
                self.is_survey_whole = False
            elif folder == self.cwd or not any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
                room -= len(entries)
                self.surveyed_folders[folder] = {entry.name for entry in entries}
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        files.append(entry.path)
                    elif self.matters(os.path.join(entry.path, "_")):
                        folders.append(entry.path)
        return files

    def matters(self, path: str) -> bool:
        """Whether to track `path`. Devices, the drill's own files, hidden folders and caches are left out."""
        is_inside = path.startswith(self.cwd + os.sep)
        if path.startswith(self.scratch + os.sep) or (path.startswith(("/dev/", "/proc/", "/sys/")) and not is_inside):
            return False
        own = set(self.cwd.split(os.sep))
        return not any(part.startswith((".", *_CACHES)) and part not in own for part in path.split(os.sep)[:-1])

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook. If a copy cannot be made, the error stops the change, and so saves the user's file."""
        if (event not in _CHANGES and event not in ("open", "os.truncate")) or getattr(self._thread, "is_busy", False):
            return
        self._thread.is_busy = True
        try:
            if event in _CHANGES:
                self._before_change(event, arguments)
            elif not isinstance(arguments[0], int) and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
                is_edit = event == "open" and not arguments[2] & os.O_TRUNC
                if not os.path.isdir(path := os.path.realpath(os.fsdecode(arguments[0]))):  # as for a nameless file
                    self._note(path, is_edit)
        finally:
            self._thread.is_busy = False

    def _before_change(self, event: str, arguments: tuple[Any, ...]) -> None:
        paths = []
        for index, descriptor in _CHANGES[event]:
            folder, name = os.path.split(os.fsdecode(arguments[index]).rstrip(os.sep))
            if arguments[descriptor] not in (None, -1) and not os.path.isabs(folder):
                return  # as within `rmtree`, whose own event has covered these
            paths.append(os.path.normpath(os.path.join(os.path.realpath(folder), name)))
        if event == "os.mkdir" and not self.matters(os.path.join(paths[0], "_")):
            return
        inner = [""]
        if event in ("os.rename", "shutil.rmtree") and not os.path.islink(paths[0]):
            for folder, subfolders, files in os.walk(paths[0]):
                inner += [os.path.join(folder, name)[len(paths[0]) :] for name in subfolders + files]
        for rest in inner:
            # What comes from a place that is not watched has no copy, so its new place must not be cleared.
            if self.matters(paths[0] + rest) or os.path.lexists(paths[-1] + rest):
                for path in paths:
                    self._note(path + rest)

    def _note(self, path: str, is_edit: bool = False) -> None:
        if path in self._noted or not self.matters(path) or not os.path.isdir(self.folder):
            return
        import hashlib  # few processes get this far

        stamp = stamp_of(path)
        if stamp:
            was = "large" if is_edit and stamp[0] > MAX_EDITED_BYTES else "file"
        elif os.path.lexists(path) and not os.path.isdir(path):
            return  # a pipe or a socket
        else:
            was = "folder" if os.path.isdir(path) else "nothing"
        entry = os.path.join(self.folder, hashlib.sha256(os.fsencode(path)).hexdigest())
        if not os.path.exists(entry):
            self._commit(entry + "-large" if was == "large" else entry, path, was)
        if was != "large":
            self._noted.add(path)

    def _commit(self, entry: str, path: str, was: str) -> None:
        """Writes an entry atomically. If ranks race, the first wins, and its copy predates any change to the file."""
        draft = os.path.join(self.folder, f"draft-{os.getpid()}-{threading.get_ident()}")
        os.makedirs(draft, exist_ok=True)
        try:
            if was == "file":
                shutil.copy2(path, os.path.join(draft, "copy"), follow_symlinks=False)
            with open(os.path.join(draft, "entry"), "w") as file:
                json.dump([path, was], file)
            os.rename(draft, entry)
        except OSError:
            shutil.rmtree(draft)
            if not os.path.exists(entry):
                raise


def stamp_of(path: str) -> list[int] | None:
    """The size and time of a file or a link. None if there is neither."""
    if not (os.path.islink(path) or os.path.isfile(path)):
        return None
    try:
        status = os.lstat(path)
    except FileNotFoundError:  # it has just been removed
        return None
    return [status.st_size, status.st_mtime_ns]


def _listing(folder: str) -> list[os.DirEntry[str]]:
    """Lists a folder, but stops once it has more than `MAX_SURVEYED` entries."""
    try:
        with os.scandir(folder) as entries:
            return [entry for entry, _ in zip(entries, range(MAX_SURVEYED + 1))]
    except (PermissionError, FileNotFoundError):  # the command has no outputs there either
        return []


def install() -> None:
    """Adds the audit hook for the rest of the process, since the code after training writes files too."""
    if VARIABLE in os.environ and not hasattr(sys, _INSTALLED):
        setattr(sys, _INSTALLED, True)
        sys.addaudithook(Journal.from_environment().hear)
