"""The bar of the `progress` package."""

from typing import Any

from progress.bar import Bar

from resumable import Progress
from resumable_adapters.bars import words
from resumable_adapters.bars.screen import LineBar

_LOOKS = ("fill", "empty_fill", "bar_prefix", "bar_suffix", "color", "width")


class _Captured(Bar):  # type: ignore[misc]
    file = None

    def writeln(self, line: str) -> None:
        self.line = line


class ProgressBar(LineBar):
    def __init__(self, **options: Any) -> None:
        super().__init__(**self.own_options(options))
        self._looks = {name: options[name] for name in _LOOKS if name in options}

    def render(self, progress: Progress, width: int) -> str:
        label = words.plain(progress.label)
        suffix = f"{words.count(progress)} [{words.times(progress)}]"
        room = max(min(Bar.width, width - len(label) - len(suffix) - 4), 1)
        suffix = f"{suffix} {words.details(progress)}".rstrip()
        # The package formats its message and its suffix with `%`.
        texts = {"message": label.replace("%", "%%"), "suffix": suffix.replace("%", "%%")}
        bar = _Captured(**{"width": room} | self._looks | texts, index=progress.index, max=progress.total or 0)
        bar.update()
        return bar.line
