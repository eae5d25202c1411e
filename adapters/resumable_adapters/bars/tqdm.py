"""tqdm's bar on a terminal, and its widget in a notebook."""

import importlib.util
import sys
import time
from functools import cache
from typing import Any

from tqdm import tqdm

from resumable import Bar, Progress
from resumable.adapter import notify
from resumable_adapters.bars import in_notebook, words
from resumable_adapters.bars.screen import LineBar

_LOOKS = ("unit", "unit_scale", "unit_divisor", "bar_format", "colour", "ascii")


def open_bar(**options: Any) -> Bar:
    if not in_notebook() or options.get("file") not in (None, sys.stdout, sys.stderr):
        return TqdmBar(**options)
    if importlib.util.find_spec("ipywidgets") is not None:
        return NotebookBar(**options)
    _explain_the_text()
    return TqdmBar(**options)


@cache
def _explain_the_text() -> None:
    notify("the bars are plain text here. For widgets, run `pip install ipywidgets` and restart the kernel.")


class TqdmBar(LineBar):
    def __init__(self, **options: Any) -> None:
        super().__init__(**self.own_options(options))
        self._looks = {name: options[name] for name in _LOOKS if name in options}
        self._looks.setdefault("ascii", "utf" not in (getattr(self.file, "encoding", None) or "utf").lower())
        self._columns = options.get("ncols") or None
        self._format = getattr(options.get("style"), "format_meter", tqdm.format_meter)

    def render(self, progress: Progress, width: int) -> str:
        return self._format(
            progress.index,
            progress.total or 0,
            progress.elapsed,
            ncols=width if self._columns is None else min(self._columns, width),
            prefix=words.plain(progress.label),
            postfix=words.details(progress) or None,
            initial=progress.initial,
            **self._looks,
        )


class NotebookBar:
    def __init__(self, depth: int = 0, leave: bool | None = None, mininterval: float = 0.1, **options: Any) -> None:
        self.interval = mininterval
        self._options = {name: options[name] for name in _LOOKS if name in options}
        self._options["leave"] = depth == 0 if leave is None else leave
        self._widget: Any = None

    def draw(self, progress: Progress) -> None:
        if self._widget is None:
            from tqdm.notebook import tqdm_notebook

            # Shown only below, once its clock is right. Mean rate, and no monitor thread left behind.
            quiet = type("tqdm", (tqdm_notebook,), {"monitor_interval": 0})
            self._widget = quiet(total=progress.total, smoothing=0, display=False, **self._options)
        widget = self._widget
        widget.initial, widget.total = progress.initial, progress.total
        widget.n, widget.start_t = progress.index, time.time() - progress.elapsed
        widget.desc, widget.postfix = words.plain(progress.label), words.details(progress) or None
        widget.refresh()
        if not widget.displayed:
            from IPython.display import display

            display(widget.container)  # type: ignore[no-untyped-call]
            widget.displayed = True

    def close(self, progress: Progress) -> None:
        self.draw(progress)
        if not self._options["leave"]:
            self._widget.total = self._widget.n  # tqdm would keep an unfinished bar, in red
        self._widget.close()
