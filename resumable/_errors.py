"""What the library raises, warns and says."""

import logging
import sys
import warnings

from msgspec import MsgspecError

from resumable._frames import module_of, outward
from resumable._user_code import is_user_module

#: What is raised on data of the wrong shape.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, MsgspecError)


class ResumeError(RuntimeError):
    """The run cannot go on. Nothing on disk was changed."""


class SaveError(OSError):
    """A checkpoint could not be written. The last good one is untouched."""


class Abandoned(SaveError):
    """A save was given up for a reason that another attempt would not change."""


class InexactWarning(UserWarning):
    """The run goes on, but a resume will not match the unbroken run bit for bit."""


class Stopped(SystemExit):
    """The run stopped on a signal or at `max_time`. `code` is 128 plus the signal, or 124."""


class Damaged(ResumeError):
    """A checkpoint is not what was written."""


class Unstorable(TypeError):
    """A value has no form in a checkpoint. `remedy` says what the user can do, if there is more than ignoring it."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy


class Mismatch(Exception):
    """Saved state does not fit a live object. `where` is the path inside the object, or empty."""

    def __init__(self, where: str, saved: object, found: object) -> None:
        super().__init__(f"the checkpoint has {saved}, the program has {found}")
        self.where = where


def warn(message: str, line: tuple[str, int] | None = None) -> None:
    """Give an `InexactWarning`, at a file's line, or else at the user's line that is running."""
    if line is not None:
        warnings.warn_explicit(message, InexactWarning, *line)
        return
    warnings.warn(message, InexactWarning, stacklevel=user_stacklevel())


def user_stacklevel() -> int:
    """For the caller's `warnings.warn`."""
    frames = enumerate(outward(sys._getframe(1)), 1)
    return next((level for level, frame in frames if is_user_module(module_of(frame))), 2)


def notify(message: str) -> None:
    """Say one line: through the `resumable` logger if the program set up logging, else on stderr."""
    logger = logging.getLogger("resumable")
    if not logger.hasHandlers():
        print(f"resumable: {message}", file=sys.stderr, flush=True)
    elif logger.level <= logging.INFO:
        # Not `logger.info`: the root logger's default level would hide that the run has resumed.
        logger.handle(logger.makeRecord(logger.name, logging.INFO, __file__, 0, message, (), None))
