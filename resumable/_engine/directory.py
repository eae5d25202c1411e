"""What earlier runs have left behind: which checkpoint to resume from, and whether this program may use it."""

from __future__ import annotations

import os
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

from resumable._engine import warm_start
from resumable._engine.context import Context
from resumable._engine.program import Program
from resumable._engine.recovery import Recovery
from resumable._engine.replay import Replay
from resumable._engine.saver import FINAL, Saver
from resumable._errors import Damaged, ResumeError, caution, notify
from resumable._files.bounds import JOURNAL
from resumable._retry import retrying
from resumable._state.clock import has_launch_stamp
from resumable._state.graph import Scan
from resumable._state.records import Ending
from resumable._state.settings import compare_settings, retrace
from resumable._state.undo import Undo
from resumable._state.weights import Weights
from resumable._storage import retention
from resumable._storage.afresh import set_run_aside
from resumable._storage.checkpoint import Checkpoint
from resumable._storage.format import MANIFEST
from resumable._storage.load import load_with
from resumable._storage.store import LOG_ORIGINS, snapshot_series
from resumable._storage.upgrade import take_over_bookkeeping

#: For each directory, how to undo what its last run in this process did. See `Undo`.
_undos: dict[str, Undo] = {}
#: For each directory whose last run in this process was cut short: the stamp of the weights that it had trained.
_half_trained: dict[str, _Trained] = {}


class _Trained(NamedTuple):
    """Identifies a state of the weights: `stamp` for those changed in place, `samples` for those that are replaced."""

    stamp: Hashable
    samples: dict[Hashable, Hashable]

    @classmethod
    def of(cls, weights: Weights, program: Program) -> _Trained:
        return cls(weights.stamp(), program.replacements.samples())

    def includes(self, first: _Trained) -> bool:
        is_marked = first.stamp is not None or bool(first.samples)
        return is_marked and self.stamp == first.stamp and self.samples.items() >= first.samples.items()


def forget_earlier_runs() -> None:
    """Forgets the earlier runs in this process, as if it had just started."""
    _undos.clear()
    _half_trained.clear()


class Directory:
    def __init__(self, context: Context, saver: Saver) -> None:
        self._context, self._store, self._saver = context, context.store, saver
        self._recovery = Recovery(context)
        self._damaged: dict[str, str] = {}
        self._undo: Undo | None = None
        self._first_weights = _Trained(None, {})

    def prepare(self) -> None:
        """On rank 0, sets the old run aside if `resume=False`, and copies what `start_from` must supply."""
        retrying(partial(take_over_bookkeeping, self._store))
        if not self._context.options.resume:
            _half_trained.pop(str(self._store), None)
            if (target := set_run_aside(self._store)) is not None:
                notify(f"resume=False: starting afresh. The earlier run is now in {self._store}/{target}")
        warm_start.keep_a_copy(self._context)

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

    def warn_if_stamped(self) -> None:
        if has_launch_stamp(self._context.options.directory) and not self._store.names():
            self._context.program.warn_once(
                "the run's directory, or a folder above it, is named after the time of this launch. A rerun will "
                "get another, and start from step 0. Give the run a directory that stays the same. With Hydra, set "
                "hydra.run.dir, and hydra.sweep.dir for a sweep.",
                page="time-stamp",
            )

    def find_replay(self) -> Replay | None:
        """Reads the checkpoint to resume from, if any, and returns its `Replay`. It is called at the first loop."""
        checkpoint, start_from = self._agreed_checkpoint(), self._fork_source()
        ending = self._last_ending() if checkpoint is not None else None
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
        warm_start.take_objects(self._context, checkpoint)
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

    def _last_ending(self) -> Ending | None:
        """What the `final` snapshot of an earlier run says of its end."""
        for name in self._store.names(snapshot_series(FINAL))[-1:]:
            try:
                return self._store.manifest(name).ranks[0].record.ending
            except Damaged as error:
                notify(f"{self._store}/{name}: {error}")
        return None

    def training_begins(self, scan: Scan) -> None:
        program, earlier = self._context.program, _undos.pop(str(self._store), None)
        if self._context.is_resumed and earlier is not None:
            earlier.apply(program.tracker, scan, program.settings)
        self._undo, self._first_weights = Undo(program.tracker, scan), _Trained.of(program.weights, program)
        self._warn_if_half_trained()
        is_new = not self._context.is_resumed and not self._store.names()
        # A job that ended before its first checkpoint has left only `final`, which this one would replace.
        if is_new and (ending := self._last_ending()) is not None:
            changes = compare_settings(ending.settings, program.settings, set())
            program.retrace = retrace(self._context.options.directory, changes, ending.steps)
        if is_new:
            self._restore_log_origins(scan)

    def _restore_log_origins(self, scan: Scan) -> None:
        """A launch of format 1 or 2 that was killed before its first checkpoint has left this in place of a journal."""
        series = f"{LOG_ORIGINS}/{self._context.ranks.rank}"
        origin, _ = self._store.newest(series)
        if origin is None or os.path.isdir(os.path.join(str(self._store), JOURNAL)):
            return
        for handler in self._context.program.restore(scan, origin.ranks[0].now).apply():
            handler.settle()

    def _warn_if_half_trained(self) -> None:
        """Warns if the run starts afresh on weights that an earlier run trained, as when a notebook's cell is rerun."""
        program, stamp = self._context.program, _half_trained.pop(str(self._store), None)
        if not self._context.is_resumed and stamp is not None and stamp.includes(self._first_weights):
            program.warn_once(
                f"the last run in {self._store} ended before its first checkpoint, so this one starts at step 0, but "
                "on the weights as that run had trained them. Make the model and its optimizer anew first.",
                page="half-trained",
            )

    def tidy(self) -> None:
        """Clears away damaged and unfinished checkpoints. A refused resume must change nothing, so this comes late."""
        if self._context.ranks.rank == 0:
            self._saver.writer.wait()  # a snapshot that is being written looks like a leftover
            for name in self._damaged:
                notify(f"moved the damaged {name} to {retrying(partial(self._store.set_aside, name, 'damaged'))}")
            retrying(self._store.clear_leftovers)

    def remember(self, last_scan: Scan, is_finished: bool) -> None:
        """Records what this run changed, so that the next run in this process can undo it or warn of it."""
        if self._undo is not None:
            program = self._context.program
            self._undo.keep(program.tracker, last_scan, program.settings)
            _undos[str(self._store)] = self._undo
            if not is_finished and not (stamp := _Trained.of(Weights(last_scan), program)).includes(
                self._first_weights
            ):
                _half_trained[str(self._store)] = stamp
