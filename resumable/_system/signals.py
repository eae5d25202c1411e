"""Turns signals into a request to stop, for the length of a run."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

#: For each `catching` that is in effect: its handler, and by signal the one that it replaced.
_in_effect: list[tuple[Any, dict[int, Any]]] = []
_forking = threading.local()


@contextmanager
def catching(numbers: Iterable[signal.Signals], on_signal: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Sends these signals to `on_signal`. The program's own handlers run on exit, so no flag they set is saved.

    A forked child gets the program's handlers back at once. Off the main thread Python allows no handlers.
    """
    previous: dict[int, Any] = {}
    owed: set[int] = set()

    def handle(number: int, frame: FrameType | None) -> None:
        if callable(previous[number]) and previous[number] is not signal.default_int_handler:
            owed.add(number)
        on_signal(signal.Signals(number))

    _in_effect.append(entry := (handle, previous))
    try:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if number.name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN:  # as under `nohup`
                continue
            previous[number] = signal.getsignal(number) or signal.SIG_DFL  # None, if it was set from C
            signal.signal(number, handle)
        yield
    finally:
        if entry in _in_effect:
            _put_back(*entry)
            _in_effect.remove(entry)
            for caught in owed:
                previous[caught](caught, sys._getframe())


def stop_signals() -> set[int]:
    """Returns the signals on which the current run saves and stops. Helper processes must survive them."""
    return {number for _, previous in _in_effect for number in previous}


def is_caught(number: int) -> bool:
    """Whether this signal goes to the run. The program may have set a handler of its own since the run began."""
    return any(signal.getsignal(number) is handle for handle, _ in _in_effect)


@contextmanager
def blocked(numbers: Collection[int]) -> Iterator[None]:
    """Holds these signals back until the block ends. A process started inside the block inherits the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _put_back(handle: Any, previous: dict[int, Any]) -> None:
    for caught, handler in previous.items():
        if signal.getsignal(caught) is handle:  # else the program set one of its own meanwhile
            signal.signal(caught, handler)


def _before_fork() -> None:
    """Blocks the stop signals across a fork, or one that reached the child before its handlers were reset is lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals()) if _in_effect else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    while _in_effect:
        _put_back(*_in_effect.pop())
    _after_fork()


if hasattr(os, "register_at_fork"):  # fork hooks cannot be unregistered, but these do nothing outside a run
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
