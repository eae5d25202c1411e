"""What the library raises, warns and says."""

import logging
import sys
import warnings

#: What Python raises on data of the wrong shape.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


class ResumeError(RuntimeError):
    """The run cannot go on. Nothing on disk was changed."""


class SaveError(OSError):
    """A checkpoint could not be written. Older checkpoints are untouched."""


class InexactWarning(UserWarning):
    """The run goes on, but a resume will not match the unbroken run bit for bit."""


class Stopped(SystemExit):
    """The run stopped on a signal or at `max_time`. `code` is 128 plus the signal, or 124."""


class Damaged(ResumeError):
    """A checkpoint is not what was written."""


class Unstorable(TypeError):
    """A value has no form in a checkpoint."""


class Mismatch(Exception):
    """Saved state does not fit a live object. `where` is the path inside the object, or empty."""

    def __init__(self, where: str, saved: object, found: object) -> None:
        super().__init__(f"the checkpoint has {saved}, the program has {found}")
        self.where = where


def warn(message: str) -> None:
    """Give an `InexactWarning`."""
    warnings.warn(message, InexactWarning, stacklevel=2)


def notify(message: str) -> None:
    """Say one line: through the `resumable` logger if the program set up logging, else on stderr."""
    logger = logging.getLogger("resumable")
    if not logger.hasHandlers():
        print(f"resumable: {message}", file=sys.stderr, flush=True)
    elif logger.level <= logging.INFO:
        # Not `logger.info`: the root logger's default level would hide that the run has resumed.
        logger.handle(logger.makeRecord(logger.name, logging.INFO, __file__, 0, message, (), None))
