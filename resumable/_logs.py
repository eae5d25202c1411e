"""Text logs that end up with each step once."""

from __future__ import annotations

import io
import os
from itertools import count
from pathlib import Path
from typing import Any

from resumable._errors import Unstorable, notify
from resumable._protocols import Handler, Role
from resumable._state.discovery import Scan

MAX_LOG_BYTES = 256 << 20


class LogFile:
    """A text or CSV file that the loops append to. A resume makes it what it was at the save.

    >>> with resumable.Run("runs/a", state={"log": resumable.LogFile("log.csv")}):  # doctest: +SKIP

    It is also a path, so `open(log, "a")` works.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()

    def __fspath__(self) -> str:
        return str(self._path)

    def __repr__(self) -> str:
        return f"LogFile({str(self._path)!r})"

    def _resumable_handler(self) -> Handler:
        return _LogHandler(self)


class _LogHandler(Handler):
    """Saves the content, not just the length: set-up code may open the file with "w", or the disk may be new."""

    role = Role.LOG

    def _read(self) -> bytes | None:
        path = Path(self.target)
        if not path.exists():
            return None
        if path.stat().st_size > MAX_LOG_BYTES:
            raise Unstorable(f"{path} is over the limit of {MAX_LOG_BYTES >> 20} MiB for a LogFile")
        return path.read_bytes()

    def state(self) -> dict[str, Any]:
        return {"content": self._read()}

    def brief(self) -> dict[str, Any]:
        return {}

    def load(self, state: dict[str, Any]) -> None:
        path, saved, found = Path(self.target), state["content"] or b"", self._read() or b""
        if found == saved:
            return
        kept = len(saved) if found.startswith(saved) else 0
        if not saved.startswith(found):
            notify(f"{path} is back to the save; the rest is in {set_tail_aside(path, found[kept:], path.name).name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:  # the same file, since the program may have it open
            file.truncate(kept)
            file.write(saved[kept:])


def set_tail_aside(log: Path, tail: bytes, stem: str) -> Path:
    """Keep what is about to be cut from a log, in a new file beside it."""
    target = next(path for n in count(1) if not (path := log.with_name(f"{stem}.cut-{n}")).exists())
    target.write_bytes(tail)
    return target


def open_logs(scan: Scan) -> list[Any]:
    """The program's open handles on its `LogFile`s."""
    paths = [node.value for node in scan.nodes if type(node.value) is LogFile and os.path.exists(node.value)]
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
    files = [node.value for node in scan.nodes if paths and type(node.value) in kinds]
    writing = [file for file in files if not file.closed and file.writable() and hasattr(file, "name")]
    return [f for f in writing if any(os.path.samestat(os.fstat(f.fileno()), os.stat(path)) for path in paths)]
