"""Which other processes on this machine write to a file. Only Linux tells."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress

from resumable._files.journal.journal import listing
from resumable._system.process import command_of, descends_from, open_or_mapped_by

_IN_CLOSE_WRITE, _IN_OPEN = 8, 32
_EVENT = struct.Struct("iIII")


def other_writers(paths: Collection[str]) -> dict[str, set[int]]:
    """Those that have a file open or mapped for writing. This process's own workers do not count."""
    found: dict[str, set[int]] = {}
    for process in (int(name) for name in listing("/proc") if paths and name.isdecimal()):
        held = open_or_mapped_by(process).intersection(paths)
        for path in held if held and not descends_from(process, {os.getpid()}) else ():
            found.setdefault(path, set()).add(process)
    return found


def orphans(processes: Iterable[int], launched: Collection[int]) -> set[int]:
    """Those that are forks of a launch that has ended, by their command and their process group."""
    own = command_of("self")
    found = set()
    for process in processes:
        with suppress(ProcessLookupError):
            if command_of(str(process)) == own and os.getpgid(process) in launched:
                found.add(process)
    return found


class Visits:
    """Hears when a file is opened, and when it is closed after writing. A fork does neither to what it inherits."""

    def __init__(self) -> None:
        self._descriptor = -1
        self._paths: dict[int, str] = {}

    def watch(self, paths: list[str]) -> None:
        self.close()
        if sys.platform != "linux" or not paths:
            return
        library = ctypes.CDLL(None)
        self._descriptor = library.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        for path in paths:
            self._paths[library.inotify_add_watch(self._descriptor, os.fsencode(path), _IN_CLOSE_WRITE | _IN_OPEN)] = (
                path
            )

    def read(self) -> tuple[bool, set[str]]:
        """Whether any may have been opened since the last call, and those that a writer has closed."""
        try:
            data = os.read(self._descriptor, 4096 * _EVENT.size) if self._descriptor >= 0 else b""
        except BlockingIOError:
            data = b""
        closed = {self._paths[watch] for watch, mask, _, _ in _EVENT.iter_unpack(data) if mask & _IN_CLOSE_WRITE}
        is_deaf = -1 in self._paths  # the user's quota of watches is used up
        return is_deaf or bool(data), closed

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self._paths = -1, {}
