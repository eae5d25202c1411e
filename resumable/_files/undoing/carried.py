"""Brings a file back to the content that a checkpoint carries, as far as what is there is this job's."""

from __future__ import annotations

import os
from io import FileIO

from resumable._files.hearing.hearing import unheard
from resumable._files.journal.entries import NOTHING, Found, Origin, look
from resumable._files.journal.logs import Logs
from resumable._files.journal.origins import HASHED_BYTES, is_made_anew, is_repeated, read_range
from resumable._files.undoing.appends import InDoubt
from resumable._files.undoing.plan import Step, what_is_at
from resumable._files.undoing.undoing import Undoing, write_all

_BLOCK = 4 << 20


def common_length(path: str, saved: bytes) -> int:
    """The length of the shorter, if the file and `saved` agree that far. Else -1."""
    length = min(look(path).size, len(saved))
    blocks = range(0, length, _BLOCK)
    is_same = all(
        read_range(path, at, min(_BLOCK, length - at)) == saved[at : min(at + _BLOCK, length)] for at in blocks
    )
    return length if is_same else -1


class Carried:
    """`as_launched` has what was at some paths before any undoing, which gives a file a new time."""

    def __init__(self, undoing: Undoing, logs: Logs, as_launched: dict[str, Found]) -> None:
        self._undoing, self._logs, self._as_launched = undoing, logs, as_launched

    def _is_from_set_up(self, path: str) -> bool:
        return self._logs.is_from_set_up(self._as_launched.get(path) or look(path))

    def bring_back(self, path: str, saved: bytes | None, origin: Origin | None, is_emptied: bool) -> int:
        """Returns how many bytes are left after `saved`. `is_emptied` says that the program has opened it with "w"."""
        found, is_from_set_up = what_is_at(path), self._is_from_set_up(path)
        is_anew = is_from_set_up and (is_emptied or (origin is not None and is_made_anew(origin, path, found)))
        if found.kind not in ("file", "nothing"):
            return 0
        if saved is None:
            if is_anew and found != NOTHING:  # set-up code makes it, and the loops had removed it
                self._undoing.carry_out([Step(path, found, NOTHING)])
            return 0
        common = common_length(path, saved)
        if found != NOTHING and common == len(saved):
            return self.drop_repeated(path, len(saved), origin)
        is_shared = path in self._logs.shared
        is_this_scripts = ((self._as_launched.get(path) or found).time or 0) >= self._logs.script_began
        may_complete = is_from_set_up or (is_this_scripts and not is_shared)
        if found == NOTHING or (common >= 0 and may_complete):
            self.write(path, saved, max(common, 0))
        elif is_anew and (is_emptied or not is_shared):
            self.write(path, saved, 0)
        elif is_from_set_up and origin is not None and not is_shared:
            raise InDoubt(path, "has been written as the script started, and is neither as saved nor as it first was")
        return 0

    def drop_repeated(self, path: str, size: int, origin: Origin | None) -> int:
        """Cuts off a header that set-up code has appended again. Returns how many bytes are left after `size`."""
        found = what_is_at(path)
        rest = found.size - size
        if origin is None or path in self._logs.shared or not 0 < rest <= HASHED_BYTES:
            return max(rest, 0)
        if not self._is_from_set_up(path) or not is_repeated(origin, read_range(path, size, rest)):
            return rest
        self._undoing.carry_out([Step(path, found, found, path, [(size, found.size)])])
        return 0

    def write(self, path: str, saved: bytes, kept: int) -> None:
        """In place, since the program may have it open."""
        try:
            with unheard():
                self._undoing.make_folder(os.path.dirname(path))
                with self._undoing.changing(path, is_in_place=True), FileIO(path, "a") as file:
                    file.truncate(kept)
                    write_all(file, saved[kept:])
        except InDoubt as doubt:
            raise InDoubt(path, *doubt.args) from None
        except OSError as error:
            raise InDoubt(path, f"cannot be put back: {error}") from error
        self._undoing.refilled.append(path)
