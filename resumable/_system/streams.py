"""Writes to the program's streams, which may be closed, full, broken or half made, and leaves them as they were."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


def is_terminal(stream: Any) -> bool:
    """False also for a stream that cannot say."""
    try:
        return bool(stream.isatty())
    except Exception:
        return False


def write_through(stream: Any, text: str) -> None:
    """Writes and flushes, with `?` for what the stream cannot encode. If it raises, no part of `text` is left waiting.

    `None`, which stands for no stream at all, takes anything.
    """
    if stream is None:
        return
    with leaving_nothing_behind([stream]):
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode("ascii", "replace").decode())
        if hasattr(stream, "flush"):
            stream.flush()


@contextmanager
def leaving_nothing_behind(streams: Iterable[Any]) -> Iterator[None]:
    """Discards what the block has written to these streams, or through them to the standard ones, and cannot go out.

    Python keeps such bytes in a buffer. The program's next flush would fail on them, and so would the one at exit,
    which makes the exit code 120. A file that is stuck already holds the program's own bytes, and is left alone.
    """
    candidates = [*streams, sys.__stderr__]
    if any(stream is sys.stdout for stream in candidates):
        candidates.append(sys.__stdout__)
    files = {id(stream): stream for stream in candidates if type(stream) is io.TextIOWrapper}
    clear = [file for file in files.values() if _flushes(file)]
    try:
        yield
    finally:
        for file in clear:
            if not _flushes(file):
                _discard_buffer(file)


def _flushes(file: io.TextIOWrapper) -> bool:
    try:
        file.flush()
    except (OSError, ValueError, RuntimeError):  # it is broken; closed; or interrupted by this very signal handler
        return False
    return True


def _discard_buffer(file: io.TextIOWrapper) -> None:
    """A buffer can only be emptied by flushing it. So for that instant its descriptor leads to the null device."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as null:  # without a descriptor, nothing can be done
        descriptor = file.fileno()
        if descriptor == null.fileno():  # the program had closed it, so it was free
            file.flush()
            return
        is_inheritable, kept = os.get_inheritable(descriptor), os.dup(descriptor)
        try:
            os.dup2(null.fileno(), descriptor, is_inheritable)
            file.flush()
        finally:
            os.dup2(kept, descriptor, is_inheritable)
            os.close(kept)
