"""Runs the journal through the phases of a run, and gives each checkpoint its mark."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from resumable._consent import warn_of_loss
from resumable._engine.shared.observers import Observer
from resumable._engine.shared.ranks import Ranks
from resumable._errors import ResumeError, Unstorable, caution, notify
from resumable._files.hearing.hearing import unheard
from resumable._files.hearing.unseen import RECIPE
from resumable._files.journal import logs
from resumable._files.journal.entries import look
from resumable._files.journal.journal import discard
from resumable._loops.passes import Pass
from resumable._program.files import early_reads, outline, own_logs
from resumable._program.files.desk import Desk
from resumable._program.files.maps import MappedFiles
from resumable._program.files.rescue import rescue
from resumable._program.files.stale import StaleOutputs
from resumable._program.files.way_back import WayBack
from resumable._program.program import Program
from resumable._progress import Progress
from resumable._records import CarriedFile, SavedFiles
from resumable._state.builtin import files
from resumable._state.codec.tree import Encoder
from resumable._state.scan.graph import Scan
from resumable._storage.directory.store import Store
from resumable._storage.reading.checkpoint import Checkpoint
from resumable._system.process import started_at

#: A file's time lags the clock by up to a tick of the kernel's. In nanoseconds.
_TICK = 12_000_000
#: By process, when its last run ended. Set-up code is what has run since.
_last_ends: dict[tuple[int, str | None], int] = {}


def _launch_began(location: str | None = None) -> int:
    """With a `location`, only an earlier run in that directory counts. So an earlier phase is part of set-up."""
    return _last_ends.get((os.getpid(), location)) or int(started_at() * 1e9) - 2 * _TICK


class Files(Observer):
    def __init__(self, store: Store, program: Program, keep: int, wake_up: Callable[[], None]) -> None:
        self._store, self._program, self._keep, self._wake_up = store, program, keep, wake_up
        self._stack = ExitStack()
        self._desk: Desk | None = None
        self._way_back: WayBack | None = None
        self._maps: MappedFiles | None = None
        self._guarding = self._stack.enter_context(ExitStack())
        self._has_gone_back = self._is_accepted = False
        #: The checkpoint that the run resumes from, once it has been read.
        self.checkpoint: Checkpoint | None = None
        self._sizes: outline.Outline = {}
        #: For the newest checkpoints, oldest first: the mark, and when the oldest past began.
        self._needs: list[tuple[int, int]] = []
        self._in_flight = (0, 0)
        self._loops_ended = 0
        self._told_failure: OSError | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        process = os.getpid()
        with self._stack:
            try:
                yield
            except ResumeError:
                if os.getpid() == process:
                    self._leave()
                    self._rescue()
                raise
            finally:
                if os.getpid() == process:
                    self._leave()

    def _leave(self) -> None:
        if self._way_back is not None and not self._is_accepted:
            way_back, self._way_back = self._way_back, None
            way_back.give_up()
        elif self._desk is not None:
            try:
                self._desk.recorder.flush()  # what is written later is not heard
            except OSError as error:
                notify(f"could not write out one of the program's files: {error}")

    def _rescue(self) -> None:
        if self._desk is not None and self.checkpoint is not None:
            rescue(self._desk, self.checkpoint)

    def _note_end(self) -> None:
        time.sleep(_TICK / 1e9 if self._desk is not None and self._desk.journal.exists else 0)
        for location in (None, str(self._store)):
            _last_ends[os.getpid(), location] = time.time_ns() - _TICK

    # The loops begin

    def begin(self, scan: Scan, top: Pass, ranks: Ranks) -> None:
        """A top-level loop is beginning. In a new run, this undoes what a launch without a checkpoint has left."""
        self._sizes = outline.sizes(scan, top.source.length())
        is_first = self._desk is None
        if self._desk is None:
            own_logs.flush()  # their threads must not be heard writing what set-up code has logged
            self._desk = Desk(self._store, ranks.rank, scan, self._wake_up)
            self._stack.callback(self._note_end)
            self._stack.enter_context(self._desk.recorder.running())
            self._stack.enter_context(self._desk.recorder.threads.owning())
            self._stack.enter_context(files.finding_logs(self._look_for_logs))
            self._desk.recorder.logs.launch_began = _launch_began()
            self._desk.recorder.logs.script_began = _launch_began(str(self._store))
        desk, recorder = self._desk, self._desk.recorder
        with unheard():
            desk.tap_open_files(scan)
            desk.flush(scan)
        recorder.end_set_up()
        self._maps = self._maps or MappedFiles(desk, self._program)
        self._maps.find(scan)
        if not is_first:
            self._maps.watch()
            self._maps.settle()
            desk.look_around()
            return
        now = self._sizes | outline.values(self._program.settings)
        self._way_back = WayBack(desk, ranks, self.checkpoint, now, self._program.ignore, self._stack, self._maps)
        if self.checkpoint is None:
            self._way_back.start_again()
            self.on_accepted()
            early_reads.refuse_if_read(self._way_back.undone_files(), desk.shown)

    def begin_again(self, scan: Scan) -> None:
        """Another top-level loop is beginning. The code before it is replayed, as that above an inner loop is."""
        assert self._desk is not None and self._maps is not None
        desk, self._loops_ended = self._desk, 0
        self.end_stretch()
        with unheard():
            desk.tap_open_files(scan)
            desk.flush(scan)
        self._maps.find(scan)
        if self._is_accepted:
            desk.recorder.before_use = None
            self._maps.watch()
            self._maps.settle()
            desk.look_around()

    def resume(self) -> None:
        """The program fits the checkpoint, so the files go back to it."""
        if self._has_gone_back:
            return
        self._has_gone_back = True
        assert self._way_back is not None and self._maps is not None and self.checkpoint is not None
        self._way_back.go_to_checkpoint()
        self._needs = self._way_back.needs
        self._guarding.enter_context(self._maps.guarding(self.checkpoint))

    def vouches_for(self, path: str) -> bool:
        """Whether the array at this path lies in a file whose data has been checked here."""
        return self._maps is not None and path in self._maps.vouched_for

    def rewind(self, depth: int, key: str = "") -> None:
        assert self._way_back is not None
        self._way_back.go_to_past(depth, key)

    @contextmanager
    def arriving(self, scan: Scan) -> Iterator[None]:
        """Undoes what the replay has done. The block restores the objects, among them the logs'."""
        assert self._way_back is not None and self._desk is not None
        self._desk.recorder.threads.wait_for_the_replays()
        self._desk.flush(scan)
        self._way_back.arrive()
        with files.putting_back_by(self._way_back.put_back):
            yield
        self._way_back.bring_back_what_loads_removed()

    def on_accepted(self) -> None:
        if self._way_back is not None and self._desk is not None and not self._is_accepted:
            self._is_accepted = True
            self._way_back.accept()
            self._guarding.close()
            assert self._maps is not None
            self._maps.settle()
            self._desk.look_around()
            self.checkpoint = None  # which keeps its files mapped

    def _look_for_logs(self) -> None:
        if self._desk is not None and self._desk.recorder.process == os.getpid():
            self._desk.own_logs.follow()

    # While they run

    def begin_past(self, depth: int, key: str = "") -> None:
        """A replay keeps those of its checkpoint."""
        if self._desk is not None and self._is_accepted:
            with self._desk.recorder.lock, unheard():
                self._desk.recorder.pasts.begin(depth, key)

    def end_stretch(self) -> None:
        if self._desk is not None:
            self._desk.recorder.pasts.open = None

    def end_pasts(self, depth: int) -> None:
        if self._desk is not None and self._is_accepted and self._desk.recorder.pasts.live:
            with self._desk.recorder.lock, unheard():
                self._desk.recorder.pasts.end(depth)

    def on_tick(self, loops: Sequence[Pass], now: float) -> float:
        if self._desk is not None and self._desk.recorder.is_unsettled:
            self._desk.recorder.settle()
            self._tell_of_failure(self._desk)
        if self._desk is not None and self._desk.recorder.maps.is_search_due:
            self._desk.recorder.search_for_writers()
        return math.inf

    def on_loops_left(self) -> None:
        if self._desk is not None:
            self._loops_ended = time.time_ns()
            self._desk.recorder.leave_the_loops()
        if self._desk is not None and self._way_back is not None and self._desk.journal.head.has_ever_finished:
            stale = StaleOutputs(self._desk, self._way_back.own_results) if self._is_accepted else None
            self._desk.recorder.before_use = stale.before_use if stale else None

    def _tell_of_failure(self, desk: Desk) -> None:
        if (failure := desk.recorder.failure) is not None and self._told_failure is None:
            self._told_failure = failure
            message = (
                f"could not write to {desk.journals}: {failure}. Training goes on, but until the next checkpoint a "
                "resume cannot undo what the loops do to files, and will be refused."
            )
            caution(message, "files", RuntimeWarning)

    def tell(self) -> None:
        """Warns of the changes that a resume could not undo."""
        if (desk := self._desk) is None or not self._is_accepted:
            return
        recorder = desk.recorder
        recorder.settle(is_thorough=True)
        self._tell_of_failure(desk)
        assert self._maps is not None
        self._maps.tell()
        for path in sorted(recorder.unseen.changed)[:3]:
            what = "is written by code in C or by another process, which a resume cannot undo"
            self._warn(desk, path, what, f"{RECIPE}. ")
        for path, found in list(recorder.images.lacking.items())[:3]:
            if not look(path).matches(found):
                self._warn(desk, path, "is written over or removed, and there is no room to keep what it held")
        if not recorder.logs.has_all_origins:
            warn_of_loss(
                f"the loops change over {logs.MOST_FROM_SET_UP} files that set-up code has written, and a checkpoint "
                "holds no more. Have set-up code write only those that are missing.",
                page="files",
            )

    def _warn(self, desk: Desk, path: str, what: str, recipe: str = "") -> None:
        self._program.ledger.warn_once(
            f"{desk.shown(path)} {what}. If that happens between a checkpoint and a kill, the resume will be refused. "
            f"{recipe}If it may stay as the kill leaves it, pass ignore={[desk.as_ignored(path)]!r}.",
            page="files",
        )

    # Checkpoints

    def prepare(self) -> None:
        """Before a save looks at the program."""
        if self._desk is not None:
            self._desk.recorder.threads.wait()
            self._desk.recorder.flush()

    def for_checkpoint(self, scan: Scan) -> SavedFiles | None:
        if (desk := self._desk) is None:
            return None
        recorder = desk.recorder
        desk.note_names(scan)
        desk.flush(scan)
        with recorder.lock, unheard():
            desk.own_logs.follow()
            assert self._maps is not None
            self._maps.follow(scan)
            mark, has_journal = recorder.mark(), desk.journal.exists
            recorder.threads.note_checkpoint()
            desk.look_around()
            carried = list(self._carried(desk, scan))
            held = sorted(desk.held().keys() - {it.path for it in carried})
            recorder.link_outputs()
            pasts = recorder.pasts.for_checkpoint()
        self._in_flight = mark, min([mark, *(it.began for it in recorder.pasts.live)])
        needs = [*self._needs, self._in_flight][-self._keep :]
        return SavedFiles(*desk.site, needs, has_journal, pasts, carried, self._sizes, held)

    def _carried(self, desk: Desk, scan: Scan) -> Iterator[CarriedFile]:
        known, unseen = desk.recorder.logs, desk.recorder.unseen
        for path in dict.fromkeys([*known.carried(), *sorted(unseen.from_set_up & unseen.changed)]):
            try:
                content = files.read_content(Path(path)) if look(path).kind == "file" else None
            except Unstorable as error:
                if path not in desk.in_reach(scan):  # or its variable has been warned of
                    warn_of_loss(f"{error.reason}, and set-up code writes it anew. {error.remedy}.", page="files")
                continue
            tree = None if content is None else Encoder().encode(content)
            yield CarriedFile(path, tree, known.origins.get(path), path in known.shared, path in unseen.from_set_up)

    def make_room(self, needed: int) -> bool:
        """A checkpoint of this size does not fit, and matters more than a way back to the last. Any thread may ask."""
        if self._desk is None or not self._desk.is_on_disk:
            return False
        with self._desk.recorder.lock, unheard():
            if self._way_back is not None and not self._way_back.displaced.set_aside():
                return False
            return self._desk.recorder.give_up_space(needed)

    def on_commit(self, name: str, progress: list[Progress]) -> None:
        if (desk := self._desk) is None:
            return
        self._needs = [*self._needs, self._in_flight][-self._keep :]
        (mark, oldest_past), recorder = self._needs[0], desk.recorder
        try:
            with unheard():
                with recorder.lock:
                    if self._way_back is not None and not self._way_back.displaced.set_aside():
                        return
                    segments = desk.journal.outdated(mark)
                    for image in recorder.pasts.outdated(oldest_past):
                        desk.journal.drop(image)
                    recorder.maps.drop_other_images()
                for segment in segments:
                    discard(segment)
        except OSError as error:
            notify(f"could not delete the older part of {desk.journals}, and will try again: {error}")

    def _end_own_logs(self, desk: Desk, is_finished: bool) -> None:
        try:
            own_logs.flush()
        except Exception as error:  # each library has its own, and the job's outcome must stand
            notify(f"could not write out one of the program's logs: {error}")
        desk.own_logs.end(is_finished)

    def on_end(self, outcome: str, progress: list[Progress]) -> None:
        if self._desk is not None and self._is_accepted:
            self._end_own_logs(self._desk, is_finished=outcome == "finished")
        if self._desk is None or outcome != "finished" or not self._desk.journal.exists:
            return
        journal = self._desk.journal
        journal.head.results, journal.head.has_ever_finished = self._loops_ended, True
        try:
            with self._desk.recorder.lock, unheard():
                journal.write_head()
                journal.drop_large_images(self._needs[-1][0] if self._needs else 0)
        except OSError as error:
            notify(f"could not note the end of the run in {journal.folder}: {error}")
