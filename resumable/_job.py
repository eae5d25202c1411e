"""One execution of a `with Run(...)` block. It plugs the layers into the engine, and deals with the process."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType

from resumable._consent import CONSENT_VARIABLE, Ledger, keeping
from resumable._engine.engine import Engine
from resumable._engine.saving.saver import FINAL
from resumable._engine.shared.chronicle import Chronicle
from resumable._engine.shared.context import Context, Phase
from resumable._engine.shared.levels import Level
from resumable._engine.shared.observers import NoLoopYet, Observer, StatusFile
from resumable._engine.shared.ranks import Ranks, Solo
from resumable._engine.shared.setbacks import Setbacks
from resumable._engine.signals import SignalHandler
from resumable._errors import Abandoned, ResumeError, Stopped, notify, stopped
from resumable._loops.open_loops import local
from resumable._options import DRILL_VARIABLE, EXIT_FILE_VARIABLE, Options, backend, switched_on
from resumable._plugins import adapters, ask, hearing_writers
from resumable._program import warm_start
from resumable._program.state import ProgramState
from resumable._progress import describe
from resumable._protocols import Adapter
from resumable._records import Ending
from resumable._services import Services
from resumable._state.base.scopes import Reach
from resumable._state.builtin.layouts import require_known_layouts
from resumable._state.changes.tracker import Tracker
from resumable._state.scan.graph import Scan
from resumable._storage.directory.identity import establish_id, read_id
from resumable._storage.directory.store import Store
from resumable._system.entry_points import load_plugin
from resumable._system.retry import PAUSES, retrying

#: Seconds for which NFS may go on saying that a new file is not there.
_SHARING_DELAY = 65.0


def _reach(options: Options, at_the_end: ExitStack) -> Callable[[], Reach]:
    if not options.discover:
        return Reach
    from resumable._discovery.frames import Stack

    stack = Stack()
    at_the_end.callback(stack.forget)
    return stack.reach


def _note_exit_code(path: Path, code: int) -> None:
    """Writes the exit code to a file for a batch script to read, since torchrun does not pass the code on."""
    try:
        path.write_text(str(code))
    except OSError as error:
        notify(f"could not write {EXIT_FILE_VARIABLE}={path}: {error}")


def _has_shards(scan: Scan) -> bool:
    in_objects = any(handler.is_sharded() for _, handler in scan.objects())
    return in_objects or any(node.array is not None and "shard" in node.array.meta for node in scan.nodes)


class Job:
    def __init__(self, options: Options) -> None:
        self._probe = None
        if os.environ.get(DRILL_VARIABLE):
            from resumable._probe.agent import Probe

            self._probe = Probe(options.directory)
        store = Store(self._probe.directory if self._probe else options.directory)
        observers: list[Observer] = []
        self.location = str(store)
        ledger = Ledger(switched_on(CONSENT_VARIABLE) or options.allow_inexact)
        self._context = Context(options, store, ledger, observers, Setbacks(str(store)))
        chronicle = self._chronicle = Chronicle(self._context)
        observers.append(self._probe or StatusFile(store, chronicle.text))
        self._stack = ExitStack()
        self._context.state = self._state = ProgramState(self._context, _reach(options, self._stack))
        team = ask(Adapter.team)
        self._rank = team.rank if team else 0
        bar = backend(options.bar)
        self.engine = Engine(self._context, load_plugin("bars", "none") if self._rank else bar, self._join_ranks)
        self.engine.loops.listener = chronicle.note
        self._services = Services(self._context, self._rank == 0)
        self._no_loop_yet = NoLoopYet()
        observers += [self._services, chronicle, self._no_loop_yet, self._state.files]
        #: Only rank 0 sets the run's id here. The other ranks read it from the directory when `Run.id` is used.
        self.id: str | None = None
        self._active: set[object] = set()
        self._signals = SignalHandler(self._context, self.engine)
        observers.append(self._signals)

    @property
    def resumed(self) -> bool:
        return self._context.is_resumed

    def is_replaying(self, asker: FrameType) -> bool:
        self._context.guards.note_read(asker)
        return self._context.is_replaying

    @contextmanager
    def running(self, around: AbstractContextManager[object]) -> Iterator[None]:
        """`around` is held for as long as the run is."""
        with keeping(self._context.ledger), self._state.program.credentials.in_effect(), self._stack:
            if self._probe:
                self._stack.enter_context(self._probe.running())
            if self._rank == 0:
                retrying(lambda: self._stack.enter_context(self._context.store.volume.writing()), PAUSES[:2])
                self.engine.directory.prepare()
                warm_start.keep_a_copy(self._context)
            self.engine.directory.glance()
            if self._rank == 0:
                self.id = establish_id(self._context.store)
                self._state.earlier_runs.warn_if_stamped()
            self._stack.enter_context(self._services.running())
            self._stack.enter_context(around)
            if (later := local.begun_later) is None:
                self._begin()
            else:
                later.append(self._begin)
            try:
                yield
            except BaseException as error:
                self._leave(error)
                raise
            self._leave(None)

    def _begin(self) -> None:
        if self._rank == 0 and not self._context.is_resumed:
            self._stack.enter_context(self._no_loop_yet.waiting())
        self._stack.enter_context(hearing_writers())
        self._activate_adapters()
        require_known_layouts()  # after the adapters, which keep a compiler out of this library
        self._stack.enter_context(self._signals.running())
        if self._context.options.discover:
            self._stack.enter_context(self._state.program.surroundings.watching())
        self._stack.enter_context(self._state.files.running())
        self._stack.enter_context(self.engine.supervising())

    def _activate_adapters(self) -> None:
        for adapter in adapters():
            if adapter not in self._active:
                self._active.add(adapter)
                self._stack.enter_context(adapter.running())

    def _join_ranks(self) -> Ranks:
        """Connects to the other ranks. This waits for the first loop, since set-up code may be what starts them."""
        self._activate_adapters()
        if (team := ask(Adapter.team)) is None:
            return Solo()
        from resumable._ranks.several import Several

        ranks = Several(team)
        self._require_one_directory(ranks)
        return ranks

    def _require_one_directory(self, ranks: Ranks) -> None:
        """Else each would write its shards where no resume finds them. A path may differ from machine to machine."""
        store, deadline = self._context.store, time.monotonic() + _SHARING_DELAY
        first_path, first_id = ranks.gather([str(store), read_id(store)])[0] or ("", None)
        while first_id and read_id(store) is None and str(store) == first_path and time.monotonic() < deadline:
            time.sleep(0.1)
        strays = ranks.gather(str(store) if first_id and read_id(store) != first_id else None)
        for rank, path in enumerate(strays):
            if path is not None:
                raise ResumeError(
                    f"rank 0 saves to {first_path}, and rank {rank} to {path}, which is another directory. Give all "
                    "ranks one that they share; with `resumable run`, by --dir.",
                    page="ranks",
                )

    def request_save(self) -> None:
        if not self._context.is_replaying:
            self.engine.stepper.schedule.request_save()

    def snapshot(self, name: str) -> None:
        program = self._state.program
        # Replayed code has already taken this snapshot in the earlier launch, and a retrace saves nothing.
        if self._context.is_replaying or self._context.is_retracing():
            return
        tracker, scan = program.baseline() if self._context.phase is Phase.SET_UP else (None, program.scan(full=True))
        self._snapshot(name, scan, self._context.saving_levels(), tracker=tracker)

    def _snapshot(
        self, name: str, scan: Scan, chain: list[Level], ending: Ending | None = None, tracker: Tracker | None = None
    ) -> None:
        is_sharded = self._context.ranks.size > 1 and _has_shards(scan)
        take = partial(self._state.taker.for_snapshot, scan, chain, ending, tracker, self._chronicle.memos())
        self.engine.saver.snapshot(name, take, is_sharded)

    def _explain(self, error: BaseException | None) -> None:
        if isinstance(error, Stopped) and self._signals.interrupted_in is not None:
            self._stop_on_the_spot(self._signals.interrupted_in)
        elif isinstance(error, Exception) and self.engine.replay and not isinstance(error, ResumeError):
            error.add_note(
                "This happened on the way back to the checkpoint, in code that had run before. If it must not "
                "run twice, put it under `if not run.replaying:`."
            )

    def _leave(self, error: BaseException | None) -> None:
        engine, was_replaying = self.engine, self._context.is_replaying
        if os.getpid() != engine.loops.process:  # a forked child is no part of the run
            return
        self._context.phase = Phase.CLOSED
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code and not self._probe)
        if is_clean and engine.stepper.exit_code is not None:  # the program has caught `Stopped`
            is_clean, error = False, Stopped(engine.stepper.exit_code)
        outcome = "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "failed"
        if not is_clean and (self._signals.interrupted_in is not None or not isinstance(error, Stopped)):
            self._context.ranks.hurry()
        try:
            for current in reversed(list(engine.loops.passes)):
                engine.closed(current)
            if is_clean:
                self._finish(was_replaying)
                outcome = "finished"
            self._wait_for_the_last_save()
            self._explain(error)
        except Exception as late:
            outcome = "failed"
            self._context.ranks.hurry()
            if error is None or isinstance(error, SystemExit):
                raise
            error.add_note(f"Also, while leaving the run: {late}")
        finally:
            self._release(outcome)
        if is_clean and self._signals.unanswered is not None:
            raise stopped(self._signals.unanswered)

    def _wait_for_the_last_save(self) -> None:
        try:
            self.engine.saver.writer.wait()
        except Abandoned:
            # After a signal that stops the run at once, a lost save is expected.
            if self._signals.interrupted_in is None:
                raise
        self._context.setbacks.tell()

    def _finish(self, was_replaying: bool) -> None:
        engine, store = self.engine, self._context.store
        engine.raise_deferred()
        if engine.replay is not None:
            raise engine.replay.astray("the run ended")
        if was_replaying:
            raise ResumeError(
                f"{store} holds a checkpoint, but the run ended without reaching a loop to resume, so "
                "nothing was restored. To use saved weights without training, call resumable.load().",
                page="way-back",
            )
        if self._context.top is None or self._state.last_scan is None:
            notify("nothing was saved: no `for` statement drove a resumable.loop() in this run", page="no-save-points")
            return
        self._keep_the_end()

    def _keep_the_end(self) -> bool:
        """Takes the `final` snapshot if the top-level loop was left before it ran out. Returns whether it did."""
        engine, program = self.engine, self._state.program
        engine.saver.writer.wait()
        if self._context.top is None or self._state.last_scan is None or self._context.top.loop.is_exhausted:
            return False
        # A `stop_at` has saved where it left, so no checkpoint lies before that end.
        after = "" if self._context.top.loop.is_leaving else "".join(self._context.store.names()[-1:])
        ending = Ending(after, program.settings, self._context.steps())
        self._snapshot(FINAL, self._state.last_scan, [self._context.top], ending)
        return True

    def _stop_on_the_spot(self, phase: Phase) -> None:
        store = self._context.store
        has_final = phase is Phase.AFTER and self._keep_the_end()
        self._wait_for_the_last_save()
        if self._rank:
            return
        if has_final or phase is Phase.TRAINING:
            newest = [describe(store.manifest(name).progress) for name in store.names()[-1:]]
            what = (
                f"stopped after the training loop, whose end is in the snapshot {FINAL!r}" if has_final else "stopped"
            )
            notify(f"{what}. A rerun does everything again from {newest[0] if newest else 'the start'}.")
        elif self._context.top is None and not store.names():
            notify(
                "stopped before any `for` over a resumable.loop() had begun, so nothing was saved. A rerun starts from "
                "the beginning.",
                page="no-save-points",
            )
        else:
            notify("stopped outside the training loop, with nothing new to save. Run the same command to go on.")

    def _release(self, outcome: str) -> None:
        engine = self.engine
        if self._state.last_scan is not None:
            self._state.earlier_runs.remember(self._state.last_scan, is_finished=outcome == "finished")
        self._state.last_scan = None
        if engine.stepper.exit_code is not None and (path := os.environ.get(EXIT_FILE_VARIABLE)):
            _note_exit_code(Path(path), engine.stepper.exit_code)
        self._context.ranks.leave_run()
        for observer in self._context.observers:
            observer.on_end(
                outcome, engine.stepper.stopped_at or ([self._context.top.loop.progress()] if self._context.top else [])
            )
