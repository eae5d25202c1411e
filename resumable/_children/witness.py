"""A small process that stands among the program's children, and tells whether a signal came to them too.

A process cannot tell a signal to itself from one to its whole job. Nor can it look at its children in time: its
handler may run long after they were collected, and `os.system` hides Ctrl-C from it altogether. So the witness keeps
a recent census of them. When a signal comes, it prints the signal and the census from just before, and exits.

It is run as a script with the stop signals blocked, so it imports only the standard library. It needs Linux's `/proc`.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from typing import NamedTuple

PERIOD = 0.2  # seconds


class Process(NamedTuple):
    pid: int
    started: int
    is_zombie: bool
    #: Its page faults, and those of the children that it has collected. The latter grows with each one of them.
    faults: int
    collected: int
    #: Masks of signals.
    ignored: int
    caught: int
    pending: int
    command: str

    @property
    def key(self) -> tuple[int, int]:
        """Unlike a pid, it is not used again."""
        return self.pid, self.started


def _read(path: str) -> str:
    with open(f"/proc/{path}", errors="replace") as file:
        return file.read()


def look_at(pid: int) -> Process | None:
    """None if the process is gone, or the system does not tell."""
    with suppress(OSError, LookupError):
        stat = _read(f"{pid}/stat").rpartition(")")[2].split()
        status = {name: value for name, _, value in (it.partition(":") for it in _read(f"{pid}/status").splitlines())}
        ignored, caught, pending = (int(status[name], 16) for name in ("SigIgn", "SigCgt", "ShdPnd"))
        command = _read(f"{pid}/cmdline").replace("\0", " ")[:500]
        started, faults, collected = int(stat[19]), int(stat[7]), int(stat[8])
        return Process(pid, started, stat[0] in "ZX", faults, collected, ignored, caught, pending, command)
    return None


def children_of(pid: int) -> list[Process]:
    pids: list[str] = []
    with suppress(OSError):  # it has ended
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):  # the thread has
                pids += _read(f"{pid}/task/{thread}/children").split()
    return [child for child in map(look_at, map(int, pids)) if child is not None]


def census(pid: int) -> list[Process]:
    """A process, and then its children."""
    itself = look_at(pid)
    return [itself, *children_of(pid)] if itself else []


def _is_in_the_way(parent: int, family: list[Process]) -> bool:
    """Whether the program is waiting for any child to end, as in `os.wait()`, and has no other."""
    with suppress(OSError):
        return len(family) == 2 and _read(f"{parent}/wchan") == "do_wait"
    return False


def main(parent: int) -> None:
    history: list[list[Process]] = []
    times_in_the_way = 0
    while os.getppid() == parent and times_in_the_way < 3:
        family = census(parent)
        if pending := signal.sigpending():
            # Not the newest census, since a scheduler may have signalled the children one by one.
            print(json.dumps([sorted(pending), history[0] if len(history) == 2 else []]))
            return
        is_unchanged = bool(history and family) and family[0].collected == history[-1][0].collected
        times_in_the_way = times_in_the_way + 1 if is_unchanged and _is_in_the_way(parent, family) else 0
        history = [*history[-1:], family]
        time.sleep(PERIOD)


if __name__ == "__main__":
    main(int(sys.argv[1]))
