"""What a stop signal does in each phase of a run."""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from resumable._children import pools
from resumable._children.watch import Watch
from resumable._engine.engine import Engine
from resumable._engine.shared.context import Context, Phase
from resumable._engine.shared.observers import Observer
from resumable._engine.shared.ranks import Stop
from resumable._errors import notify, stopped
from resumable._loops import meter
from resumable._loops.passes import Pass
from resumable._plugins import adapters
from resumable._system.signals import catching, is_caught

#: A repeat within this many seconds is not a second signal: a launcher forwards signals that its ranks also got.
_ECHO, _ECHO_BETWEEN_RANKS = 0.25, 1.0
#: Seconds between looks for a signal that only the children have had.
_LOOK_EVERY = 0.5


class SignalHandler(Observer):
    def __init__(self, context: Context, engine: Engine) -> None:
        self._context, self._engine = context, engine
        self._first_heard: dict[signal.Signals, float] = {}
        #: The phase in which a signal stopped the run on the spot, if one did.
        self.interrupted_in: Phase | None = None
        #: The exit code for a signal that came as the run was ending anyway.
        self.unanswered: int | None = None
        self._children = Watch(lambda: [name for adapter in adapters() for name in adapter.helper_programs])
        self._has_let_go = False
        self._next_look = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        with catching(self._context.options.signals, self.on_signal), self._children.running():
            yield

    def on_signal(self, number: signal.Signals) -> None:
        is_first = not self._first_heard
        if self._is_repeated(number):
            self._on_second_signal(number)
        is_spoiled = self._harmful_signal(may_be_on_its_way=True) is not None
        if self._is_last_save_under_way():
            self.unanswered = 128 + number
            return
        if not self._has_work_to_save():
            self._stop_at_once(number)
        if is_spoiled and self.interrupted_in is None:  # an echo must not interrupt the program's own clean-up
            self._stop_unsaved(number)
        self._engine.stepper.schedule.request_stop(Stop(128 + number, number.name))
        if is_first and (chain := self._context.saving_levels()):
            loop = chain[-1].loop
            _say(
                f"{number.name}: waiting to save before the next item of {loop.spec.label} ({loop.driver.where}). "
                "Send it again to stop at once, without saving."
            )

    def _on_second_signal(self, number: signal.Signals) -> NoReturn:
        if number == signal.SIGINT:
            self._engine.saver.writer.cancel()
            raise KeyboardInterrupt
        self._harmful_signal()  # which lets go of a broken pool, or leaving it would hang
        if self._is_last_save_under_way():
            self._engine.saver.writer.cancel()
        self._stop_at_once(number)

    def _is_last_save_under_way(self) -> bool:
        return self._context.phase is Phase.CLOSED or self._engine.stepper.is_stopping

    def _has_work_to_save(self) -> bool:
        top = self._context.top
        return self._context.phase is Phase.TRAINING and top is not None and not top.loop.is_leaving

    def on_tick(self, loops: Sequence[Pass], now: float) -> float:
        if now >= self._next_look:
            self._next_look = now + _LOOK_EVERY
            self.before_save()
        return math.inf  # the status file's ticks are often enough

    def before_save(self) -> None:
        if self._context.phase is Phase.TRAINING and (number := self._harmful_signal()) is not None:
            self._stop_unsaved(number)

    def _harmful_signal(self, may_be_on_its_way: bool = False) -> signal.Signals | None:
        """A stop signal that has also harmed one of the program's child processes, if there was one."""
        harmful = self._children.harmful_signals(may_be_on_its_way)
        meant = list(self._first_heard)
        if is_caught(signal.SIGINT):  # this process does not hear Ctrl-C while it is in `os.system`
            meant.append(signal.SIGINT)
        number = next((number for number in meant if number in harmful), None)
        if number is not None and not self._has_let_go:
            self._has_let_go = True
            pools.let_go(number)
        return number

    def _stop_unsaved(self, number: signal.Signals) -> NoReturn:
        """The step may wait for ever for that child, or take its death for a result. So it must not be saved."""
        if self.interrupted_in is None:
            _say(f"{number.name} has also reached a process that the program started, so this step is not saved.")
        self._stop_at_once(number)

    def _stop_at_once(self, number: signal.Signals) -> NoReturn:
        self.interrupted_in, self._engine.stepper.exit_code = self._context.phase, 128 + number
        raise stopped(128 + number)

    def _is_repeated(self, number: signal.Signals) -> bool:
        now, is_known = meter.clock(), number in self._first_heard
        alone = 0.0 if number == signal.SIGINT else _ECHO
        echo = _ECHO_BETWEEN_RANKS if self._context.ranks.size > 1 else alone
        return now - self._first_heard.setdefault(number, now) >= echo and is_known


def _say(message: str) -> None:
    """Prints from another thread, since the signal may have interrupted a write to the same stream."""
    speaker = threading.Thread(target=notify, args=[message], name="resumable-notice")
    speaker.start()
    speaker.join(0.2)
