"""Makes checkpoints and snapshots of the open loops and the program."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import NamedTuple

from msgspec.structs import replace

from resumable._cpython.looking import text_of
from resumable._engine.saving.waiting import Waiting
from resumable._engine.shared.context import Context
from resumable._engine.shared.levels import Level
from resumable._engine.shared.parts import Taken
from resumable._engine.shared.ranks import Place
from resumable._engine.shared.save_points import Obstacle
from resumable._errors import ResumeError, SaveError
from resumable._records import LoopRecord, RankRecord
from resumable._storage.directory import retention
from resumable._storage.directory.store import snapshot_series
from resumable._storage.directory.volume import Disk
from resumable._storage.writing.save import Save
from resumable._storage.writing.shelf import Shelf
from resumable._storage.writing.writer import Writer
from resumable._system.collector import collector_paused

#: The snapshot of a run that left its loop by `break`.
FINAL = "final"


class PutOff(Exception):
    """A save has found that a resume from this save point would not be exact, and waits for a later one."""


class Manner(NamedTuple):
    in_background: bool
    is_awaited: bool
    #: Whether its failure is an error.
    is_required: bool = True
    #: The job is about to be killed.
    is_urgent: bool = False


class Saver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._options, self._store, self._state = context.options, context.store, context.state
        self.writer = Writer(self._store, self._options.keep, self._on_done, context.wake_up, context.state.make_room)
        folder = str(self._store) if isinstance(self._store.volume, Disk) else None
        self.shelf = Shelf(self.writer.holdings, folder, may_fill_memory=self._options.background)
        #: How long the last checkpoint held training up.
        self.last_pause = 0.0
        self.waiting = Waiting(context.ledger)

    def _on_done(self, save: Save) -> None:
        context = self._context
        try:
            if isinstance(save.error, SaveError) and (not save.is_required or self.shelf.has_lost_any):
                self._note_failure(save.error)
                save.error = None
            elif save.name and not save.series:
                self.shelf.let_go()
                context.setbacks.note_success(save.name)
                if context.ranks.rank == 0:
                    context.setbacks.note_weights(
                        save.name, save.non_finite, self._last_good() if save.non_finite else []
                    )
                for observer in context.observers:
                    observer.on_commit(save.name, save.progress)
        except Exception as error:  # raised in the training thread, as the writer's own are
            save.error = error

    def _last_good(self) -> list[str]:
        with suppress(OSError):  # only for a message
            return retention.last_good(self._store, self._store.names())[:1]
        return []

    def _note_failure(self, error: OSError) -> None:
        self._context.setbacks.note_failure(error)
        for observer in self._context.observers:
            observer.on_failure(str(error))

    @contextmanager
    def checkpoint(self, chain: list[Level], place: Place, manner: Manner) -> Iterator[Save | None]:
        """Save at the innermost of `chain`. The block fetches the next item, for the checkpoint to name.

        It is given None if a save that was not required could not begin. Raises `PutOff`, with nothing saved, if
        a resume from here would not be exact, and one from a later save point may be.
        """
        began = time.perf_counter()
        if not manner.is_required and not self.writer.has_ended():
            yield None  # a rank is silent. If it has died, the program's next collective says so
            return
        self.writer.wait()
        with ExitStack() as stack:
            # Once the copies are made, little is left for the collector to look at.
            with collector_paused() if manner.in_background else nullcontext():
                if (save := self._prepare(chain, place, manner)) is not None:
                    stack.enter_context(self.writer.saving(save, manner.in_background, manner.is_awaited))
                    self.last_pause = time.perf_counter() - began
            yield save

    def _prepare(self, chain: list[Level], place: Place, manner: Manner) -> Save | None:
        setbacks = self._context.setbacks
        self._announce()
        setbacks.note_attempt()
        is_required = manner.is_required or setbacks.is_patience_over
        try:
            save = self._draft(chain)
            save.is_urgent, save.is_required = manner.is_urgent, is_required
            self._context.ranks.share_checkpoint(save, place)
        except OSError as error:  # as from flushing a log
            if is_required:
                raise
            self._note_failure(error)
            return None
        except Exception as error:
            if is_required or self._is_meant(error):
                raise
            self._survive(error)
            return None
        return save

    def _announce(self) -> None:
        for observer in self._context.observers:
            observer.before_save()

    def _is_meant(self, error: Exception) -> bool:
        return self._state.is_misused() or isinstance(error, PutOff | ResumeError | Warning)

    def _survive(self, error: Exception) -> None:
        """What no value could be blamed for is a failed save: the job goes on, and its last checkpoint stands."""
        self._note_failure(SaveError(text_of(error)))
        self._context.wake_up()

    @collector_paused()
    def _draft(self, chain: list[Level]) -> Save:
        self._check_pasts(chain)
        problem, last = chain[-1].source_problem(), chain[-1].record()
        now = self._state.take(chain)
        if problem is None and chain[-1].source_problem() is not None and not chain[-1].loop.is_exhausted:
            raise PutOff  # it has only now turned out that its source must be read again. The next item deals with that
        last = replace(chain[-1].record() if last.is_stored else last, exhausted=chain[-1].loop.is_exhausted)
        self._put_off_if_that_helps(now, chain)
        context, loops = self._context, [*map(_outer_loop, chain[:-1]), last]
        lost = list({loss.message: loss for loss in [*context.lost_earlier, *now.tell()]}.values())
        record = RankRecord(now.saved, loops, context.histories, list(context.earlier), lost=lost)
        return now.to_save(record, [level.loop.progress() for level in chain])

    def _put_off_if_that_helps(self, now: Taken, chain: list[Level]) -> None:
        if now.unfindable is not None:
            chain[-1].lose_save_points(Obstacle.SELECTION, inside=chain[now.unfindable - 1])
            raise PutOff
        if self.waiting.puts_off(chain, [concern for concern in now.concerns if concern.touches_results]):
            raise PutOff

    def _check_pasts(self, chain: list[Level]) -> None:
        if len(chain) > 1 and self.shelf.has_lost_any:
            for level in chain[:-1]:
                level.inner_obstacle = Obstacle.LOST_PAST
            chain[-1].lose_save_points(Obstacle.LOST_PAST, inside=chain[0])
            raise PutOff

    @collector_paused()
    def rehearse(self, chain: list[Level]) -> None:
        """Find out what a save would hold and lose here, and tell the user. Nothing is copied or written."""
        try:
            now = self._state.rehearse(chain)
            self._put_off_if_that_helps(now, chain)
            now.tell()
        except Exception as error:
            if self._is_meant(error):
                raise
            self._survive(error)

    def snapshot(self, name: str, take: Callable[[], Save], is_sharded: bool) -> None:
        """Rank 0 writes it alone, unless the state is sharded: then every rank must ask for it."""
        ranks, background = self._context.ranks, self._options.background
        if ranks.rank and not is_sharded:
            return
        self.writer.wait()
        self._announce()
        save = take()
        save.series = snapshot_series(name)
        if is_sharded:
            ranks.share_snapshot(save)
        with self.writer.saving(save, background, is_awaited=not background):
            pass


def _outer_loop(level: Level) -> LoopRecord:
    start = level.start
    assert start is not None
    finished = [(key, past.saved) for key, past in start.finished.items()]
    return replace(start.record, start=start.past.saved, item=start.item, finished=finished, counts=start.counts)
