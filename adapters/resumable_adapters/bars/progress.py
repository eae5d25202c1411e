"""The bar of the `progress` package."""

from typing import Any

from progress.bar import Bar

from resumable import Progress
from resumable_adapters.bars import words
from resumable_adapters.bars.screen import LineBar

_LOOKS = ("fill", "empty_fill", "bar_prefix", "bar_suffix", "color", "width")


class _Captured:
    """Mixed into one of the package's classes, it keeps the line instead of writing it."""

    file = None

    def writeln(self, line: str) -> None:
        self.line = line


class ProgressBar(LineBar):
    def __init__(self, **options: Any) -> None:
        super().__init__(**self.own_options(options))
        self._looks = {name: options[name] for name in _LOOKS if name in options}
        self._style = type("Captured", (_Captured, options.get("style", Bar)), {})

    def render(self, progress: Progress, width: int) -> str:
        label = words.plain(progress.label)
        suffix = f"{words.count(progress)} [{words.times(progress)}]"
        room = max(min(Bar.width, width - len(label) - len(suffix) - 4), 1)
        suffix = f"{suffix} {words.details(progress)}".rstrip()
        # The package formats its message and its suffix with `%`.
        texts = {"message": label.replace("%", "%%"), "suffix": suffix.replace("%", "%%")}
        bar = self._style(**{"width": room} | self._looks | texts, index=progress.index, max=progress.total or 0)
        bar.update()
        return str(bar.line)
