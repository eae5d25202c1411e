"""Which file system a path is on."""

import os
import re
from pathlib import Path
from typing import NamedTuple

MOUNTS = Path("/proc/self/mounts")


class Mount(NamedTuple):
    source: str
    folder: str
    kind: str


def mount_of(path: Path) -> Mount | None:
    lines = MOUNTS.read_bytes().splitlines() if os.access(MOUNTS, os.R_OK) else []
    mounts = {mount.folder: mount for mount in (Mount(*map(_unescaped, line.split()[:3])) for line in lines)}
    real = Path(os.path.realpath(path))
    return next((mounts[str(above)] for above in (real, *real.parents) if str(above) in mounts), None)


def mounted_by(source: str, path: Path) -> str | None:
    """The mount that holds the path, if its source has this name."""
    mount = mount_of(path)
    return mount.folder if mount and mount.source == source else None


def _unescaped(word: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), word))
