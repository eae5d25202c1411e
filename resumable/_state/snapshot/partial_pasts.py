"""Restores the pasts of formats 1 and 2, which hold only small values and what the replayed code was seen to read."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from resumable._protocols import Role
from resumable._records import Record, SavedState
from resumable._state.base.ignoring import Ignored
from resumable._state.changes.tracker import Tracker
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.restore import Restore, load_object


class PartialRestore(Restore):
    """`save` restores the checkpoint's own state, and supplies what the past lacks."""

    def __init__(self, tracker: Tracker, scan: Scan, past: SavedState, ignore: Ignored, save: Restore) -> None:
        super().__init__(tracker, scan, past, ignore, named=())
        self._save, self._read = save, past.read
        for later in save.records.values():  # only a save has marked all that belongs to a load
            if later.old and later.shared is not None and (record := self.records.get(later.name)):
                self.records[later.name] = replace(record, turn=later.turn, shared=later.shared)

    def borrow_large_values(self, read: Collection[str]) -> None:
        """Gives the program the save's weights and large values, whose shapes a replay may need, but those `read`."""
        for record, handler in self._save.objects(only_old=True):
            if handler.role is Role.WEIGHTS:
                load_object(handler, record.state, self._tracker.catalog)
        for name, record in self._save.records.items():
            if record.early and record.shared is None and name not in read:
                self._save.fetch(name)

    def is_needed(self, record: Record) -> bool:
        return record.name in self._read

    def _obtain(self, record: Record) -> Any:
        if record.from_save is not None and record.shared is None:
            return self._save.fetch(record.from_save)
        return super()._obtain(record)
