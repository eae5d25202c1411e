"""What a resume has displaced. Until it is set aside, the journal's images are the only copies."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Collection, Iterable

from resumable._errors import notify
from resumable._files.journal.entries import Change, look
from resumable._files.journal.journal import Line
from resumable._files.undoing.set_aside import SetAside


class Displaced:
    def __init__(self, aside: SetAside) -> None:
        self.aside = aside
        #: Each path, and the image of what it held.
        self._owed: deque[tuple[str, str]] = deque()

    def note(self, lines: Iterable[Line], only: Collection[str] | None = None, is_any: bool = False) -> None:
        """Takes the changes that an undoing has made, or with `is_any` all."""
        for line in lines:
            entry = line.entry
            if not (isinstance(entry, Change) and (entry.is_proved or is_any) and entry.image.isdecimal()):
                continue
            image = os.path.join(line.folder, entry.image)
            if (only is None or entry.path in only) and look(image).kind == "file" and look(image).size:
                self._owed.append((os.path.abspath(entry.path), image))

    def owe(self, path: str, image: str) -> None:
        self._owed.append((os.path.abspath(path), image))

    def set_aside(self) -> bool:
        """Returns whether all of it is. Of a path's versions, the first to be displaced gets the plainest name."""
        try:
            while self._owed:
                self.aside.add(*self._owed[0])
                self._owed.popleft()
        except OSError as error:
            notify(f"could not set aside what is in {self._owed[0][1]}, and will try again: {error}")
        return not self._owed
