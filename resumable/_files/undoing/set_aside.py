"""Keeps what a resume has displaced, under the files' own names."""

from __future__ import annotations

import os
import re
import shutil
from itertools import count

from resumable._files.hearing.bounds import is_within
from resumable._files.journal.journal import listing, try_link

#: The newest folder always stays. Older ones stay while all fit in these bytes.
MOST_BYTES = 2 << 30

#: So that a script which keeps the newest of `rglob("*.pt")` does not count what is set aside.
_SUFFIX = "~"
_NAME = re.compile(r"files-(\d+)")
#: It lists what the library has put in a folder. Nothing else there is ever deleted.
_LIST = ".set-aside"


class SetAside:
    """One new folder in `parent`. A path below `home` keeps its relative name."""

    def __init__(self, parent: str, home: str) -> None:
        self._parent, self._home = parent, home
        self.folder: str | None = None
        self.paths: list[str] = []

    def place_for(self, path: str, suffix: str = "") -> str:
        if self.folder is None:
            self.folder = self._make_folder()
        name = os.path.relpath(path, self._home) if is_within(path, self._home) else f"@{os.path.splitdrive(path)[1]}"
        name = name.replace("tfevents", "events")  # or TensorBoard would show those steps a second time
        names = (name + suffix if number == 1 else f"{name}.{number}{suffix}" for number in count(1))
        name = next(it for it in names if not os.path.lexists(os.path.join(self.folder, it)))
        os.makedirs(os.path.dirname(place := os.path.join(self.folder, name)), exist_ok=True)
        with open(os.path.join(self.folder, _LIST), "ab") as file:
            file.write(os.fsencode(name) + b"\0")
        return place

    def add(self, path: str, image: str) -> str:
        """Returns where it is now. A file that stays in use is its own `image`, and must be copied."""
        place = self.place_for(path, _SUFFIX)
        if image == path or not try_link(image, place):
            shutil.copy2(image, place)
        self.paths.append(path)
        return place

    def move(self, folder: str) -> None:
        """A journal's folder. Its files count against the budget like any others."""
        os.rename(folder, place := self.place_for(folder))
        assert self.folder is not None
        paths = (os.path.join(inner, name) for inner, _, names in os.walk(place) for name in names)
        with open(os.path.join(self.folder, _LIST), "ab") as file:
            file.writelines(os.fsencode(os.path.relpath(path, self.folder)) + b"\0" for path in paths)

    def _make_folder(self) -> str:
        os.makedirs(self._parent, exist_ok=True)
        number = max(self._numbers(), default=0)
        while True:
            number += 1
            try:
                os.mkdir(folder := os.path.join(self._parent, f"files-{number}"))
            except FileExistsError:  # another rank has just taken it
                continue
            return folder

    def _numbers(self) -> list[int]:
        return sorted(int(found[1]) for found in map(_NAME.fullmatch, listing(self._parent)) if found)

    def keep_the_budget(self, newest: int) -> None:
        """Spares the `newest` so many folders."""
        total = 0
        for age, number in enumerate(reversed(self._numbers())):
            files = _listed(folder := os.path.join(self._parent, f"files-{number}"))
            total += sum(map(os.path.getsize, files))
            if total > MOST_BYTES and age >= newest and files:
                _delete(folder, files)


def _listed(folder: str) -> list[str]:
    """Those that are still as they were put there. One that the user has since edited is theirs."""
    if _LIST not in listing(folder):
        return []
    with open(os.path.join(folder, _LIST), "rb") as file:
        names, closed = file.read().split(b"\0")[:-1], os.fstat(file.fileno()).st_mtime
    real = os.path.realpath(folder)
    paths = (os.path.join(real, os.fsdecode(name)) for name in names)
    inside = (path for path in paths if os.path.realpath(path) == path and is_within(path, real))
    return [path for path in inside if os.path.isfile(path) and os.path.getmtime(path) <= closed + 60]


def _delete(folder: str, files: list[str]) -> None:
    for path in [*files, os.path.join(folder, _LIST)]:
        os.unlink(path)
    for inner, _, _ in os.walk(folder, topdown=False):
        if not os.listdir(inner):
            os.rmdir(inner)
