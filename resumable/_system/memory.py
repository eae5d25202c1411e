"""How much more memory this process may fill. Linux lends any amount, and kills the job that then uses too much."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

#: Where a cgroup has its limit and its use, and the entry for the files in it that can be dropped; by version.
_FILES = {
    2: ("", "memory.max", "memory.current", "inactive_file"),
    1: ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
#: Each says how many of a job's processes are on this machine.
_NEIGHBOURS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def own_share_of_memory(root: Path = Path("/")) -> float:
    """In bytes, of what is free in the machine and in each cgroup above this process. Infinite if not known."""
    free = min(_free_by_limit(root), default=math.inf)
    counts = (int(os.environ[name]) for name in _NEIGHBOURS if os.environ.get(name, "").isdecimal())
    return free / max(next(counts, 1), 1)


def _free_by_limit(root: Path) -> Iterator[int]:
    if "MemAvailable:" in (machine := _table(root / "proc/meminfo")):
        yield 1024 * machine["MemAvailable:"]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, use_file, droppable = _FILES[1 if controllers else 2]
        for above in (Path(group), *Path(group).parents):  # in a container, the mount is the innermost already
            folder = root / "sys/fs/cgroup" / mount / str(above).lstrip("/")
            limit, use = _text(folder / limit_file).strip(), _text(folder / use_file).strip()
            if limit.isdecimal() and use.isdecimal():
                yield int(limit) - int(use) + _table(folder / "memory.stat").get(droppable, 0)


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _text(path).splitlines())}


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
