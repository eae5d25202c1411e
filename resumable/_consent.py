"""What a run knows that would make a resume inexact, and the refusal that follows unless the user consents."""

from __future__ import annotations

import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from resumable._errors import ResumeError, warn

CONSENT_VARIABLE = "RESUMABLE_ALLOW_INEXACT"
HOW_TO_CONSENT = f"pass allow_inexact=True or set {CONSENT_VARIABLE}=1"


class Lost(Struct):
    """Why a checkpoint would not resume exactly."""

    message: str
    #: The path by which `ignore=` waives it, if there is one.
    path: str = ""


class Ledger:
    """One run's consent, and the losses that hold for all of its later checkpoints."""

    def __init__(self, allows_inexact: bool) -> None:
        self.allows_inexact = allows_inexact
        self.lasting: list[Lost] = []

    def consequence(self) -> str:
        if self.allows_inexact:
            return "A resume will go on all the same, as allow_inexact is set."
        return f"As it is, a resume will be refused unless you {HOW_TO_CONSENT}."


#: By the thread that has entered each run.
_ledgers: dict[int, Ledger] = {}


@contextmanager
def keeping(ledger: Ledger) -> Iterator[None]:
    thread = threading.get_ident()
    _ledgers[thread] = ledger
    try:
        yield
    finally:
        _ledgers.pop(thread, None)


def _ledger() -> Ledger | None:
    """That of this thread's run. A framework's own thread works for the run that was entered last."""
    return _ledgers.get(threading.get_ident()) or next(reversed(_ledgers.values()), None)


def allows_inexact() -> bool:
    """Whether the user has consented to an inexact resume of the run in effect."""
    ledger = _ledger()
    return ledger is not None and ledger.allows_inexact


def warn_of_loss(message: str, *, page: str) -> None:
    """Says that no checkpoint from now on can resume exactly. Each records that, and a resume from it needs consent."""
    ledger = _ledger()
    if ledger is None:
        warn(message, page=page)
    elif Lost(message) not in ledger.lasting:
        ledger.lasting.append(Lost(message))
        warn(f"{message} {ledger.consequence()}", page=page)


def refuse_inexact(cause: str, remedy: str = "", *, page: str) -> None:
    """The resume that is under way would not be exact. Raises, or warns if the user has consented or is in no run."""
    ledger = _ledger()
    if ledger is None or ledger.allows_inexact:
        warn(f"{cause}; going on inexactly", page=page)
        return
    ways = [remedy, f"To go on inexactly, {HOW_TO_CONSENT}."]
    raise ResumeError(f"{cause}. {' '.join(filter(None, ways))}", page=page)


def way_back(run: str, exact: list[str]) -> str:
    """How to leave an inexact checkpoint behind, given the run's exact ones, oldest first."""
    if not exact:
        return "The run has no exact checkpoint to go back to."
    return f"To go back to the last exact checkpoint, run `resumable rollback {shlex.quote(run)} {exact[-1]}`."
