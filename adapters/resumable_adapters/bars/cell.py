"""Bars as text in a notebook's cell. A notebook cannot move the cursor up, but it can replace an output."""

import os
from typing import Any, TextIO

from IPython.display import display


class Cell:
    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.lines: dict[object, str] = {}
        self._output: Any = None

    def size(self) -> os.terminal_size:
        return os.terminal_size((100, 24))

    def redraw(self, kept: str | None = None) -> None:
        """`kept` is a finished bar's line. The last one stays in place of the bars."""
        if kept is not None and self.lines:
            print(kept, flush=True)
        text = {"text/plain": "\n".join(self.lines.values()) or kept or ""}
        if self._output is None:
            self._output = display(text, raw=True, display_id=True)  # type: ignore[no-untyped-call]
        else:
            self._output.update(text, raw=True)

    def release(self) -> None:
        """Does nothing, since a cell replaces no stream."""
