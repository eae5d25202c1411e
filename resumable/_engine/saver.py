"""Makes checkpoints and snapshots of the open loops and the program."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from resumable._consent import Lost
from resumable._credentials.known import environment, hide
from resumable._engine.context import Context
from resumable._engine.levels import Level, owned_by
from resumable._engine.ranks import Place
from resumable._engine.save_points import Obstacle
from resumable._engine.waiting import Waiting
from resumable._errors import ResumeError, SaveError, notify
from resumable._looking import is_a, text_of
from resumable._plugins import adapters, ask
from resumable._protocols import Guard, Role
from resumable._state import report
from resumable._state.capture import Captured, capture
from resumable._state.graph import Scan
from resumable._state.records import Ending, LoopRecord, RankRecord
from resumable._state.references import with_references
from resumable._state.rewriting import may_be_in
from resumable._state.selections import holds_unnamed_members
from resumable._state.tracker import Tracker
from resumable._state.verdicts import Account, Concern, Lasts, LateModules, stale_traces
from resumable._storage import retention
from resumable._storage.draft import Draft
from resumable._storage.save import Save
from resumable._storage.shelf import Shelf
from resumable._storage.store import snapshot_series
from resumable._storage.volume import Disk
from resumable._storage.writer import Writer

#: The snapshot of a run that left its loop by `break`.
FINAL = "final"


_WRAPPERS = 3  # how many layers of wrappers, such as `enumerate`, are searched for inner iterators


def feeding(chain: list[Level]) -> set[int]:
    """The iterators that feed these loops, and that a replay brings to their places."""
    found = [it for level in chain for it in (level.loop.iterator, level.loop.spec.iterable) if is_a(it, Iterator)]
    found += [level.tape.iterator for level in chain if level.tape]
    for _ in range(_WRAPPERS):
        inner = (it for it in gc.get_referents(*found) if issubclass(type(it), Iterator | tuple))
        found += [it for it in inner if not is_a(it, tuple) or len(it) < 100]
    return set(map(id, found)) - {id(it) for level in chain for it in level.loop.driver.advanced_by_body()}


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
        self._options, self._store, self._program = context.options, context.store, context.program
        self.writer = Writer(self._store, self._options.keep, self._on_done, context.wake_up, context.files.make_room)
        folder = str(self._store) if isinstance(self._store.volume, Disk) else None
        self.shelf = Shelf(self.writer.holdings, folder, may_fill_memory=self._options.background)
        #: How long the last checkpoint held training up.
        self.last_pause = 0.0
        self.waiting = Waiting(self._program.ledger)
        self._late_modules = LateModules()
        self._has_reported = False
        self._if_nothing_is_lost = "nothing"

    def note_earlier_losses(self) -> None:
        """Right after a resume they look unchanged, so the first report would not list them."""
        self._if_nothing_is_lost = "what was not restored"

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
        if (save := self._prepare(chain, place, manner)) is None:
            yield None
            return
        with self.writer.saving(save, manner.in_background, manner.is_awaited):
            self.last_pause = time.perf_counter() - began
            yield save

    def _prepare(self, chain: list[Level], place: Place, manner: Manner) -> Save | None:
        setbacks = self._context.setbacks
        if not manner.is_required and not self.writer.has_ended():
            return None  # a rank is silent. If it has died, the program's next collective says so
        self.writer.wait()
        self._announce()
        setbacks.note_attempt()
        is_required = manner.is_required or setbacks.is_patience_over
        try:
            save = self._draft(chain, manner.in_background)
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
        is_misuse = bool(self._options.state) and not self._program.tracker.has_checked_given
        return is_misuse or isinstance(error, PutOff | ResumeError | Warning)

    def _survive(self, error: Exception) -> None:
        """What no value could be blamed for is a failed save: the job goes on, and its last checkpoint stands."""
        self._note_failure(SaveError(text_of(error)))
        self._context.wake_up()

    def _draft(self, chain: list[Level], background: bool) -> Save:
        program, innermost = self._program, chain[-1]
        self._check_pasts(chain)
        self._context.files.prepare()
        guards = self._guards() if background else []
        scan = program.scan_whole()
        last = replace(innermost.record(), exhausted=innermost.loop.is_exhausted)
        now = self.capture(scan, owned_by(chain))
        _check_selections(chain, scan)
        saved = RankRecord(
            now.saved,
            [*map(_outer_loop, chain[:-1]), last],
            program.histories,
            program.settings,
            objects=sorted(path for paths in program.tracker.aliases.values() for path in paths),
            lost=self._tell(scan, now, chain),
            is_itemized=program.is_itemized,
            orders=program.orders,
            started_with=program.started_with,
            devices=program.devices[: len(chain)],
            memos={key: text for it in self._context.observers for key, text in it.memos().items()},
            files=self._context.files.for_checkpoint(scan),
        )
        progress = [level.loop.progress() for level in chain]
        return Save(self._without_credentials(saved, scan), progress, alarms=program.health.alarms(scan), guards=guards)

    def _check_pasts(self, chain: list[Level]) -> None:
        if len(chain) > 1 and self.shelf.has_lost_any:
            for level in chain[:-1]:
                level.inner_obstacle = Obstacle.LOST_PAST
            chain[-1].lose_save_points(Obstacle.LOST_PAST, inside=chain[0])
            raise PutOff

    def _without_credentials(self, record: RankRecord, scan: Scan) -> Draft:
        credentials, draft = self._program.credentials, Draft(record)
        credentials.notice_new(environment())
        if not may_be_in(credentials.hiding, draft.text, (entry.array for entry in draft.entries)):
            return draft
        # The content of the user's files must come back byte for byte.
        logs = {path for node, handler in scan.objects() if handler.role is Role.LOG for path in node.aliases}
        contents = [it.state for it in record.now.nodes if it.path in logs]
        return Draft(replace(with_references(replace(record, files=None), credentials, contents), files=record.files))

    def rehearse(self, chain: list[Level]) -> None:
        """Find out what a save would hold and lose here, and tell the user. Nothing is copied or written."""
        try:
            self._rehearse(chain)
        except Exception as error:
            if self._is_meant(error):
                raise
            self._survive(error)

    def _rehearse(self, chain: list[Level]) -> None:
        chain[-1].loop.source.position()  # this call makes the source update its `owned`
        scan = self._program.scan_whole(defers=self._program.tracker.is_costly_input)
        now = self.capture(scan, owned_by(chain))
        _check_selections(chain, scan)
        self._tell(scan, now, chain)

    def _guards(self) -> list[Guard]:
        """Collects the handlers' guards. This precedes the scan, whose references would look like the program's."""
        handlers = filter(None, (ask("handler", value) for value in self._program.weights.values()))
        return [guard for handler in handlers if (guard := handler.guard()) is not None]

    def capture(self, scan: Scan, skip: set[int]) -> Captured:
        self._program.replacements.watch(scan, only_containers=True)  # the first step may have put arrays in them
        return capture(self._program.tracker, scan, skip)

    def _tell(self, scan: Scan, now: Captured, chain: list[Level]) -> list[Lost]:
        """Warns of all that would make a resume inexact, and returns it. Raises `PutOff` if waiting may mend it."""
        concerns = self._concerns(scan, now, chain)
        losses = [concern for concern in concerns if concern.touches_results]
        if self.waiting.puts_off(chain, losses):
            raise PutOff
        if not self._has_reported and any(level.loop.step for level in chain) and self._context.ranks.rank == 0:
            self._has_reported = True
            self._report(scan, now, chain, concerns)
        for concern in concerns:
            self._program.tell(concern)
        self._context.files.tell()
        distinct = {loss.cause: loss for loss in losses}.values()
        return [*self._program.ledger.lasting, *(Lost(hide(it.message), hide(it.path)) for it in distinct)]

    def _concerns(self, scan: Scan, now: Captured, chain: list[Level]) -> list[Concern]:
        tracker = self._program.tracker
        fed = [feeding(chain[: depth + 1]) for depth in range(len(chain))]
        starts = [(past, fed[it.loop.depth]) for it in chain[:-1] if it.start for past in it.start.captures()]
        account = Account(scan, tracker, now, fed[-1], starts)
        found = [*account.concerns(), *self._late_modules.concerns(scan, tracker), *stale_traces(scan, tracker)]
        for adapter in adapters() if chain[-1].trains else ():
            reasons = adapter.training_concerns(scan.reach.names)
            found += [Concern(it, it, None, "will-differ", lasts=Lasts.A_PASS) for it in reasons]
        return found

    def _report(self, scan: Scan, now: Captured, chain: list[Level], concerns: list[Concern]) -> None:
        size, names = report.contents(scan, now)
        notify(f"a save to {self._store} will hold about {report.size_text(size)}: {names}")
        loops = ", ".join(level.loop.spec.label for level in chain)
        lost = list(dict.fromkeys(concern.cause.partition(": ")[0] for concern in concerns))
        if self._program.ledger.lasting:
            lost.append("what was warned of above")
        ignored = report.ignored(scan)
        notify(f"save points in: {loops}; {ignored}lost: {report.listed(lost) or self._if_nothing_is_lost}")

    def snapshot(
        self, name: str, scan: Scan, chain: list[Level], ending: Ending | None = None, tracker: Tracker | None = None
    ) -> None:
        """Rank 0 writes it alone, unless the state is sharded: then every rank must ask for it."""
        ranks = self._context.ranks
        is_sharded = ranks.size > 1 and any(handler.is_sharded() for _, handler in scan.objects())
        if ranks.rank and not is_sharded:
            return
        self.writer.wait()
        self._announce()
        logs = {id(node.value) for node, handler in scan.objects() if handler.role is Role.LOG and not ending}
        saved = (capture(tracker, scan, logs) if tracker else self.capture(scan, logs)).saved
        draft = self._without_credentials(RankRecord(saved, ending=ending), scan)
        save = Save(draft, [it.loop.progress() for it in chain], snapshot_series(name))
        save.alarms = self._program.health.alarms(scan)
        if is_sharded:
            ranks.share_snapshot(save)
        self._write(save, self._options.background)

    def _write(self, save: Save, background: bool) -> None:
        with self.writer.saving(save, background, is_awaited=not background):
            pass


def _check_selections(chain: list[Level], scan: Scan) -> None:
    """Only a full scan shows whether a replay could find the items of an inner loop again."""
    for level in chain[1:]:
        if holds_unnamed_members(level.loop.spec.iterable, scan):
            chain[-1].lose_save_points(Obstacle.SELECTION, inside=level.parent)
            raise PutOff


def _outer_loop(level: Level) -> LoopRecord:
    start = level.start
    assert start is not None
    finished = [(key, captured.saved) for key, captured in start.finished.items()]
    return replace(start.record, start=start.captured.saved, item=start.item, finished=finished, counts=start.counts)
