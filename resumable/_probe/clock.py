"""A racing clock for one of the drill's runs. Whatever changes with it is a timing.

This is loaded as the interpreter starts, so it imports only the standard library.
"""

import os
import sys
import time
from collections.abc import Callable

VARIABLE = "RESUMABLE_DRILL_RACING_CLOCK"
#: Seconds gained at each reading: enough to show in hours, minutes, seconds and their fractions alike.
LEAP = 3723.456789
_LIBRARY = os.path.dirname(os.__file__) + os.sep


class _Racing:
    """A clock that leaps ahead for user code. A plain function would become a method if stored on a class."""

    readings = 0

    def __init__(self, read: Callable[[], float], leap: float) -> None:
        self.read, self.leap = read, leap

    def __call__(self) -> float:
        caller = sys._getframe().f_back
        if caller is None or not _is_users(caller.f_code.co_filename, str(caller.f_globals.get("__name__"))):
            return self.read()  # a library's time-outs must go on working
        _Racing.readings += 1
        return self.read() + _Racing.readings * self.leap


def _is_users(file: str, module: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file or file.startswith((_LIBRARY, "<frozen"))
    return not is_installed and module.partition(".")[0] not in ("resumable", "resumable_adapters")


def install() -> None:
    """Patches the clocks for the rest of the process, since the code after training reads them too."""
    if os.environ.get(VARIABLE) and not hasattr(time.time, "leap"):
        for name in ("time", "perf_counter", "monotonic", "process_time"):
            setattr(time, name, _Racing(getattr(time, name), LEAP))
            setattr(time, f"{name}_ns", _Racing(getattr(time, f"{name}_ns"), int(LEAP * 1e9)))
