"""rich's bar."""

import io
from typing import Any

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.text import Text

from resumable import Progress
from resumable.adapter import is_terminal
from resumable_adapters.bars import in_notebook, words
from resumable_adapters.bars.screen import LineBar


class RichBar(LineBar):
    def __init__(self, **options: Any) -> None:
        super().__init__(**self.own_options(options))
        has_colour = is_terminal(self.file) or in_notebook()
        self._console = Console(file=io.StringIO(), force_terminal=has_colour, force_jupyter=False, width=9999)

    def render(self, progress: Progress, width: int) -> str:
        label = Text(f"{words.plain(progress.label)} ", "progress.description")
        numbers = Text.assemble(
            (f" {words.count(progress)} ", "progress.download"),
            (words.duration(progress.elapsed), "progress.elapsed"),
            "<",
            (words.duration(progress.eta), "progress.remaining"),
        )
        room = max(min(40, width - label.cell_len - numbers.cell_len), 1)
        bar = ProgressBar(progress.total, progress.index, room)
        with self._console.capture() as captured:
            for part in (label, bar, numbers, Text(f" {words.details(progress)}".rstrip())):
                self._console.print(part, end="")
        return captured.get()
