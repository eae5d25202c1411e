"""What goes wrong without ending the run: saves that fail, and weights that are no longer finite."""

from __future__ import annotations

import math
import shlex
from collections import deque

from resumable._errors import caution, listed, notify
from resumable._loops import meter

#: Seconds without a save that succeeds, after which one that fails is an error.
PATIENCE = 3600.0
#: Seconds until the next try. They double with each failure.
FIRST_PAUSE, LONGEST_PAUSE = 5.0, 300.0


class Setbacks:
    """The writing thread notes them, and the training thread tells of them."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._untold: deque[tuple[str, str]] = deque()  # messages and their pages
        self._failing_since, self._pause = math.inf, FIRST_PAUSE
        self._is_finite = True
        #: While saves fail: when to try again, whatever the timer says.
        self.retry_at = math.inf

    @property
    def is_failing(self) -> bool:
        return self._failing_since < math.inf

    @property
    def is_patience_over(self) -> bool:
        return meter.clock() - self._failing_since >= PATIENCE

    def note_attempt(self) -> None:
        self.retry_at = meter.clock() + self._pause

    def note_failure(self, error: BaseException) -> None:
        now = meter.clock()
        if not self.is_failing:
            self._pause = FIRST_PAUSE
            message = (
                f"a save failed: {error}\nTraining goes on, and saves are tried again. If none succeeds in "
                f"{PATIENCE / 60:.0f} minutes, that is a SaveError."
            )
            self._untold.append((message, "save-failed"))
        self.retry_at, self._pause = now + self._pause, min(2 * self._pause, LONGEST_PAUSE)
        self._failing_since = min(self._failing_since, now)

    def note_success(self, name: str) -> None:
        if self.is_failing:
            notify(f"saves work again: {self._run}/{name} is durable")
        self._failing_since = math.inf

    def note_weights(self, name: str, non_finite: list[str], good: list[str]) -> None:
        """Queues a warning of non-finite weights. It is repeated only if they have been finite in between."""
        if non_finite and self._is_finite:
            remedy = f"{''.join(good)}, is kept; go back to it with: resumable rollback {shlex.quote(self._run)} good"
            message = f"the weights in {self._run}/{name} are not finite: {listed(non_finite)}. " + (
                f"The last good checkpoint, {remedy}" if good else "This run has no finite checkpoint."
            )
            self._untold.append((message, "not-finite"))
        self._is_finite = not non_finite

    def tell(self) -> None:
        """Gives the queued warnings. They are `RuntimeWarning`s, since a resume would still be exact."""
        while self._untold:
            caution(*self._untold.popleft(), RuntimeWarning)
