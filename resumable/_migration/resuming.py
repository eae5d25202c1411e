"""Where a resume from format 1 or 2 differs from any other."""

from __future__ import annotations

import os

from resumable._credentials.known import HIDDEN
from resumable._engine.shared.context import Context
from resumable._engine.shared.levels import Level
from resumable._files.hearing.bounds import JOURNAL
from resumable._loops.passes import Pass
from resumable._migration.pasts import PartialRestore
from resumable._program.resuming import ProgramResume
from resumable._records import SavedState
from resumable._state.base.windows import Windows
from resumable._state.changes.settings import Difference
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.restore import Restore
from resumable._storage.directory.store import LOG_ORIGINS


class OlderResume(ProgramResume):
    is_older = True
    _save: Restore | None = None

    def _changed_settings(self, scan: Scan) -> list[Difference]:
        """Those formats hashed credentials, and each element of a window. So these differ, though nothing changed."""
        windows = {node.path for node in scan.nodes if isinstance(node.array, Windows)}
        found = (change for change in super()._changed_settings(scan) if HIDDEN not in str(change.found))
        return [change for change in found if not (change.is_data and change.path in windows)]

    def _restore_of(self, past: SavedState, scan: Scan, loop: Pass, key: str) -> Restore:
        program = self._program
        self._save = self._save or program.restore(scan, self.record.now)
        restore = PartialRestore(program.tracker, scan, past, program.ignore, self._save)
        if not (loop.depth or key or past.is_first):  # the first past of the replay
            restore.borrow_large_values(self.record)
        return restore

    def arrive(self, chain: list[Level]) -> None:
        super().arrive(chain)
        self._save = None


def restore_log_origins(context: Context) -> None:
    """A launch that was killed before its first checkpoint has left these in place of a journal."""
    origin, _ = context.store.newest(f"{LOG_ORIGINS}/{context.ranks.rank}")
    if origin is not None and not os.path.isdir(os.path.join(str(context.store), JOURNAL)):
        context.state.restore(origin.ranks[0].now, [])
