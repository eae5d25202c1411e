"""What the system knows of this process. Linux tells in `/proc`; elsewhere it takes psutil."""

import json
import os
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


def files_being_written() -> list[str]:
    """Returns the files that this process has open for writing, including those opened from C."""
    if sys.platform != "linux":
        import psutil

        return [file.path for file in psutil.Process().open_files() if getattr(file, "mode", "w") != "r"]
    return _written_by("self")


def _written_by(process: str) -> list[str]:
    found = []
    for link in _listed(f"/proc/{process}/fd"):
        with suppress(OSError):  # closed since it was listed
            if os.lstat(link).st_mode & 0o200 and os.path.isfile(link):
                found.append(os.readlink(link))
    return found


def _listed(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except OSError:  # the process has ended, or is another user's
        return []


def descriptors(process: int | None = None) -> dict[int, str]:
    """What a process has open, by number. Only Linux tells of another process."""
    if sys.platform != "linux":
        return {number: path for number in range(3) if process is None and (path := path_of(number))}
    found = {}
    for link in _listed(f"/proc/{process or 'self'}/fd"):
        with suppress(OSError):  # closed since it was listed
            found[int(os.path.basename(link))] = os.readlink(link)
    return found


def descriptors_of(paths: Collection[str]) -> list[int]:
    """The numbers under which this process has these files open for writing."""
    if not paths:
        return []
    if sys.platform != "linux":
        import psutil

        return [file.fd for file in psutil.Process().open_files() if file.path in paths and file.fd >= 0]
    numbers = (number for number, path in descriptors().items() if path in paths)
    return [number for number in numbers if os.lstat(f"/proc/self/fd/{number}").st_mode & 0o200]


def path_of(descriptor: int) -> str | None:
    """The name that an open file has now. None if it has none."""
    if sys.platform != "linux":
        import psutil

        status = os.fstat(descriptor)
        paths = (file.path for file in psutil.Process().open_files())
        return next((path for path in paths if os.path.exists(path) and os.path.samestat(os.stat(path), status)), None)
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    return path if path.startswith("/") and not path.endswith(" (deleted)") else None


class Mapping(NamedTuple):
    start: int
    end: int
    path: str
    offset: int


def mappings(process: int | None = None) -> list[Mapping]:
    """Where this process, or another, can write to a file through memory. In the order of the addresses."""
    try:
        lines = Path(f"/proc/{process or 'self'}/maps").read_bytes().splitlines()
    except OSError:  # this is not Linux; or the process has ended, or is another user's
        return []
    found = []
    for bounds, _, offset, _, _, *name in (line.split(maxsplit=5) for line in lines if b" rw-s " in line):
        if name and os.path.isfile(name[0]):
            start, end = (int(it, 16) for it in bounds.split(b"-"))
            found.append(Mapping(start, end, os.fsdecode(name[0]), int(offset, 16)))
    return found


def mapped_files(process: int | None = None) -> set[str]:
    return {it.path for it in mappings(process)}


def open_or_mapped_by(process: int) -> set[str]:
    """The files that another process can write to. Only Linux tells."""
    return mapped_files(process).union(_written_by(str(process)))


def is_appending(descriptor: int) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)


def try_lease(descriptor: int) -> bool:
    """If nobody else has the file open, makes whoever opens it wait until this descriptor is closed."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the usual signal for a waiting opener would end us
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError:  # it is open elsewhere, or another user's, or on a disk without leases
        return False
    return True


def written_by_others(paths: Collection[str], job: Collection[int]) -> dict[str, bool]:
    """The paths that a process on this machine has open for writing, other than the `job`'s and their descendants.

    True for each whose holders all run the same command as this process.
    """
    found: dict[str, bool] = {}
    for process in filter(str.isdecimal, map(os.path.basename, _listed("/proc") if paths else ())):
        held = [path for path in _written_by(process) if path in paths]
        for path in held if held and not descends_from(int(process), job) else ():
            found[path] = found.get(path, True) and command_of(process) == command_of("self")
    return found


def descends_from(process: int, ancestors: Collection[int]) -> bool:
    with suppress(OSError):  # it has ended
        while process > 1 and process not in ancestors:
            process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return process in ancestors


def command_of(process: str) -> bytes:
    try:
        return Path(f"/proc/{process}/cmdline").read_bytes()
    except OSError:  # it has ended
        return b""


def is_a_fork() -> bool:
    """Whether this process began with its modules loaded. Only Linux tells."""
    if sys.platform != "linux":
        return False
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & 0x40)  # PF_FORKNOEXEC


#: The system counts in ticks, so `started_at` is early by up to this many seconds. No script has begun within them.
START_ROUNDING = 0.01


def started_at() -> float:
    if sys.platform != "linux":
        import psutil

        return psutil.Process().create_time()
    ticks_after_boot = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks_after_boot / os.sysconf("SC_CLK_TCK")


#: The words of `resumable run`, if that has started this process's script.
launched_with: list[str] = []


def launch_command() -> list[str] | None:
    """What starts this job again, as for another rank. None unless `resumable run` has started it."""
    return [sys.executable, "-m", "resumable", *launched_with] if launched_with else None


_RANKS = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "JAX_PROCESS_ID", "TPU_WORKER_ID")


def launched_rank() -> int:
    """As far as it can be told before the script has run."""
    return rank_in_the_environment() or 0


def rank_in_the_environment() -> int | None:
    return next((int(os.environ[name]) for name in _RANKS if os.environ.get(name, "").isdecimal()), _tensorflows_rank())


def _tensorflows_rank() -> int | None:
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    task, chiefs = config.get("task", {}), config.get("cluster", {}).get("chief", ())
    return int(task.get("index", 0)) + len(chiefs) * (task.get("type") != "chief") if task else None
