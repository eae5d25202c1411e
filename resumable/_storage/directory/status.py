"""`resumable-status.json`: where a run stands between its checkpoints, for `resumable status`."""

import json
import threading
import time

import msgspec
import numpy as np
from msgspec import Struct

from resumable._arrays import PAGE
from resumable._credentials.known import hide
from resumable._errors import MALFORMED, Damaged, ResumeError, notify
from resumable._progress import Progress
from resumable._storage.directory.history import HISTORY
from resumable._storage.directory.identity import ID
from resumable._storage.directory.ownership import PREFIX
from resumable._storage.directory.store import Store
from resumable._storage.directory.volume import Disk
from resumable._system.retry import is_out_of_room

STATUS = f"{PREFIX}status.json"
INTERVAL = 2.0
_MOST_BYTES = 16 << 20


class Posted(Struct):
    state: str
    progress: list[Progress]
    #: Why the last save has failed, if it has.
    failure: str | None = None
    updated: float = 0


class Status:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread: threading.Thread | None = None
        self._has_failed = False
        self._history = ""
        self.failure: str | None = None
        #: Set once another job has taken the directory over.
        self.refusal: ResumeError | None = None

    def post(self, state: str, progress: list[Progress], history: str = "") -> None:
        """Writes the status in a thread, and waits for the write only if `state` is other than "running"."""
        if self._thread is not None and self._thread.is_alive():
            if state == "running":
                return
            self._thread.join()
        status = {"state": state, "updated": time.time(), "progress": [loop.to_dict() for loop in progress]}
        text = json.dumps(status | {"failure": self.failure and hide(self.failure)[:1000]}).encode()
        self._thread = threading.Thread(target=self._write, args=[text, history], name="resumable-status")
        self._thread.start()
        if state != "running":
            self._thread.join()

    def _write(self, text: bytes, history: str) -> None:
        try:
            self._put(text + b" " * (-len(text) % PAGE))
            if history != self._history:
                self._put_history(history)
        except ResumeError as error:
            self.refusal = error
        except OSError as error:  # no reason to stop training
            if not self._has_failed:
                notify(f"could not update {self._store}/{STATUS}: {error}")
            self._has_failed = True

    def _put_history(self, history: str) -> None:
        try:
            self._store.put(HISTORY, history.encode(), durable=False)
            self._history = history
        except OSError as error:
            if not is_out_of_room(error):  # which a save tells of
                raise

    def _put(self, text: bytes) -> None:
        try:
            self._store.put(STATUS, text, durable=False)
        except OSError as error:
            if not (is_out_of_room(error) and isinstance(disk := self._store.volume, Disk)):
                raise
            # The file fills a whole block so that there is room in it to tell of a full disk.
            disk.patch(STATUS, {0: np.frombuffer(text.ljust(disk.size(STATUS)), np.uint8)})


def read_status(store: Store) -> Posted | None:
    """The posted status, or None if it is unreadable. The file is never synced, so a power cut may leave it zeroed."""
    is_of_an_earlier_release = not {ID, STATUS}.intersection(store.listing(""))
    file = STATUS.removeprefix(PREFIX) if is_of_an_earlier_release else STATUS
    try:
        return msgspec.convert(json.loads(store.file("", file, _MOST_BYTES).tobytes()), Posted)
    except (Damaged, *MALFORMED):
        return None
