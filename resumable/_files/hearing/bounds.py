"""Which paths are the program's state. Caches, temporary folders, other runs and the shell's files are not."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Protocol

from resumable._system.process import descriptors

JOURNAL = "resumable-journal"

_SYSTEM = ("/dev", "/proc", "/sys", "/run")
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
_CACHE_NAMES = frozenset(
    (JOURNAL, "__pycache__", "site-packages", "dist-packages", ".cache", ".git", ".ipynb_checkpoints", ".locks")
)
_COMPILED = (JOURNAL, "__pycache__", "torchinductor_", ".triton")
_CACHE_VARIABLE = re.compile(r".*_CACHE(_DIR|_HOME|_PATH)?|(HF|TORCH|KERAS)_HOME|TORCH_EXTENSIONS_DIR|MPLCONFIGDIR")
#: A lock is shared with other processes, and only works while its file stays.
_LOCKS = (".lock", ".pid", "-shm")


def _ancestors(folder: str) -> Iterable[str]:
    yield folder
    while (parent := os.path.dirname(folder)) != folder:
        yield (folder := parent)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


class Covering(Protocol):
    def covers(self, path: str) -> bool: ...

    def is_spared(self, path: str) -> bool: ...


class Bounds:
    """The nearest folder that is known decides. So a project under `/tmp` counts, and a `TMPDIR` inside it does not.

    `homes` are the working directory and the run's. `ignored` are paths or patterns, and `spares` has the last word.
    """

    def __init__(
        self, homes: Iterable[str], ignored: Iterable[str] = (), spares: Callable[[str], object] = lambda path: False
    ) -> None:
        self._ignored, self._spares = list(ignored), spares
        self._user = os.path.realpath(os.path.expanduser("~"))
        temporary = {os.path.realpath(folder) for folder in (*_TEMPORARY, tempfile.gettempdir())}
        caches = (value for name, value in os.environ.items() if value and _CACHE_VARIABLE.fullmatch(name))
        self._known = dict.fromkeys([*_SYSTEM, *temporary, *map(os.path.realpath, caches)], False)
        self._known["/run/media"] = True  # where a desktop mounts an external disk
        for home in map(os.path.realpath, homes):
            project = next((it for it in _ancestors(home) if os.path.dirname(it) in temporary), home)
            self._known |= {home: True, project: self._known.get(project, True) or project == home}
        self._redirected = _redirected()
        self._covers_folder = lru_cache(4096)(self._decide)

    def covers(self, path: str) -> bool:
        if not os.path.isabs(path) or path.endswith(_LOCKS):
            return False
        # Its own name counts too, since it may be a folder.
        if os.path.basename(path) in _CACHE_NAMES or self._known.get(path) is False:
            return False
        return self._covers_folder(os.path.dirname(path)) and not self.is_spared(path)

    def is_spared(self, path: str) -> bool:
        """Whether this launch leaves the path alone, whatever an earlier one has recorded of it."""
        return path in self._redirected or self.is_ignored(path) or bool(self._spares(path))

    def may_hold_output(self, path: str) -> bool:
        """Whether a replay must not write over the file, though it may be out of bounds."""
        is_compiled = any(part.startswith(_COMPILED) for part in path.split(os.sep))
        is_a_stream_or_lock = path in self._redirected or path.endswith(_LOCKS) or path.startswith(("/proc/", "/sys/"))
        return not (is_compiled or is_a_stream_or_lock or self._spares(path))

    def is_ignored(self, path: str) -> bool:
        return any(_is_named_by(path, name) for name in self._ignored)

    def _decide(self, folder: str) -> bool:
        for it in _ancestors(folder):
            if it in self._known:
                return self._known[it]
            parent, name = os.path.split(it)
            is_a_programs_own = parent == self._user and name.startswith(".")  # such as ~/.keras
            if is_a_programs_own or name in _CACHE_NAMES or os.path.exists(os.path.join(it, "CACHEDIR.TAG")):
                return False
            if _is_a_run(it) and not any(is_within(home, it) for home, counts in self._known.items() if counts):
                return False
        return True


def _is_named_by(path: str, name: str) -> bool:
    return is_within(path, name) or fnmatchcase(path, name) or fnmatchcase(path, os.path.join(name, "*"))


def _redirected() -> set[str]:
    """The files behind the standard streams, and any others that the parent has open under the same number."""
    parents = descriptors(os.getppid())
    return {path for number, path in descriptors().items() if number <= 2 or parents.get(number) == path}


def _is_a_run(folder: str) -> bool:
    """The second pair is an earlier release's."""
    marks = (("resumable-id.txt",), ("id.txt", "writer.lock"))
    return any(all(os.path.exists(os.path.join(folder, name)) for name in names) for names in marks)
