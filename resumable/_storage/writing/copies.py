"""Copies a save's arrays so that training can go on, and keeps the buffers of those that will be copied again."""

from __future__ import annotations

from collections.abc import Iterable

from resumable._arrays import Array, Lent
from resumable._storage.format.draft import WORTH_SHARING, Entry
from resumable._storage.writing.holdings import Holdings


class Copies:
    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        #: By file and key, the copies of what had changed at the last save.
        self._spares: dict[tuple[str, str], Array] = {}
        self._made: list[Entry] = []

    def take(self, entries: list[Entry], later: Iterable[Entry]) -> None:
        """Copies the entries that are not stored already, while training waits. `copy` will be called for `later`."""
        places = {(entry.file, entry.key) for entry in (*entries, *later)}
        self._spares = {place: spare for place, spare in self._spares.items() if place in places}
        # An array that changed last time is copied unhashed. Others are hashed in place, which is faster than copying.
        quiet = (it for it in entries if _is_large(it) and it.array.mutable and (it.file, it.key) not in self._spares)
        for entry in self._holdings.reusable(quiet):
            entry.is_live = True
        self.copy([entry for entry in entries if not entry.is_live])

    def copy(self, entries: list[Entry]) -> None:
        for entry in entries:
            vars(entry).pop("hash", None)  # another thread may have changed the array since
            if (copy := entry.array.copy(self._spares.pop((entry.file, entry.key), None))) is not entry.array:
                entry.array = copy
                self._made.append(entry)

    def keep_changed(self) -> None:
        """Keeps the copies of changed arrays as buffers for the next save. A first save cannot tell, and keeps none."""
        changed = (it for it in self._made if self._holdings and _is_large(it) and it not in self._holdings)
        self._spares |= {(entry.file, entry.key): entry.array for entry in changed if not isinstance(entry.array, Lent)}

    def release(self) -> None:
        self._made = []


def _is_large(entry: Entry) -> bool:
    return entry.array.nbytes >= WORTH_SHARING
