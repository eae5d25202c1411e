"""Other arguments give another default directory. So a new run points to the one that the user may have meant."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

import xxhash

from resumable._errors import Damaged, notify
from resumable._progress import describe
from resumable._storage.directory.ownership import PREFIX
from resumable._storage.directory.store import Store

#: It has a hash of each argument, since one may be a secret.
_FILE = f"{PREFIX}arguments.txt"
_MOST_RUNS = 200


def tell_of_a_near_run(store: Store, arguments: list[str]) -> None:
    """For a run in its default directory, which it has claimed."""
    if store.names():
        return
    marks = _marks(arguments)
    store.put(_FILE, "\n".join(marks).encode(), durable=False)
    others = {file.parent: set(file.read_text("ascii", "replace").split()) for file in _of_the_same_script(store)}
    for folder in sorted(others, key=lambda it: len(others[it] ^ set(marks))):
        if (where := _position(Store(folder))) is None:
            continue
        differing = [word for word, mark in zip(arguments, marks) if mark not in others[folder]]
        in_what = f" in {shlex.join(differing):.200}" if differing else ""
        notify(
            f"this is a new run, since its arguments differ{in_what} from those of one that is at {where}. To go on "
            f"from that one with these arguments, put --dir {shlex.quote(os.path.relpath(folder))} before the script.",
            page="setting-changed",
        )
        return


def _marks(arguments: list[str]) -> list[str]:
    """A value is known together with the flag before it."""
    flags = ["", *(word if word.startswith("-") else "" for word in arguments)]
    words = (word if word.startswith("-") else f"{flag} {word}" for flag, word in zip(flags, arguments))
    return [xxhash.xxh32_hexdigest(os.fsencode(word)) for word in words]


def _of_the_same_script(store: Store) -> list[Path]:
    """The newest first."""
    own = Path(str(store))
    script = own.name.rpartition("-")[0]
    files = (it / _FILE for it in own.parent.iterdir() if it != own and it.name.rpartition("-")[0] == script)
    readable = (file for file in files if os.access(file, os.R_OK))
    return sorted(readable, key=os.path.getmtime, reverse=True)[:_MOST_RUNS]


def _position(store: Store) -> str | None:
    try:
        return next((describe(store.manifest(name).progress) for name in store.names()[-1:]), None)
    except (Damaged, OSError):  # its own job may be deleting that checkpoint just now
        return None
