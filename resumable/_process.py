"""What the system knows of this process. Linux tells in `/proc`; elsewhere it takes psutil."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path


def files_being_written() -> list[str]:
    """Returns the files that this process has open for writing, including those opened from C."""
    if sys.platform != "linux":
        import psutil

        return [file.path for file in psutil.Process().open_files() if getattr(file, "mode", "w") != "r"]
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # closed since it was listed
            if link.lstat().st_mode & 0o200 and link.is_file():
                found.append(os.readlink(link))
    return found


def started_at() -> float:
    if sys.platform != "linux":
        import psutil

        return psutil.Process().create_time()
    ticks_after_boot = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks_after_boot / os.sysconf("SC_CLK_TCK")
