"""Keeps the open bars at the foot of a terminal, below whatever the program prints.

The backends only render a line each. Their libraries disagree on nesting, narrow windows and prints, and
two of them hide the cursor, which a kill would leave hidden. Here it is never hidden.
"""

import logging
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast

import wcwidth

from resumable import Progress
from resumable.adapter import is_terminal, write_through
from resumable_adapters.bars import in_notebook

_UP, _CLEAR_DOWN = "\x1b[A", "\x1b[J"
_screens: dict[int, "_Screen"] = {}


class _Above:
    """Stands in for a stream, and writes its whole lines above the bars."""

    def __init__(self, stream: TextIO, screen: "_Screen") -> None:
        self.stream, self._screen = stream, screen

    def write(self, text: str) -> int:
        return self._screen.print(self.stream, text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class _Screen:
    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.lines: dict[object, str] = {}
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._height = 0  # the number of lines drawn; the cursor is on the last one
        self._is_mid_line = False  # the program has printed part of a line, which the bars must not cover
        self._replaced: list[tuple[Any, str, _Above]] = []
        #: What went wrong during one of the program's prints. It is raised at a bar's next draw instead.
        self._failure: Exception | None = None
        if is_terminal(file):
            self._intercept()

    def _intercept(self) -> None:
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
        holders = [
            (sys, "stdout"),
            (sys, "stderr"),
            *((it, "stream") for it in handlers if "stream" in vars(it)),
        ]
        for holder, name in holders:
            stream = getattr(holder, name)
            if not isinstance(stream, _Above) and is_terminal(stream):
                self._replaced.append((holder, name, _Above(stream, self)))
                setattr(holder, name, self._replaced[-1][2])

    def release(self) -> None:
        for holder, name, above in self._replaced:
            if getattr(holder, name) is above:
                setattr(holder, name, above.stream)

    def size(self) -> os.terminal_size:
        try:
            columns, rows = os.get_terminal_size(self.file.fileno())
        except (AttributeError, OSError, ValueError):  # it is no terminal, or only passes for one
            columns = rows = 0
        return os.terminal_size((columns or 100, rows or 24))

    def _erase(self) -> str:
        height, self._height = self._height, 0
        return "\r" + _UP * (height - 1) + _CLEAR_DOWN if height else ""

    def redraw(self, kept: str | None = None) -> None:
        """`kept` is a finished bar's line, to stay above the others."""
        with self._lock:
            if self._failure is not None:
                raise self._failure
            if self._is_mid_line and kept is None:
                return
            columns, rows = self.size()
            lines = [wcwidth.clip(line, 0, columns - 1) for line in list(self.lines.values())[-max(rows - 1, 1) :]]
            above = "" if kept is None else "\n" * self._is_mid_line + wcwidth.clip(kept, 0, columns - 1) + "\n"
            self._write(self._erase() + above + "\n".join(lines))
            self._height, self._is_mid_line = len(lines), False

    def _write(self, text: str) -> None:
        encoding = getattr(self.file, "encoding", None) or "utf-8"
        write_through(self.file, text.encode(encoding, "replace").decode(encoding))

    def print(self, stream: TextIO, text: str) -> int:
        is_forked = os.getpid() != self._process  # such a worker does not own the bars
        if is_forked or self._failure is not None or not text:
            return stream.write(text)
        with self._lock:
            with self._keeping_failure():
                self._write(self._erase())
            stream.write(text)
            with self._keeping_failure():
                stream.flush()
                self._is_mid_line = not text.endswith("\n")
                self.redraw()
        return len(text)

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = error


def _screen_for(stream: TextIO) -> Any:
    if in_notebook() and stream in (sys.stdout, sys.stderr):
        from resumable_adapters.bars.cell import Cell

        return Cell(stream)
    return _Screen(stream)


class LineBar:
    """A bar that is one line of text. Subclasses say what the line is."""

    def __init__(
        self, depth: int = 0, file: TextIO | None = None, leave: bool | None = None, mininterval: float = 0.1
    ) -> None:
        stream = file or sys.stderr
        self.file = cast(TextIO, stream.stream if isinstance(stream, _Above) else stream)
        self._stays = depth == 0 if leave is None else leave
        self.interval = mininterval

    def _take_line(self) -> Any:
        """Returns the screen. It is not touched before the first draw, so a bar that cannot be made leaves no trace."""
        if id(self.file) not in _screens:
            _screens[id(self.file)] = _screen_for(self.file)
        screen = _screens[id(self.file)]
        screen.lines.setdefault(self, "")
        return screen

    @staticmethod
    def own_options(options: dict[str, Any]) -> dict[str, Any]:
        return {name: options[name] for name in ("depth", "file", "leave", "mininterval") if name in options}

    def render(self, progress: Progress, width: int) -> str:
        raise NotImplementedError

    def draw(self, progress: Progress) -> None:
        screen = self._take_line()
        screen.lines[self] = self.render(progress, screen.size().columns - 1)
        screen.redraw()

    def close(self, progress: Progress) -> None:
        screen = self._take_line()
        del screen.lines[self]
        try:
            screen.redraw(self.render(progress, screen.size().columns - 1) if self._stays else None)
        finally:
            if not screen.lines:
                _screens.pop(id(screen.file)).release()
