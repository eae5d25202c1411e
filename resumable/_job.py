"""A run's dealings with its directory and its process, from entering to leaving."""

from __future__ import annotations

import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from resumable._entry_points import load_plugin
from resumable._errors import Damaged, ResumeError, Stopped, notify
from resumable._logs import watching_appends
from resumable._loops import passes
from resumable._loops.agreement import Agreement, Exchange
from resumable._loops.nest import local, running
from resumable._loops.passes import Pass
from resumable._loops.replay import Replay
from resumable._loops.session import Session
from resumable._options import Options, backend
from resumable._plugins import adapters, ask
from resumable._probe import Probe
from resumable._signals import catching
from resumable._state.graph import Scan
from resumable._state.records import Ending
from resumable._state.settings import compare_settings, retrace
from resumable._state.undo import Undo
from resumable._storage import status
from resumable._storage.checkpoint import Checkpoint
from resumable._storage.load import load
from resumable._storage.store import Store, snapshot_series

FINAL = "final"
#: For each directory, how to undo what its last run in this process did. See `Undo`.
_undos: dict[str, Undo] = {}


class Job:
    """One execution of a `with Run(...)` block."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._probe = Probe.from_environment(options.directory)
        self._store = Store(self._probe.directory if self._probe else options.directory)
        self._team = ask("team")
        self._rank = self._team.rank if self._team else 0
        bar = backend(options.bar)
        self.session = Session(options, self._store, load_plugin("bars", "none") if self._rank else bar, self)
        self._status = status.Status(self._store)
        self._next_status = 0.0
        self._stack = ExitStack()
        self._active: set[object] = set()
        self._damaged: dict[str, str] = {}
        self._undo: Undo | None = None
        self._is_leaving = self._is_settled = False
        self._interrupted_at: float | None = None
        self.resumed = False

    @property
    def replaying(self) -> bool:
        return self.resumed and not self._is_settled

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._stack:
            if self._probe:
                self._stack.enter_context(self._probe.running())
            if self._rank == 0:
                self._stack.enter_context(self._store.volume.writing())
            self.resumed = bool(self._store.names()) or self._options.start_from is not None
            self._activate_adapters()
            self._stack.enter_context(catching(self._options.signals, self._on_signal))
            if self._options.discover:
                self._stack.enter_context(watching_appends(self._on_append))
            self._stack.callback(setattr, local, "nest", local.nest)
            local.nest = self.session
            running.append(self.session)
            self._stack.callback(running.remove, self.session)
            try:
                yield
            except BaseException as error:
                self._leave(error)
                raise
            self._leave(None)

    def _activate_adapters(self) -> None:
        for adapter in adapters():
            if adapter not in self._active:
                self._active.add(adapter)
                self._stack.enter_context(adapter.running())

    def _on_signal(self, number: signal.Signals) -> None:
        session, now = self.session, passes.clock()
        # A launcher passes on a Ctrl-C that its ranks have also had from the terminal.
        patience = 1.0 if self._team else 0.0
        if number == signal.SIGINT and self._interrupted_at is not None and now - self._interrupted_at >= patience:
            session.saver.writer.cancel()
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            self._interrupted_at = now
        if self._is_leaving:
            return
        if not session.can_save:  # before, after or on the way back into the loops there is nothing to lose
            raise Stopped(128 + number)
        session.timer.stop = session.timer.stop or [128 + number, number.name]
        session.wake_up()

    def find_replay(self) -> Replay | None:
        self._activate_adapters()
        saver = self.session.saver
        self._team = ask("team")
        if self._team is not None:
            self._team.connect()
            saver.exchange, saver.rank = Exchange(self._team), self._team.rank
        checkpoint = self._agreed_checkpoint()
        if saver.exchange is not None:
            saver.agreement = self.session.timer.agreement = Agreement(saver.exchange)
        ending = self._last_ending() if checkpoint is not None else None
        ending = ending if checkpoint is not None and ending is not None and ending.after == checkpoint.name else None
        if checkpoint is None and self._options.start_from is not None:
            checkpoint = load(self._options.start_from)
            if not checkpoint.ranks[0].loops:
                raise ResumeError(
                    f"start_from={self._options.start_from!r} is a snapshot, which holds no position. "
                    "Use resumable.load(path).restore(model=model) before the loops."
                )
        self.resumed = checkpoint is not None
        if checkpoint is None:
            self.position_is_settled()
            return None
        for problem in self._damaged.values():  # no `InexactWarning`: an older checkpoint is as exact
            warnings.warn(f"{problem}; resuming from {checkpoint.name} instead", stacklevel=2)
        return Replay(checkpoint, self._options, self.session.scene, saver, ending)

    def _agreed_checkpoint(self) -> Checkpoint | None:
        checkpoint, self._damaged = self._store.newest()
        exchange, name = self.session.saver.exchange, checkpoint.name if checkpoint else "none"
        seen = exchange.gather("resume", name) if exchange else [name]
        if set(seen) != {name}:
            raise ResumeError(f"the ranks see different checkpoints in {self._store} ({seen}); they must share it")
        return checkpoint

    def _last_ending(self) -> Ending | None:
        """What the `final` snapshot of an earlier run says of its end."""
        for name in self._store.names(snapshot_series(FINAL))[-1:]:
            try:
                return self._store.manifest(name).ranks[0].record.ending
            except Damaged as error:
                notify(f"{self._store}/{name}: {error}")
        return None

    def training_begins(self, scan: Scan, replay: Replay | None) -> None:
        scene, earlier = self.session.scene, _undos.pop(str(self._store), None)
        if replay is not None and earlier is not None:
            earlier.apply(scene.tracker, scan, scene.settings)
        self._undo = Undo(scene.tracker, scan)
        if not self.resumed and not self._store.names():
            # A job that ended before its first checkpoint has left only `final`, which this one would replace.
            if (ending := self._last_ending()) is not None:
                changes = compare_settings(ending.settings, scene.settings, set())
                scene.retrace = retrace(self._options.directory, changes, ending.steps)
            self.session.saver.mark_log_origins(scan)

    def position_is_settled(self) -> None:
        self._is_settled = True
        if self._rank == 0:
            self.session.saver.writer.wait()  # a snapshot that is being written looks like a leftover
            for name in self._damaged:
                notify(f"moved the damaged {name} to {self._store.set_aside(name, 'damaged')}")
            self._store.clear_leftovers()
        if self._probe:
            self._probe.settled(self.session.chain(), self._rank)

    @property
    def is_probed(self) -> bool:
        return self._probe is not None

    def visit(self, chain: list[Pass]) -> bool | None:
        return self._probe.visit(chain) if self._probe else None

    def training_ends(self) -> None:
        if self._probe:
            self._probe.loop_ends()

    def training_is_left(self) -> None:
        if self._probe:
            self._probe.loop_is_left()

    def tick(self, now: float) -> float:
        if self._probe:
            return now
        if now >= self._next_status:
            self._next_status = now + status.INTERVAL
            if self._rank == 0 and self._is_settled:
                self._status.post("running", [current.progress() for current in self.session.open])
        return self._next_status

    def snapshot(self, name: str) -> None:
        session = self.session
        # Replayed code took it the first time, with the weights it had then.
        if self.replaying or session.scene.is_retracing(session.open):
            return
        tracker, scan = session.scene.baseline() if session.top is None else (None, session.scene.scan(full=True))
        session.saver.snapshot(name, scan, session.chain(), tracker=tracker)

    def _on_append(self, path: Path) -> None:
        session = self.session
        is_training = session.top is not None and not session.top.is_closed and os.getpid() == session.process
        if is_training and path.resolve() not in session.scene.logs and not path.is_char_device():
            session.scene.warn_once(
                f"the loops append to {path}, so a resume will write the rows since the last save a second time. "
                f"Pass state={{'log': resumable.LogFile({str(path)!r})}}."
            )

    def _leave(self, error: BaseException | None) -> None:
        self._is_leaving, session = True, self.session
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code and not self.is_probed)
        outcome = "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "failed"
        try:
            for current in reversed(list(session.open)):
                session.close(current)
            if is_clean:
                self._finish()
                outcome = "finished"
            session.saver.writer.wait()
            if isinstance(error, Stopped) and not session.last_progress and self._rank == 0:
                notify("stopped outside the training loop, with nothing new to save. Run the same command to go on.")
        except Exception as late:
            outcome = "failed"
            if error is None or isinstance(error, SystemExit):
                raise
            error.add_note(f"Also, while leaving the run: {late}")
        finally:
            self._release(outcome)

    def _finish(self) -> None:
        session, top = self.session, self.session.top
        session.raise_deferred()
        if session.replay is not None:
            raise session.replay.astray("the run ended")
        if self.replaying:
            raise ResumeError(
                f"{self._store} holds a checkpoint, but the run ended without reaching a loop to resume, so "
                "nothing was restored. To use saved weights without training, call resumable.load()."
            )
        if top is None or session.last_scan is None:
            notify("nothing was saved: no `for` statement drove a resumable.loop() in this run")
            return
        session.saver.writer.wait()
        if not top.is_exhausted:
            after = "" if top.is_leaving else "".join(self._store.names()[-1:])
            ending = Ending(after, session.scene.settings, session.scene.steps())
            session.saver.snapshot(FINAL, session.last_scan, [top], ending)
        if self._probe:
            self._probe.finish()

    def _release(self, outcome: str) -> None:
        session = self.session
        if self._undo is not None and session.last_scan is not None:
            self._undo.keep(session.scene.tracker, session.last_scan, session.scene.settings)
            _undos[str(self._store)] = self._undo
        if session.saver.agreement is not None:
            session.saver.agreement.close()
        if session.saver.exchange is not None and not (session.saver.agreement and session.saver.agreement.is_cut_off):
            session.saver.exchange.leave(is_orderly=outcome != "failed")
        if self._rank == 0 and self._is_settled and session.top is not None:
            self._status.post(outcome, session.last_progress or [session.top.progress()])
        session.last_scan = None
