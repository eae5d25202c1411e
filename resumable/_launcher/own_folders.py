"""The folders that the first launch's set-up code made for its output. A resume makes the same ones.

Each looks missing until it does so, and then it is simply there. So the script finds the same free name as at first.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import islice

import msgspec

from resumable._storage.directory.status import INTERVAL

_MOST_LOOKED_AT = 1000
#: In bytes, above the settings and sources that a script puts in a new folder.
_A_DOWNLOAD = 1 << 20


class Made(msgspec.Struct):
    #: From the working directory of the launch, so that a project can be moved.
    path: bytes
    #: Its name has a stamp of the first launch.
    is_unique: bool


def still_ours(made: list[Made], loops_began: float, last_alive: float) -> list[bytes]:
    """Of those that are there, the ones that hold this run's output."""
    paths = ((os.path.abspath(it.path), it.is_unique) for it in made if os.path.isdir(it.path))
    return [path for path, is_unique in paths if is_unique or _is_our_output(path, loops_began, last_alive)]


def inside(made: list[Made], folders: set[bytes]) -> Iterator[bytes]:
    """The others that lie below one of these."""
    prefixes = tuple(os.path.join(folder, b"") for folder in folders)
    paths = (os.path.abspath(it.path) for it in made)
    return (path for path in paths if path.startswith(prefixes) and path not in folders)


def _is_our_output(folder: bytes, loops_began: float, last_alive: float) -> bool:
    files = list(islice(_files_in(folder), _MOST_LOOKED_AT))
    changed = [file.st_ctime for file in files]
    # If all of it is later, it was deleted, and another job has made one of the same name.
    if min([os.stat(folder).st_ctime, *changed]) > last_alive + INTERVAL:
        return False
    if not changed or max(changed) >= loops_began:
        return True
    # What the loops have left alone may be data, which set-up code should not have to make again.
    is_numbered = folder[-1:].isdigit()
    return is_numbered and sum(file.st_size for file in files) < _A_DOWNLOAD


def _files_in(folder: bytes) -> Iterator[os.stat_result]:
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                yield os.lstat(os.path.join(parent, name))
            except FileNotFoundError:  # another rank's set-up code is at work
                continue
