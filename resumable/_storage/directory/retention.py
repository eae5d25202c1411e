"""Which checkpoints go. The last good one never does."""

from __future__ import annotations

from resumable._errors import Damaged
from resumable._storage.directory.store import Store


def last_good(store: Store, names: list[str]) -> list[str]:
    """The newest whose weights are finite; and if that one is not exact, then also the newest that is both."""
    found: list[str] = []
    for name in reversed(names):
        summary = store.summary(name)
        if summary.is_finite and (summary.is_exact or not found):
            found.append(name)
        if summary.is_finite and summary.is_exact:
            break
    return found


def prune(store: Store, series: str, keep: int) -> bool:
    """Deletes all but the newest `keep`, sparing the last good one except in a snapshot. Returns whether any went."""
    names = store.names(series)
    spared = last_good(store, names) if not series and len(names) > keep else []
    gone = [name for name in names[:-keep] if name not in spared]
    for name in gone:
        store.discard(name)
    return bool(gone)


def make_room(store: Store, keep: int) -> bool:
    """Delete now what the checkpoint that is being written would replace, if those that stay are whole."""
    names, keep = store.names(), max(keep - 1, 1)
    if len(names) <= keep:
        return False
    try:
        for name in {names[-1], *last_good(store, names)}:
            store.read(name)
    except Damaged:
        return False
    return prune(store, "", keep)
