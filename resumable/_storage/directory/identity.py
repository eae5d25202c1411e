"""What stays the same in all launches of a run, apart from its checkpoints: its id, and its services' notes."""

from __future__ import annotations

import json
import secrets
import time
from contextlib import suppress
from functools import cached_property

import msgspec

from resumable._errors import Damaged, ResumeError, notify
from resumable._storage.directory.ownership import PREFIX
from resumable._storage.directory.store import Store

ID, NOTES = f"{PREFIX}id.txt", f"{PREFIX}notes.json"
#: The program, and the notes by their keys.
NotesFile = tuple[str, dict[str, str]]
_MOST_BYTES = 16 << 20
_PATIENCE = 600  # seconds


def new_id() -> str:
    return secrets.token_hex(8)  # not from a generator that the program seeds


def _keep(store: Store, file: str, text: str) -> None:
    try:
        store.put(file, text.encode())
    except OSError as error:
        notify(f"could not write {store}/{file}, so a resume will be a new run to an experiment tracker: {error}")


def read_id(store: Store, file: str = ID) -> str | None:
    with suppress(Damaged):
        text = store.file("", file, _MOST_BYTES).tobytes().strip()
        return text.decode() if text.isalnum() else None
    return None


def establish_id(store: Store) -> str:
    """Returns the run's id, and first makes and stores one if it has none. Only the process that writes calls this."""
    if (found := read_id(store)) is None:
        _keep(store, ID, f"{(found := new_id())}\n")
    return found


def await_id(store: Store) -> str:
    """Waits until rank 0 has written the run's id, and returns it. The other ranks call this."""
    deadline = time.monotonic() + _PATIENCE
    while (found := read_id(store)) is None:
        if time.monotonic() > deadline:
            raise ResumeError(
                f"rank 0 has not written {store}/{ID}. Every rank must enter the run, on one directory.", page="ranks"
            )
        time.sleep(0.05)
    return found


class Notes:
    """The notes that experiment trackers keep across the launches of a run.

    `program` stands for the command and its script. If that has changed and there is no checkpoint, the steps that
    earlier launches logged were another experiment's. Their notes are then dropped.
    """

    def __init__(self, store: Store, program: str) -> None:
        self._store, self._program = store, program

    @cached_property
    def earlier(self) -> dict[str, str]:
        """The notes that earlier launches left, as this launch found them."""
        if NOTES not in self._store.volume.list(""):
            return {}
        try:
            text = self._store.file("", NOTES, _MOST_BYTES).tobytes()
            program, notes = msgspec.json.decode(text, type=NotesFile)
        except (Damaged, msgspec.DecodeError) as error:
            notify(f"{self._store}/{NOTES} is damaged, so experiment trackers begin new runs: {error}")
            return {}
        return notes if program == self._program or self._store.names() else {}

    @cached_property
    def now(self) -> dict[str, str]:
        return dict(self.earlier)

    def set(self, key: str, value: str) -> None:
        if self.now.get(key) != value:
            self.now[key] = value
            _keep(self._store, NOTES, json.dumps([self._program, self.now]))
