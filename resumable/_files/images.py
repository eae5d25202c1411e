"""Which changes need an image of the file, and how to make one without a copy."""

from __future__ import annotations

import os
from typing import Literal

from resumable._files.entries import Found, look
from resumable._files.journal import SMALL_BYTES, Journal
from resumable._process import files_being_written

#: What a change does to the file's inode.
Fate = Literal["unlinked", "emptied", "edited"]


class Images:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        #: The paths that have been changed in this segment.
        self._changed: set[str] = set()
        #: By path: the stand-in for a large file that is about to be emptied, and that file's image.
        self._stand_ins: dict[str, tuple[Found, str]] = {}
        #: The files that were over the budget, as they were.
        self.lacking: dict[str, Found] = {}

    def __contains__(self, path: str) -> bool:
        """Whether the path has been changed in this segment."""
        return path in self._changed

    def keep(self, path: str, found: Found, fate: Fate) -> str:
        """Returns the name of the image, if the change needs one and there is room."""
        is_first = path not in self._changed
        self._changed.add(path)
        if found.kind != "file" or not is_first:
            return ""
        name = self._journal.keep(path, found, may_link(found, fate))
        if not name:
            self.lacking[path] = found
        return name

    def shield(self, path: str, found: Found, fate: Fate) -> None:
        """Keeps the change from reaching an image that is a link to the file."""
        if found.kind != "file" or fate == "unlinked":
            return
        links = self._journal.links_to(found.inode)
        if links and not (fate == "emptied" and self._stand_in(path, found, links)):
            self._journal.part_from(found.inode)

    def _stand_in(self, path: str, found: Found, links: list[str]) -> bool:
        """Puts another file at the path, for the program to empty. Only if nobody could tell the difference."""
        status, folder = os.stat(path), os.path.dirname(path)
        is_only_ours = status.st_nlink == 1 + len(links) and path not in files_being_written()
        if found.size <= SMALL_BYTES or not is_only_ours or not os.access(folder, os.W_OK):
            return False
        draft = os.path.join(self._journal.segment, "stand-in")
        with open(draft, "wb") as file:
            file.write(b"?")
        made = os.stat(draft)
        if (made.st_uid, made.st_gid) != (status.st_uid, status.st_gid) or _attributes(draft) != _attributes(path):
            return False
        os.chmod(draft, found.mode)
        os.utime(draft, ns=(0, 0))
        os.replace(draft, path)
        self._stand_ins[path] = look(path), links[-1]
        return True

    @property
    def has_stand_ins(self) -> bool:
        return bool(self._stand_ins)

    def mend(self) -> None:
        """Where the program has not opened a stand-in after all, its file goes back."""
        while self._stand_ins:
            path, (stand_in, image) = self._stand_ins.popitem()
            if look(path) == stand_in:
                draft = os.path.join(os.path.dirname(image), "stand-in")
                os.link(image, draft)
                os.replace(draft, path)

    def forget(self, path: str) -> None:
        """Its next change needs an image again."""
        self._changed.discard(path)

    def note_mark(self) -> None:
        self._changed = set()


def may_link(found: Found, fate: Fate) -> bool:
    return fate == "unlinked" or (fate == "emptied" and found.size > SMALL_BYTES)


def _attributes(path: str) -> dict[str, bytes]:
    """Its access list is among them."""
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    except (AttributeError, OSError):  # this system or this disk has none
        return {}
