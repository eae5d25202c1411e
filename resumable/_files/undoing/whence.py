"""Which of the paths that a journal or a checkpoint names may be touched here, and where they are now."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from resumable._files.hearing.bounds import is_within

#: What came from elsewhere never makes a file that might be run.
_CODE = (".py", ".pyc", ".pyw", ".pth", ".so", ".pyd", ".dll", ".sh", ".bat", ".exe")


class Site(NamedTuple):
    """Where a run is."""

    run: str  # its id
    location: str
    home: str  # the working directory

    def roots(self) -> list[str]:
        """The folders in which its outputs are expected."""
        return [self.home] if "://" in self.location else [self.home, os.path.dirname(self.location)]

    def has_moved_as_a_whole(self, now: Site) -> bool:
        if "://" in self.location or self.location == now.location:
            return self.location == now.location
        return os.path.relpath(self.location, self.home) == os.path.relpath(now.location, now.home)


class Whence:
    """`is_native` says that the record was written in this very folder. `is_in_use` tells of the program's files."""

    def __init__(self, then: Site, now: Site, is_native: bool, is_in_use: Callable[[str], bool]) -> None:
        self._then, self._now, self._is_in_use = then, now, is_in_use
        self._is_native = is_native and then.location == now.location

    def here(self, path: str) -> str | None:
        """None if nothing shows that the path is this job's."""
        if self._then.run != self._now.run or os.path.normpath(path) != path or "\0" in path:
            return None
        if self._is_native:
            return path
        moved = {
            os.path.normpath(os.path.join(new, os.path.relpath(path, old))): new
            for old, new in zip(self._then.roots(), self._now.roots())
            if is_within(path, old)
        }
        if self._then.has_moved_as_a_whole(self._now):
            for candidate, root in moved.items():
                if root != os.sep and not _might_be_run(os.path.relpath(candidate, root)):
                    return candidate
        return next(filter(self._is_in_use, [*moved, path]), None)


def _might_be_run(name: str) -> bool:
    return name.endswith(_CODE) or any(part.startswith(".") for part in name.split(os.sep))
