"""The files whose content a checkpoint carries: set-up code may empty them, or a new machine may lack them."""

from __future__ import annotations

from resumable._files.journal.entries import Entry, Found, Origin, SetUp, Shared, look
from resumable._files.journal.origins import read_origin

#: Of the files that set-up code writes and the loops change, so many are carried.
MOST_FROM_SET_UP = 1000
#: Of other files that the loops append to, the newest so many are, as far as they fit in these bytes.
MOST_LOGS = 100
MOST_LOG_BYTES = 256 << 20


class Logs:
    def __init__(self) -> None:
        #: Set-up code ran between these times, in nanoseconds.
        self.launch_began = self.loops_began = 0
        #: It is earlier if the script has had other runs, whose resumes may have put back a part of a shared log.
        self.script_began = 0
        self.origins: dict[str, Origin] = {}
        self.has_all_origins = True
        #: Something other than this process appends to these.
        self.shared: set[str] = set()
        #: Oldest first: where this process's last append ended, if it has made one.
        self._ends: dict[str, int | None] = {}

    def has(self, path: str) -> bool:
        return path in self._ends or path in self.origins

    def has_end(self, path: str) -> bool:
        return self._ends.get(path) is not None

    def is_from_set_up(self, found: Found) -> bool:
        """Set-up code has written it, or has put it there with an older time, as `shutil.copy2` does."""
        return found.kind == "file" and (self.is_during_set_up(found.time) or self.is_during_set_up(found.touched))

    def is_during_set_up(self, time: int | None) -> bool:
        return self.launch_began <= (time or 0) <= self.loops_began

    def note_origin(self, path: str, found: Found) -> Origin | None:
        """Before the loops first touch a file."""
        if not self.is_from_set_up(found):
            return None
        if len(self.origins) == MOST_FROM_SET_UP:
            self.has_all_origins = False
            return None
        self.origins[path] = read_origin(path, found)
        return self.origins[path]

    def note_rewritten(self, path: str) -> None:
        if path in self.origins:
            self.origins[path].is_rewritten = True

    def note_log(self, path: str) -> None:
        self._ends[path] = self._ends.pop(path, None)
        if len(self._ends) > MOST_LOGS:
            del self._ends[next(iter(self._ends))]

    def note_end(self, path: str, end: int | None) -> None:
        if path in self._ends:
            self._ends[path] = end

    def has_grown(self, path: str, size: int) -> bool:
        """Whether another writer has appended since this process last did."""
        end = self._ends.get(path)
        return end is not None and size > end

    def grown(self) -> list[str]:
        return [path for path in self._ends if self.has_grown(path, look(path).size)]

    def facts(self) -> list[Entry]:
        """What a later launch must know of these files, whatever is undone."""
        return [*(SetUp(path, origin) for path, origin in self.origins.items()), *map(Shared, self.shared)]

    def carried(self) -> list[str]:
        paths, room = dict.fromkeys(self.origins), MOST_LOG_BYTES
        for path in reversed(self._ends):
            found = look(path)
            if found.kind == "file" and path not in paths and path not in self.shared and found.size <= room:
                paths[path], room = None, room - found.size
        return list(paths)
