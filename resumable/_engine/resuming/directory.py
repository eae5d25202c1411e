"""What earlier runs have left behind: which checkpoint to resume from, and whether this program may use it."""

from __future__ import annotations

from functools import partial

from resumable._engine.resuming.recovery import Recovery
from resumable._engine.resuming.replay import Replay
from resumable._engine.saving.saver import FINAL, Saver
from resumable._engine.shared.context import Context
from resumable._errors import Damaged, ResumeError, caution, notify
from resumable._migration.bookkeeping import take_over_bookkeeping
from resumable._records import Ending
from resumable._storage.directory import retention
from resumable._storage.directory.afresh import set_run_aside
from resumable._storage.directory.load import load_with
from resumable._storage.directory.store import Store, snapshot_series
from resumable._storage.format.format import MANIFEST
from resumable._storage.reading.checkpoint import Checkpoint
from resumable._system.collector import collector_paused
from resumable._system.retry import retrying


def last_ending(store: Store) -> Ending | None:
    """What the `final` snapshot of an earlier run says of its end."""
    for name in store.names(snapshot_series(FINAL))[-1:]:
        try:
            return store.manifest(name).ranks[0].record.ending
        except Damaged as error:
            notify(f"{store}/{name}: {error}")
    return None


class Directory:
    def __init__(self, context: Context, saver: Saver) -> None:
        self._context, self._store, self._saver = context, context.store, saver
        self._recovery = Recovery(context)
        self._damaged: dict[str, str] = {}

    def prepare(self) -> None:
        """On rank 0, sets the old run aside if `resume=False`."""
        retrying(partial(take_over_bookkeeping, self._store))
        if not self._context.options.resume and (target := set_run_aside(self._store)) is not None:
            notify(f"resume=False: starting afresh. The earlier run is now in {self._store}/{target}")

    def glance(self) -> None:
        """Guesses from the directory's listing whether the run will resume. `find_replay` settles it later."""
        if self._context.options.resume:  # otherwise rank 0 may be moving the files just now
            self._store.refuse_if_emptied()
        self._context.is_resumed = bool(self._checkpoint_names()) or self._fork_source() is not None

    def _checkpoint_names(self) -> list[str]:
        return self._store.names() if self._context.options.resume else []

    def _fork_source(self) -> str | None:
        """The checkpoint that this run goes on from as a whole, while it has none of its own."""
        return None if self._context.options.only else self._context.options.start_from

    @collector_paused()
    def find_replay(self) -> Replay | None:
        """Reads the checkpoint to resume from, if any, and returns its `Replay`. It is called at the first loop."""
        checkpoint, start_from = self._agreed_checkpoint(), self._fork_source()
        ending = last_ending(self._store) if checkpoint is not None else None
        ending = ending if checkpoint is not None and ending is not None and ending.after == checkpoint.name else None
        if checkpoint is None and start_from is not None:
            checkpoint = load_with(start_from, self._recovery.read)
            if not checkpoint.ranks[0].loops:
                raise ResumeError(
                    f"start_from={start_from!r} is a snapshot, which holds no position. "
                    "Name what to take from it, as in only='model'.",
                    page="start-from",
                )
        self._context.is_resumed = checkpoint is not None
        self._context.state.start_from(checkpoint)
        if checkpoint is None:
            return None
        for problem in self._damaged.values():  # no `InexactWarning`, since a resume from an older one is exact too
            caution(f"{problem}; resuming from {checkpoint.name} instead", "damaged", UserWarning)
        return Replay(checkpoint, self._context, self._saver, ending)

    def _agreed_checkpoint(self) -> Checkpoint | None:
        seen = [names or [] for names in self._context.ranks.gather(self._checkpoint_names())]
        if len(set(newest := ["".join(names[-1:]) or "none" for names in seen])) > 1:
            raise ResumeError(
                f"the ranks see different checkpoints in {self._store} ({newest}); they must share it", page="ranks"
            )
        checkpoint, self._damaged = self._store.newest(read=self._read, names=seen[0])
        if checkpoint is not None:
            self._adopt(checkpoint.name, seen[0])
        return checkpoint

    def _read(self, name: str) -> Checkpoint:
        checkpoint = self._recovery.read(self._store, name)
        if not all(record.loops for record in checkpoint.ranks):
            raise Damaged(f"{self._store}/{name}: {MANIFEST} is malformed: it does not say where the loops stood")
        return checkpoint

    def _adopt(self, name: str, names: list[str]) -> None:
        context, writer, manifest = self._context, self._saver.writer, self._store.manifest(name)
        writer.holdings.adopt(name, manifest, context.ranks.rank, self._recovery.has_mended)
        writer.inspector.known |= set(manifest.non_finite.values())
        if manifest.non_finite and context.ranks.rank == 0:
            good = retention.last_good(self._store, names[: names.index(name)])[:1]
            context.setbacks.note_weights(name, list(manifest.non_finite), good)

    def tidy(self) -> None:
        """Clears away damaged and unfinished checkpoints. A refused resume must change nothing, so this comes late."""
        if self._context.ranks.rank == 0:
            self._saver.writer.wait()  # a snapshot that is being written looks like a leftover
            for name in self._damaged:
                notify(f"moved the damaged {name} to {retrying(partial(self._store.set_aside, name, 'damaged'))}")
            retrying(self._store.clear_leftovers)
