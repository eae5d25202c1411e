"""Without a checkpoint, files go back to the start only as the loops begin. Set-up code may have read one by then.

What it took from there, such as weights, no restore will replace. So that launch ends, and the next finds clean files.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from types import FrameType
from typing import Any

from resumable._errors import ResumeError, listed
from resumable._system.audit import auditing

_read: set[str] = set()


def noting_reads(
    after: float, before: float, is_the_programs: Callable[[FrameType], bool]
) -> AbstractContextManager[None]:
    """Of the files that were last changed `after` the killed launch began, and `before` this one."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        path, _, flags = arguments
        if isinstance(path, int) or flags & (os.O_WRONLY | os.O_RDWR):
            return
        with suppress(OSError, ValueError):  # which the opening itself will raise
            opener = sys._getframe(2)  # past the audit hook
            if after <= os.stat(path).st_ctime < before and is_the_programs(opener):
                _read.add(os.path.realpath(os.fsdecode(path)))

    return auditing(["open"], hear)


def refuse_if_read(undone: Iterable[str], shown: Callable[[str], str]) -> None:
    stale = sorted(_read.intersection(undone))
    _read.clear()
    if stale:
        raise ResumeError(
            f"set-up code has read {listed(list(map(shown, stale)), 3)} as the killed launch's loops had left it, and "
            "there is no checkpoint to go on from. The files are now back at the start: run the same command again.",
            page="files",
        )
