"""The logs that adapters vouch for: a library appends to each from C or a thread, and no other process does."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from resumable._files.entries import look
from resumable._files.recorder import Recorder
from resumable._plugins import adapters
from resumable._process import descriptors_of

#: How long each was as the last run of this process ended. What follows belongs to the next run.
_left_at: dict[str, int] = {}


def live() -> set[str]:
    return {path for adapter in adapters() for path in adapter.own_logs()}


def flush() -> None:
    for adapter in adapters():
        adapter.flush_logs()


@contextmanager
def staying_at_the_end() -> Iterator[None]:
    """Code in C would go on writing where a file used to end."""
    try:
        yield
    finally:
        for descriptor in descriptors_of(live()):
            os.lseek(descriptor, 0, os.SEEK_END)


class OwnLogs:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.followed: set[str] = set()

    def follow(self) -> None:
        """Each launch begins files of its own, so what set-up code has written to a new one is undone with the rest."""
        for path in live():
            is_new = path not in self.followed and not self._recorder.is_known(path)
            self._recorder.expect_growth(path, "alone", _left_at.get(path, 0) if is_new else None)
            self.followed.add(path)

    def drop_closed(self) -> None:
        self._drop(self.followed - live())

    def end(self, is_finished: bool) -> None:
        """A finished run lets go of them, or its rerun would cut off what a later run goes on to write."""
        _left_at.clear()
        _left_at.update({path: look(path).size for path in live()})
        if is_finished:
            self._drop(set(self.followed))

    def _drop(self, paths: set[str]) -> None:
        for path in paths:
            self._recorder.end_growth(path)
        self.followed -= paths
