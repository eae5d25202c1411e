"""What earlier runs mean for this one: those in this process, as of a notebook's cell, and those in its directory."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from resumable._engine.resuming.directory import last_ending
from resumable._engine.shared.context import Context
from resumable._migration.resuming import restore_log_origins
from resumable._program.program import Program
from resumable._state.base.clock import has_launch_stamp
from resumable._state.changes.settings import compare_settings, retrace
from resumable._state.changes.weights import Weights
from resumable._state.scan.graph import Scan
from resumable._state.snapshot.undo import Undo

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


class EarlierRuns:
    def __init__(self, context: Context, program: Program) -> None:
        self._context, self._store, self._program = context, context.store, program
        self._undo: Undo | None = None
        self._first_weights = _Trained(None, {})
        if not context.options.resume:
            _half_trained.pop(str(self._store), None)

    def warn_if_stamped(self) -> None:
        if has_launch_stamp(self._context.options.directory) and not self._store.names():
            self._program.ledger.warn_once(
                "the run's directory, or a folder above it, is named after the time of this launch. A rerun will "
                "get another, and start from step 0. Give the run a directory that stays the same. With Hydra, set "
                "hydra.run.dir, and hydra.sweep.dir for a sweep.",
                page="time-stamp",
            )

    def training_begins(self, scan: Scan) -> None:
        program, earlier = self._program, _undos.pop(str(self._store), None)
        if self._context.is_resumed and earlier is not None:
            earlier.apply(program.tracker, scan, program.settings)
        self._undo, self._first_weights = Undo(program.tracker, scan), _Trained.of(program.weights, program)
        self._warn_if_half_trained()
        is_new = not self._context.is_resumed and not self._store.names()
        # A job that ended before its first checkpoint has left only `final`, which this one would replace.
        if is_new and (ending := last_ending(self._store)) is not None:
            changes = compare_settings(ending.settings, program.settings, set())
            program.retrace = retrace(self._context.options.directory, changes, ending.steps)
        if is_new:
            restore_log_origins(self._context)

    def forget_how_to_undo(self) -> None:
        """A later top-level loop has a baseline of its own, which is not the state that a cell began with."""
        self._undo = None

    def _warn_if_half_trained(self) -> None:
        """Warns if the run starts afresh on weights that an earlier run trained, as when a notebook's cell is rerun."""
        program, stamp = self._program, _half_trained.pop(str(self._store), None)
        if not self._context.is_resumed and stamp is not None and stamp.includes(self._first_weights):
            program.ledger.warn_once(
                f"the last run in {self._store} ended before its first checkpoint, so this one starts at step 0, but "
                "on the weights as that run had trained them. Make the model and its optimizer anew first.",
                page="half-trained",
            )

    def remember(self, last_scan: Scan, is_finished: bool) -> None:
        """Records what this run changed, so that the next run in this process can undo it or warn of it."""
        if self._undo is not None:
            program = self._program
            self._undo.keep(program.tracker, last_scan, program.settings)
            _undos[str(self._store)] = self._undo
            stamp = None if is_finished else _Trained.of(Weights(last_scan), program)
            if stamp is not None and not stamp.includes(self._first_weights):
                _half_trained[str(self._store)] = stamp
