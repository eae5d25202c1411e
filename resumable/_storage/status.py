"""`status.json`: where a run stands between its checkpoints, for `resumable status`."""

import json
import threading
import time
from typing import Any

from resumable._errors import notify
from resumable._progress import Progress
from resumable._storage.store import Store

STATUS = "status.json"
INTERVAL = 2.0


class Status:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread: threading.Thread | None = None
        self._has_failed = False

    def post(self, state: str, progress: list[Progress]) -> None:
        """Never makes training wait, unless the run is over."""
        if self._thread is not None and self._thread.is_alive():
            if state == "running":
                return
            self._thread.join()
        status = {"state": state, "updated": time.time(), "progress": [loop.to_dict() for loop in progress]}
        self._thread = threading.Thread(target=self._write, args=(json.dumps(status),), name="resumable-status")
        self._thread.start()
        if state != "running":
            self._thread.join()

    def _write(self, text: str) -> None:
        try:
            self._store.volume.put(STATUS, lambda path: path.write_text(text), durable=False)
        except OSError as error:  # no reason to stop training; a save that fails is
            if not self._has_failed:
                notify(f"could not update {self._store}/{STATUS}: {error}")
            self._has_failed = True


def read_status(store: Store) -> dict[str, Any] | None:
    if STATUS not in store.volume.list(""):
        return None
    return dict(json.loads(store.volume.read(STATUS).tobytes()))
