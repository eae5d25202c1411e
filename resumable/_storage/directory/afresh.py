"""Moves all that a run has written into a folder under `set-aside/`, which is itself a valid run directory."""

from itertools import count

from resumable._storage.directory.history import HISTORY
from resumable._storage.directory.identity import ID, NOTES
from resumable._storage.directory.ownership import INCOMPLETE
from resumable._storage.directory.status import STATUS
from resumable._storage.directory.store import LOG_ORIGINS, SET_ASIDE, SNAPSHOTS, Store

_PREFIX = "run-"
_MOST_BYTES = 16 << 20


def set_run_aside(store: Store) -> str | None:
    """Returns the new folder, or None if there was no checkpoint, snapshot or log. Other people's files stay."""
    volume = store.volume
    series = [f"{parent}/{name}" for parent in (SNAPSHOTS, LOG_ORIGINS) for name in store.listing(parent)]
    series = list(filter(store.folders, series))
    folders = store.put_aside()
    for parent in [*series, ""]:  # oldest first, so that a kill leaves a run that can go on
        folders += store.folders(parent)
    folders += filter(store.listing, [store.start_from()])
    taken = store.listing(SET_ASIDE)
    target = next(f"{SET_ASIDE}/{name}" for number in count(1) if (name := f"{_PREFIX}{number}") not in taken)
    for folder in folders:
        volume.move(folder, f"{target}/{folder}")
    for file in set(store.listing("")) & {ID, NOTES, STATUS, HISTORY, INCOMPLETE}:
        if folders:
            store.put(f"{target}/{file}", store.file("", file, _MOST_BYTES).tobytes())
        volume.remove(file)
    for emptied in [*series, *{name.partition("/")[0] for name in series}]:
        volume.remove(emptied)
    return target if folders else None
