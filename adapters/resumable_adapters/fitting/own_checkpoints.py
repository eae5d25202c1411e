"""A library's own way to resume, beside ours. The first launch may use it, and every later one begins as that did."""

import os
from typing import Any

import resumable
from resumable.adapter import Launch, notify


def as_at_first(launch: Launch, option: str, path: Any) -> str | None:
    """The checkpoint of its own that the library is to load, in place of `path`."""
    now = None if path is None else os.fspath(path)
    first: str | None = launch.as_at_first(option, now)
    if first is not None and first != now and "://" not in first and not os.path.exists(first):
        raise resumable.ResumeError(
            f"this run began from {first}, which a resume must load again, and it is gone. Put it back, or use a new "
            "directory.",
            page="own-resume",
        )
    if first != now:
        notify(f"{option}={now!r} is not used, since this run goes on from its own checkpoint", page="own-resume")
    return first
