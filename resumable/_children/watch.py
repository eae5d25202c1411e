"""Keeps a witness for the length of a run, and asks it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from resumable._children import harm, witness
from resumable._children.witness import Process, census, look_at
from resumable._errors import notify
from resumable._system.signals import blocked, stop_signals

#: Seconds that a scheduler may take to signal one process after another.
_SPREAD = 0.1
_PATIENCE = 5.0
_CANNOT_WATCH = "cannot watch what a signal does to the program's child processes"


class Watch:
    def __init__(self, helper_programs: Callable[[], Collection[str]]) -> None:
        self._helper_programs = helper_programs
        self._process = os.getpid()
        self._witness: subprocess.Popen[bytes] | None = None
        self._first_census: list[Process] = []
        self._harmful: set[int] = set()
        self._is_asking = False

    @contextmanager
    def running(self) -> Iterator[None]:
        is_possible = os.path.exists(f"/proc/self/task/{self._process}/children") and look_at(self._process)
        # In a frozen application, `sys.executable` is the program itself.
        if stop_signals() and is_possible and not getattr(sys, "frozen", False):
            self._start()
        try:
            yield
        finally:
            self._stop()

    def _start(self) -> None:
        self._first_census = census(self._process)
        # It ends in the program's own command, so that a `pkill -f` for the program and its forks finds it too.
        command = [sys.executable, "-I", "-S", witness.__file__, str(self._process), *sys.orig_argv]
        try:
            with blocked(stop_signals()):
                self._witness = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
                )
        except OSError as error:
            notify(f"{_CANNOT_WATCH}: {error}", page="stopped")

    def _stop(self) -> None:
        process, self._witness = self._witness, None
        if process is not None and os.getpid() == self._process:
            with process:
                process.kill()

    def harmful_signals(self, may_be_on_its_way: bool = False) -> set[int]:
        """The signals that have come to the whole job so far, and harmed a child."""
        if self._is_asking or self._witness is None or os.getpid() != self._process:
            return self._harmful
        self._is_asking = True  # a handler may call this while it waits
        try:
            if may_be_on_its_way and not _has_news(self._witness) and self._has_children(self._witness):
                time.sleep(_SPREAD)
            if _has_news(self._witness):
                self._hear(self._witness)
        finally:
            self._is_asking = False
        return self._harmful

    def _has_children(self, process: subprocess.Popen[bytes]) -> bool:
        children = _without(process, census(self._process))[1:]
        return any(harm.matters(child, self._helper_programs()) for child in children)

    def _hear(self, process: subprocess.Popen[bytes]) -> None:
        """Takes the witness's report, and starts another, since it reports only once."""
        time.sleep(_SPREAD)
        after = _without(process, census(self._process))
        numbers, earlier = _report(process)
        before = _without(process, earlier) or self._first_census
        programs = self._helper_programs()
        self._harmful |= {it for it in numbers if not (before and after) or harm.is_harmed(before, after, it, programs)}
        self._stop()
        if process.returncode > 0:
            notify(f"{_CANNOT_WATCH}: {witness.__file__} has failed", page="stopped")
        else:
            self._start()


def _without(process: subprocess.Popen[bytes], found: list[Process]) -> list[Process]:
    return [it for it in found if it.pid != process.pid]


def _has_news(process: subprocess.Popen[bytes]) -> bool:
    """A signal is pending from the moment that it is sent, so this does not depend on when the witness runs."""
    found = look_at(process.pid)
    return found is None or found.is_zombie or bool(found.pending)


def _report(process: subprocess.Popen[bytes]) -> tuple[list[int], list[Process]]:
    found = look_at(process.pid)
    with suppress(subprocess.TimeoutExpired, json.JSONDecodeError):  # it has been suspended or killed, or has left
        numbers, family = json.loads(process.communicate(timeout=_PATIENCE)[0])
        return numbers, [Process(*fields) for fields in family]
    return [number for number in stop_signals() if found and found.pending >> (number - 1) & 1], []
