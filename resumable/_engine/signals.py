"""What a stop signal does in each phase of a run."""

from __future__ import annotations

import signal
import threading

from resumable._engine.context import Context, Phase
from resumable._engine.engine import Engine
from resumable._engine.ranks import Stop
from resumable._errors import notify, stopped
from resumable._loops import meter

#: A repeat within this many seconds is not a second signal: a launcher forwards signals that its ranks also got.
_ECHO, _ECHO_BETWEEN_RANKS = 0.25, 1.0


class SignalHandler:
    def __init__(self, context: Context, engine: Engine) -> None:
        self._context, self._engine = context, engine
        self._first_heard: dict[signal.Signals, float] = {}
        #: The phase in which a signal stopped the run on the spot, if one did.
        self.interrupted_in: Phase | None = None
        #: The exit code for a signal that came as the run was ending anyway.
        self.unanswered: int | None = None

    def on_signal(self, number: signal.Signals) -> None:
        context, stepper, phase = self._context, self._engine.stepper, self._context.phase
        is_first, is_repeated = not self._first_heard, self._is_repeated(number)
        if is_repeated and number == signal.SIGINT:
            self._engine.saver.writer.cancel()
            raise KeyboardInterrupt
        if (phase is Phase.CLOSED or stepper.is_stopping) and not is_repeated:  # the last save is under way
            self.unanswered = 128 + number
            return
        has_work_to_save = phase is Phase.TRAINING and context.top is not None and not context.top.loop.is_leaving
        if is_repeated or not has_work_to_save:
            if is_repeated and (phase is Phase.CLOSED or stepper.is_stopping):
                self._engine.saver.writer.cancel()
            self.interrupted_in, stepper.exit_code = phase, 128 + number
            raise stopped(128 + number)
        stepper.schedule.request_stop(Stop(128 + number, number.name))
        if is_first and (chain := context.saving_levels()):
            loop = chain[-1].loop
            _say(
                f"{number.name}: waiting to save before the next item of {loop.spec.label} ({loop.driver.where}). "
                "Send it again to stop at once, without saving."
            )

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
