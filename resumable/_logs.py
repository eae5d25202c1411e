"""A log that the user vouches for."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from resumable._paths import local_path
from resumable._protocols import Handler, Role
from resumable._state.builtin import files


class LogFile:
    """A log that this job alone appends to, also from C or through another process. A resume cuts it back.

    >>> with resumable.Run("runs/a", state={"log": resumable.LogFile("log.csv")}):  # doctest: +SKIP

    It is also a path, so `open(log, "a")` works.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = local_path(os.fspath(path))

    def __fspath__(self) -> str:
        return str(self._path)

    def __repr__(self) -> str:
        return f"LogFile({str(self._path)!r})"

    def _resumable_handler(self) -> Handler:
        return _LogHandler(self)


class _LogHandler(Handler):
    role = Role.LOG

    def state(self) -> dict[str, Any]:
        return {"content": files.read_content(Path(self.target))}

    def load(self, state: dict[str, Any]) -> None:
        files.put_back(Path(self.target), state["content"] or b"")
        # A script may write its header only if there is no file yet.
        if state["content"] is None and Path(self.target).exists() and not Path(self.target).stat().st_size:
            Path(self.target).unlink(missing_ok=True)
