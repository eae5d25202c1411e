"""What the code above an inner loop found at the paths that it used. A replay of that code must find the same."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from resumable._files.journal.entries import Found, look
from resumable._files.journal.journal import Journal, listing

#: For each stretch of code, so many paths are remembered, and as many again that it changes.
MOST_PATHS = 1000
_FOLDER = "pasts"


class Past(Struct):
    """The start of an iteration, or the end of the inner loop `key` in it."""

    depth: int
    key: str
    began: int
    #: By path, what was found.
    used: dict[str, Found] = {}
    #: Those that the job has changed since, with the names of their images.
    changed: dict[str, str] = {}
    #: Their sizes at the checkpoint.
    sizes: dict[str, int] = {}


class Pasts:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.live: list[Past] = []
        #: The one whose stretch of code is running.
        self.open: Past | None = None
        #: A checkpoint may need the images of those that began before this.
        self.pinned_until = 0

    def image(self, name: str) -> str:
        return os.path.join(self._journal.folder, _FOLDER, name)

    def begin(self, depth: int, key: str) -> None:
        self.end(depth + 1 if key else depth)
        self.open = Past(depth, key, time.time_ns())
        self.live.append(self.open)

    def end(self, depth: int) -> None:
        """Forgets those of the loops from this depth on."""
        for past in self.live:
            if past.depth >= depth and past.began > self.pinned_until:
                for name in filter(None, past.changed.values()):
                    self._journal.drop(self.image(name))
        self.live, self.open = [past for past in self.live if past.depth < depth], None

    def note_use(self, path: str, found: Found, is_change: bool) -> None:
        if self.open is not None and len(self.open.used) < MOST_PATHS * (1 + is_change):
            self.open.used.setdefault(path, found)

    def before_change(self, path: str, found: Found, may_link: bool, is_append: bool) -> None:
        """A file that only grows stays as it is for the replay, since other jobs may be appending too."""
        for past in self.live:
            if path not in past.used or path in past.changed or (is_append and past.used[path].kind == "file"):
                continue
            past.changed[path] = ""
            if found.kind == past.used[path].kind == "file":
                past.used[path] = found
                name = f"{past.began}-{len(past.changed)}-{self._journal.launch}"
                os.makedirs(os.path.dirname(self.image(name)), exist_ok=True)
                past.changed[path] = name if self._journal.keep_as(self.image(name), path, found, may_link) else ""

    def for_checkpoint(self) -> list[Past]:
        self.pinned_until = time.time_ns()
        copies = [replace(it, used=dict(it.used), changed=dict(it.changed)) for it in self.live if it.used]
        return [replace(it, sizes={path: look(path).size for path in it.changed}) for it in copies]

    def outdated(self, before: int) -> Iterator[str]:
        """The images of the pasts that began before then."""
        for name in listing(self.image("")):
            if (began := name.partition("-")[0]).isdecimal() and int(began) < before:
                yield self.image(name)
