"""What a run knows that would make a resume inexact, and the refusal that follows unless the user consents."""

from __future__ import annotations

import enum
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from resumable._errors import ResumeError, warn

CONSENT_VARIABLE = "RESUMABLE_ALLOW_INEXACT"
HOW_TO_CONSENT = f"pass allow_inexact=True or set {CONSENT_VARIABLE}=1"


class Lost(Struct):
    """Why a checkpoint would not resume exactly."""

    message: str
    #: The path by which `ignore=` waives it, if there is one.
    path: str = ""


class Line(NamedTuple):
    file: str
    number: int


class Lasts(enum.Enum):
    """How long a concern may be expected to hold."""

    A_WHILE = enum.auto()  # work in flight
    A_PASS = enum.auto()  # the loops made it, so it may be gone when the innermost loop ends
    FOR_GOOD = enum.auto()


@dataclass(frozen=True)
class Concern:
    """A reason why a resume would not be exact. Those with one `cause` are told once."""

    cause: str
    message: str
    line: Line | None
    page: str
    #: What the message says to pass to `ignore=`.
    path: str = ""
    lasts: Lasts = Lasts.FOR_GOOD
    #: If not, as for a tracker's image, it stays a warning, and a resume needs no consent.
    touches_results: bool = True


class Ledger:
    """One run's consent, and the losses that hold for all of its later checkpoints."""

    def __init__(self, allows_inexact: bool) -> None:
        self.allows_inexact = allows_inexact
        self.lasting: list[Lost] = []
        self._warned: set[str] = set()

    def warn_once(self, message: str, *, page: str) -> None:
        """For what changes no result, so that a resume needs no consent."""
        self.tell(Concern(message, message, None, page, touches_results=False))

    def tell(self, concern: Concern) -> None:
        if self._warned.isdisjoint((concern.cause, concern.message)):
            self._warned.add(concern.cause)
            consequence = f" {self.consequence()}" if concern.touches_results else ""
            warn(concern.message + consequence, concern.line, page=concern.page)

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
