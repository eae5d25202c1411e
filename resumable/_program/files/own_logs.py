"""The logs that adapters vouch for: a library appends to each from C or a thread, and no other process does."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from resumable._files.hearing.recorder import Recorder
from resumable._plugins import adapters
from resumable._system.process import descriptors_of

#: Those that were open as the last run of this process ended. What is in them may be that run's.
_of_earlier_runs: set[str] = set()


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
        self._from_set_up = live()

    def follow(self) -> None:
        """Each launch begins files of its own, so what set-up code has written to a new one is undone with the rest."""
        for path in live():
            self._recorder.expect_growth(path, "alone", is_new=self._is_all_this_runs(path))
            self.followed.add(path)

    def _is_all_this_runs(self, path: str) -> bool:
        if path in self.followed or path in _of_earlier_runs or self._recorder.is_known(path):
            return False
        # A notebook's earlier cells may have logged another experiment, and need not be run again.
        is_interactive = hasattr(sys, "ps1") or hasattr(builtins, "__IPYTHON__")
        return path not in self._from_set_up or not is_interactive

    def drop_closed(self) -> None:
        self._drop(self.followed - live())

    def end(self, is_finished: bool) -> None:
        """A finished run lets go of them, or its rerun would cut off what a later run goes on to write."""
        _of_earlier_runs.clear()
        _of_earlier_runs.update(live())
        if is_finished:
            self._drop(set(self.followed))

    def _drop(self, paths: set[str]) -> None:
        for path in paths:
            self._recorder.end_growth(path)
        self.followed -= paths
