"""An output folder looks missing to a resume, so the block of `if not os.path.exists(out):` runs again.

It must, since it may bind names and draw numbers, and no reading of the source tells it from a search for a free name.
But if it moves data away, it would move more. That is refused before it happens.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

from resumable._cpython.bytecode import flow
from resumable._cpython.frames import module_of, outward
from resumable._cpython.user_code import is_user_module
from resumable._errors import ResumeError, listed
from resumable._files.hearing.bounds import Bounds
from resumable._plugins import is_left_alone
from resumable._system.audit import auditing


def keeping_older_files(first_launch: float, hidden: Collection[bytes]) -> AbstractContextManager[None]:
    """`first_launch` is when that began, and `hidden` has the folders that have looked missing, and grows."""

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        is_by_name = arguments[2 if event == "os.rename" else 1] in (None, -1)
        if not hidden or not is_by_name:
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if not os.path.lexists(path) or os.lstat(path).st_ctime >= first_launch:
            return
        if Bounds([os.getcwd()], spares=is_left_alone).covers(path):
            raise ResumeError(
                f"set-up code is about to move or remove {os.path.relpath(path)}, which it left alone in the first "
                "launch. If that file is no longer needed, remove it yourself.",
                page="own-resume",
            )

    return auditing(["os.rename", "os.remove", "shutil.rmtree"], refuse)


def explain(error: Exception, hidden: Collection[bytes]) -> None:
    """For an error in set-up code, which may come of work that cannot be done twice."""
    if folders := [os.path.relpath(os.fsdecode(it)) for it in hidden]:
        error.add_note(
            f"resumable: set-up code found {listed(folders, 3)} missing, as in the first launch. If it then does what "
            "can be done only once, have it test for a file that this work makes. (See: resumable help own-resume)"
        )


def may_be_caught() -> bool:
    """Whether the user's code may handle an error that is raised now, as it does to skip what is done."""
    users = (frame for frame in outward(sys._getframe()) if is_user_module(module_of(frame)))
    return any(flow(frame.f_code).is_in_a_try(frame.f_lasti) for frame in users)
