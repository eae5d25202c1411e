"""The command's files: finds those that a trial wrote, and puts the user's back, so that all trials start alike."""

import filecmp
import json
import os
import shutil
import tempfile
from itertools import count
from pathlib import Path

from resumable._probe import writes
from resumable._probe.writes import Journal, stamp_of
from resumable._tools.drill.contents import file_digest, is_binary

MAX_COPIED_BYTES = 2 << 30
MAX_COPIED_FILES = 5000

Stamps = dict[str, list[int]]


class Workspace:
    """It changes only files that are known to be the command's: an editor or another job may be at work here too.

    A file is the command's if the journal has it, if it is new and the command held it open or made its folder,
    or if two trials wrote the same binary data to it.
    """

    def __init__(self, cwd: str, scratch: str) -> None:
        self._cwd, self._scratch = cwd, scratch
        self._journal = Journal(scratch, cwd)
        os.mkdir(self._journal.folder)
        self.variables = {writes.VARIABLE: json.dumps([scratch, cwd])}
        self.notes: list[str] = []
        self.held: set[str] = set()  # files that the command had open for writing
        self._before = self._journal.survey()
        self._names_before = dict(self._journal.surveyed_folders)
        self._copies = self._copy_newest()
        self._digests: dict[str, str] = {}
        self._unannounced: set[str] = set()  # the command's, though written from C
        self._made_in_set_up: set[str] = set()

    def _copy_newest(self) -> dict[str, str]:
        """Code in C overwrites a file unannounced, so its copy must be made beforehand."""
        copies: dict[str, str] = {}
        room = min(MAX_COPIED_BYTES, shutil.disk_usage(self._scratch).free // 4)
        for path, (size, _) in sorted(self._before.items(), key=lambda item: -item[1][1]):
            if size <= room and len(copies) < MAX_COPIED_FILES and os.access(path, os.R_OK):
                copy = os.path.join(self._scratch, f"copy-{len(copies)}")
                try:
                    copies[path] = shutil.copy2(path, copy, follow_symlinks=False)
                except FileNotFoundError:  # another job has just removed it
                    continue
                room -= size
        return copies

    def shown(self, path: str) -> str:
        return path.removeprefix(self._cwd + os.sep)

    def outputs(self, at_start: Stamps | None) -> list[str]:
        """The files that have changed since training began, oldest first. `at_start` is None if it never did."""
        now = self._journal.survey()
        at_start = now if at_start is None else at_start
        changed = [path for path in now if now[path] != at_start.get(path) and not os.path.islink(path)]
        self._made_in_set_up = {path for path in now if now[path] == at_start.get(path)}
        entries = self._journal.entries()
        for path in changed:
            if any(entries.get(str(folder), "?")[0] == "nothing" for folder in Path(path).parents):
                self._unannounced.add(path)
            elif path not in entries and (digest := file_digest(path)):
                if self._digests.get(path) == digest and is_binary(path):  # an editor may save a text twice
                    self._unannounced.add(path)
                self._digests[path] = digest
        return sorted(changed, key=lambda path: (now[path][1], path))

    def _originals(self) -> dict[str, tuple[str, str]]:
        """What was at each of the command's paths before the drill, and where its copy is."""
        found = dict.fromkeys(self._unannounced, ("large", "")) | self._journal.entries()
        for path in {*found, *self.held}:
            if path in found and path in self._copies:
                found[path] = "file", self._copies[path]
            found |= dict.fromkeys(self._new_parts(path), ("nothing", ""))
        return found

    def _new_parts(self, path: str) -> list[str]:
        """`path` and its folders, as far as they are known not to have been there before the drill."""
        parts = [path]
        while (folder := os.path.dirname(parts[-1])) not in self._names_before:
            if folder == parts[-1]:
                return []
            parts.append(folder)
        is_new = os.path.basename(parts[-1]) not in self._names_before[folder]
        return parts if is_new and self._journal.matters(path) else []

    def reset(self) -> None:
        """Puts the command's files back as they were. A file that set-up code made, such as a download, stays."""
        originals = self._originals()
        for path in sorted(originals, reverse=True):  # a folder after its files
            if originals[path][0] != "nothing" or path in self._made_in_set_up:
                continue
            if stamp_of(path):
                os.unlink(path)
            elif os.path.isdir(path) and not os.listdir(path):
                os.rmdir(path)
        for path, (was, copy) in sorted(originals.items()):
            if was == "folder":
                os.makedirs(path, exist_ok=True)
            elif was == "file" and stamp_of(path) != stamp_of(copy):
                _put_back(copy, path)

    def close(self) -> None:
        try:
            self.reset()
            self._keep_overwritten()
        except OSError as error:
            rescue = shutil.move(self._scratch, tempfile.mkdtemp(prefix="resumable-originals-"))
            raise OSError(f"the drill could not put a file back ({error}). Its copies are in {rescue}") from error
        if not self._journal.is_survey_whole:
            self.notes.append("some folders are too large to search for files that were written from C or C++")

    def _keep_overwritten(self) -> None:
        originals = self._originals()
        for path, stamp in self._before.items():
            copy = self._copies.get(path)
            if stamp_of(path) == stamp or originals.get(path, [""])[0] == "file":
                continue
            if copy is None:
                self.notes.append(f"{self.shown(path)} changed during the drill, which had no room for a copy of it")
            elif not _begins_with(path, copy) and os.path.isdir(os.path.dirname(path)):
                names = (f"{path}.before-drill-{number}" for number in count(1))
                beside = next(name for name in names if not os.path.lexists(name))
                shutil.copy2(copy, beside, follow_symlinks=False)
                self.notes.append(
                    f"{self.shown(path)} changed during the drill; what it held is in {self.shown(beside)}"
                )


def _put_back(copy: str, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.islink(path) or (os.path.islink(copy) and os.path.lexists(path)):
        os.unlink(path)
    if os.path.islink(copy) or not (os.path.isfile(path) and filecmp.cmp(copy, path, shallow=False)):
        shutil.copyfile(copy, path, follow_symlinks=False)
    if not os.path.islink(path) and (not hasattr(os, "geteuid") or os.stat(path).st_uid == os.geteuid()):
        shutil.copystat(copy, path)  # which only the owner may


def _begins_with(path: str, start: str) -> bool:
    if not (os.path.isfile(path) and os.path.isfile(start)):
        return False
    with Path(path).open("rb") as file, Path(start).open("rb") as other:
        return all(file.read(len(block)) == block for block in iter(lambda: other.read(1 << 20), b""))
