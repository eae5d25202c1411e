"""What the library raises, warns and says."""

import logging
import re
import signal
import sys
import threading
import warnings
from ast import literal_eval
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from shlex import quote

from msgspec import MsgspecError

from resumable._cpython.frames import module_of, outward
from resumable._cpython.user_code import is_user_module
from resumable._credentials.known import hide
from resumable._system.streams import leaving_nothing_behind, write_through

#: The exceptions that Python or msgspec may raise while decoding malformed data.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, MsgspecError)
_PAGE_NAME = re.compile(r" \(See: resumable help [a-z-]+\)")
_is_launched = threading.Event()
_IGNORE = re.compile(r"""(ignore|anew)=(\[(?:'[^']*'|"[^"]*"|, )*\])""")
_RENAMED = re.compile(r"""renamed=(\{(?:'[^']*'|"[^"]*"|: )*\})""")
_FLAGS = {"allow_inexact=True": "--allow-inexact", "resume=False": "--fresh", "background=False": "--no-background"}


@contextmanager
def speaking_for_the_command() -> Iterator[None]:
    """In the block, messages name the flags of `resumable run`, and go to the terminal."""
    _is_launched.set()
    try:
        yield
    finally:
        _is_launched.clear()


def _renaming_flags(found: re.Match[str]) -> str:
    return " ".join(f"--renamed {quote(f'{old}={new}')}" for old, new in literal_eval(found[1]).items())


def _as_flags(message: str) -> str:
    message = _RENAMED.sub(_renaming_flags, message)
    for option, flag in _FLAGS.items():
        message = message.replace(option, flag)
    return _IGNORE.sub(lambda found: " ".join(f"--{found[1]} {quote(it)}" for it in literal_eval(found[2])), message)


def with_page(message: str, page: str | None) -> str:
    """End a message with the name of its page in `resumable/help`, in place of those of any message that it quotes."""
    message = _as_flags(message) if _is_launched.is_set() else message
    return message if page is None else f"{_PAGE_NAME.sub('', message)} (See: resumable help {page})"


class _Explained(BaseException):
    """`page` names the help page for this error. A subclass may have a usual one."""

    page: str | None = None

    def __init__(self, *arguments: object, page: str | None = None) -> None:
        super().__init__(*(hide(it) if isinstance(it, str) else it for it in arguments))
        self.page = page or self.page

    def __str__(self) -> str:
        return with_page(super().__str__(), self.page)


class ResumeError(_Explained, RuntimeError):
    """The run cannot go on. Nothing on disk was changed."""


class SaveError(OSError):
    """A checkpoint could not be written. The last good one is untouched."""

    def __str__(self) -> str:
        return with_page(super().__str__(), "save-failed")


class Abandoned(SaveError):
    """A save was given up for a reason that another attempt would not change."""


class BadOption(_Explained, ValueError):
    page = "bad-option"


class WrongType(_Explained, TypeError):
    page = "bad-option"


class WrongPlace(_Explained, RuntimeError):
    """Something was called outside a run that works only inside one, or the reverse."""

    page = "outside-a-run"


class InexactWarning(UserWarning):
    """The run goes on, but a resume would not match the unbroken run in every way."""


class Stopped(SystemExit):
    """The run stopped on a signal or at `max_time`. `code` is 128 plus the signal, or 124."""


class Interrupted(Stopped, KeyboardInterrupt):
    """Stopped by Ctrl-C. A script's own `except KeyboardInterrupt` catches it."""

    def __str__(self) -> str:
        return with_page("the run has stopped. Run it again to go on.", "stopped")


def stopped(code: int) -> Stopped:
    return Interrupted(code) if code == 128 + signal.SIGINT else Stopped(code)


class Damaged(ResumeError):
    """A checkpoint is not what was written."""

    page = "damaged"


class Unstorable(_Explained, TypeError):
    """A value has no form in a checkpoint. `remedy` says what the user can do, if there is more than ignoring it."""

    page = "cannot-save"

    def __init__(self, reason: str, remedy: str = "", *, page: str | None = None) -> None:
        super().__init__(reason, page=page)
        self.reason, self.remedy = reason, remedy


class Mismatch(Exception):
    """Saved state does not fit a live object. `where` is the path inside the object, or empty."""

    def __init__(self, where: str, saved: object, found: object) -> None:
        super().__init__(f"the checkpoint has {saved}, the program has {found}")
        self.where = where


def warn(message: str, line: tuple[str, int] | None = None, *, page: str | None = None) -> None:
    """Give an `InexactWarning`, at a file's line, or else at the user's line that is running."""
    if line is None:
        caution(message, page, InexactWarning)
        return
    message = with_page(hide(message), page)
    with _saying(message, "py.warnings"):
        warnings.warn_explicit(message, InexactWarning, *line)


def caution(message: str, page: str | None, category: type[Warning]) -> None:
    """Warn at the user's line that is running."""
    frames = enumerate(outward(sys._getframe()), 1)
    level = next((level for level, frame in frames if is_user_module(module_of(frame))), 3)
    message = with_page(hide(message), page)
    with _saying(message, "py.warnings"):
        warnings.warn(message, category, stacklevel=level)


def notify(message: str, *, page: str | None = None) -> None:
    """Say one line: through the `resumable` logger if the program set up logging, else on stderr."""
    message = with_page(hide(message), page)
    logger = logging.getLogger("resumable")
    # A script that has never heard of the library must find none of its lines in its own log.
    if not (logger.handlers if _is_launched.is_set() else logger.hasHandlers()):
        _say_on_stderr(message)
    elif logger.level <= logging.INFO:
        # Not `logger.info`: the root logger's default level would hide that the run has resumed.
        with _saying(message, logger.name):
            logger.handle(logger.makeRecord(logger.name, logging.INFO, "resumable", 0, message, (), None))


@contextmanager
def _saying(message: str, logger_name: str) -> Iterator[None]:
    """The block hands `message` to the program's own means of showing it. Their failure must not end the job."""
    handlers = [*logging.getLogger(logger_name).handlers, *logging.root.handlers]
    try:
        with leaving_nothing_behind([sys.stderr, *(vars(handler).get("stream") for handler in handlers)]):
            yield
    except Warning:  # the program has asked for warnings to be errors
        raise
    except Exception:
        _say_on_stderr(message)


def _say_on_stderr(message: str) -> None:
    for stream in (sys.stderr, sys.__stderr__):
        with suppress(Exception):  # if both fail, there is nowhere left to say so
            write_through(stream, f"resumable: {message}\n")
            return


def listed(names: list[str], most: int = 12) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more" if rest > 0 else "")
