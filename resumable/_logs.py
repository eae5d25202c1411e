"""Text logs that end up with each step once."""

from __future__ import annotations

import builtins
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from resumable._frames import module_of, outward
from resumable._paths import local_path
from resumable._protocols import Handler, Role
from resumable._state import files
from resumable._state.graph import Scan
from resumable._user_code import is_user_module

#: Packages that open a file only because their caller asked them to.
_GO_BETWEENS = ("pathlib", "codecs", "pandas")


class LogFile:
    """A text or CSV file that the loops append to. A resume makes it what it was at the save.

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

    def brief(self) -> dict[str, Any]:
        return {}

    def load(self, state: dict[str, Any]) -> None:
        files.put_back(Path(self.target), state["content"] or b"")
        if state["content"] is None:  # a script may write its header only if there is no file yet
            Path(self.target).unlink(missing_ok=True)


def log_paths(scan: Scan) -> set[Path]:
    return {Path(node.value).resolve() for node in scan.nodes if type(node.value) is LogFile}


def open_logs(scan: Scan) -> list[Any]:
    """The program's open handles on its `LogFile`s."""
    paths = [path for path in log_paths(scan) if path.exists()]
    handles = [node.value for node, handler in scan.objects() if isinstance(handler, files.OutputFile)]
    return [it for it in handles if any(os.path.samestat(os.fstat(it.fileno()), path.stat()) for path in paths)]


@contextmanager
def watching_appends(on_append: Callable[[Path], None]) -> Iterator[None]:
    """Calls `on_append` when user code opens a text file to append. A scan would miss it, as it is soon closed."""
    original = builtins.open

    @functools.wraps(original)
    def watched(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(mode, str) and "a" in mode and "b" not in mode and isinstance(file, str | os.PathLike):
            modules = map(module_of, outward(sys._getframe(1)))
            if is_user_module(next((it for it in modules if it.partition(".")[0] not in _GO_BETWEENS), "builtins")):
                on_append(Path(file))
        return original(file, mode, *args, **kwargs)

    homes = [home for home in (builtins, io) if home.open is original]
    for home in homes:
        vars(home)["open"] = watched
    try:
        yield
    finally:
        for home in homes:
            if home.open is watched:  # else the program has put in one of its own meanwhile
                vars(home)["open"] = original
