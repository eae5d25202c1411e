"""The logs that set-up code numbers after the files in their folder. A resume lists that folder as it was at first."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from resumable._storage.directory.status import INTERVAL

#: More new files than this in a folder are data, and so many old ones are too many to note.
_MOST_NEW, _MOST_OLD = 8, 1000
Entries = set[bytes] | None


def made_after(listings: Iterable[tuple[bytes, Entries, Entries]]) -> Iterator[tuple[bytes, set[bytes]]]:
    """Given each folder with its entries as set-up listed it and as they are now, yields each log with the former."""
    for folder, before, now in listings:
        files = [os.path.join(folder, name) for name in (now or set()) - (before or set())]
        if before is not None and len(before) <= _MOST_OLD and len(files) <= _MOST_NEW:
            yield from ((file, before) for file in filter(_is_numbered, files))


def are_ours(files: Iterable[bytes], loops_began: float, last_alive: float) -> bool:
    """Whether each is a log of this run's, or has nothing in it. No other job has written to one since."""
    found = [os.stat(file) for file in files if os.path.isfile(file)]
    return all(it.st_ctime <= last_alive + INTERVAL and (it.st_ctime >= loops_began or not it.st_size) for it in found)


class NumberedLogs:
    def __init__(self, before: dict[bytes, set[bytes]]) -> None:
        self.before = before
        self._unopened = {file: _last_change(file) for file in before}

    def hides(self, path: bytes) -> bool:
        """Ours, and all that has come beside it, until set-up has written ours again. Never one without the other."""
        folder, name = os.path.split(path)
        beside = (file for file in self._unopened if os.path.dirname(file) == folder)
        ours = [file for file in beside if _last_change(file) == self._unopened[file]]
        return bool(ours) and name not in self.before[ours[0]]


def _is_numbered(file: bytes) -> bool:
    return os.path.isfile(file) and os.path.splitext(file)[0][-1:].isdigit()


def _last_change(file: bytes) -> int | None:
    return os.stat(file).st_ctime_ns if os.path.exists(file) else None
