"""Reads a checkpoint for a resume: only what this rank needs, and in spite of damage that the program can make good."""

from __future__ import annotations

from collections.abc import Collection

from resumable._arrays import Bytes
from resumable._engine.shared.context import Context
from resumable._errors import Damaged, caution
from resumable._storage.directory.store import Store
from resumable._storage.reading.checkpoint import Checkpoint
from resumable._storage.reading.reader import Needs


class Recovery:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._mended: str | None = None

    @property
    def has_mended(self) -> bool:
        """Whether the checkpoint that was read last is damaged on disk."""
        return self._mended is not None

    def read(self, store: Store, name: str) -> Checkpoint:
        """All ranks call this together. What is damaged for one is damaged for all."""
        ranks, self._mended = self._context.ranks, None
        try:
            checkpoint = store.read(name, Needs(ranks.rank, ranks.size, self._from_set_up))
        except Damaged as error:
            ranks.gather(str(error))
            raise
        if problem := next(filter(None, ranks.gather("")), None):
            raise Damaged(problem)
        self._mended = self._mended or store.what_was_mended(name)
        if self._mended is not None:  # no `InexactWarning`: the hashes prove that nothing is lost
            where = f"{store}/{name}".rstrip("/")
            caution(f"{where}: {self._mended}", "damaged", UserWarning)
        return checkpoint

    def _from_set_up(self, damage: Damaged, hashes: Collection[str]) -> dict[str, Bytes]:
        """Finds damaged arrays among the program's own. All checkpoints share frozen weights, so no older one helps."""
        found = {}
        for array in self._context.state.own_arrays():
            if (content := array.content_hash()) in hashes:
                found[content] = array.copy().bytes()
        if len(found) < len(hashes):
            raise damage
        self._mended = f"{damage}; using the program's own arrays, which are the same"
        return found
