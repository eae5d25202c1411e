"""Which changes need an image of the file."""

from __future__ import annotations

from typing import Literal

from resumable._files.journal.entries import Found
from resumable._files.journal.journal import Journal

#: What a change does to the file's inode.
Fate = Literal["unlinked", "emptied", "edited"]


class Images:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        #: The paths that have been changed in this segment.
        self._changed: set[str] = set()
        #: The files that were over the budget, as they were.
        self.lacking: dict[str, Found] = {}

    def __contains__(self, path: str) -> bool:
        """Whether the path has been changed in this segment."""
        return path in self._changed

    def keep(self, path: str, found: Found, fate: Fate) -> str:
        """Returns the name of the image, if the change needs one and there is room."""
        name = ""
        if found.kind == "file" and path not in self._changed:
            name = self._journal.keep(path, found, may_link(fate))
            if not name:
                self.lacking[path] = found
        self._changed.add(path)
        return name

    def forget(self, path: str) -> None:
        """Its next change needs an image again."""
        self._changed.discard(path)

    def note_mark(self) -> None:
        self._changed = set()


def may_link(fate: Fate) -> bool:
    """The links to a file that is emptied become one copy between them.

    To put a new inode in its place would spare that copy, but would cut off whoever has the file open.
    """
    return fate != "edited"
