"""The text that every backend shows."""

import re

from resumable import Progress

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def plain(text: str) -> str:
    """One line, with nothing in it that a terminal would obey."""
    return _CONTROL.sub(" ", text)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute:02}:{second:02}"


def count(progress: Progress) -> str:
    return f"{progress.index}/{'?' if progress.total is None else progress.total}"


def times(progress: Progress) -> str:
    return f"{duration(progress.elapsed)}<{duration(progress.eta)}"


def details(progress: Progress) -> str:
    metrics = (
        f"{name}={value:.4g}" if type(value) is float else f"{name}={value}" for name, value in progress.metrics.items()
    )
    return plain(", ".join(filter(None, [progress.text, *metrics])))
