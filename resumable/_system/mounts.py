"""Which file system a path is on."""

import os
import re
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")


def mounted_by(source: str, path: Path) -> str | None:
    """The mount that holds the path, if its source has this name."""
    lines = MOUNTS.read_bytes().splitlines() if os.access(MOUNTS, os.R_OK) else []
    sources = {_unescaped(words[1]): _unescaped(words[0]) for words in map(bytes.split, lines)}
    real = Path(os.path.realpath(path))
    folder = next((str(above) for above in (real, *real.parents) if str(above) in sources), "")
    return folder if sources.get(folder) == source else None


def _unescaped(word: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), word))
