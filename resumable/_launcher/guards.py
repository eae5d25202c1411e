"""Keeps a resume's set-up code from doing again what can be done only once, as in

    if not os.path.exists(out):
        os.makedirs(out)
        shutil.move(some_of_the_data, out)

The first launch notes the folders in whose absence it did such a thing, and a resume is shown those. For guards of
any other form there is a refusal, where set-up code is about to move or remove what the first launch's left alone.
"""

from __future__ import annotations

import ast
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from resumable._cpython.frames import module_of, outward
from resumable._cpython.user_code import is_user_module
from resumable._errors import ResumeError
from resumable._system.audit import auditing

_TAKING_AWAY = ("os.rename", "os.remove")
#: A second time these fail or do more. What another process or a database does cannot be told.
_ONLY_ONCE = (*_TAKING_AWAY, "os.link", "os.symlink", "os.system", "subprocess.Popen", "sqlite3.connect")


class Guards:
    def __init__(self) -> None:
        #: The paths that were missing, by the lines that ran for that reason.
        self._missing: dict[tuple[CodeType, range], bytes] = {}
        self.paths: set[bytes] = set()

    def note_missing(self, path: bytes) -> None:
        for frame in _users_frames():
            if lines := _guarded_lines(frame.f_code.co_filename).get(frame.f_lineno):
                self._missing[frame.f_code, lines] = path

    def watching(self) -> AbstractContextManager[None]:
        return auditing(_ONLY_ONCE, self._note_deed)

    def _note_deed(self, event: str, arguments: tuple[Any, ...]) -> None:
        for frame in _users_frames():
            for (code, lines), path in list(self._missing.items()):
                if code is frame.f_code and frame.f_lineno in lines:
                    self.paths.add(path)


def _users_frames() -> Iterator[FrameType]:
    """Those that have led here, but not through an import, which does its work in every process."""
    for frame in outward(sys._getframe()):
        if module_of(frame).startswith(("importlib.", "_frozen_importlib")):
            return
        if is_user_module(module_of(frame)):
            yield frame


@lru_cache(maxsize=64)
def _guarded_lines(file: str) -> dict[int, range]:
    """For each line of the test of an `if` that has no `else`: the lines that it decides on."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since it was imported
        return {}
    found: dict[int, range] = {}
    for parent in ast.walk(tree):
        for choice in ast.iter_child_nodes(parent):
            if isinstance(choice, ast.If) and not choice.orelse:
                found |= dict.fromkeys(_lines(choice.test, choice.test), _decided_on(choice, parent))
    return found


def _decided_on(choice: ast.If, parent: ast.AST) -> range:
    match choice.body[-1]:
        case ast.Return() | ast.Continue():
            return _lines(choice, parent)[len(_lines(choice, choice)) :]
        case ast.Break():  # a search has found its free name, and must do so again
            return range(0)
    return _lines(choice.body[0], choice)


def _lines(first: Any, last: Any) -> range:
    return range(first.lineno, last.end_lineno + 1)


def keeping_older_files(first_launch: float, is_state: Callable[[str], bool]) -> AbstractContextManager[None]:
    """For a resume of the very same program. `first_launch` is when that began."""

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        is_by_name = arguments[-1 if event == "os.remove" else -2] in (None, -1)
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if not is_by_name or not any(_users_frames()) or not os.path.lexists(path):
            return
        if os.lstat(path).st_ctime < first_launch and is_state(path):
            raise ResumeError(
                f"set-up code is about to move or remove {os.path.relpath(path)}, which it left alone in the first "
                "launch. If that is work to be done once, have it depend on a file that only this work makes.",
                page="own-resume",
            )

    return auditing(_TAKING_AWAY, refuse)
