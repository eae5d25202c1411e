"""Without a checkpoint, files go back to the start only as the loops begin. Set-up code may have read one by then.

What it took from there, such as weights, no restore will replace. So that launch ends, and the next finds clean files.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from resumable._errors import ResumeError, listed

_read: set[str] = set()


@contextmanager
def noting_reads(changed_after: float, changed_before: float, is_the_programs: Callable[[], bool]) -> Iterator[None]:
    """Of the files that were last changed between those times."""
    is_listening = True

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not is_listening:
            return
        path, _, flags = arguments
        if isinstance(path, int) or flags & (os.O_WRONLY | os.O_RDWR):
            return
        with suppress(OSError, ValueError):  # which the opening itself will raise
            if changed_after <= os.stat(path).st_ctime < changed_before and is_the_programs():
                _read.add(os.path.realpath(os.fsdecode(path)))

    sys.addaudithook(hear)  # which cannot be taken out again
    try:
        yield
    finally:
        is_listening = False


def refuse_if_read(undone: Iterable[str], shown: Callable[[str], str]) -> None:
    stale = sorted(_read.intersection(undone))
    _read.clear()
    if stale:
        raise ResumeError(
            f"set-up code has read {listed(list(map(shown, stale)), 3)} as the killed launch's loops had left it, and "
            "there is no checkpoint to go on from. The files are now back at the start: run the same command again.",
            page="files",
        )
