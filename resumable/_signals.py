"""Turns signals into a request to stop, for the length of a run."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def catching(numbers: Iterable[signal.Signals], on_signal: Callable[[signal.Signals], None]) -> Iterator[None]:
    """The program's own handlers are put back, and run only then: a flag that one sets must not get into the save.

    Off the main thread Python allows no handlers.
    """
    process = os.getpid()
    previous: dict[int, Any] = {}
    owed: set[int] = set()

    def handle(number: int, frame: FrameType | None) -> None:
        if os.getpid() != process:  # a forked child must end as it would have without us
            signal.signal(number, previous[number])
            signal.raise_signal(number)
            return
        if callable(previous[number]) and previous[number] is not signal.default_int_handler:
            owed.add(number)
        on_signal(signal.Signals(number))

    try:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            previous[number] = signal.getsignal(number) or signal.SIG_DFL  # None, if it was set from C
            signal.signal(number, handle)
        yield
    finally:
        for caught, handler in previous.items():
            if signal.getsignal(caught) is handle:  # else the program set one of its own meanwhile
                signal.signal(caught, handler)
        for caught in owed:
            previous[caught](caught, sys._getframe())
