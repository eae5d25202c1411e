"""Which names in a run's directory are the library's. Users often give their output folder, so the rest is theirs.

Bookkeeping has names that begin with `resumable-`. They are not hidden, so that `rm -r run/*` starts a new run.
A folder with a checkpoint's name is ours only if what it holds proves that.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

from resumable._storage.directory.volume import TEMPORARY
from resumable._storage.format.draft import REST
from resumable._storage.format.format import MANIFEST

PREFIX = "resumable-"
#: Present while a folder is being written or deleted. It tells such a folder from one that lost its manifest.
INCOMPLETE = f"{PREFIX}incomplete"
EARLIER_INCOMPLETE = "incomplete"
#: A marker may go on to name the files that are ours, one to a line. Otherwise all safetensors beside it are.
MARKER_TEXT = b"This is no checkpoint. Leave it to the run, as other checkpoints may need its files.\n"

NUMBERED = re.compile(r"ckpt-(\d{8,18})")
#: The name of a checkpoint's folder in `set-aside/`.
PUT_ASIDE = re.compile(r"(.+-)?ckpt-\d{8,18}-(damaged|rolled-back|\d+-other-files)(-\d+)?")
_MANIFEST_HEAD = re.compile(rb'\{"checksum": "[0-9a-f]{16}", "(parity|format)": ')

#: Gives the first bytes of one of a folder's files, or none if it cannot be read.
Peek = Callable[[str], bytes]


def is_data(file: str) -> bool:
    return file.endswith(".safetensors") and not file.startswith(TEMPORARY)


def is_temporary(file: str) -> bool:
    name = file.removeprefix(f"{TEMPORARY}-")
    return name != file and (is_data(name) or name in (MANIFEST, INCOMPLETE, EARLIER_INCOMPLETE))


def _has_our_data(files: Collection[str]) -> bool:
    """Every checkpoint has such a file, if only for the random generators."""
    return any(file.startswith(REST) and is_data(file) for file in files)


def markers(files: Collection[str], peek: Peek) -> set[str]:
    """The files that mark a folder as being written or deleted. Earlier releases used a name that a user may too."""
    found = {INCOMPLETE}.intersection(files)
    if EARLIER_INCOMPLETE in files and (_has_our_data(files) or peek(EARLIER_INCOMPLETE) == MARKER_TEXT):
        found.add(EARLIER_INCOMPLETE)
    return found


def is_ours(files: Collection[str], peek: Peek) -> bool:
    """Whether the library made a numbered folder that has these files."""
    if _has_our_data(files) or markers(files, peek) or f"{TEMPORARY}-{INCOMPLETE}" in files:
        return True
    return MANIFEST in files and _MANIFEST_HEAD.match(peek(MANIFEST)) is not None
