"""Restores the pasts of formats 1 and 2, which hold only small values and what the replayed code was seen to read."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from resumable._protocols import Role
from resumable._records import ObjectRecord, PartialPast, RankRecord, Record, SavedState
from resumable._state.base.ignoring import Ignored
from resumable._state.changes.tracker import Tracker
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.fit import counterpart
from resumable._state.snapshot.restore import Restore, load_object


class PartialRestore(Restore):
    """`save` restores the checkpoint's own state, and supplies what the past lacks."""

    def __init__(self, tracker: Tracker, scan: Scan, past: SavedState, ignore: Ignored, save: Restore) -> None:
        super().__init__(tracker, scan, past, ignore, named=())
        self._save, self._partial = save, _partial(past)
        for later in save.records.values():  # only a save has marked all that belongs to a load
            if later.old and later.shared is not None and later.name in self.records:
                record = self.records[later.name] = replace(self.records[later.name], shared=later.shared)
                if isinstance(record, ObjectRecord) and isinstance(later, ObjectRecord):
                    record.turn = later.turn

    def borrow_large_values(self, saved: RankRecord) -> None:
        """Gives the program the save's weights and large values, whose shapes a replay may need."""
        self.restructure()  # the weights fit only the objects as the loops have made them
        records = {name: record for name, record in self._save.records.items() if record.shared is None}
        for record in records.values():
            if isinstance(record, ObjectRecord) and record.old:
                self._borrow_weights(record)
        read = _read_in_pasts(saved)
        for name in _partial(saved.now).early:
            if name in records and name not in read:
                self._save.fetch(name)

    def _borrow_weights(self, record: ObjectRecord) -> None:
        value = counterpart(self._tracker, record)
        handler = None if value is None else self._save.handler(record.name, value)
        if handler is not None and handler.role is Role.WEIGHTS:
            load_object(handler, record.state, self._tracker.catalog)

    def is_needed(self, record: Record) -> bool:
        return record.name in self._partial.read

    def _obtain(self, record: Record) -> Any:
        if record.name in self._partial.from_save and record.shared is None:
            return self._save.fetch(self._partial.from_save[record.name])
        return super()._obtain(record)


def _partial(state: SavedState) -> PartialPast:
    return state.partial or PartialPast()


def _read_in_pasts(saved: RankRecord) -> set[str]:
    pasts = [loop.start for loop in saved.loops if loop.start]
    pasts += [past for loop in saved.loops for _, past in loop.finished]
    return {name for past in pasts for name in _partial(past).read}
