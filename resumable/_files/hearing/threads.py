"""Threads that are still at work as a checkpoint is made. What they then write may belong before it."""

from __future__ import annotations

import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from types import FrameType

from resumable._cpython.frames import module_of, outward, read_locals
from resumable._cpython.user_code import is_user_module

#: How long a save waits for the threads that write files.
PATIENCE = 5.0
#: The threads that are in the loops of a run.
_owners: list[threading.Thread] = []


def _is_idle(top: FrameType) -> bool:
    """Whether a thread waits for work on an empty queue."""
    if (module_of(top), top.f_code.co_name) == ("concurrent.futures.thread", "_worker"):
        return bool(read_locals(top)["work_queue"].empty())
    for frame in islice(outward(top), 2):
        if (module_of(frame), frame.f_code.co_name) == ("queue", "get"):
            return not read_locals(frame)["self"].queue and not _holds_a_batch(frame)
    return False


def _holds_a_batch(waiting: FrameType) -> bool:
    """Whether the user's code that waits has collected something, which it may write later."""
    frames = (frame for frame in outward(waiting) if is_user_module(module_of(frame)))
    return any(type(value) in (list, dict, deque) and value for it in frames for value in read_locals(it).values())


def _is_a_pools(thread: threading.Thread) -> bool:
    top = sys._current_frames().get(thread.ident or 0)
    return any(module_of(frame) == "concurrent.futures.thread" for frame in outward(top))


def _hands_on_work(module: str) -> bool:
    return module == "socketserver" or is_user_module(module)


def _busy() -> set[threading.Thread]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    others = (it for it in threading.enumerate() if not it.name.startswith("resumable-"))
    return {it for it in others if it.ident in frames and not _is_idle(frames[it.ident])}


class Threads:
    """A thread that is busy at a checkpoint is **late**: no step that is redone would write its files again."""

    def __init__(self) -> None:
        self._owner: threading.Thread | None = None
        self._saving: threading.Thread | None = None
        self._is_the_users_late = False
        self._last_files: weakref.WeakKeyDictionary[threading.Thread, str] = weakref.WeakKeyDictionary()
        self._writers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._late: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._never_idle: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def may_record(self, path: str, is_replaying: bool) -> bool:
        """Called by a thread that is about to change a file."""
        thread = threading.current_thread()
        self._writers.add(thread)
        self._last_files[thread] = path
        # Beside another run, as in a sweep over threads, only its own thread is sure to work for this one.
        is_anothers = self._owner is not None and len(_owners) > 1 and thread is not self._owner
        # A late thread may hand its work on, as to a queue's listener.
        is_late = thread in self._late or (self._is_the_users_late and thread is not self._saving and not is_replaying)
        return not is_late and not is_anothers

    @contextmanager
    def owning(self) -> Iterator[None]:
        """For the length of a run, in its thread."""
        self._owner = threading.current_thread()
        _owners.append(self._owner)
        try:
            yield
        finally:
            _owners.remove(self._owner)

    def is_late_file(self, path: str) -> bool:
        return any(self._last_files.get(thread) == path for thread in self._late)

    def wait(self) -> None:
        deadline = time.monotonic() + PATIENCE
        if any(thread is not threading.current_thread() for thread in self._writers):
            time.sleep(0.002)  # since Python 3.13 a job skips the queue, and its worker looks idle until it wakes
        while waiting := [it for it in _busy() if it in self._writers and it not in self._never_idle]:
            if time.monotonic() > deadline:
                self._never_idle.update(waiting)
            time.sleep(0.002)

    def wait_for_the_replays(self) -> None:
        """At the end of a replay, whose threads and jobs must not write once the files have gone back."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline and any(map(self._works_for_the_replay, _busy())):
            time.sleep(0.002)

    def _works_for_the_replay(self, thread: threading.Thread) -> bool:
        if thread in self._late or thread is threading.main_thread():
            return False
        frames = outward(sys._current_frames().get(thread.ident or 0))
        return _is_a_pools(thread) or not thread.daemon or any(_hands_on_work(module_of(frame)) for frame in frames)

    def note_checkpoint(self) -> None:
        self._late, self._saving, frames = weakref.WeakSet(_busy()), threading.current_thread(), sys._current_frames()
        stacks = (
            outward(frames.get(thread.ident or 0)) for thread in self._late if thread is not threading.main_thread()
        )
        self._is_the_users_late = any(_hands_on_work(module_of(frame)) for stack in stacks for frame in stack)
        frames.clear()  # it has this very frame
