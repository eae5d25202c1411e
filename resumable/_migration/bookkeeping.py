"""Takes over the bookkeeping of a run that release 1.1 or an earlier one stored.

Those used names that a user's files may have too. So the files are copied, and never changed or removed.
"""

import json
from contextlib import suppress

import msgspec

from resumable._errors import Damaged
from resumable._storage.directory.identity import ID, NOTES, NotesFile, read_id
from resumable._storage.directory.ownership import PREFIX
from resumable._storage.directory.status import STATUS, read_status
from resumable._storage.directory.store import Store

_MOST_BYTES = 16 << 20


def take_over_bookkeeping(store: Store) -> None:
    """Only the process that writes calls this. It does nothing once the run has an id under today's name."""
    if ID in store.listing("") or not (store.names() or store.snapshots()):
        return
    with suppress(Damaged, msgspec.DecodeError):  # then there is none, or it is the user's
        text = store.file("", NOTES.removeprefix(PREFIX), _MOST_BYTES).tobytes()
        store.put(NOTES, json.dumps(msgspec.json.decode(text, type=NotesFile)).encode())
    if read_status(store) is not None and STATUS not in store.listing(""):
        store.put(STATUS, store.file("", STATUS.removeprefix(PREFIX), _MOST_BYTES).data)
    if (found := read_id(store, ID.removeprefix(PREFIX))) is not None:
        store.put(ID, f"{found}\n".encode())
