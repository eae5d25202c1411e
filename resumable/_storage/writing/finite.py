"""Notices weights that have become NaN or infinite. It runs in the writing thread, over a save's entries."""

from __future__ import annotations

from collections.abc import Iterable

from resumable._state.changes.weights import Alarms
from resumable._storage.format.draft import Entry


class Inspector:
    def __init__(self) -> None:
        #: The hashes of the arrays that were found bad, by this process or by the one that it resumes.
        self.known: set[str] = set()

    def inspect(self, entries: Iterable[Entry], alarms: Alarms) -> dict[str, str]:
        """By name, the hashes of the arrays that set off an alarm. One with no owner, as a gradient, never does."""
        found = {}
        for entry in entries:
            kinds = alarms.get(entry.identity, alarms.get(entry.owner)) if entry.owner else None
            # Training may be changing an uncopied array by now, so go by what an earlier save found in the same bytes.
            if kinds and (entry.hash in self.known if entry.is_live else entry.array.non_finite() & kinds):
                found[entry.name] = entry.hash
        self.known |= set(found.values())
        return found
